"""Tracks which copies must wait for which, so that they take effect in the order of acceptance.

Each copy makes one claim on the blocks that it reads and one on the blocks that it writes. A read
waits for the last write of each of its blocks. A write waits for that write and for every read
since. Nothing else waits. For example, with five claims on one block:

    claim       W1    R2    R3    W4            R5
    waits for   -     W1    W1    W1, R2, R3    W4

To find these dependencies, each block points to its history: a linked list from its latest claim
back to its last write. After R3 that is R3 -> R2 -> W1, and W4 starts a new list. Blocks with the
same history share one list. A claim therefore costs time for each of its ids, but no more when
many other claims are outstanding.
"""

from __future__ import annotations

from typing import Generic, TypeVar

import numpy as np

from kvferry.validation.ids import Index

Owner = TypeVar("Owner")


class Claim(Generic[Owner]):
    """A request to read or to write some blocks. It is granted once `waits_for` is empty."""

    __slots__ = ("_histories", "dependents", "owner", "waits_for", "writes")

    def __init__(self, owner: Owner, writes: bool) -> None:
        self.owner: Owner | None = owner  # This is None once the claim has been released.
        self.writes = writes
        # This is a dict because a set's order would differ between two runs of the simulator.
        self.waits_for: dict[Claim[Owner], None] = {}
        self.dependents: list[Claim[Owner]] = []  # These claims wait for this one.
        self._histories: list[_History[Owner]] = []  # A read's own entries in blocks' histories.

    def wait_for(self, other: Claim[Owner] | None) -> None:
        """Depend on `other`, unless it has been released already."""
        if other is not None and other.owner is not None and other not in self.waits_for:
            self.waits_for[other] = None
            other.dependents.append(self)

    def release(self) -> list[Owner]:
        """Give up the claim, and return the owners of the claims that are now granted.

        A read may be released at any time. A write may be released only once it has been granted,
        because later claims wait for it alone, and not for the claims before it.
        """
        assert not (self.writes and self.waits_for)
        granted = []
        for dependent in self.dependents:
            if dependent.owner is not None:
                del dependent.waits_for[self]
                if not dependent.waits_for:
                    granted.append(dependent.owner)
        self.owner = None
        for history in self._histories:  # A block that is always being read must not grow a list.
            history.earlier = _skip_released(history.earlier)
        self.waits_for.clear()
        self.dependents.clear()
        self._histories.clear()
        return granted


class _History(Generic[Owner]):
    """The latest claim on some blocks, linked to the earlier claims back to the last write."""

    __slots__ = ("claim", "earlier", "last_write")

    def __init__(self, claim: Claim[Owner], earlier: _History[Owner] | None = None) -> None:
        self.claim = claim
        self.earlier = earlier
        self.last_write: Claim[Owner] | None = earlier.last_write if earlier else None
        if claim.writes:
            self.last_write = claim


def _skip_released(history: _History[Owner] | None) -> _History[Owner] | None:
    while history is not None and history.claim.owner is None:
        history = history.earlier
    return history


class DependencyTracker(Generic[Owner]):
    """Owns the history of each block of one pool, and makes the claims on those blocks."""

    def __init__(self) -> None:
        self.capacity = 0
        self._histories = np.empty(0, object)  # by block id

    def grow(self, capacity: int) -> None:
        before, self._histories = self._histories, np.empty(capacity, object)
        self._histories[: len(before)] = before
        self.capacity = capacity

    def read(self, ids: Index, owner: Owner) -> Claim[Owner]:
        """Claim blocks for reading, behind the last write of each."""
        claim = Claim(owner, writes=False)
        found = self._histories[ids].tolist()
        # Each distinct history is extended once, however many of the blocks share it.
        extended: dict[_History[Owner] | None, _History[Owner]] = {}
        replacement = {}
        for history in dict.fromkeys(found):
            earlier = _skip_released(history)
            if earlier not in extended:
                extended[earlier] = _History(claim, earlier)
                claim.wait_for(extended[earlier].last_write)
            replacement[history] = extended[earlier]
        claim._histories += extended.values()
        if len(extended) == 1:
            self._histories[ids] = claim._histories[0]
        else:
            self._histories[ids] = np.fromiter(map(replacement.get, found), object, len(found))
        return claim

    def write(self, ids: Index, owner: Owner) -> Claim[Owner]:
        """Claim blocks for writing, behind every claim in their histories."""
        claim = Claim(owner, writes=True)
        seen = set()
        for history in dict.fromkeys(self._histories[ids].tolist()):
            while history is not None and history not in seen:
                seen.add(history)
                claim.wait_for(history.claim)
                history = history.earlier
        self._histories[ids] = _History(claim)
        return claim
