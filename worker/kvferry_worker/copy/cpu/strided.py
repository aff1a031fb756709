"""Copying with numpy alone, for an installation that had no compiler."""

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
    """Evenly spaced segments form one array of block, segment and byte: one numpy call a block."""

    def __init__(self, buffers: Sequence[Any], layout: Layout) -> None:
        self.contiguous = len(layout.segments) == 1
        self._block_bytes = layout.block_bytes
        self._arrays = [
            np.ndarray(
                (layout.blocks, len(run), run[0].length),
                np.uint8,
                np.frombuffer(buffers[run[0].buffer], np.uint8),  # which keeps it from closing
                run[0].offset,
                (run[0].stride, _spacing(run), 1),
            )
            for run in _even_runs(layout.segments)
        ]
        self._positions = [0, *accumulate(array[0].size for array in self._arrays)]

    def pieces(self, ids: Ids, start: int, length: int) -> Iterator[tuple[int, Bytes]]:
        """Views that cover a range of the blocks' bytes, each with its offset in the range."""
        done = 0
        while done < length:
            index, position = divmod(start + done, self._block_bytes)
            run = bisect_right(self._positions, position) - 1
            rows = self._arrays[run][ids[index]]
            row, column = divmod(position - self._positions[run], rows.shape[1])
            if column == 0 and (whole_rows := (length - done) // rows.shape[1]):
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
    if target.contiguous:
        for offset, outer in target.pieces(target_ids, target_start, length):
            flat = outer.reshape(-1)
            for at, piece in source.pieces(source_ids, source_start + offset, flat.size):
                flat[at : at + piece.size].reshape(piece.shape)[...] = piece
    else:
        for offset, outer in source.pieces(source_ids, source_start, length):
            flat = outer.reshape(-1)  # a copy, if the source is scattered too
            for at, piece in target.pieces(target_ids, target_start + offset, flat.size):
                piece[...] = flat[at : at + piece.size].reshape(piece.shape)


def _spacing(run: list[Segment]) -> int:
    return run[1].offset - run[0].offset if len(run) > 1 else 0


def _even_runs(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    run = [segments[0]]
    for segment in segments[1:]:
        spacing = _spacing(run) or segment.offset - run[-1].offset
        if segment == run[-1]._replace(offset=run[-1].offset + spacing):
            run.append(segment)
        else:
            yield run
            run = [segment]
    yield run
