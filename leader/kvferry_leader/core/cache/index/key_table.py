"""A hash table from block keys to row numbers, which handles a whole prompt's keys in one call.

The table gives each key a *row*, a small number that callers use to index their own arrays. Row 0
is never given out, and means "absent". A Python dict would cost an object for each key, and would
pause the leader whenever it grew, so the table is a few numpy arrays of fixed size.

The rows whose keys hash to one bucket form a linked list, called a *chain*. Every method advances
one step along all of its keys' chains at once, so it loops once for each link of the longest chain,
not once for each key. Suppose that keys X and Z share a bucket:

    bucket 0 -> row 3 (Z) -> row 1 (X) -> 0
    bucket 1 -> row 2 (Y) -> 0
    bucket 2 -> 0

If W hashes to bucket 2, `find` of [X, Y, W] first looks at rows [3, 2, 0]. That finds Y, and shows
that W is absent. The second round follows only X's chain, to row 1. The result is [1, 2, 0].
"""

from collections.abc import Callable

import numpy as np

from kvferry.validation.ids import Index, first_indices
from kvferry_leader.core.cache.eviction.keys import Keys, hash_keys
from kvferry_leader.core.free_list import FreeList

__all__ = ["KeyTable", "Keys", "first_occurrences"]


def first_occurrences(keys: Keys) -> Index:
    """Return the index at which each distinct key first occurs, in ascending order."""
    hashes = np.sort(hash_keys(keys))
    if not np.count_nonzero(hashes[1:] == hashes[:-1]):
        # Distinct hashes prove that the keys are distinct, which avoids the slow `np.unique`.
        return np.arange(len(keys))
    return first_indices(np.ascontiguousarray(keys).view("V16"))


class KeyTable:
    """Maps up to `capacity` keys to rows from 1 to `capacity`.

    A key keeps its row until it is removed. The caller must not exceed the capacity.
    """

    def __init__(self, capacity: int) -> None:
        self._row_count = capacity + 1
        self._bucket_bits = max(capacity - 1, 1).bit_length()
        self._keys = np.zeros((self._row_count, 2), np.uint64)
        self._in_use = np.zeros(self._row_count, bool)
        self._in_use[0] = True  # Row 0 ends every chain, so `remove` must never unlink it.
        # The first part holds each row's successor in its chain, and the second part holds each
        # bucket's first row. With both in one array, the head of a chain is no special case.
        self._next = np.zeros(self._row_count + (1 << self._bucket_bits), np.int32)
        # `Tree.arrays_to_prefault` explains this list.
        self.arrays_to_prefault = [self._next[self._row_count :]]
        # These are called with the keys that have been added, and with those about to be removed.
        self.on_added: Callable[[Keys], None] | None = None
        self.on_removed: Callable[[Keys], None] | None = None
        self._free_rows = FreeList(capacity)
        # Rows from here on have never been written, so the kernel has given them no memory yet.
        self._first_untouched_row = 1

    def __len__(self) -> int:
        return self._first_untouched_row - 1 - len(self._free_rows)

    @property
    def capacity(self) -> int:
        return self._row_count - 1

    def all_keys(self) -> Keys:
        touched = slice(1, self._first_untouched_row)
        return self._keys[touched].compress(self._in_use[touched], axis=0)

    def keys_of(self, rows: Index) -> Keys:
        return self._keys.take(rows, axis=0)

    def find(self, keys: Keys) -> Index:
        """Return each key's row, or 0 for a key that is absent."""
        found = self._next.take(self._buckets(keys)).astype(np.intp)
        # `keys`, `rows` and `indices` shrink together to the searches that are still going on.
        rows, indices = found, np.arange(len(keys))
        while True:
            difference = self._keys.take(rows, axis=0) ^ keys
            # A search goes on if its row holds another key and its chain has not ended.
            unfinished = np.logical_and(difference[:, 0] | difference[:, 1], rows).nonzero()[0]
            if not len(unfinished):
                return found
            indices, keys = indices.take(unfinished), keys.take(unfinished, axis=0)
            rows = self._next.take(rows.take(unfinished)).astype(np.intp)
            found[indices] = rows

    def find_or_add(self, keys: Keys) -> Index:
        """Return each key's row, after adding the keys that are absent. Keys may repeat."""
        rows = self.find(keys)
        missing = np.flatnonzero(rows == 0)
        if len(missing):
            new = missing[first_occurrences(keys[missing])]
            rows[new] = self._add(keys[new])
            if len(new) < len(missing):  # The repeats of the new keys still lack their rows.
                rows[missing] = self.find(keys[missing])
        return rows

    def remove(self, rows: Index) -> None:
        """Remove the keys in these rows. Each row must be in use, and must be named only once."""
        self._in_use[rows] = False
        keys = self._keys.take(rows, axis=0)
        if self.on_removed:
            self.on_removed(keys)
        # Each cursor walks one chain from its bucket, and unlinks the rows that are not in use.
        cursors = self._buckets(keys)
        while len(cursors):
            successors = self._next[cursors]
            removed = ~self._in_use[successors]
            self._next[cursors[removed]] = self._next[successors[removed]]
            # A cursor that has unlinked a row stays, since its new successor may be removed too.
            cursors = np.where(removed, cursors, successors)
            cursors = cursors[cursors != 0]
        self._free_rows.push(rows)

    def _add(self, keys: Keys) -> Index:
        """Add keys that are absent and distinct, and return their rows."""
        reused = self._free_rows.pop(min(len(keys), len(self._free_rows)))
        first_new = self._first_untouched_row
        self._first_untouched_row += len(keys) - len(reused)
        rows = np.concatenate([reused, np.arange(first_new, self._first_untouched_row)])
        self._keys[rows], self._in_use[rows] = keys, True
        # Every row tries to become the head of its chain. When several write to one bucket, only
        # one write lasts, and the other rows try again in the next round.
        unlinked, buckets = rows, self._buckets(keys)
        while len(unlinked):
            self._next[unlinked] = self._next[buckets]
            self._next[buckets] = unlinked
            overwritten = self._next[buckets] != unlinked
            unlinked, buckets = unlinked[overwritten], buckets[overwritten]
        if self.on_added:
            self.on_added(keys)
        return rows

    def _buckets(self, keys: Keys) -> Index:
        """Return each key's bucket, as an index into `_next`."""
        top_bits = hash_keys(keys) >> np.uint64(64 - self._bucket_bits)
        return top_bits.astype(np.intp) + self._row_count
