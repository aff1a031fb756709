"""Decides how much of a prompt can be reused, given which of its blocks are cached.

A *layer group* is the layers of a model that share one kind of attention. Each has a block of its
own at every *position*, which counts blocks from the start of the prompt. To resume after k blocks,
full attention needs all k, a sliding window needs those that its window covers, and a recurrent
layer needs only the last. A hit is the largest k that suits every layer group at once.

For example, with 4 tokens in a block, a window of 9 tokens needs the last 2 blocks:

    position          0  1  2  3  4  5
    full attention    x  x  x  x  x  .      accepts 0, 1, 2, 3, 4 or 5 blocks
    window of 9       .  x  x  .  x  x      accepts 0, 3 or 6 blocks

The hit is 3 blocks. A missing block, shown as a dot, is a *hole*.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvferry.v1.cache_pb2 import ATTENTION_FULL, ATTENTION_RECURRENT, LayerGroup
from kvferry.validation.ids import Index

# Whether each block of a prompt is cached, indexed by [position, layer group].
Presence = NDArray[np.bool_]

_UNLIMITED_TOKENS = 1 << 48


class HitRules:
    """The blocks that each of a model's layer groups needs for a hit. It never changes."""

    def __init__(self, layer_groups: Sequence[LayerGroup], block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.layer_group_count = len(layer_groups)
        # Two caches can serve each other's blocks only if their signatures are equal.
        self.signature = block_tokens, [(g.attention, g.window_tokens) for g in layer_groups]
        self._lookback_tokens = np.array([_lookback_tokens(group) for group in layer_groups])
        self._is_full_attention = np.array([g.attention == ATTENTION_FULL for g in layer_groups])
        self.has_full_attention = bool(self._is_full_attention.any())

    def blocks_needed(self, partial_tokens: int = 0) -> Index:
        """Return, for each layer group, how many of a hit's last full blocks it needs at most.

        If the hit ends in a partial block, `partial_tokens` is that block's length. Those tokens
        cover part of the lookback, so fewer full blocks may be needed.
        """
        # Negating before and after the floor division rounds the quotient up.
        needed: Index = np.maximum(
            -((partial_tokens - self._lookback_tokens) // self.block_tokens), 0
        )
        return needed

    def accepts(self, present: Presence, partial_tokens: int = 0) -> NDArray[np.bool_]:
        """Return an array whose element k says whether every layer group accepts a hit of k blocks.

        k runs from 0 to `len(present)`. `partial_tokens` is as in `blocks_needed`.
        """
        lengths = np.arange(len(present) + 1)
        accepted = np.ones(len(lengths), bool)
        for layer_group, needed in enumerate(self.blocks_needed(partial_tokens)):
            # A length is acceptable if the last hole before it precedes the first needed block.
            after_last_hole = np.maximum.accumulate(lengths[1:] * ~present[:, layer_group])
            first_needed = np.maximum(lengths[1:] - needed, 0)
            accepted[1:] &= after_last_hole <= first_needed
        return accepted

    def can_continue_past(self, present: Presence) -> NDArray[np.bool_]:
        """Return, for each position, whether a hit could extend beyond it.

        Only a hole in a full-attention layer group rules out every longer hit.
        """
        return np.asarray(present[:, self._is_full_attention].all(axis=1))

    def longest_hit(self, present: Presence) -> int:
        """Return the largest number of full blocks that every layer group accepts."""
        return len(present) - int(self.accepts(present)[::-1].argmax())


def _lookback_tokens(layer_group: LayerGroup) -> int:
    """Return how many earlier tokens a layer group reads in order to compute the next one."""
    if layer_group.attention == ATTENTION_FULL:
        return _UNLIMITED_TOKENS
    if layer_group.attention == ATTENTION_RECURRENT:
        return 1
    return layer_group.window_tokens - 1  # The window includes the token being computed.
