"""Remembers why recent keys left the cache, or never got into it, in order to explain misses."""

from collections import deque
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
        self._backlog: deque[tuple[Keys, Fate]] = deque(maxlen=_MAX_BACKLOG)

    def record(self, keys: Keys, fate: Fate) -> None:
        """Record one page of keys now. A reset has many more, which wait for `record_backlog`."""
        keys = keys[: len(self._rows) // _ROWS_PER_SLOT]
        rows, fingerprints = self._locate(keys[:_KEYS_PER_PAGE])
        self._rows[rows] = fingerprints | np.uint32(fate)
        if len(keys) > _KEYS_PER_PAGE:
            self._backlog.append((keys[_KEYS_PER_PAGE:], fate))

    def record_backlog(self) -> None:
        """Record the next page of the keys that are waiting, if there are any."""
        if self._backlog:
            self.record(*self._backlog.popleft())

    def find(self, keys: Keys) -> NDArray[np.uint32]:
        """Return each key's fate, or 0 if none is remembered."""
        rows, fingerprints = self._locate(keys)
        fates = self._rows[rows] ^ fingerprints
        return np.asarray(fates * (fates <= _FATE_MASK))

    def _locate(self, keys: Keys) -> tuple[NDArray[np.uint64], NDArray[np.uint32]]:
        hashes = hash_keys(keys)
        fingerprints = (hashes >> _HALF_WORD_BITS).astype(np.uint32) & ~_FATE_MASK
        return hashes % np.uint64(len(self._rows)), fingerprints
