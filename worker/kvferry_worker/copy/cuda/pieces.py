"""Computes the addresses that a GPU copy between two layouts reads and writes.

A piece is a part of a block that is contiguous in both layouts. For example, if the source keeps a
block of 12 bytes in segments of 4, 4 and 4, and the target in segments of 6 and 6, the pieces are
4, 2, 2 and 4 bytes long. This module only does arithmetic, and never touches the memory.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvferry.memory.layout import Layout
from kvferry.validation.ids import Ids

Numbers = NDArray[np.uint64]


class Pieces:
    """The pieces of one block, and the ids of the blocks to copy.

    `rows` has a row for each piece, laid out as `Piece` in copy_blocks.cu. `ids` has a source id
    and a target id for each block.

    Blocks whose ids are consecutive on both sides form a run. A piece is dense if its length equals
    its stride on both sides. A dense piece is contiguous across a whole run, so it takes one copy
    for the run rather than one for each block.
    """

    def __init__(
        self,
        source: tuple[Layout, Sequence[int]],
        target: tuple[Layout, Sequence[int]],
        source_ids: Ids,
        target_ids: Ids,
    ) -> None:
        """`source` and `target` each give a layout and the addresses of its buffers."""
        # Column 3 of a layout's table has the lengths of its segments.
        ends = np.union1d(source[0].table[:, 3].cumsum(), target[0].table[:, 3].cumsum())
        lengths = np.diff(ends, prepend=np.uint64(0))
        starts = ends - lengths
        columns = [*_locate(*source, starts), *_locate(*target, starts), lengths]
        self.rows: Numbers = np.stack(columns, axis=1)
        self.ids = np.stack([source_ids, target_ids], axis=1)
        self.total_bytes = int(ends[-1]) * len(self.ids)
        self._dense = (self.rows[:, 1] == lengths) & (self.rows[:, 3] == lengths)
        breaks = (self.ids[1:] != self.ids[:-1] + 1).any(axis=1)
        self._run_starts = np.flatnonzero(np.concatenate([[True], breaks]))

    def __len__(self) -> int:
        """Return the number of contiguous copies that `merged` lists."""
        dense = int(np.count_nonzero(self._dense))
        return dense * len(self._run_starts) + (len(self.rows) - dense) * len(self.ids)

    def merged(self) -> Numbers:
        """Return the contiguous copies as three rows: target addresses, source ones and lengths."""
        run_lengths = np.diff(self._run_starts, append=len(self.ids)).astype(np.uint64)
        runs = _expand(self.rows[self._dense], self.ids[self._run_starts], run_lengths)
        singles = _expand(self.rows[~self._dense], self.ids, np.ones(len(self.ids), np.uint64))
        return np.concatenate([runs, singles], axis=1)


def _locate(layout: Layout, addresses: Sequence[int], starts: Numbers) -> tuple[Numbers, Numbers]:
    """Return the address in block 0, and the stride, of each of these offsets within a block."""
    buffers, offsets, strides, lengths = layout.table.T
    ends = lengths.cumsum()
    segment = ends.searchsorted(starts, side="right")
    segment_addresses = np.array(addresses, np.uint64)[buffers] + offsets
    return segment_addresses[segment] + (starts - (ends - lengths)[segment]), strides[segment]


def _expand(rows: Numbers, ids: Ids, blocks: Numbers) -> Numbers:
    """List the copy of each piece for each pair of ids. `blocks` has the length of each run."""
    source, source_stride, target, target_stride, length = rows.T
    columns = (
        target + ids[:, 1:] * target_stride,
        source + ids[:, :1] * source_stride,
        blocks[:, None] * length,
    )
    return np.stack(columns).reshape(3, -1)
