"""Turns a chunk of blocks into buffers that a socket can send or fill.

A sender gathers each chunk into a staging buffer, and hashes and sends it while it is in cache. A
receiver reads large segments straight into its pool, and scatters small ones from a staging buffer.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from kvferry_worker.backends.peer.slices import StorageSlice
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory import host
from kvferry_worker.memory.pools import MemoryPool, PoolBlocks
from kvferry_worker.memory.storage import StoragePool

_CHUNK_BYTES = 2 << 20
# Each pull has a fixed cost in Python at both ends, which its chunks share.
MAX_CHUNKS_PER_PULL = 8
# Smaller segments cost more to list and to hash one by one than to copy.
_MIN_IN_PLACE_SEGMENT_BYTES = 256 << 10


def blocks_per_chunk(block_bytes: int) -> int:
    """Return the number of blocks in a full chunk. Both ends must agree on this."""
    return max(_CHUNK_BYTES // block_bytes, 1)


def split_into_chunks(blocks: PoolBlocks) -> list[PoolBlocks]:
    count = blocks_per_chunk(blocks.pool.block_bytes)
    return [blocks.part(first, count) for first in range(0, len(blocks.ids), count)]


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
    """Contiguous memory for one chunk, for one thread at a time."""

    def __init__(self, copier: Copier, block_bytes: int) -> None:
        self._copier = copier
        self.block_bytes = block_bytes
        self.memory = host.allocate(blocks_per_chunk(block_bytes) * block_bytes)
        self._blocks = copier.staging_blocks(self.memory, block_bytes)

    def view_for(self, blocks: PoolBlocks) -> memoryview:
        """Return as much of the buffer as these blocks take."""
        return self.memory.data[: blocks.total_bytes]

    def copy_from(self, source: PoolBlocks) -> memoryview:
        """Gather the blocks into the buffer, and return a view of them there."""
        staged = self._blocks.part(0, len(source.ids))
        if isinstance(source.pool, StoragePool | StorageSlice):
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
