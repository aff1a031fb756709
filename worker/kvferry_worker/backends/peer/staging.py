"""A run of blocks as buffers for a socket.

A sender gathers them into a stage, which the socket sends with no further copy. A receiver takes
large pieces straight into its pool, and scatters small ones from a stage.
"""

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from xxhash import xxh3_64

from kvferry.memory.shared import memory_file
from kvferry_worker.backends.disk.backend import DiskMover
from kvferry_worker.backends.plan import End, scratch
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.pools import MemoryPool

_CHUNK_BYTES = 2 << 20
# Smaller pieces cost more to list and to hash one by one than to copy.
_LEAST_IN_PLACE_BYTES = 256 << 10


def blocks_per_chunk(block_bytes: int) -> int:
    return max(_CHUNK_BYTES // block_bytes, 1)


def checksum(views: list[memoryview]) -> int:
    digest = xxh3_64()
    for view in views:
        digest.update(view)
    return digest.intdigest()


def lies_in_large_pieces(end: End) -> bool:
    if not isinstance(end.pool, MemoryPool) or end.pool.gpu is not None:
        return False
    return end.pool.block_bytes >= _LEAST_IN_PLACE_BYTES * len(end.span[0].layout.segments)


@contextmanager
def in_place(end: End) -> Iterator[list[memoryview]]:
    views = [view for block in end.ids.tolist() for view in end.span[0].pieces(block)]
    try:
        yield views
    finally:
        for view in views:  # or a traceback would keep an engine's memory mapped
            view.release()


class Stage:
    """Room for one chunk, for one thread at a time. It is also a `file`, for sendfile."""

    def __init__(self, copier: Copier, block_bytes: int) -> None:
        self._copier, self._mover = copier, DiskMover(copier)
        size = blocks_per_chunk(block_bytes) * block_bytes
        self.file = memory_file("kvferry-stage", size)
        weakref.finalize(self, os.close, self.file)
        self.memory = np.frombuffer(mmap.mmap(self.file, size), np.uint8)
        self._blocks = scratch(copier, self.memory, block_bytes)

    def view(self, end: End) -> memoryview:
        return self.memory.data[: end.bytes]

    def fill(self, source: End) -> memoryview:
        staged = self._blocks.part(0, len(source.ids))
        if isinstance(source.pool, MemoryPool):
            self._copier.caching.copy(source.span, staged.span, 0, source.bytes)
        else:
            self._mover.move(source, staged, 0)
        return self.view(source)

    def empty(self, target: End, stamp: int) -> None:
        staged = self._blocks.part(0, len(target.ids))
        if isinstance(target.pool, MemoryPool):
            self._copier.copy(staged.span, target.span, 0, target.bytes)
        else:
            self._mover.move(staged, target, stamp)
