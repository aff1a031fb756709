"""How much of a prompt can be reused, given which of its blocks are there."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvferry.v1.cache_pb2 import ATTENTION_FULL, ATTENTION_RECURRENT, LayerGroup
from kvferry.validation.ids import Index

Presence = NDArray[np.bool_]  # by position and layer group


class Rules:
    """Each layer group looks back over so many tokens: all, its window's, or the last one."""

    def __init__(self, layer_groups: Sequence[LayerGroup], block_tokens: int) -> None:
        reach = {ATTENTION_FULL: 1 << 48, ATTENTION_RECURRENT: 1}
        self._reach = np.array([reach.get(g.attention, g.window_tokens - 1) for g in layer_groups])
        self.block_tokens = block_tokens
        self.groups = len(self._reach)
        self._is_full = np.array([g.attention == ATTENTION_FULL for g in layer_groups])
        self.signature = block_tokens, [(g.attention, g.window_tokens) for g in layer_groups]

    def needed(self, tail_tokens: int = 0) -> Index:
        """For each layer group, the most full blocks that must come before a tail or the end."""
        needed: Index = np.maximum(-((tail_tokens - self._reach) // self.block_tokens), 0)
        return needed

    def accepts(self, present: Presence, tail_tokens: int = 0) -> NDArray[np.bool_]:
        """For each count of blocks from zero up, whether all layer groups accept it at once."""
        counts = np.arange(len(present) + 1)
        accepted = np.ones(len(counts), bool)
        for group, needed in enumerate(self.needed(tail_tokens)):
            after_last_hole = np.maximum.accumulate(counts[1:] * ~present[:, group])
            accepted[1:] &= after_last_hole <= np.maximum(counts[1:] - needed, 0)
        return accepted

    def continues(self, present: Presence) -> NDArray[np.bool_]:
        """For each position, whether a hit can go past it: full attention needs its blocks."""
        return np.asarray(present[:, self._is_full].all(axis=1))

    def longest(self, present: Presence) -> int:
        return len(present) - int(self.accepts(present)[::-1].argmax())
