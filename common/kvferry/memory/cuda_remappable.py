"""Allocates GPU memory that a worker can map, and that an engine can free while it sleeps.

vLLM's own allocator for sleep mode does not ask for memory that can be exported as a file
descriptor, except as a fallback on some GPUs. So a KV cache that must both sleep and be attached
is allocated here.
"""

import weakref
from contextlib import ExitStack, suppress
from typing import Any

from kvferry.errors import IoError
from kvferry.memory import cuda, cuda_virtual


class RemappableMemory:
    """Owns a range of GPU addresses, and the memory that is mapped there while the engine is awake.

    The addresses never change, so tensors and CUDA graphs stay valid across `unmap` and `map`.
    `torch.as_tensor` turns this object into a tensor of int8, which keeps it alive. It is not
    thread-safe.
    """

    def __init__(self, ordinal: int, size: int) -> None:
        """Allocate `size` zeroed bytes on a GPU. Raise IoError if the driver refuses."""
        self._ordinal, self._size = ordinal, size
        self._properties = _exportable_properties(ordinal)
        self._is_mapped = False
        self._undo_mapping, undo_reservation = ExitStack(), ExitStack()
        finalizer = weakref.finalize(self, _free, ordinal, self._undo_mapping, undo_reservation)
        finalizer.atexit = False
        minimum = cuda.driver().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        with cuda.using(ordinal):
            granularity = cuda.call("cuMemGetAllocationGranularity", self._properties, minimum)
            padded_size = size + -size % granularity
            start = cuda_virtual.reserve_addresses(padded_size, undo_reservation)
        self._addresses = cuda_virtual.Mapping(start, padded_size)
        self.map()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self._addresses.start, False
        return {"shape": (self._size,), "typestr": "|i1", "data": data, "version": 2}

    def map(self) -> None:
        """Put new, zeroed memory at the addresses, unless they have memory already."""
        if self._is_mapped:
            return
        start, size = self._addresses
        with cuda.using(self._ordinal), ExitStack() as undo:
            handle = cuda.call("cuMemCreate", size, self._properties, 0)
            undo.callback(cuda.call, "cuMemRelease", handle)
            cuda_virtual.map_allocation(self._ordinal, handle, self._addresses, undo)
            # Unmapping does not wait for kernels that still use the memory.
            undo.callback(cuda.call, "cuCtxSynchronize")
            cuda.call("cuMemsetD8", start, 0, size)
            # A worker knows nothing of this stream, so the zeros must land before it writes.
            cuda.call("cuCtxSynchronize")
            self._undo_mapping.push(undo.pop_all())
        self._is_mapped = True

    def unmap(self) -> None:
        """Give up the memory, if there is any. It is freed once no worker has it attached."""
        self._is_mapped = False
        with cuda.using(self._ordinal):
            self._undo_mapping.close()


def _exportable_properties(ordinal: int) -> Any:
    driver = cuda.driver()
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    properties.requestedHandleTypes = cuda_virtual.descriptor_type()
    # Another connector of the same engine may register the memory with a network card.
    rdma = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
    device = cuda.call("cuDeviceGet", ordinal)
    properties.allocFlags.gpuDirectRDMACapable = cuda.call("cuDeviceGetAttribute", rdma, device)
    return properties


def _free(ordinal: int, undo_mapping: ExitStack, undo_reservation: ExitStack) -> None:
    # An error here means that the context is broken, and then only exiting frees the memory.
    with suppress(IoError), cuda.using(ordinal), undo_reservation:
        undo_mapping.close()
