"""One cache's use of its group's object store."""

from kvferry.v1.cache_pb2 import CacheState
from kvferry.validation.ids import Index
from kvferry_leader.core.cache.index.key_table import Keys
from kvferry_leader.core.cache.objects.namespace import model_digest
from kvferry_leader.core.cache.objects.source import ObjectSource
from kvferry_leader.core.cache.objects.uploader import Uploader
from kvferry_leader.core.cache.objects.watching import Namespaces
from kvferry_leader.core.cache.sources import CacheSource, HitPart
from kvferry_leader.core.transfers.manager import TransferManager


class ObjectTier:
    """Owns a cache's `source` and `uploader`, which are None unless it can use an object store.

    The two belong to one namespace. They are replaced when the group's format or shards change,
    as they do when an engine attaches, and no request uses them until that has been checked.
    """

    def __init__(
        self, local: CacheSource, namespaces: Namespaces, transfers: TransferManager, now: float
    ) -> None:
        self.source: ObjectSource | None = None
        self.uploader: Uploader | None = None
        self._local, self._namespaces, self._transfers = local, namespaces, transfers
        self._urls = sorted(local.group.object_stores)  # These never change for one cache.
        self._format_and_split: object = None  # The namespace was chosen for this.
        self._why_refused = ""
        self._has_warned = False
        self.follow_format(now)

    @property
    def problem(self) -> str:
        """Why the store is out of use, or "" if it is not."""
        if not (self.source and self.uploader):
            return self._why_refused
        loads = self.source.load_backoff
        problem_of_loads = loads.problem if loads.is_paused else ""
        return self.source.namespace.problem or problem_of_loads or self.uploader.backoff.problem

    @property
    def is_uploading(self) -> bool:
        """Whether a shutdown should wait for blocks to be uploaded."""
        uploader = self.uploader
        return bool(uploader and uploader.is_working and uploader.backlog)

    def follow_format(self, now: float) -> None:
        """Switch to the namespace that the group's blocks belong to now."""
        group = self._local.group
        if not (any(self._urls) and group.ready) or self._local.closed:
            return
        format_and_split = group.format, group.split
        if format_and_split == self._format_and_split:
            return
        self.stop()
        self.source = self.uploader = None
        self._format_and_split, self._why_refused = format_and_split, ""
        if len(self._urls) > 1:
            self._why_refused = "its ranks were started with different values of --object-store"
        elif not (group.format.model_id or group.sharing_domain):
            # Objects outlive the cluster, so the next model of this shape would get them.
            self._why_refused = (
                "nothing says which weights the group serves. Start its workers with --model-id"
            )
        else:
            rules = self._local.tree.rules
            namespace = self._namespaces.find_or_add(self._urls[0], group, rules, now)
            self.source = ObjectSource(namespace, model_digest(group))
            self.uploader = Uploader(self._local, self.source, self._transfers)

    def is_awaited(self, now: float) -> bool:
        """Whether opening the cache should wait for the store's first listing."""
        self.follow_format(now)
        return self.source is not None and self.source.namespace.is_awaited(now)

    def search(self, keys: Keys, by_identity: bool, now: float) -> list[HitPart]:
        """Return what the store has of these blocks: one part, or none."""
        self.follow_format(now)
        if not (self.source and self.source.is_readable and len(keys)):
            return []
        grid = self.source.find_for(self._local, keys, by_identity)
        return [HitPart(self.source, grid)] if grid.any() else []

    def on_stored(self, slots: Index, now: float) -> None:
        """Queue these blocks for uploading, unless the store has them."""
        self.follow_format(now)
        if self.uploader:
            self.uploader.enqueue(self._local.metadata(slots), now)

    def on_hit(self, slots: Index, now: float) -> None:
        """Upload blocks that are still in use, if the store never got them or has deleted them."""
        if self.uploader and self.uploader.is_keeping_up:
            self.on_stored(slots, now)

    def flush(self, now: float) -> None:
        """Upload all that is queued without delay, because the workers are shutting down."""
        if self.uploader:
            self.uploader.flushing = True
            self.uploader.advance(now)

    def stop(self) -> None:
        """Start no more uploads or downloads."""
        if self.source and self.uploader:
            self.source.closed = self.uploader.stopped = True

    def tick(self, now: float) -> None:
        self.follow_format(now)
        if self.source and self.uploader:
            self.source.load_backoff.tick(now)
            self.uploader.backoff.tick(now)
            self.uploader.advance(now)
        if self.problem and not self._has_warned:
            self._namespaces.warn(self._local.group, self.problem)
        self._has_warned = bool(self.problem)

    def describe(self, cache: CacheState) -> None:
        if any(self._urls):
            state = cache.object_store
            state.url, state.problem = self._urls[-1], self.problem
            if self.source and self.uploader:
                state.blocks = self.source.namespace.index.block_count
                state.stored_bytes = self.source.namespace.stored_bytes
                state.backlog = self.uploader.backlog
