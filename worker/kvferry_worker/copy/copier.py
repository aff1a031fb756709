"""One interface to all the copy kernels. Each gives the same bytes, at any alignment and length."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvferry.memory.layout import Layout
from kvferry.v1.types_pb2 import POOL_KIND_HOST
from kvferry.validation.ids import ID, Ids
from kvferry_worker.copy.cpu import strided
from kvferry_worker.copy.cuda.gpus import Gpus
from kvferry_worker.memory.buffer_pool import BufferPool
from kvferry_worker.memory.host import allocate
from kvferry_worker.memory.pools import MemoryPool, PoolBlocks
from kvferry_worker.memory.region import Region, Span
from kvferry_worker.memory.slices import Ranges

try:
    from kvferry_worker.copy.cpu import _native

    _NATIVE_KERNELS = _native.kernels()
except ImportError:
    _NATIVE_KERNELS = ()

# The CPU's copy routines that this installation can run, fastest first. --copy-path chooses one.
PATHS = (*_NATIVE_KERNELS, "numpy")
_SCRATCH_BYTES = 4 << 20
_BLOCK_ZERO = np.zeros(1, ID)


class Copier:
    """Copies between regions of host or GPU memory, on the calling thread. It is thread-safe."""

    def __init__(self, path: str = PATHS[0], gpus: Gpus | None = None) -> None:
        """`path` names the CPU copy routine, and is one of PATHS."""
        self.path = path
        self.gpus = gpus or Gpus()
        self.scratch_pool = BufferPool[PoolBlocks]()
        self._cpu_copy: Callable[..., None] = (
            strided.copy if path == "numpy" else partial(_native.copy, _NATIVE_KERNELS.index(path))
        )

    @cached_property
    def through_cpu_cache(self) -> "Copier":
        """A copier for the same regions that leaves what it writes in the CPU's cache.

        The default kernels bypass that cache, which is slower if the bytes are checksummed next.
        """
        if self.path == "numpy":
            return self
        copier = Copier("portable", self.gpus)
        copier.scratch_pool = self.scratch_pool
        return copier

    def region(self, buffers: Sequence[Any], layout: Layout, page_lockable: bool = False) -> Region:
        """Return a region that this copier can use. The arguments are those of `Region`."""
        region = Region(buffers, layout, page_lockable)
        if region.gpu is not None:
            return region
        if self.path == "numpy":
            region.cpu_handle = strided.StridedRegion(buffers, layout)
        else:
            segments = layout.table.tobytes()
            region.cpu_handle = _native.region(tuple(buffers), segments, layout.blocks)
        return region

    def staging_blocks(
        self, memory: NDArray[np.uint8], block_bytes: int, page_lockable: bool = True
    ) -> PoolBlocks:
        """Wrap a staging buffer as consecutive blocks, so that it can be one side of a copy.

        Pass `page_lockable=False` for a short-lived buffer, which is not worth page-locking.
        """
        blocks = len(memory) // block_bytes
        region = self.region([memory], Layout.split(blocks, block_bytes), page_lockable)
        pool = MemoryPool("staging", POOL_KIND_HOST, region)
        return PoolBlocks(pool, np.arange(blocks, dtype=ID))

    def slice(self, blocks: PoolBlocks, ranges: Ranges) -> PoolBlocks:
        """Return these ranges of some blocks in memory, as smaller blocks."""
        assert isinstance(blocks.pool, MemoryPool)
        return PoolBlocks(blocks.pool.slice(ranges, self.region), blocks.ids)

    def scratch_blocks(self, block_bytes: int) -> AbstractContextManager[PoolBlocks]:
        """Borrow a few blocks of host memory, at least one, for the length of a `with` block."""
        return self.scratch_pool.borrow(block_bytes, self._allocate_scratch)

    def copy(self, source: Span, target: Span, start: int, length: int) -> None:
        """Copy `length` bytes from offset `start` of `source` to the same offset of `target`.

        If either side is on a GPU, the range must consist of whole blocks.
        """
        (from_region, from_ids), (to_region, to_ids) = source, target
        if from_region.gpu is None and to_region.gpu is None:
            self._cpu_copy(
                from_region.cpu_handle, from_ids, start, to_region.cpu_handle, to_ids, start, length
            )
            return
        block_bytes = from_region.layout.block_bytes
        blocks = slice(start // block_bytes, (start + length) // block_bytes)
        spans = (from_region, from_ids[blocks]), (to_region, to_ids[blocks])
        if not self.gpus.try_copy(*spans):
            self._copy_through_staging(*spans)

    def gather(self, source: Span, start: int, buffer: Any) -> None:
        """Fill a flat buffer from offset `start` of `source`, which must be in host memory."""
        region, ids = source
        self._cpu_copy(region.cpu_handle, ids, start, *self._as_one_block(buffer), 0, len(buffer))

    def scatter(self, buffer: Any, target: Span, start: int) -> None:
        """Copy a flat buffer to offset `start` of `target`, which must be in host memory."""
        region, ids = target
        self._cpu_copy(*self._as_one_block(buffer), 0, region.cpu_handle, ids, start, len(buffer))

    def _copy_through_staging(self, source: Span, target: Span) -> None:
        """Copy whole blocks by way of page-locked memory, when no one GPU can reach both sides."""
        (from_region, from_ids), (to_region, to_ids) = source, target
        block_bytes = from_region.layout.block_bytes
        with self.scratch_blocks(block_bytes) as scratch:
            for first in range(0, len(from_ids), len(scratch.ids)):
                part = slice(first, first + len(scratch.ids))
                staged = scratch.part(0, len(from_ids[part]))
                self.copy((from_region, from_ids[part]), staged.span, 0, staged.total_bytes)
                self.copy(staged.span, (to_region, to_ids[part]), 0, staged.total_bytes)

    def _allocate_scratch(self, block_bytes: int) -> PoolBlocks:
        memory = allocate(max(_SCRATCH_BYTES // block_bytes, 1) * block_bytes)
        return self.staging_blocks(memory, block_bytes)

    def _as_one_block(self, buffer: Any) -> tuple[object, Ids]:
        return self.region([buffer], Layout.split(1, len(buffer))).cpu_handle, _BLOCK_ZERO
