"""Leases, which keep the blocks of a hit from being evicted between the lookup and the load."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvferry.errors import LeaseEnded
from kvferry.validation import limits
from kvferry.validation.ids import Index
from kvferry_leader.core.cache.eviction.slots import Slots
from kvferry_leader.core.cache.index.tree import Hit
from kvferry_leader.core.cache.sources import HitPart

_MAX_EXPIRED_PER_CALL = 512


@dataclass(slots=True)
class Lease:
    """A hit that has been promised to a caller. It expires `duration_s` after its last use."""

    hit: Hit
    slots: Index  # These are the hit's slots in the group's own cache.
    duration_s: float
    used_at: float
    remote_parts: Sequence[HitPart] = ()


class Leases:
    """Owns one cache's leases, by id, and keeps their slots pinned, in other groups' caches too."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._leases: dict[int, Lease] = {}
        self._leased_blocks = 0

    def __len__(self) -> int:
        return len(self._leases)

    def check_room(self, hit: Hit, remote_parts: Sequence[HitPart]) -> None:
        limits.LEASES.check(len(self._leases) + 1)
        limits.LEASED_BLOCKS.check(self._leased_blocks + _size(hit, remote_parts))

    def add(self, lease_id: int, lease: Lease) -> None:
        self._leases[lease_id] = lease
        self._leased_blocks += _size(lease.hit, lease.remote_parts)
        self._slots.pin(lease.slots)
        for source, grid in lease.remote_parts:
            source.pin(grid)

    def find(self, lease_id: int) -> Lease:
        if lease_id not in self._leases:
            raise LeaseEnded("the lease has ended; look the prompt up again")
        return self._leases[lease_id]

    def release(self, lease_id: int) -> None:
        """End a lease and unpin its slots. An id that is not known is ignored."""
        if lease := self._leases.pop(lease_id, None):
            self._leased_blocks -= _size(lease.hit, lease.remote_parts)
            self._slots.unpin(lease.slots)
            for source, grid in lease.remote_parts:
                source.unpin(grid)

    def expire(self, now: float) -> None:
        """Release the leases that have expired. If they are many, later calls release the rest."""
        leases = self._leases.items()
        expired = [key for key, lease in leases if now >= lease.used_at + lease.duration_s]
        for lease_id in expired[:_MAX_EXPIRED_PER_CALL]:
            self.release(lease_id)

    def release_all(self) -> None:
        for lease_id in list(self._leases):
            self.release(lease_id)


def _size(hit: Hit, remote_parts: Sequence[HitPart]) -> int:
    """Return the number of grid cells that a lease keeps in memory."""
    return hit.grid.size + sum(part.grid.size for part in remote_parts)
