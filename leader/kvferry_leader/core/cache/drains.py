"""Starts each group's drain, and remembers for a while that the group was drained."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvferry.v1.cache_pb2 import DrainState
from kvferry.v1.transfer_pb2 import GroupState
from kvferry_leader.core.cache.cache import Cache
from kvferry_leader.core.cache.drain import Drain
from kvferry_leader.core.cache.remote import SharedCaches
from kvferry_leader.core.cluster.group import Group

# A group that still has workers this long after its drain is taken to be staying after all.
_EXPECTED_TO_LEAVE_S = 900.0


@dataclass
class _Entry:
    """One group's latest drain, which is running or has ended lately."""

    state: DrainState
    drain: Drain | None  # This is None once the drain has ended.
    last_ran_at: float


class Drains:
    """Owns the drains. A group `is_expected_to_leave` exactly while it has an entry here."""

    def __init__(self, shared: SharedCaches) -> None:
        self._shared = shared
        self._entries: dict[Group, _Entry] = {}

    @property
    def is_running(self) -> bool:
        return any(entry.drain for entry in self._entries.values())

    def start(
        self,
        group: Group,
        cache: Cache | None,
        all_caches: Callable[[], Iterable[Cache]],
        time_limit_s: float,
        wait: bool,
        now: float,
    ) -> None:
        """Start a drain, or give a running one this `time_limit_s` and `wait`."""
        group.is_expected_to_leave = True
        entry = self._entries.get(group)
        drain = entry.drain if entry and entry.state.running else None
        if cache and not drain:
            drain = Drain(cache, self._shared, all_caches)
        self._entries[group] = _Entry(drain.state if drain else DrainState(), drain, now)
        if drain:
            drain.deadline, drain.waits_for_receiver = now + time_limit_s, wait
            drain.advance(now)

    def cancel(self, group: Group, now: float) -> None:
        """Stop a group's drain if it is running, and treat the group as staying."""
        entry = self._entries.get(group)
        if entry and entry.drain and entry.state.running:
            entry.drain.end("it was cancelled", now)
        self.forget(group)

    def forget(self, group: Group) -> None:
        """Treat a group as staying. Its drain must have ended, or its cache be about to close."""
        self._entries.pop(group, None)
        group.is_expected_to_leave = False

    def tick(self, now: float) -> None:
        """Advance the running drains, and forget the groups that have stayed after all."""
        for group, entry in list(self._entries.items()):
            if entry.drain:
                entry.drain.advance(now)
                entry.last_ran_at = now
                if not entry.state.running:
                    entry.drain = None
            elif group.workers and now >= entry.last_ran_at + _EXPECTED_TO_LEAVE_S:
                self.forget(group)

    def describe(self, group: Group, state: GroupState) -> None:
        if entry := self._entries.get(group):
            state.drain.CopyFrom(entry.state)
