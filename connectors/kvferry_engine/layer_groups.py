"""Maps an engine's layer groups, whose blocks may differ in length, onto those of a cache.

A cache has one block length for all of its layer groups. That length is the least common multiple
of the engine's, and an engine's group with shorter blocks becomes several of the cache's, one for
each short block within a long one. Gemma 4, for example, has blocks of 16 and of 32 tokens:

    tokens                                0     16    32    48    64
    engine's group with 32 in a block     |     a     |     b     |
    engine's group with 16 in a block     |  c  |  d  |  e  |  f  |

    position in the cache                 0  1
    cache's layer group 0                 a  b
    cache's layer group 1                 c  e
    cache's layer group 2                 d  f

A hit always ends where a long block ends. A short block that lies outside its layers' sliding
window at every such point is never needed, so it gets no layer group.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from kvferry import FullAttention, RecurrentState, SlidingWindow

Block = TypeVar("Block")
Kind = FullAttention | SlidingWindow | RecurrentState


@dataclass(frozen=True)
class EngineGroup:
    """One of an engine's layer groups. `index` is the place of its block table in the engine."""

    index: int
    kind: Kind
    block_tokens: int


@dataclass(frozen=True)
class CacheGroup:
    """One of the cache's layer groups, which holds every `step`th block of an engine's group."""

    kind: Kind
    engine_index: int
    offset: int
    step: int
    # Whether it holds the end of a window that is no longer than one of the cache's blocks. As with
    # a recurrent state, only a hit that ends at exactly that position has any use for it.
    is_short_window: bool = False

    def select(self, tables: Sequence[Sequence[Block]], first: int, end: int) -> Sequence[Block]:
        """Return its blocks at the cache's positions `first` to `end`, from an engine's tables."""
        start = first * self.step + self.offset
        return tables[self.engine_index][start : end * self.step : self.step]


def common_block_tokens(groups: Sequence[EngineGroup]) -> int:
    """Return the number of tokens in a block of the cache that serves these groups."""
    return math.lcm(*(group.block_tokens for group in groups))


def cache_groups(groups: Sequence[EngineGroup]) -> list[CacheGroup]:
    """Return the cache's layer groups for an engine that has these."""
    block_tokens = common_block_tokens(groups)
    result = []
    for group in groups:
        step = block_tokens // group.block_tokens
        kind = group.kind
        is_short = step > 1 and isinstance(kind, SlidingWindow) and kind.tokens - 1 <= block_tokens
        for offset in range(step):
            tokens_after = block_tokens - (offset + 1) * group.block_tokens
            if needed_as := _kind_of_short_block(kind, tokens_after):
                result.append(CacheGroup(needed_as, group.index, offset, step, is_short))
    return result


def _kind_of_short_block(kind: Kind, tokens_after: int) -> Kind | None:
    """Return the rule for a block that ends `tokens_after` before the end of the cache's block.

    Return None if no hit ever needs that block.
    """
    if not tokens_after or isinstance(kind, FullAttention):
        return kind
    if isinstance(kind, SlidingWindow) and kind.tokens - 1 > tokens_after:
        return SlidingWindow(kind.tokens - tokens_after)
    return None
