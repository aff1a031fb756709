"""The copy kernel in numpy alone, for an installation that had no compiler."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvferry.memory.layout import Layout, Segment
from kvferry.validation.ids import Ids

Bytes = NDArray[np.uint8]


class StridedRegion:
    """A region as numpy arrays that are indexed by block, segment and byte.

    Each run of evenly spaced segments becomes one strided array. An engine's layers usually form a
    single run, so copying a block takes one numpy call.
    """

    def __init__(self, buffers: Sequence[Any], layout: Layout) -> None:
        self.contiguous = len(layout.segments) == 1
        self._block_bytes = layout.block_bytes
        self._arrays = [
            np.ndarray(
                (layout.blocks, len(run), run[0].length),
                np.uint8,
                # Unlike the bare buffer, this view keeps a mapping from being closed under it.
                np.frombuffer(buffers[run[0].buffer], np.uint8),
                run[0].offset,
                (run[0].stride, _spacing(run), 1),
            )
            for run in _even_runs(layout.segments)
        ]
        # The offset within a block at which each run starts.
        self._run_offsets = [0, *accumulate(array[0].size for array in self._arrays)]

    def pieces(self, ids: Ids, start: int, length: int) -> Iterator[tuple[int, Bytes]]:
        """Yield views that cover a range of the blocks' bytes, each with its offset in it."""
        done = 0
        while done < length:
            index, position = divmod(start + done, self._block_bytes)
            run = bisect_right(self._run_offsets, position) - 1
            rows = self._arrays[run][ids[index]]
            row, column = divmod(position - self._run_offsets[run], rows.shape[1])
            whole_rows = (length - done) // rows.shape[1]
            if column == 0 and whole_rows:
                piece = rows[row : row + whole_rows]
            else:
                piece = rows[row, column : column + length - done]
            yield done, piece
            done += piece.size


def copy(
    source: StridedRegion,
    source_ids: Ids,
    source_start: int,
    target: StridedRegion,
    target_ids: Ids,
    target_start: int,
    length: int,
) -> None:
    """Copy `length` bytes. The arguments are those of `_native.copy`, without the kernel."""
    if target.contiguous:
        for offset, outer in target.pieces(target_ids, target_start, length):
            flat = outer.reshape(-1)
            for at, piece in source.pieces(source_ids, source_start + offset, flat.size):
                flat[at : at + piece.size].reshape(piece.shape)[...] = piece
    else:
        for offset, outer in source.pieces(source_ids, source_start, length):
            flat = outer.reshape(-1)  # This makes a copy if the source is scattered too.
            for at, piece in target.pieces(target_ids, target_start + offset, flat.size):
                piece[...] = flat[at : at + piece.size].reshape(piece.shape)


def _spacing(run: list[Segment]) -> int:
    """Return the distance between a run's segments, or zero if it has only one."""
    return run[1].offset - run[0].offset if len(run) > 1 else 0


def _even_runs(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    """Split the segments into runs that differ only in their evenly spaced offsets."""
    run = [segments[0]]
    for segment in segments[1:]:
        spacing = _spacing(run) or segment.offset - run[-1].offset
        if segment == run[-1]._replace(offset=run[-1].offset + spacing):
            run.append(segment)
        else:
            yield run
            run = [segment]
    yield run
