"""One directory of keys for all the caches that share blocks: which of them has each key.

A lookup asks the directory first, and then only the caches that it names. So a miss costs the same
however many groups there are. The directory is a hint: a cache that it names may have the block
only half written, or for another model, and is always asked itself.

Each cache gets one bit, and a key's *holders* are an integer with the bits of the caches that have
it. With caches A, B and C as bits 1, 2 and 4, a system prompt that A and C have stored has the
holders 5, and a key that nobody has has the holders 0.
"""

from collections import deque

import numpy as np

from kvferry_leader.core.cache.eviction.keys import Hashes, Keys, hash_keys

# A dict pauses the leader while it grows, so the keys are spread over this many small ones.
_SHARDS = 1024
_KEYS_PURGED_PER_TICK = 1 << 14


class KeyDirectory:
    """Owns the holders of every key, by the key's 64-bit hash, and gives out the caches' bits."""

    def __init__(self) -> None:
        self._shards: list[dict[int, int]] = [{} for _ in range(_SHARDS)]
        self._bits_in_use = 0
        # These are the bits of closed caches, each with the hashes that it is still recorded for.
        self._to_purge: deque[tuple[int, Hashes]] = deque()

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    @property
    def is_purging(self) -> bool:
        return bool(self._to_purge)

    def new_bit(self) -> int:
        """Return the lowest bit that no cache has, as a power of two."""
        bit = ~self._bits_in_use & self._bits_in_use + 1
        self._bits_in_use |= bit
        return bit

    def holders(self, keys: Keys) -> list[int]:
        shards = self._shards
        return [shards[hash % _SHARDS].get(hash, 0) for hash in _hashes(keys).tolist()]

    def add(self, bit: int, keys: Keys) -> None:
        shards = self._shards
        for hash in _hashes(keys).tolist():
            shard = shards[hash % _SHARDS]
            if (holders := shard.setdefault(hash, bit)) is not bit:
                shard[hash] = holders | bit

    def remove(self, bit: int, keys: Keys) -> None:
        self._remove_hashes(bit, _hashes(keys))

    def retire(self, bit: int, keys: Keys) -> None:
        """Remove a closed cache's keys over the next ticks, and then give its bit out again."""
        self._to_purge.append((bit, _hashes(keys)))

    def tick(self) -> None:
        budget = _KEYS_PURGED_PER_TICK
        while self._to_purge and budget > 0:
            bit, hashes = self._to_purge.popleft()
            self._remove_hashes(bit, hashes[:budget])
            if len(hashes) > budget:
                self._to_purge.appendleft((bit, hashes[budget:]))
            else:
                self._bits_in_use &= ~bit
            budget -= len(hashes)

    def _remove_hashes(self, bit: int, hashes: Hashes) -> None:
        shards = self._shards
        for hash in hashes.tolist():
            shard = shards[hash % _SHARDS]
            # The hash is missing only if two of one cache's keys had the same one.
            if (holders := shard.pop(hash, bit)) != bit:
                shard[hash] = holders & ~bit


def _hashes(keys: Keys) -> Hashes:
    """Return hashes of 60 bits, which Python keeps in smaller objects than those of 64.

    The best-mixed bits are moved to the low end, which picks the shard.
    """
    return np.asarray(hash_keys(keys).byteswap() >> 4, np.uint64)
