"""Keeps the namespaces that caches use, and has one worker list each of them."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvferry.v1.worker_pb2 import Listing, Order, Watch
from kvferry_leader.core.cache.index.hit_rules import HitRules
from kvferry_leader.core.cache.objects.namespace import Namespace, namespace_name
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.worker_session import WorkerSession
from kvferry_leader.core.effects import Effect, LogWarning, SendCommand

# A watcher that has had no success for this long is replaced, if another group can take over.
_REPLACE_WATCHER_AFTER_S = 60.0
# An index that no group uses is kept this long, so that it outlasts a worker's restart.
_KEEP_UNUSED_S = 60.0


@dataclass
class _Watcher:
    """The worker that lists one namespace, and when it was chosen or last succeeded."""

    worker: WorkerSession
    succeeded_at: float


class Namespaces:
    """Owns every namespace that is in use. Each has one watcher: rank 0 of a group that uses it."""

    def __init__(self, effects: list[Effect]) -> None:
        self._effects = effects
        self._namespaces: dict[tuple[str, str], Namespace] = {}  # by the store's URL and name
        self._watchers: dict[Namespace, _Watcher] = {}

    @property
    def has_deferred_work(self) -> bool:
        return any(namespace.index.is_purging for namespace in self._namespaces.values())

    def find_or_add(self, url: str, group: Group, rules: HitRules, now: float) -> Namespace:
        key = url, namespace_name(group, rules)
        if key not in self._namespaces:
            self._namespaces[key] = Namespace(*key, group, rules, now)
        return self._namespaces[key]

    def warn(self, group: Group, problem: str) -> None:
        message = f"the object store of group {group.name} is out of use: {problem}"
        self._effects.append(LogWarning(message, {"group": group.name}))

    def on_listing(self, worker: WorkerSession, listing: Listing, now: float) -> None:
        """Apply a worker's listing, unless that worker is no longer the namespace's watcher."""
        namespace = self._namespaces.get((worker.object_store, listing.namespace))
        watcher = self._watchers.get(namespace) if namespace else None
        if namespace and watcher and watcher.worker is worker:
            namespace.on_listing(listing, now)
            if not listing.error:
                watcher.succeeded_at = now

    def list_again(self) -> None:
        """Have every namespace listed afresh, because objects have been deleted from it."""
        for watcher in self._watchers.values():
            self._send(watcher.worker, Watch())
        self._watchers.clear()

    def tick(self, users: Iterable[tuple[Namespace, Group]], now: float) -> None:
        """Give each namespace a watcher among its users, and forget those that have had none."""
        candidates: dict[Namespace, list[WorkerSession]] = {}
        for namespace, group in users:
            namespace.used_at = now
            if (worker := group.workers.get(0)) and worker.object_store == namespace.url:
                candidates.setdefault(namespace, []).append(worker)
        # All stop before any starts, since a worker may be moving from one namespace to another.
        for namespace, watcher in list(self._watchers.items()):
            workers = candidates.get(namespace, [])
            is_failing = now >= watcher.succeeded_at + _REPLACE_WATCHER_AFTER_S
            if watcher.worker not in workers or (is_failing and len(workers) > 1):
                del self._watchers[namespace]
                self._send(watcher.worker, Watch())
                if watcher.worker in workers:  # The candidate after it takes over.
                    del workers[: (workers.index(watcher.worker) + 1) % len(workers)]
        for namespace, workers in candidates.items():
            if namespace not in self._watchers:
                self._watchers[namespace] = _Watcher(workers[0], now)
                namespace.on_new_watcher()
                self._send(workers[0], namespace.watch)
        for key, namespace in list(self._namespaces.items()):
            namespace.index.purge()
            if now >= namespace.used_at + _KEEP_UNUSED_S:
                del self._namespaces[key]

    def _send(self, worker: WorkerSession, watch: Watch) -> None:
        if worker.joined:
            self._effects.append(SendCommand([worker], Order(watch=watch)))
