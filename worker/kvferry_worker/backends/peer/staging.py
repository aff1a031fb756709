"""Turns a chunk of blocks into buffers that a socket can send or fill.

A sender gathers each chunk into a staging buffer, which `sendfile` sends with no further copy. A
receiver reads large segments straight into its pool, and scatters small ones from a staging buffer.
"""

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from xxhash import xxh3_64

from kvferry.memory.shared import memory_file
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.pools import MemoryPool, PoolBlocks
from kvferry_worker.memory.storage import StoragePool

_CHUNK_BYTES = 2 << 20
# Smaller segments cost more to list and to hash one by one than to copy.
_MIN_IN_PLACE_SEGMENT_BYTES = 256 << 10


def blocks_per_chunk(block_bytes: int) -> int:
    """Return the most blocks that one pull may ask for. Both ends must agree on this."""
    return max(_CHUNK_BYTES // block_bytes, 1)


def checksum(views: list[memoryview]) -> int:
    """Return the XXH3-64 hash of the views, joined in order."""
    digest = xxh3_64()
    for view in views:
        digest.update(view)
    return digest.intdigest()


def can_receive_in_place(blocks: PoolBlocks) -> bool:
    """Return whether the blocks are in host memory, in segments large enough to skip staging."""
    pool = blocks.pool
    if not isinstance(pool, MemoryPool) or pool.gpu is not None:
        return False
    region, _ = blocks.span
    return pool.block_bytes >= _MIN_IN_PLACE_SEGMENT_BYTES * len(region.layout.segments)


@contextmanager
def views_in_place(blocks: PoolBlocks) -> Iterator[list[memoryview]]:
    """Yield a view of every segment of the blocks, and release the views afterwards."""
    views = [view for block in blocks.ids.tolist() for view in blocks.span[0].segment_views(block)]
    try:
        yield views
    finally:
        for view in views:  # Otherwise a traceback could keep an engine's memory mapped.
            view.release()


class StagingBuffer:
    """Contiguous memory for one chunk, for one thread at a time.

    The memory is a mapping of the anonymous file `descriptor`, so that `sendfile` can send it.
    """

    def __init__(self, copier: Copier, block_bytes: int) -> None:
        self._copier = copier
        size = blocks_per_chunk(block_bytes) * block_bytes
        self.descriptor = memory_file("kvferry-staging", size)
        weakref.finalize(self, os.close, self.descriptor)
        self.memory = np.frombuffer(mmap.mmap(self.descriptor, size), np.uint8)
        self._blocks = copier.staging_blocks(self.memory, block_bytes)

    def view_for(self, blocks: PoolBlocks) -> memoryview:
        """Return as much of the buffer as these blocks take."""
        return self.memory.data[: blocks.total_bytes]

    def copy_from(self, source: PoolBlocks) -> memoryview:
        """Gather the blocks into the buffer, and return a view of them there."""
        staged = self._blocks.part(0, len(source.ids))
        if isinstance(source.pool, StoragePool):
            source.pool.read_blocks(source.ids, staged)
        else:
            self._copier.through_cpu_cache.copy(source.span, staged.span, 0, source.total_bytes)
        return self.view_for(source)

    def copy_to(self, target: PoolBlocks, stamp: int) -> None:
        """Scatter the start of the buffer into the blocks, as part of the write with this stamp."""
        staged = self._blocks.part(0, len(target.ids))
        if isinstance(target.pool, StoragePool):
            target.pool.write_blocks(staged, target.ids, stamp)
        else:
            self._copier.copy(staged.span, target.span, 0, target.total_bytes)
