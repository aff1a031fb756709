"""Picks the threads and the chunks for a copy between two of this worker's pools."""

import mmap
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial

from kvferry_worker.backends.disk.backend import DiskMover
from kvferry_worker.backends.plan import Plan, scratch
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.host import allocate
from kvferry_worker.memory.region import Span
from kvferry_worker.transfers.scheduler import Scheduler
from kvferry_worker.transfers.work import Finish, ThreadWork, Work, see_through

Windows = AsyncGenerator[tuple[Span, int], None]  # each with its length

_CHUNK_BYTES, _LEAST_CHUNK_BYTES = 4 << 20, 1 << 20
# So little is copied in less time than it takes to hand it to a thread.
_INLINE_BYTES = 64 << 10
# A GPU has the next chunk queued while one thread waits for it and the other prepares.
_GPU_CHUNK_BYTES, _GPU_CHUNK_BLOCKS, _GPU_THREADS = 32 << 20, 1 << 14, 2
_WINDOW_BYTES = 2 << 20


class Mover:
    def __init__(self, copier: Copier, threads: int) -> None:
        self._copier, self._threads = copier, threads
        self._disk = DiskMover(copier)
        self._scheduler = Scheduler(threads, "copy")
        self._gpu_schedulers: dict[tuple[int | None, int | None], Scheduler] = {}  # by direction

    def start(self, plan: Plan, finish: Finish) -> Work | None:
        """None if it has finished already."""
        source, target = plan.source, plan.target
        assert source and target  # noqa: PT018
        if plan.disk:
            return self._disk.start(plan, finish)
        step = partial(self._copier.copy, source.span, target.span)
        if (direction := (source.pool.gpu, target.pool.gpu)) != (None, None):
            if direction not in self._gpu_schedulers:
                self._gpu_schedulers[direction] = Scheduler(_GPU_THREADS, "gpu")
            size = source.pool.block_bytes
            blocks = min(max(_GPU_CHUNK_BYTES // size, 1), _GPU_CHUNK_BLOCKS)
            return ThreadWork(self._gpu_schedulers[direction], plan, step, blocks * size, finish)
        if plan.total_bytes > _INLINE_BYTES:
            share = -(-plan.total_bytes // (self._threads * mmap.PAGESIZE)) * mmap.PAGESIZE
            chunk_bytes = min(max(share, _LEAST_CHUNK_BYTES), _CHUNK_BYTES)
            return ThreadWork(self._scheduler, plan, step, chunk_bytes, finish)
        step(0, plan.total_bytes)
        finish(None, plan.total_bytes)
        return None

    async def windows(self, plan: Plan) -> Windows:
        """The blocks of a read or a write as ordinary memory. Those on a disk or a GPU come and
        go a few at a time."""
        end = plan.source or plan.target
        assert end is not None
        if plan.disk is None and end.pool.gpu is None:
            yield end.span, plan.total_bytes
            return
        size = end.pool.block_bytes
        count = min(max(_WINDOW_BYTES // size, 1), len(end.ids))
        buffer = scratch(self._copier, allocate(count * size), size, lasting=False)
        for first in range(0, len(end.ids), count):
            stored = end.part(first, count)
            window, length = buffer.part(0, len(stored.ids)), stored.bytes
            if plan.source:
                await self._run(replace(plan, source=stored, target=window, total_bytes=length))
            yield window.span, length
            if plan.target:
                await self._run(replace(plan, source=window, target=stored, total_bytes=length))

    async def _run(self, plan: Plan) -> None:
        await see_through(partial(self.start, plan))
