"""The interface of an eviction policy, which chooses among blocks of equal retention priority."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvferry.validation.ids import Index
from kvferry_leader.core.cache.eviction.keys import Keys

Levels = NDArray[np.uint8]  # A level for each block.
Ages = NDArray[np.int64]  # For each block, the ticks of `Policy.clock` since its last use.


class Policy:
    """The base class of eviction policies. Used as it is, it evicts the least recently used block.

    Whenever a block is used, the policy assigns it a *level*, a number from 0 to 255 whose meaning
    is up to the policy. Within a level, the least recently used block is evicted first. Between
    levels, the block with the lowest `score` is. LRU simply puts every block on one level. A
    policy never sees a slot, an insertion or an eviction, so one such as ARC does not fit here.

    A policy has a logical clock, which advances by one *tick* for each key that is looked up. So
    blocks age with traffic, and not while the cache is idle.

    A policy runs in the leader's core, so it may use no I/O, real time or randomness. It outlives
    a rebuild of the cache's index, and it can take over blocks that another policy gave levels to.
    """

    # This is the level of a block whose history is unknown, as after a restart.
    default_level = 0

    def __init__(self, blocks: int) -> None:
        """`blocks` is the cache's capacity, for a subclass that sizes its tables by it."""
        self.clock = 0
        # A subclass lists its large hash tables here. `Tree.arrays_to_prefault` explains why.
        self.arrays_to_prefault: list[NDArray[Any]] = []

    def on_lookup(self, keys: Keys) -> Levels:
        """Record that a prompt was looked up, whether or not it hit, and return its blocks' levels.

        An override must advance `clock` by the number of keys.
        """
        self.clock += len(keys)
        return self.levels(keys)

    def levels(self, keys: Keys, call_of_key: Index | None = None) -> Levels:
        """Return the levels of consecutive blocks of a prompt, without counting a lookup.

        It is called for every other use of blocks, such as a store or a refresh. For merged stores
        the keys come from several prompts, and `call_of_key` has the index of each key's call.
        """
        return np.zeros(len(keys), np.uint8)

    def score(self, level: int, ages: Ages) -> NDArray[np.float64]:
        """Return the value of keeping blocks of this level at these ages. The lowest is evicted.

        A score must not rise with age, because only the oldest blocks of each level are compared.
        `level` may be any from 0 to 255, since an earlier policy may have assigned it.
        """
        return -ages.astype(np.float64)
