"""Copies to and from a disk pool, a whole block at a time.

The disk reads and writes the worker's own memory in place where a block lies whole and aligned.
Any other goes through a slot of the thread's own, so an engine never gets a byte that has not
passed its checksum, and a disk that hangs has no hold on an engine's memory.
"""

import itertools
import threading
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial

import numpy as np

from kvferry.ids import ID
from kvferry.layout import Layout
from kvferry.v1.types_pb2 import POOL_KIND_HOST
from kvferry_worker import memory
from kvferry_worker.copying.copier import Copier, Span
from kvferry_worker.disk.pool import DiskPool
from kvferry_worker.plan import End, Plan
from kvferry_worker.pools import MemoryPool
from kvferry_worker.work import Finish, ThreadWork, Work, see_through

Windows = AsyncGenerator[tuple[Span, int], None]  # each with its length

_CHUNK_BYTES = 256 << 10
_WINDOW_BYTES = 2 << 20


class DiskMover:
    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        self._caching_copier = copier.caching()  # for bytes whose checksum comes next
        self._thread = threading.local()

    def start(self, plan: Plan, finish: Finish) -> Work:
        disk = plan.disk
        assert disk is not None
        chunk_bytes = max(_CHUNK_BYTES // disk.block_bytes, 1) * disk.block_bytes
        chunks_left = itertools.count(-(-plan.total_bytes // chunk_bytes) - 1, -1)

        def step(start: int, length: int) -> None:
            for index in range(start // disk.block_bytes, (start + length) // disk.block_bytes):
                self._move_block(plan, disk, index)
            if next(chunks_left) == 0 and plan.target and plan.target.pool is disk:
                disk.commit(plan.target.ids, plan.stamp)

        return ThreadWork(disk.scheduler, plan, step, chunk_bytes, finish)

    async def windows(self, plan: Plan) -> Windows:
        """The blocks of a read or a write as memory. Those on disk come and go a few at a time."""
        end, disk = plan.source or plan.target, plan.disk
        assert end is not None
        if disk is None:
            yield end.span, plan.total_bytes
            return
        count = min(max(_WINDOW_BYTES // disk.block_bytes, 1), len(end.ids))
        layout = Layout.split(count, disk.block_bytes)
        region = self._copier.region([np.empty(count * disk.block_bytes, np.uint8)], layout)
        buffer = MemoryPool("window", POOL_KIND_HOST, layout, region)
        for first in range(0, len(end.ids), count):
            stored = End(disk, end.ids[first : first + count])
            window = End(buffer, np.arange(len(stored.ids), dtype=ID))
            length = len(stored.ids) * disk.block_bytes
            if plan.source:
                await self._run(replace(plan, source=stored, target=window, total_bytes=length))
            yield window.span, length
            if plan.target:
                await self._run(replace(plan, source=window, target=stored, total_bytes=length))

    async def _run(self, plan: Plan) -> None:
        await see_through(partial(self.start, plan))

    def _move_block(self, plan: Plan, disk: DiskPool, index: int) -> None:
        source, target, size = plan.source, plan.target, disk.block_bytes
        assert source is not None
        assert target is not None
        in_place = _in_place(source, index, disk) or _in_place(target, index, disk)
        slot, staging = (in_place, None) if in_place else self._staging(disk)
        if source.pool is disk:
            disk.read(int(source.ids[index]), slot)
        elif staging:
            source.lend_block(index, lambda at: self._caching_copier.copy(at, staging, 0, size))
        if target.pool is disk:
            disk.write(int(target.ids[index]), slot, plan.stamp)
        elif staging:
            target.lend_block(index, lambda at: self._copier.copy(staging, at, 0, size))

    def _staging(self, disk: DiskPool) -> tuple[memoryview, Span]:
        if not hasattr(self._thread, "slot"):
            self._thread.slot = slot = memory.allocate(disk.slot_bytes).data
            self._thread.span = self._copier.flat(slot[: disk.block_bytes])
        return self._thread.slot, self._thread.span


def _in_place(end: End, index: int, disk: DiskPool) -> memoryview | None:
    pool, size = end.pool, disk.slot_bytes
    if isinstance(pool, MemoryPool) and pool.rows and pool.block_bytes == size:
        return pool.rows[int(end.ids[index]) * size :][:size]
    return None
