"""Cuts pages of different sizes into blocks of one size, which is all that a cache can hold.

Most engines have one host pool, and then a page is a block. Otherwise each larger page is cut into
equal parts, and a part that is shorter than a block is padded. For DeepSeek V3.2, for example:

    host pool      bytes in a page    blocks for a page    padding in a block
    sparse index           515,328                    1                46,848
    latent KV            4,497,408                    8                     0

Part j of page i is block `i * blocks_per_page + j`, and has the j-th slice of each of the page's
segments. All of this decides the bytes of stored blocks, so any change makes them miss.
"""

import ctypes
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from kvferry import Unsupported, shared_array

# The leader has the same work for a block of any size, so smaller blocks cost more than padding.
_MIN_BLOCK_BYTES = 32 << 10
_ACCEPTABLE_PADDING = 1 / 8


class PageSegment(NamedTuple):
    """One contiguous piece of every page: for page i, `length` bytes at `address + i * stride`."""

    address: int
    stride: int
    length: int


class PageSize(NamedTuple):
    """The size of a pool's pages. Any number of parts that divides `max_parts` is possible."""

    bytes: int
    max_parts: int

    def part_sizes(self) -> list[int]:
        """Return the sizes of the equal parts that a page can be cut into."""
        small = [n for n in range(1, math.isqrt(self.max_parts) + 1) if self.max_parts % n == 0]
        return [self.bytes // count for n in small for count in (n, self.max_parts // n)]

    def largest_part(self, block_bytes: int) -> int:
        """Return the size of the largest part that fits in a block, or 0 if none does."""
        return max((size for size in self.part_sizes() if size <= block_bytes), default=0)


def page_size(segments: Sequence[PageSegment]) -> PageSize:
    """Return the size of a page with these segments, and how finely it can be cut."""
    # Parts lie at equal distances only if nothing lies between one page's segment and the next's.
    has_gaps = any(segment.stride != segment.length for segment in segments)
    lengths = [segment.length for segment in segments]
    return PageSize(sum(lengths), 1 if has_gaps else math.gcd(*lengths))


def choose_block_bytes(pages: Collection[PageSize], at_most: float = math.inf) -> int:
    """Return the largest size of a block that needs little padding, or else the one with least.

    `at_most` is ignored if the pages cannot be cut so small.
    """
    smallest = min(_MIN_BLOCK_BYTES, *(page.bytes for page in pages))
    smallest = max(smallest, *(page.bytes // page.max_parts for page in pages))
    sizes = sorted({size for page in pages for size in page.part_sizes() if size >= smallest})

    def padding(block_bytes: int) -> float:
        worst = max(1 - page.largest_part(block_bytes) / block_bytes for page in pages)
        return max(worst, _ACCEPTABLE_PADDING)

    return min(reversed([size for size in sizes if size <= at_most] or sizes[:1]), key=padding)


def as_blocks(
    segments: Sequence[PageSegment], page_count: int, block_bytes: int
) -> list[NDArray[np.uint8]]:
    """Return arrays with a row for each block: a view of each segment, and then any padding."""
    page = page_size(segments)
    if not (part_bytes := page.largest_part(block_bytes)):
        raise Unsupported(
            f"a host pool's pages of {page.bytes} bytes cannot be cut into this engine's blocks of"
            f" {block_bytes} bytes. Try another --hicache-mem-layout"
        )
    parts = page.bytes // part_bytes
    blocks = page_count * parts
    arrays = [
        as_strided(_byte_at(address), (blocks, length // parts), (stride // parts, 1))
        for address, stride, length in segments
    ]
    if part_bytes < block_bytes:
        arrays.append(shared_array((blocks, block_bytes - part_bytes)))
    return arrays


def _byte_at(address: int) -> NDArray[np.uint8]:
    return np.asarray((ctypes.c_uint8 * 1).from_address(address), np.uint8)
