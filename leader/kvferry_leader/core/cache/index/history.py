"""Remembers why recent keys left the cache, or never got into it, in order to explain misses."""

from collections import deque
from collections.abc import Callable, Iterator
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from kvferry_leader.core.cache.eviction.keys import Keys, hash_keys

_ROWS_PER_SLOT = 4
_MAX_ROWS = 1 << 22
_KEYS_PER_PAGE = 1 << 15
_MAX_BACKLOG = 8  # Beyond this many unfinished calls of `record`, the oldest is forgotten.
_FATE_MASK = np.uint32(7)
_HALF_WORD_BITS = np.uint64(32)


class Fate(IntEnum):
    """What last happened to a block that the cache does not have. The names label metrics."""

    EVICTED = 1  # Its slot was needed for another block.
    DAMAGED = 2
    RESET = 3
    WORKER_LOST = 4  # It was in the memory of a worker that has been restarted.
    REPLACED = 5  # It was a partial block, and its sequence has grown.
    DECLINED = 6
    STORE_FAILED = 7


class History:
    """A hash table of fates, in which a new key replaces any other that is in its way.

    Each row has the high bits of a key's hash, and the fate in the three lowest. The table is only
    for reporting: it forgets at random, and no hit depends on it.
    """

    def __init__(self, slot_count: int) -> None:
        self._rows = np.zeros(min(_ROWS_PER_SLOT * slot_count, _MAX_ROWS), np.uint32)
        self.arrays_to_prefault = [self._rows]  # `Tree.arrays_to_prefault` explains this list.
        self._backlog: deque[tuple[Iterator[Keys], Fate]] = deque(maxlen=_MAX_BACKLOG)

    def record(self, keys: Keys, fate: Fate) -> None:
        """Record one page of keys now. Any others wait for `record_backlog`."""
        self.record_lazily(len(keys), keys.__getitem__, fate)

    def record_lazily(self, count: int, read_keys: Callable[[slice], Keys], fate: Fate) -> None:
        """Like `record`, but each page of the `count` keys is read only when its turn comes."""
        count = min(count, len(self._rows) // _ROWS_PER_SLOT)
        pages = (
            read_keys(slice(start, min(start + _KEYS_PER_PAGE, count)))
            for start in range(0, count, _KEYS_PER_PAGE)
        )
        self._record_next_page(pages, fate)
        if count > _KEYS_PER_PAGE:
            self._backlog.append((pages, fate))

    def record_backlog(self) -> None:
        """Record the next page of the keys that are waiting, if there are any."""
        if self._backlog and not self._record_next_page(*self._backlog[0]):
            self._backlog.popleft()

    def find(self, keys: Keys) -> NDArray[np.uint32]:
        """Return each key's fate, or 0 if none is remembered."""
        rows, fingerprints = self._locate(keys)
        fates = self._rows[rows] ^ fingerprints
        return np.asarray(fates * (fates <= _FATE_MASK))

    def _record_next_page(self, pages: Iterator[Keys], fate: Fate) -> bool:
        """Record the next page, and return whether there was one."""
        if (keys := next(pages, None)) is None:
            return False
        rows, fingerprints = self._locate(keys)
        self._rows[rows] = fingerprints | np.uint32(fate)
        return True

    def _locate(self, keys: Keys) -> tuple[NDArray[np.uint64], NDArray[np.uint32]]:
        hashes = hash_keys(keys)
        fingerprints = (hashes >> _HALF_WORD_BITS).astype(np.uint32) & ~_FATE_MASK
        return hashes % np.uint64(len(self._rows)), fingerprints
