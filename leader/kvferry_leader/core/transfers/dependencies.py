"""Tracks which copies must wait for which, so that they take effect in the order of acceptance.

Each copy makes one claim on the blocks that it reads and one on the blocks that it writes. A read
waits for the last write of each of its blocks. A write waits for that write and for every read
since. Nothing else waits. For example, with five claims on one block:

    claim       W1    R2    R3    W4            R5
    waits for   -     W1    W1    W1, R2, R3    W4

To find these dependencies, the tracker keeps two things for each block: the number of its last
write, and a linked list of the reads since. After R3 those are 1 and [3, 2], and after W4 they are
4 and []. A claim that is released is taken out of both. All of this is in numpy arrays, so a block
in flight costs a few dozen bytes, and no object that the garbage collector would have to visit.
"""

from __future__ import annotations

from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvferry.validation.ids import Index, distinct
from kvferry_leader.core.free_list import FreeList

Owner = TypeVar("Owner")

_MIN_LIST_ENTRIES = 1024
# This many lists or fewer are walked one at a time, since a numpy call costs more than a step.
_FEW_LISTS = 16


class Claim(Generic[Owner]):
    """A request to read or to write some blocks. It is granted once `waits_for` is empty."""

    __slots__ = ("dependents", "entries", "ids", "number", "owner", "waits_for", "writes")

    entries: Index  # Only a read has these: its entry in each of its blocks' lists.

    def __init__(self, owner: Owner, number: int, ids: Index, writes: bool) -> None:
        self.owner: Owner | None = owner  # This is None once the claim has been released.
        self.number = number
        self.ids = ids
        self.writes = writes
        # This is a dict because a set's order would differ between two runs of the simulator.
        self.waits_for: dict[Claim[Owner], None] = {}
        self.dependents: list[Claim[Owner]] = []  # These claims wait for this one.

    def wait_for(self, other: Claim[Owner]) -> None:
        self.waits_for[other] = None
        other.dependents.append(self)


class DependencyTracker(Generic[Owner]):
    """Owns the claims on the blocks of one pool that have not been released."""

    def __init__(self) -> None:
        self.capacity = 0
        self._claims: dict[int, Claim[Owner]] = {}  # by number
        self._last_number = 0
        self._last_write = np.zeros(0, np.int64)  # by block id; zero means none
        self._reads = _ReadLists()
        # A claim on an idle pool waits for nothing, so it is put in the arrays only if a second
        # claim comes before it is released.
        self._sole_claim: Claim[Owner] | None = None

    def grow(self, capacity: int) -> None:
        self._last_write = _grown(self._last_write, capacity)
        self._reads.first = _grown(self._reads.first, capacity)
        self.capacity = capacity

    def can_read_now(self, ids: Index) -> bool:
        """Whether a claim to read these blocks would be granted at once."""
        self._record_sole_claim()
        return not np.count_nonzero(self._last_write[ids])

    def can_write_now(self, ids: Index) -> bool:
        """Whether a claim to write these blocks would be granted at once."""
        return self.can_read_now(ids) and not np.count_nonzero(self._reads.first[ids])

    def read(self, ids: Index, owner: Owner) -> Claim[Owner]:
        """Claim blocks for reading, behind the last write of each. An id may repeat."""
        return self._add_claim(owner, ids, writes=False)

    def write(self, ids: Index, owner: Owner) -> Claim[Owner]:
        """Claim blocks for writing, behind the last write of each and all the reads since."""
        return self._add_claim(owner, ids, writes=True)

    def release(self, claim: Claim[Owner]) -> list[Owner]:
        """Give up a claim, and return the owners of the claims that are now granted.

        A read may be released at any time. A write may be released only once it has been granted,
        because later claims wait for it alone, and not for the claims before it.
        """
        assert not (claim.writes and claim.waits_for)
        if claim is self._sole_claim:
            self._sole_claim = None
        elif not claim.writes:
            self._reads.remove(claim.ids, claim.entries)
        elif claim.dependents:  # Some of those may be writes that have taken blocks over.
            self._last_write[claim.ids[self._last_write[claim.ids] == claim.number]] = 0
        else:
            self._last_write[claim.ids] = 0
        granted = []
        for dependent in claim.dependents:
            if dependent.owner is not None:
                del dependent.waits_for[claim]
                if not dependent.waits_for:
                    granted.append(dependent.owner)
        del self._claims[claim.number]
        claim.owner = None
        claim.waits_for.clear()
        claim.dependents.clear()
        return granted

    def _add_claim(self, owner: Owner, ids: Index, writes: bool) -> Claim[Owner]:
        self._last_number += 1
        claim = Claim(owner, self._last_number, ids, writes)
        if self._claims:
            self._record_sole_claim()
            self._record(claim)
        else:
            self._sole_claim = claim
        self._claims[claim.number] = claim
        return claim

    def _record_sole_claim(self) -> None:
        if claim := self._sole_claim:
            self._sole_claim = None
            self._record(claim)

    def _record(self, claim: Claim[Owner]) -> None:
        """Make a claim wait for those that are in the arrays, and then put it there too."""
        ids = claim.ids
        self._wait_for(claim, self._last_write[ids])
        if claim.writes:
            if np.count_nonzero(self._reads.first[ids]):
                self._wait_for(claim, self._reads.take_all(ids))
            self._last_write[ids] = claim.number
        else:
            claim.ids = distinct(ids) if len(ids) > 1 else ids
            claim.entries = self._reads.add(claim.ids, claim.number)

    def _wait_for(self, claim: Claim[Owner], numbers: Index) -> None:
        """Make `claim` wait for the claims with these numbers. Zeros and repeats are ignored."""
        if np.count_nonzero(numbers):
            for number in distinct(numbers).tolist():
                if number:
                    claim.wait_for(self._claims[number])


class _ReadLists:
    """For each block, a doubly linked list of claim numbers. One call changes many blocks' lists.

    An *entry* is an index into the arrays. Entry 0 ends every list, and writes to it are ignored.
    """

    def __init__(self) -> None:
        self.first = np.zeros(0, np.int32)  # by block id
        self._number = np.zeros(1, np.int64)
        self._next = np.zeros(1, np.int32)
        self._previous = np.zeros(1, np.int32)
        self._free = FreeList(0)

    def add(self, ids: Index, number: int) -> Index:
        """Put `number` at the front of these distinct blocks' lists, and return its entries."""
        if len(self._free) < len(ids):
            self._add_entries(len(ids))
        entries, following = self._free.pop(len(ids)), self.first[ids]
        self._number[entries], self._next[entries], self._previous[entries] = number, following, 0
        self._previous[following] = self.first[ids] = entries
        return entries

    def remove(self, ids: Index, entries: Index) -> None:
        """Unlink the entries that `add` returned for these blocks, and free them."""
        previous, following = self._previous[entries], self._next[entries]
        self._next[previous], self._previous[following] = following, previous
        first = self.first[ids]
        self.first[ids] = np.where(first == entries, following, first)
        self._free.push(entries)

    def take_all(self, ids: Index) -> Index:
        """Return the numbers in these blocks' lists, and start each block on an empty list.

        The old lists stay linked among themselves, until `remove` has freed their entries.
        """
        entries = self.first[ids]
        self.first[ids] = 0
        found = []
        while len(entries := entries[entries != 0]) > _FEW_LISTS:
            found.append(entries)
            entries = self._next[entries]
        rest = []
        for entry in entries.tolist():
            while entry:
                rest.append(entry)
                entry = self._next.item(entry)
        return self._number.take(np.concatenate([*found, np.array(rest, np.int32)]))

    def _add_entries(self, at_least: int) -> None:
        old_size = len(self._number)
        size = old_size + max(at_least, old_size // 2, _MIN_LIST_ENTRIES)
        self._number, self._next = _grown(self._number, size), _grown(self._next, size)
        self._previous = _grown(self._previous, size)
        still_free, self._free = self._free.pop(len(self._free)), FreeList(size)
        self._free.push(np.concatenate([still_free, np.arange(old_size, size)]))


def _grown(array: NDArray[Any], length: int) -> NDArray[Any]:
    """Return a longer copy of an array. The zeros that are added take no memory until written."""
    grown = np.zeros(length, array.dtype)
    grown[: len(array)] = array
    return grown
