"""One rank's part of a pool, and the labels of its blocks.

A label is a block's stamp (the number of the write that filled it, or zero) and its metadata. A
block has a stamp only while it holds the whole of that write. An attached pool has no labels,
because its engine writes to it without telling the worker.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from kvferry.daemon.settings import format_size
from kvferry.errors import BlockEmpty, InvalidLayout, LimitExceeded, PoolDetached, clone_error
from kvferry.types.block_metadata import BlockMetadataArray
from kvferry.types.state import kind_name
from kvferry.v1.types_pb2 import PoolKind
from kvferry.v1.worker_pb2 import LabelPage, PoolSpec
from kvferry.validation import limits
from kvferry.validation.ids import STAMP, Ids
from kvferry_worker.memory.region import MakeRegion, Region, Span
from kvferry_worker.memory.slices import Ranges, StridedRange, slice_layout

_LABELS_PER_PAGE = 1 << 14


class Pool:
    """What every kind of pool has: a name, a size, and a label for each block."""

    gpu: int | None = None  # The ordinal of the GPU whose memory holds the blocks, if any.
    # If the pool holds only this rank's stripe of each block, these are that stripe's bytes.
    stripe: range | None = None

    def __init__(
        self,
        name: str,
        kind: PoolKind.ValueType,
        capacity: int,
        block_bytes: int,
        memory_id: int = 0,
    ) -> None:
        """`memory_id` identifies an engine's memory, and is zero for a pool of the worker's own."""
        self.name = name
        self.kind_name = kind_name(kind)
        self.capacity = capacity
        self.block_bytes = block_bytes
        self.attached = bool(memory_id)
        self.spec = PoolSpec(name=name, kind=kind, capacity=capacity, memory_id=memory_id)
        self._stamps = np.zeros(0 if self.attached else capacity, STAMP)
        self.block_metadata = BlockMetadataArray(len(self._stamps))

    @property
    def used(self) -> int:
        """The number of blocks that have a stamp."""
        return int(np.count_nonzero(self._stamps))

    def check_stamps(self, ids: Ids, expected: bytes) -> None:
        """Raise BlockEmpty unless each block has the stamp that the leader expects."""
        if not self.attached and self._stamps.take(ids).tobytes() != expected:
            raise BlockEmpty(
                f"a source block of pool {self.name} is empty or has been overwritten: it lacks the"
                " stamp that the leader expects"
            )

    def set_stamps(self, ids: Ids, stamp: int) -> None:
        """Record that these blocks hold the write with this stamp. Zero marks them as empty."""
        if not self.attached:
            self._stamps.put(ids, stamp)

    def clear_stamps(self, ids: Ids) -> None:
        """Mark these blocks as empty."""
        self.set_stamps(ids, 0)

    def empty_among(self, ids: Ids) -> Ids:
        """Return those of `ids` that have no stamp. An attached pool has no empty blocks."""
        return ids[:0] if self.attached else ids[self._stamps.take(ids) == 0]

    def label_pages(self) -> Iterator[LabelPage]:
        """Yield the labels as messages for the leader. Pages of empty blocks are left out."""
        for first in range(0, len(self._stamps), _LABELS_PER_PAGE):
            page = slice(first, first + _LABELS_PER_PAGE)
            if self._stamps[page].any():
                yield LabelPage(
                    pool=self.name,
                    first_id=first,
                    stamps=self._stamps[page].tobytes(),
                    notes=self.block_metadata.encode(page),  # The protocol calls metadata notes.
                )


class MemoryPool(Pool):
    """A pool in host or GPU memory, which the worker has allocated or an engine has attached.

    The pool owns its region. A copy that `close` cannot wait for, because it may be blocked on a
    disk, must reach the memory through `with_region`.
    """

    def __init__(
        self, name: str, kind: PoolKind.ValueType, region: Region, memory_id: int = 0
    ) -> None:
        super().__init__(name, kind, region.layout.blocks, region.layout.block_bytes, memory_id)
        self.region: Region | None = region  # This is None once the pool is closed.
        self.gpu = region.gpu
        self.spec.on_gpu = region.gpu is not None
        self._users = 0
        self._user_left = threading.Condition()
        self._slices: dict[Ranges, _SliceOfPool] = {}

    def slice(self, ranges: Ranges, make_region: MakeRegion) -> "MemoryPool":
        """Return a pool in the same memory, whose blocks are these ranges of this one's.

        It is closed with this pool. There is one for each split and stripe that peers have.
        """
        if ranges == (StridedRange(0, self.block_bytes),):
            return self
        with self._user_left:
            if (region := self.region) is None:
                raise PoolDetached(f"pool {self.name} was detached")
            if ranges not in self._slices:
                layout = slice_layout(region.layout, ranges)
                sliced = make_region(region.buffers, layout, region.page_lockable)
                self._slices[ranges] = _SliceOfPool(self, sliced)
            return self._slices[ranges]

    def with_region(self, use: Callable[[Region], None]) -> None:
        """Call `use` with the pool's memory, and keep the memory mapped until `use` returns.

        Raise PoolDetached if the pool is closed.
        """
        with self._user_left:
            region = self.region
            if region is None:
                raise PoolDetached(f"pool {self.name} was detached")
            self._users += 1
        try:
            use(region)
        finally:
            with self._user_left:
                self._users -= 1
                self._user_left.notify_all()

    def close(self) -> None:
        """Wait for the threads that are inside `with_region`, and then unmap the memory.

        Every other copy on the pool must have stopped. Unmapping a large pool takes a while.
        """
        with self._user_left:
            region, self.region = self.region, None
            self._user_left.wait_for(lambda: not self._users)
        while self._slices:
            _, sliced = self._slices.popitem()
            assert sliced.region is not None
            sliced.region.forget_buffers()
            sliced.region = None
        if region is not None:
            region.close()


class _SliceOfPool(MemoryPool):
    """Part of each block of another pool, which owns the memory and the labels."""

    def __init__(self, whole: MemoryPool, region: Region) -> None:
        super().__init__(whole.name, whole.spec.kind, region, whole.spec.memory_id)
        self._whole = weakref.proxy(whole)  # A reference cycle would keep the memory mapped.

    def with_region(self, use: Callable[[Region], None]) -> None:
        self._whole.with_region(lambda _: MemoryPool.with_region(self, use))


@dataclass(slots=True)
class PoolBlocks:
    """A list of blocks in one pool: the source or the target of a copy."""

    pool: Pool
    ids: Ids

    @property
    def span(self) -> Span:
        """The blocks as memory, for a copier. The pool must be an open MemoryPool."""
        assert isinstance(self.pool, MemoryPool)
        assert self.pool.region is not None
        return self.pool.region, self.ids

    @property
    def total_bytes(self) -> int:
        return len(self.ids) * self.pool.block_bytes

    def part(self, first: int, count: int) -> "PoolBlocks":
        """Return up to `count` of the blocks, starting at position `first` in the list."""
        return PoolBlocks(self.pool, self.ids[first : first + count])

    def with_span(self, use: Callable[[Span], None]) -> None:
        """Call `use` with `span`, and keep the memory mapped until `use` returns."""
        assert isinstance(self.pool, MemoryPool)
        self.pool.with_region(lambda region: use((region, self.ids)))


def count_blocks(name: str, size: int, bytes_per_block: int) -> int:
    """Return how many blocks fit in `size` bytes of the worker's own pool called `name`."""
    if size < bytes_per_block:
        raise InvalidLayout(
            f"--{name}-size leaves {format_size(size)}, which is less than one block"
            f" of {format_size(bytes_per_block)}"
        )
    try:
        limits.BLOCKS_PER_POOL.check(size // bytes_per_block)
    except LimitExceeded as error:
        cure = f"Give a smaller --{name}-size, or use larger blocks"
        raise clone_error(error, f"the {name} pool has too many blocks: {error}. {cure}") from None
    return size // bytes_per_block
