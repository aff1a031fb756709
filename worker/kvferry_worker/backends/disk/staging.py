"""Gives the disk aligned memory to read into and write from.

The disk uses the worker's own host memory in place, if a block is contiguous and aligned there.
Every other block passes through a staging buffer. So an engine never gets a byte that has not
passed its checksum, and a hung disk never keeps an engine's memory mapped.
"""

import threading

import numpy as np

from kvferry_worker.backends.disk.file import ALIGNMENT
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory import host
from kvferry_worker.memory.pools import MemoryPool, PoolBlocks
from kvferry_worker.memory.region import Span


def views_in_place(blocks: PoolBlocks, slot_bytes: int) -> list[memoryview]:
    """Return a view of each block if the disk can use them in place, and else an empty list."""
    pool = blocks.pool
    if not isinstance(pool, MemoryPool) or pool.attached or pool.gpu is not None:
        return []
    region, ids = blocks.span
    first, *others = region.layout.segments
    if others or first.length != slot_bytes:
        return []
    address = np.frombuffer(region.buffers[first.buffer], np.uint8).ctypes.data + first.offset
    if address % ALIGNMENT or first.stride % ALIGNMENT:
        return []
    return [region.segment_views(block)[0] for block in ids.tolist()]


class StagingBuffers:
    """One aligned buffer for each thread, the size of a slot. Each is allocated on first use."""

    def __init__(self, copier: Copier, block_bytes: int, slot_bytes: int) -> None:
        self._copier = copier
        self._block_bytes = block_bytes
        self._slot_bytes = slot_bytes
        self._thread_local = threading.local()

    def view(self) -> memoryview:
        """Return the calling thread's buffer."""
        return self._buffer()[0]

    def copy_from(self, block: PoolBlocks) -> None:
        """Copy one block from memory into the calling thread's buffer."""
        staged, copier = self._buffer()[1], self._copier.through_cpu_cache
        block.with_span(lambda source: copier.copy(source, staged, 0, self._block_bytes))

    def copy_to(self, block: PoolBlocks) -> None:
        """Copy the calling thread's buffer into one block of memory."""
        staged = self._buffer()[1]
        block.with_span(lambda target: self._copier.copy(staged, target, 0, self._block_bytes))

    def _buffer(self) -> tuple[memoryview, Span]:
        local = self._thread_local
        if not hasattr(local, "span"):
            memory = host.allocate(self._slot_bytes)
            local.view = memory.data
            local.span = self._copier.staging_blocks(memory, self._block_bytes).part(0, 1).span
        return local.view, local.span
