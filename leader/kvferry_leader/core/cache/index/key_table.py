"""Finds rows by their keys, many at a time."""

import numpy as np
from numpy.typing import NDArray

from kvferry.validation.ids import Index

Keys = NDArray[np.uint64]  # a row of two words for each
Hashes = NDArray[np.uint64]

_ODD_NUMBERS = np.array([0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93], np.uint64)
_HALF = np.uint64(32)


def hash_keys(keys: Keys) -> Hashes:
    """Keys ought to be digests, but counters must work too."""
    hashes: Hashes = keys @ _ODD_NUMBERS
    hashes ^= hashes >> _HALF
    hashes *= _ODD_NUMBERS[0]
    return hashes


def first_of_each(keys: Keys) -> Index:
    """Where each different key first occurs, in order."""
    hashes = np.sort(hash_keys(keys))
    if not np.count_nonzero(hashes[1:] == hashes[:-1]):
        return np.arange(len(keys))
    return np.sort(np.unique(np.ascontiguousarray(keys).view("V16"), return_index=True)[1])


class FreeRows:
    def __init__(self, capacity: int) -> None:
        self._stack = np.zeros(capacity, np.int32)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def take(self, count: int) -> Index:
        assert count <= self._count
        self._count -= count
        return self._stack[self._count :][:count][::-1].astype(np.intp)

    def give(self, rows: Index) -> None:
        self._stack[self._count :][: len(rows)] = rows[::-1]
        self._count += len(rows)

    def move_to_back(self, rows: Index) -> None:
        """Make those of `rows` that are free the last to be taken."""
        stack = self._stack[: self._count]
        last = np.isin(stack, rows)
        stack[:] = np.concatenate([stack[last], stack[~last]])


class KeyIndex:
    """A hash table with chains. Each method takes one step along all its chains at once."""

    def __init__(self, capacity: int) -> None:
        self._rows = capacity + 1
        self._bits = max(capacity - 1, 1).bit_length()
        self._keys = np.zeros((self._rows, 2), np.uint64)
        self._used = np.zeros(self._rows, bool)
        self._used[0] = True
        # What comes after each row, and then after each bucket.
        self._next = np.zeros(self._rows + (1 << self._bits), np.int32)
        self.scattered = [self._next[self._rows :]]  # see `Tree.scattered`
        self._free = FreeRows(capacity)
        self._fresh = 1  # rows from here on have never been used, and take no memory yet

    def __len__(self) -> int:
        return self._fresh - 1 - len(self._free)

    def find(self, keys: Keys) -> Index:
        found = self._next.take(self._buckets(keys)).astype(np.intp)
        rows, places = found, np.arange(len(keys))
        while True:
            differing = self._keys.take(rows, axis=0) ^ keys
            left = np.logical_and(differing[:, 0] | differing[:, 1], rows).nonzero()[0]
            if not len(left):
                return found
            places, keys = places.take(left), keys.take(left, axis=0)
            found[places] = rows = self._next.take(rows.take(left)).astype(np.intp)

    def find_or_add(self, keys: Keys) -> Index:
        rows = self.find(keys)
        if len(missing := np.flatnonzero(rows == 0)):
            new = missing[first_of_each(keys[missing])]
            rows[new] = self._add(keys[new])
            if len(new) < len(missing):
                rows[missing] = self.find(keys[missing])
        return rows

    def remove(self, rows: Index) -> None:
        """Each must be there, and be named once."""
        self._used[rows] = False
        at = self._buckets(self._keys[rows])
        while len(at):
            following = self._next[at]
            gone = ~self._used[following]
            self._next[at[gone]] = self._next[following[gone]]
            at = np.where(gone, at, following)
            at = at[at != 0]
        self._free.give(rows)

    def _add(self, keys: Keys) -> Index:
        reused = self._free.take(min(len(keys), len(self._free)))
        first, self._fresh = self._fresh, self._fresh + len(keys) - len(reused)
        rows = waiting = np.concatenate([reused, np.arange(first, self._fresh)])
        self._keys[rows], self._used[rows] = keys, True
        buckets = self._buckets(keys)
        while len(waiting):  # of those that want one bucket, one gets in each time round
            self._next[waiting] = self._next[buckets]
            self._next[buckets] = waiting
            lost = self._next[buckets] != waiting
            waiting, buckets = waiting[lost], buckets[lost]
        return rows

    def _buckets(self, keys: Keys) -> Index:
        return (hash_keys(keys) >> np.uint64(64 - self._bits)).astype(np.intp) + self._rows
