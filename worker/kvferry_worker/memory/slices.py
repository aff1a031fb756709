"""Presents the same byte ranges of every block of a pool as a pool of smaller blocks.

Code that copies whole blocks can then copy a stripe, or some heads of some layers, unchanged.
"""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from kvferry.errors import InvalidLayout
from kvferry.memory.layout import Layout, Segment
from kvferry.v1 import worker_pb2


class StridedRange(NamedTuple):
    """Evenly spaced ranges of a block: range i is `length` bytes at `offset + i * stride`."""

    offset: int
    length: int
    rows: int = 1
    stride: int = 0


Ranges = tuple[StridedRange, ...]


def decode_ranges(messages: Iterable[worker_pb2.ByteRanges], block_bytes: int) -> Ranges:
    """Return the ranges that the messages describe. Raise if any is empty or leaves the block."""
    ranges = tuple(StridedRange(m.offset, m.length, m.count, m.stride) for m in messages)
    ends = (offset + (rows - 1) * stride + length for offset, length, rows, stride in ranges)
    if not ranges or max(ends) > block_bytes or not all(r.length and r.rows for r in ranges):
        raise InvalidLayout(f"a slice is empty, or lies outside a block of {block_bytes} bytes")
    return ranges


def size_of(ranges: Ranges) -> int:
    return sum(each.length * each.rows for each in ranges)


def slice_layout(layout: Layout, ranges: Ranges) -> Layout:
    """Return the layout in which a block is only these ranges of a block of `layout`, joined."""
    starts = [0, *accumulate(segment.length for segment in layout.segments)]
    pieces: list[Segment] = []
    for offset, length, rows, stride in ranges:
        for row in range(rows):
            position, end = offset + row * stride, offset + row * stride + length
            while position < end:
                index = bisect_right(starts, position) - 1
                segment, piece_end = layout.segments[index], min(end, starts[index + 1])
                piece_offset = segment.offset + position - starts[index]
                pieces.append(segment._replace(offset=piece_offset, length=piece_end - position))
                position = piece_end
    return Layout(layout.blocks, tuple(pieces))
