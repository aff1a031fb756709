"""Sorts the caches of a model's layers into layer groups, with the same result as vLLM 0.36.

All layer groups take their blocks from one pool, so a block is as large as the largest group
needs. To waste little of it, the layers of a common kind are spread over several groups. A *page*
is one layer's part of a block.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvferry.types.shards import Shard

FULL_ATTENTION = "full attention"
SLIDING_WINDOW = "sliding window"
RECURRENT_STATE = "recurrent state"


@dataclass(frozen=True)
class Page:
    """One rank's page of one layer's cache. `window_tokens` is 0 unless the window slides."""

    kind: str
    block_tokens: int
    size_bytes: int
    window_tokens: int = 0


@dataclass(frozen=True)
class LayerGroup:
    """Layers that share a block table. Their pages fill `used_bytes` of each of its blocks.

    As in vLLM, a further cache of a layer, such as its sparse index, counts among the `layers`.
    """

    kind: str
    layers: int
    block_tokens: int
    window_tokens: int
    used_bytes: int

    @property
    def state_blocks(self) -> int:
        """The number of blocks that a hit needs however long it is. Full attention has none."""
        return 1 if self.kind == RECURRENT_STATE else -(-self.window_tokens // self.block_tokens)


@dataclass(frozen=True)
class ModelCache:
    """One rank's cache of a whole model. `shape` and `dtype` are the text for its `Format`.

    A block is padded to a multiple of `alignment_bytes`. `shards` are rank 0's, and are empty if
    a block cannot be described by them. Each run of `replicas` ranks has the same bytes.
    """

    layers: int
    kv_heads: int
    head_size: int
    shape: str
    dtype: str
    groups: tuple[LayerGroup, ...]
    segments: int
    alignment_bytes: int = 1
    shards: tuple[Shard, ...] = ()
    replicas: int = 1


def round_up(value: int, multiple: int) -> int:
    """Return the least multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple


def group_by_layer(pages: Sequence[Page]) -> tuple[tuple[LayerGroup, ...], int]:
    """Return the groups and a block's segments, for an engine that keeps an array for each layer.

    Groups then take turns to use the same arrays, so the pages of all groups must be equal.
    """
    if len(_by_block_table(pages)) > 1:
        largest = max(page.size_bytes for page in pages)
        pages = [_grow(page, largest) for page in pages]
    tables = _by_block_table(pages)
    fewest, most = min(map(len, tables)), max(map(len, tables))
    # Kinds with nearly as many layers as each other are padded, and not split.
    width = most if most < 1.5 * fewest else fewest
    groups = tuple(group for table in tables for group in _split(table, -(-len(table) // width)))
    are_equal = len({page.size_bytes for page in pages}) == 1
    return groups, max(group.layers for group in groups) if are_equal else 1


def group_by_block(pages: Sequence[Page]) -> tuple[LayerGroup, ...]:
    """Return the groups for an engine that keeps each block in one piece, with unequal pages.

    Layers that can share a block table are split only if they are repeats of one set of pages. A
    group holds at least as many repeats as any kind with several sizes has, so those stay whole.
    """
    tables = _by_block_table(pages)
    counts = [list(Counter(page.size_bytes for page in table).values()) for table in tables]
    repeats = [count[0] if len(set(count)) == 1 else 0 for count in counts]
    least = max((n for n, count in zip(repeats, counts, strict=True) if len(count) > 1), default=0)
    widths = range(max(repeats), least - 1, -1) if least else [len(pages)]
    width = min(widths, key=lambda width: sum(-n % width for n in repeats))
    return tuple(
        group
        for table, n in zip(tables, repeats, strict=True)
        for group in _split(table, max(-(-n // width), 1))
    )


def _by_block_table(pages: Sequence[Page]) -> list[list[Page]]:
    """Return the lists of pages that can share a block table."""
    tables = defaultdict(list)
    for page in pages:
        tables[page.kind, page.block_tokens, page.window_tokens].append(page)
    return list(tables.values())


def _grow(page: Page, size_bytes: int) -> Page:
    """Return a larger page, which holds more tokens if they fill it exactly, or else is padded."""
    times, rest = divmod(size_bytes, page.size_bytes)
    if rest or page.kind == RECURRENT_STATE:
        times = 1
    return replace(page, block_tokens=page.block_tokens * times, size_bytes=size_bytes)


def _split(table: list[Page], count: int) -> list[LayerGroup]:
    """Deal the pages of each size out to `count` groups."""
    first, sizes = table[0], sorted(page.size_bytes for page in table)
    shares = (sizes[start::count] for start in range(count))
    return [
        LayerGroup(first.kind, len(share), first.block_tokens, first.window_tokens, sum(share))
        for share in shares
    ]
