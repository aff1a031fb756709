"""Where a block's bytes lie. One form covers contiguous, per-layer, per-head and padded caches.

A layout that passes `check` stays inside its buffers, and no two of its pieces share a byte.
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
    """Block i's piece is `length` bytes at `offset + i * stride` of a buffer."""

    buffer: int
    offset: int
    stride: int
    length: int

    def end(self, blocks: int) -> int:
        return self.offset + (blocks - 1) * self.stride + self.length


@dataclass(frozen=True)
class Layout:
    """A block is its segments, joined in order."""

    blocks: int
    segments: tuple[Segment, ...]

    @classmethod
    def split(cls, blocks: int, block_bytes: int, segments: int = 1) -> Self:
        """Blocks in one buffer as engines keep them: an array for each segment, back to back."""
        length, rest = divmod(block_bytes, segments)
        if rest:
            raise InvalidLayout(f"{block_bytes} bytes do not split into {segments} equal segments")
        arrays = (Segment(0, index * blocks * length, length, length) for index in range(segments))
        return cls(blocks, tuple(arrays))

    @cached_property
    def block_bytes(self) -> int:
        return sum(segment.length for segment in self.segments)

    @cached_property
    def table(self) -> NDArray[np.uint64]:
        """The segments as rows."""
        return np.array(self.segments, np.uint64)

    def check(self, buffer_sizes: Sequence[int]) -> None:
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
        for segments in self._interleaved():
            if not _apart_in_every_stride(segments) and self._pieces_overlap(segments):
                first = segments[0]
                raise InvalidLayout(
                    f"blocks overlap in buffer {first.buffer}, at or after byte {first.offset}"
                )

    def _interleaved(self) -> Iterator[list[Segment]]:
        """The segments, in runs whose spans cross. Different runs cannot share a byte."""
        run: list[Segment] = []
        reach = (-1, 0)
        for segment in sorted(self.segments):
            if run and (segment.buffer, segment.offset) >= reach:
                yield run
                run = []
            run.append(segment)
            reach = max(reach, (segment.buffer, segment.end(self.blocks)))
        yield run

    def _pieces_overlap(self, segments: list[Segment]) -> bool:
        if self.blocks > 1 and any(s.length > s.stride for s in segments):
            return True
        # The first two blocks show most mistakes, however many there are.
        for blocks in (min(self.blocks, 2), self.blocks):
            limits.INTERLEAVED_PIECES.check(blocks * len(segments))
            _, offsets, strides, lengths = np.array(segments, np.int64).T
            starts = offsets + np.arange(blocks)[:, None] * strides
            if (np.sort(starts + lengths, None)[:-1] > np.sort(starts, None)[1:]).any():
                return True
        return False


def _apart_in_every_stride(segments: list[Segment]) -> bool:
    """The usual case, which needs no look at each block: one stride, with a slot for each."""
    stride = segments[0].stride
    if stride == 0 or any(segment.stride != stride for segment in segments):
        return False
    slots = sorted((segment.offset % stride, segment.length) for segment in segments)
    slots.append((slots[0][0] + stride, 0))
    return all(start + length <= following for (start, length), (following, _) in pairwise(slots))
