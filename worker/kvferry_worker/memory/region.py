"""A region: buffers of memory, together with the layout of the blocks in them."""

from collections.abc import Callable, Sequence
from typing import Any

from kvferry.memory.layout import Layout
from kvferry.validation.ids import Ids
from kvferry_worker.memory.gpu import GpuMemory, release_gpu_memory
from kvferry_worker.memory.mappings import FileMapping


class Region:
    """Owns buffers that are all in host memory or all on one GPU, and knows their blocks' layout.

    Make one with `Copier.region`, which also prepares it for the CPU's copy routines.
    """

    def __init__(self, buffers: Sequence[Any], layout: Layout, page_lockable: bool = False) -> None:
        """`page_lockable` marks the worker's long-lived arrays, which a GPU copy may page-lock."""
        self.buffers = buffers
        self.layout = layout
        self.page_lockable = page_lockable
        self.gpu = buffers[0].ordinal if isinstance(buffers[0], GpuMemory) else None
        self.cpu_handle: Any = None  # The copier keeps its copy routine's form of the region here.

    def close(self) -> None:
        """Release the buffers now, even if this object is still referenced. No copy may run."""
        release_buffers(self.forget_buffers())

    def forget_buffers(self) -> Sequence[Any]:
        """Drop the references to the buffers, so that their owner can release them. Return them."""
        buffers, self.buffers, self.cpu_handle = self.buffers, (), None
        return buffers

    def segment_views(self, block: int) -> list[memoryview]:
        """Return a view of each segment of one block. The region must be in host memory."""
        return [
            memoryview(self.buffers[buffer])[offset + block * stride :][:length]
            for buffer, offset, stride, length in self.layout.segments
        ]


# Some blocks of a region, treated as one run of bytes in the order of the ids.
Span = tuple[Region, Ids]
# Makes a region that the worker's copier can use. The arguments are those of `Region`.
MakeRegion = Callable[[Sequence[Any], Layout, bool], Region]


def release_buffers(buffers: Sequence[object]) -> None:
    """Unmap or close those buffers that are an engine's memory. This may take seconds."""
    for buffer in buffers:
        if isinstance(buffer, FileMapping):
            buffer.close()
    release_gpu_memory([buffer for buffer in buffers if isinstance(buffer, GpuMemory)])
