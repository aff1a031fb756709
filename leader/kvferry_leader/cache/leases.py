"""Hits that have been promised. A lease pins its slots until it is released or runs out."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvferry.errors import LeaseEnded
from kvferry.validation import limits
from kvferry.validation.ids import Index
from kvferry_leader.cache.sharing import Share
from kvferry_leader.core.cache.eviction.slots import Slots
from kvferry_leader.core.cache.index.tree import Hit, flatten

_EXPIRED_PER_CALL = 512


@dataclass(slots=True)
class Lease:
    hit: Hit
    slots: Index
    lasts_s: float
    used_at: float
    loans: Sequence[Share] = ()


def _size(hit: Hit, loans: Sequence[Share]) -> int:
    return hit.grid.size + sum(loan.grid.size for loan in loans)


class Leases:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._leases: dict[int, Lease] = {}
        self._blocks = 0

    def __len__(self) -> int:
        return len(self._leases)

    def check_room(self, hit: Hit, loans: Sequence[Share]) -> None:
        limits.LEASES.check(len(self._leases) + 1)
        limits.LEASED_BLOCKS.check(self._blocks + _size(hit, loans))

    def add(self, name: int, lease: Lease) -> None:
        self._leases[name] = lease
        self._blocks += _size(lease.hit, lease.loans)
        self._slots.pin(lease.slots)
        for lender, grid in lease.loans:
            lender.tree.slots.pin(flatten(grid))

    def find(self, name: int) -> Lease:
        if name not in self._leases:
            raise LeaseEnded("the lease has ended; look the prompt up again")
        return self._leases[name]

    def release(self, name: int) -> None:
        if lease := self._leases.pop(name, None):
            self._blocks -= _size(lease.hit, lease.loans)
            self._slots.unpin(lease.slots)
            for lender, grid in lease.loans:
                lender.tree.slots.unpin(flatten(grid))

    def expire(self, now: float) -> None:
        """Release leases that have run out. If they are many, later calls release the rest."""
        over = [n for n, lease in self._leases.items() if now >= lease.used_at + lease.lasts_s]
        for name in over[:_EXPIRED_PER_CALL]:
            self.release(name)

    def release_all(self) -> None:
        for name in list(self._leases):
            self.release(name)
