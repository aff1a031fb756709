"""Chooses the threads and the chunk size for a copy between two pools in host or GPU memory."""

import mmap
from functools import partial

from kvferry_worker.backends.interface import Backend, ChunkedPlan, CopySpec
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.pools import MemoryPool
from kvferry_worker.settings import WorkerSettings
from kvferry_worker.threads.scheduler import Scheduler

# A copy up to this size runs on the event loop, which is quicker than handing it to a thread.
_MAX_INLINE_BYTES = 64 << 10
_MIN_CHUNK_BYTES = 1 << 20
_MAX_CHUNK_BYTES = 4 << 20

_GPU_CHUNK_BYTES = 32 << 20
_MAX_GPU_CHUNK_BLOCKS = 1 << 14
# Two threads keep a GPU busy: one waits for its chunk while the other queues the next.
_GPU_THREADS = 2

# The GPU of the source and the GPU of the target. None stands for host memory.
_Direction = tuple[int | None, int | None]


class LocalBackend(Backend):
    """Copies between memory pools.

    It owns the CPU's copy threads. Each direction that involves a GPU has threads of its own, so
    that host-to-GPU copies do not queue behind GPU-to-host copies.
    """

    def __init__(self, settings: WorkerSettings, copier: Copier) -> None:
        super().__init__(settings, copier)
        self._cpu_threads = settings.copy_threads
        self._cpu_scheduler = Scheduler(self._cpu_threads, "copy")
        self._gpu_schedulers: dict[_Direction, Scheduler] = {}

    def accepts(self, copy: CopySpec) -> bool:
        source, target = copy.source, copy.target
        if source is None or target is None:
            return False
        return isinstance(source.pool, MemoryPool) and isinstance(target.pool, MemoryPool)

    def plan(self, copy: CopySpec) -> ChunkedPlan:
        source, target = copy.source, copy.target
        assert source is not None
        assert target is not None
        run_chunk = partial(self._copier.copy, source.span, target.span)
        direction = source.pool.gpu, target.pool.gpu
        if direction != (None, None):
            block_bytes = source.pool.block_bytes
            blocks = min(max(_GPU_CHUNK_BYTES // block_bytes, 1), _MAX_GPU_CHUNK_BLOCKS)
            return ChunkedPlan(run_chunk, blocks * block_bytes, self._gpu_scheduler(direction))
        if copy.total_bytes <= _MAX_INLINE_BYTES:
            return ChunkedPlan(run_chunk, copy.total_bytes, None)
        # Each thread gets an equal share in whole pages, within the bounds on a chunk.
        pages_per_thread = -(-copy.total_bytes // (self._cpu_threads * mmap.PAGESIZE))
        chunk_bytes = min(max(pages_per_thread * mmap.PAGESIZE, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES)
        return ChunkedPlan(run_chunk, chunk_bytes, self._cpu_scheduler)

    def _gpu_scheduler(self, direction: _Direction) -> Scheduler:
        if direction not in self._gpu_schedulers:
            self._gpu_schedulers[direction] = Scheduler(_GPU_THREADS, "gpu")
        return self._gpu_schedulers[direction]
