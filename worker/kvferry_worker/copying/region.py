"""Memory, with the layout of its blocks."""

from collections.abc import Sequence
from typing import Any

from kvferry.ids import Ids
from kvferry.layout import Layout
from kvferry_worker.gpu.memory import GpuMemory


class Region:
    """It keeps its buffers alive. They are all ordinary memory, or all of one GPU."""

    def __init__(self, buffers: Sequence[Any], layout: Layout, lockable: bool = False) -> None:
        """`lockable` buffers are the worker's own lasting arrays, which a GPU may page-lock."""
        self.buffers, self.layout, self.lockable = buffers, layout, lockable
        self.gpu = buffers[0].ordinal if isinstance(buffers[0], GpuMemory) else None
        self.prepared: Any = None  # for a copy path, by the copier

    def pieces(self, block: int) -> list[memoryview]:
        return [
            memoryview(self.buffers[buffer])[offset + block * stride :][:length]
            for buffer, offset, stride, length in self.layout.segments
        ]


Span = tuple[Region, Ids]  # blocks of a region, seen as one run of bytes
