"""One rank's part of a pool.

A block of an owned pool has a label only while it holds all of the write that the label names.
"""

import threading
from collections.abc import Callable, Iterator

import numpy as np

from kvferry.daemon.settings import format_size
from kvferry.errors import BlockEmpty, InvalidLayout, PoolDetached
from kvferry.types.block_metadata import BlockMetadataArray
from kvferry.types.state import kind_name
from kvferry.v1.types_pb2 import PoolKind
from kvferry.v1.worker_pb2 import LabelPage, PoolSpec
from kvferry.validation import limits
from kvferry.validation.ids import STAMP, Ids
from kvferry_worker.memory.region import Region

_LABELS_PER_PAGE = 1 << 14


class Pool:
    """What every kind of pool has: its size, and each block's label and note."""

    gpu: int | None = None

    def __init__(
        self,
        name: str,
        kind: PoolKind.ValueType,
        capacity: int,
        block_bytes: int,
        memory_id: int = 0,
    ) -> None:
        self.name = name
        self.kind_name = kind_name(kind)
        self.capacity = capacity
        self.block_bytes = block_bytes
        self.attached = bool(memory_id)
        self.spec = PoolSpec(name=name, kind=kind, capacity=capacity, memory_id=memory_id)
        self._labels = np.zeros(0 if self.attached else capacity, STAMP)
        self.notes = BlockMetadataArray(len(self._labels))

    @property
    def used(self) -> int:
        return int(np.count_nonzero(self._labels))

    def check_labels(self, ids: Ids, stamps: bytes) -> None:
        if not self.attached and self._labels.take(ids).tobytes() != stamps:
            raise BlockEmpty(f"a block of pool {self.name} does not hold what was written to it")

    def label(self, ids: Ids, stamp: int) -> None:
        """Zero clears."""
        if not self.attached:
            self._labels.put(ids, stamp)

    def forget(self, ids: Ids) -> None:
        self.label(ids, 0)

    def unlabelled(self, ids: Ids) -> Ids:
        return ids[:0] if self.attached else ids[self._labels.take(ids) == 0]

    def label_pages(self) -> Iterator[LabelPage]:
        for first in range(0, len(self._labels), _LABELS_PER_PAGE):
            page = slice(first, first + _LABELS_PER_PAGE)
            if self._labels[page].any():
                stamps, notes = self._labels[page].tobytes(), self.notes.encode(page)
                yield LabelPage(pool=self.name, first_id=first, stamps=stamps, notes=notes)


class MemoryPool(Pool):
    def __init__(
        self, name: str, kind: PoolKind.ValueType, region: Region, memory_id: int = 0
    ) -> None:
        super().__init__(name, kind, region.layout.blocks, region.layout.block_bytes, memory_id)
        self.region: Region | None = region  # until it is closed
        self.gpu = region.gpu
        self.spec.on_gpu = region.gpu is not None
        self._borrowers = 0
        self._returned = threading.Condition()

    def lend(self, use: Callable[[Region], None]) -> None:
        """Call `use` with the pool's memory, which stays mapped only until `use` returns."""
        with self._returned:
            if (region := self.region) is None:
                raise PoolDetached(f"pool {self.name} was detached")
            self._borrowers += 1
        try:
            use(region)
        finally:
            with self._returned:
                self._borrowers -= 1
                self._returned.notify_all()

    def close(self) -> None:
        """Wait for the threads that have borrowed the memory, and then unmap it.

        Every other copy on the pool must have stopped. Unmapping a large pool takes a while.
        """
        with self._returned:
            region, self.region = self.region, None
            self._returned.wait_for(lambda: not self._borrowers)
        if region is not None:
            region.close()


def count_blocks(name: str, size: int, bytes_each: int) -> int:
    """How many blocks an owned pool has."""
    if size < bytes_each:
        raise InvalidLayout(
            f"--{name}-size leaves {format_size(size)}, which is less than one block"
            f" of {format_size(bytes_each)}"
        )
    limits.BLOCKS_PER_POOL.check(size // bytes_each)
    return size // bytes_each
