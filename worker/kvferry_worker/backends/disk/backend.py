"""Copies to and from a disk pool, a whole block at a time.

The disk reads and writes the worker's own memory in place where a block lies whole and aligned.
Any other goes through a slot of the thread's own, so an engine never gets a byte that has not
passed its checksum, and a disk that hangs has no hold on an engine's memory.
"""

import threading

from kvferry_worker.backends.disk.pool import DiskPool
from kvferry_worker.backends.plan import End, Plan, scratch
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory import host
from kvferry_worker.memory.region import Span
from kvferry_worker.transfers.work import Finish, Work, by_blocks

_CHUNK_BYTES = 256 << 10


class DiskMover:
    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        self._thread = threading.local()

    def start(self, plan: Plan, finish: Finish) -> Work:
        disk, source, target = plan.disk, plan.source, plan.target
        assert disk and source and target  # noqa: PT018

        def move(first: int, count: int) -> None:
            self.move(source.part(first, count), target.part(first, count), plan.stamp)

        return by_blocks(
            disk.scheduler, plan, move, max(_CHUNK_BYTES // disk.block_bytes, 1), finish
        )

    def move(self, source: End, target: End, stamp: int) -> None:
        """On this thread. One end at least is on disk."""
        disk = source.pool if isinstance(source.pool, DiskPool) else target.pool
        assert isinstance(disk, DiskPool)
        if slots := _in_place(source, disk):
            for slot, block in zip(slots, target.ids.tolist(), strict=True):
                disk.write(block, slot, stamp)
        elif slots := _in_place(target, disk):
            for slot, block in zip(slots, source.ids.tolist(), strict=True):
                disk.read(block, slot)
        else:
            for index in range(len(source.ids)):
                self._stage_block(source.part(index, 1), target.part(index, 1), disk, stamp)

    def _stage_block(self, source: End, target: End, disk: DiskPool, stamp: int) -> None:
        size, (slot, staging) = disk.block_bytes, self._staging(disk)
        if source.pool is disk:
            disk.read(int(source.ids[0]), slot)
        else:
            source.lend(lambda at: self._copier.caching.copy(at, staging, 0, size))
        if target.pool is disk:
            disk.write(int(target.ids[0]), slot, stamp)
        else:
            target.lend(lambda at: self._copier.copy(staging, at, 0, size))

    def _staging(self, disk: DiskPool) -> tuple[memoryview, Span]:
        if not hasattr(self._thread, "slot"):
            slot = host.allocate(disk.slot_bytes)
            self._thread.slot = slot.data
            self._thread.span = scratch(self._copier, slot, disk.block_bytes).part(0, 1).span
        return self._thread.slot, self._thread.span


def _in_place(end: End, disk: DiskPool) -> list[memoryview]:
    """Its blocks, if the disk can have them as they lie."""
    if end.pool is disk or end.pool.attached or end.pool.gpu is not None:
        return []
    region, ids = end.span
    whole = region.layout.segments[0].length == disk.slot_bytes
    return [region.pieces(block)[0] for block in ids.tolist()] if whole else []
