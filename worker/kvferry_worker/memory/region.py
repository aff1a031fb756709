"""Memory, with the layout of its blocks."""

from collections.abc import Sequence
from typing import Any

from kvferry.memory.layout import Layout
from kvferry.validation.ids import Ids
from kvferry_worker.memory.gpu import GpuMemory, give_back
from kvferry_worker.memory.mappings import FileMapping


class Region:
    """Buffers with a layout, kept until it is closed. All are ordinary memory, or of one GPU."""

    def __init__(self, buffers: Sequence[Any], layout: Layout, lockable: bool = False) -> None:
        """`lockable` buffers are the worker's own lasting arrays, which a GPU may page-lock."""
        self.buffers, self.layout, self.lockable = buffers, layout, lockable
        self.gpu = buffers[0].ordinal if isinstance(buffers[0], GpuMemory) else None
        self.prepared: Any = None  # for a copy path, by the copier

    def close(self) -> None:
        """Release the buffers now, whoever still holds this object. No copy may be using it."""
        buffers, self.buffers, self.prepared = self.buffers, (), None
        release(buffers)

    def pieces(self, block: int) -> list[memoryview]:
        return [
            memoryview(self.buffers[buffer])[offset + block * stride :][:length]
            for buffer, offset, stride, length in self.layout.segments
        ]


def release(buffers: Sequence[object]) -> None:
    """Unmap or close those buffers that are an engine's memory. This may take seconds."""
    for buffer in buffers:
        if isinstance(buffer, FileMapping):
            buffer.close()
    give_back([buffer for buffer in buffers if isinstance(buffer, GpuMemory)])


Span = tuple[Region, Ids]  # blocks of a region, seen as one run of bytes
