"""Which addresses a copy between two layouts touches. Nothing here touches them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvferry.memory.layout import Layout
from kvferry.validation.ids import Ids

Numbers = NDArray[np.uint64]


class Pieces:
    """A block, cut wherever a segment of either layout ends, and the blocks to be copied.

    `rows` are as `Piece` in copy_blocks.cu. Blocks that are neighbours at both ends form a run, and
    a piece that fills its stride at both ends is copied for a whole run at once.
    """

    def __init__(
        self,
        source: tuple[Layout, Sequence[int]],
        target: tuple[Layout, Sequence[int]],
        source_ids: Ids,
        target_ids: Ids,
    ) -> None:
        """Each layout comes with the addresses of its buffers."""
        ends = np.union1d(source[0].table[:, 3].cumsum(), target[0].table[:, 3].cumsum())
        lengths = np.diff(ends, prepend=np.uint64(0))
        places = (*_locate(*source, ends - lengths), *_locate(*target, ends - lengths))
        self.rows: Numbers = np.stack([*places, lengths], axis=1)
        self.ids = np.stack([source_ids, target_ids], axis=1)
        self.bytes = int(ends[-1]) * len(self.ids)
        self._dense = (self.rows[:, 1] == lengths) & (self.rows[:, 3] == lengths)
        breaks = (self.ids[1:] != self.ids[:-1] + 1).any(axis=1)
        self._run_starts = np.flatnonzero(np.concatenate([[True], breaks]))

    def __len__(self) -> int:
        """Once merged."""
        dense = int(np.count_nonzero(self._dense))
        return dense * len(self._run_starts) + (len(self.rows) - dense) * len(self.ids)

    def merged(self) -> Numbers:
        """Three arrays: targets, sources and lengths."""
        run_lengths = np.diff(self._run_starts, append=len(self.ids)).astype(np.uint64)
        runs = _spread(self.rows[self._dense], self.ids[self._run_starts], run_lengths)
        singles = _spread(self.rows[~self._dense], self.ids, np.ones(len(self.ids), np.uint64))
        return np.concatenate([runs, singles], axis=1)


def _locate(layout: Layout, addresses: Sequence[int], starts: Numbers) -> tuple[Numbers, Numbers]:
    """Where these bytes of block 0 lie, and how far on those of the next block."""
    buffers, offsets, strides, lengths = layout.table.T
    ends = lengths.cumsum()
    at = ends.searchsorted(starts, side="right")
    firsts = np.array(addresses, np.uint64)[buffers] + offsets
    return firsts[at] + (starts - (ends - lengths)[at]), strides[at]


def _spread(rows: Numbers, ids: Ids, blocks: Numbers) -> Numbers:
    source, source_stride, target, target_stride, length = rows.T
    columns = (
        target + ids[:, 1:] * target_stride,
        source + ids[:, :1] * source_stride,
        blocks[:, None] * length,
    )
    return np.stack(columns).reshape(3, -1)
