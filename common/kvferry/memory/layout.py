"""Describes where the bytes of a pool's blocks lie in memory.

A layout is a list of strided segments, and each block has one piece in each segment. That one form
covers contiguous, per-layer, per-head and padded KV caches. For example, a buffer that holds the
keys of three blocks and then their values, 100 bytes each, has two segments:

    bytes    0    100  200  300  400  500
    piece    K0   K1   K2   V0   V1   V2

    Segment(buffer=0, offset=0, stride=100, length=100)
    Segment(buffer=0, offset=300, stride=100, length=100)

Block 1 is K1 followed by V1.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import InvalidLayout
from kvferry.validation import limits


class Segment(NamedTuple):
    """One piece of every block: for block i, `length` bytes at `offset + i * stride`.

    `buffer` is an index into the pool's list of shared-memory files or CUDA allocations.
    """

    buffer: int
    offset: int
    stride: int
    length: int

    def end(self, blocks: int) -> int:
        """Return the offset just past the last piece, in a pool of `blocks` blocks."""
        return self.offset + (blocks - 1) * self.stride + self.length


@dataclass(frozen=True)
class Layout:
    """The layout of a pool of `blocks` blocks. A block is its pieces, joined in segment order.

    A layout that passes `check` stays inside its buffers, and no two of its pieces share a byte.
    """

    blocks: int
    segments: tuple[Segment, ...]

    @classmethod
    def split(cls, blocks: int, block_bytes: int, segments: int = 1) -> Self:
        """Return the layout that engines commonly use: one array per segment, in one buffer."""
        length, rest = divmod(block_bytes, segments)
        if rest:
            raise InvalidLayout(f"{block_bytes} bytes do not split into {segments} equal segments")
        arrays = (Segment(0, index * blocks * length, length, length) for index in range(segments))
        return cls(blocks, tuple(arrays))

    @cached_property
    def block_bytes(self) -> int:
        """The size of one block."""
        return sum(segment.length for segment in self.segments)

    @cached_property
    def table(self) -> NDArray[np.uint64]:
        """The segments as an array, with one row of (buffer, offset, stride, length) each."""
        return np.array(self.segments, np.uint64)

    def check(self, buffer_sizes: Sequence[int]) -> None:
        """Raise InvalidLayout if any piece lies outside its buffer or overlaps another."""
        limits.BLOCKS_PER_POOL.check(self.blocks)
        limits.SEGMENTS_PER_BLOCK.check(len(self.segments))
        if self.blocks < 1 or not self.segments:
            raise InvalidLayout("a layout needs at least one block and one segment")
        for index, segment in enumerate(self.segments):
            if min(segment) < 0 or segment.length == 0 or segment.buffer >= len(buffer_sizes):
                raise InvalidLayout(
                    f"segment {index} is empty, negative or in no buffer: {segment}"
                )
            end, size = segment.end(self.blocks), buffer_sizes[segment.buffer]
            if max(end, segment.stride) > size:
                raise InvalidLayout(
                    f"segment {index} reaches outside its buffer of {size} bytes: {segment}"
                )
        for segments in self._interleaved_runs():
            if not _disjoint_within_one_stride(segments) and self._pieces_overlap(segments):
                first = segments[0]
                raise InvalidLayout(
                    f"blocks overlap in buffer {first.buffer}, at or after byte {first.offset}"
                )

    def _interleaved_runs(self) -> Iterator[list[Segment]]:
        """Yield runs of segments whose address ranges intersect. Runs cannot overlap each other."""
        run: list[Segment] = []
        run_end = (-1, 0)  # The buffer and the offset at which the current run ends.
        for segment in sorted(self.segments):
            if run and (segment.buffer, segment.offset) >= run_end:
                yield run
                run = []
            run.append(segment)
            run_end = max(run_end, (segment.buffer, segment.end(self.blocks)))
        yield run

    def _pieces_overlap(self, segments: list[Segment]) -> bool:
        """Return whether any two pieces overlap, by listing and sorting all of them."""
        if self.blocks > 1 and any(s.length > s.stride for s in segments):
            return True
        # Two blocks are tried first, which finds most overlaps even in a pool too large to list.
        for blocks in (min(self.blocks, 2), self.blocks):
            limits.INTERLEAVED_PIECES.check(blocks * len(segments))
            _, offsets, strides, lengths = np.array(segments, np.int64).T
            starts = offsets + np.arange(blocks)[:, None] * strides
            if (np.sort(starts + lengths, None)[:-1] > np.sort(starts, None)[1:]).any():
                return True
        return False


def _disjoint_within_one_stride(segments: list[Segment]) -> bool:
    """Return whether all segments have the same stride, and occupy disjoint ranges within it.

    That is the usual case, and it rules out an overlap without listing every block's pieces.
    """
    stride = segments[0].stride
    if stride == 0 or any(segment.stride != stride for segment in segments):
        return False
    slots = sorted((segment.offset % stride, segment.length) for segment in segments)
    slots.append((slots[0][0] + stride, 0))
    return all(start + length <= following for (start, length), (following, _) in pairwise(slots))
