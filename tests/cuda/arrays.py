"""Minimal GPU arrays, which stand in for torch tensors in the tests."""

import copy
import weakref

import numpy as np

from kvferry.memory import cuda


def free_gpu_bytes():
    with cuda.using(0):
        return cuda.call("cuMemGetInfo")[0]


class _Allocation:
    def __init__(self, size, gpu, managed):
        self.gpu, self.host = gpu, np.zeros(size, np.uint8)
        with cuda.using(gpu):
            arguments = ("cuMemAllocManaged", size, 1) if managed else ("cuMemAlloc", size)
            self.address = int(cuda.call(*arguments))
        weakref.finalize(self, _free, gpu, self.address).atexit = False
        self.upload()

    def upload(self):
        with cuda.using(self.gpu):
            cuda.call("cuMemcpyHtoD", self.address, self.host.ctypes.data, len(self.host))
            cuda.call("cuStreamSynchronize", 0)

    def download(self):
        with cuda.using(self.gpu):
            cuda.call("cuMemcpyDtoH", self.host.ctypes.data, self.address, len(self.host))


def _free(gpu, address):
    with cuda.using(gpu):
        cuda.call("cuMemFree", address)


class GpuArray:
    """An array of zeroed bytes. Like a torch tensor, it starts at an offset in its allocation."""

    def __init__(self, shape, gpu=0, managed=False):
        self._allocation = _Allocation(512 + int(np.prod(shape)), gpu, managed)
        self._view = self._allocation.host[512:].reshape(shape)

    @property
    def shape(self):
        return self._view.shape

    @property
    def __cuda_array_interface__(self):
        interface = self._view.__array_interface__
        offset = self._view.ctypes.data - self._allocation.host.ctypes.data
        return interface | {"data": (self._allocation.address + offset, False)}

    def __getitem__(self, key):
        part = copy.copy(self)
        part._view = self._view[key]
        return part

    def __setitem__(self, key, value):
        self._allocation.download()
        self._view[key] = value
        self._allocation.upload()

    def __array__(self, dtype=None, copy=None):
        self._allocation.download()
        return self._view.copy()

    def __len__(self):
        return len(self._view)


class _VirtualAllocation(_Allocation):
    """Reserved addresses with physical allocations in them, made without the product's help."""

    def __init__(self, size, part_bytes, exportable):
        self.gpu, self.host = 0, np.zeros(size, np.uint8)
        self.part_bytes, self.exportable = part_bytes, exportable
        self.size = size + -size % part_bytes
        self.parts = {}  # The handle and the size of each mapped allocation, by address.
        with cuda.using(0):
            self.address = int(cuda.call("cuMemAddressReserve", self.size, 0, 0, 0))
        weakref.finalize(self, _free_virtual, self.parts, self.address, self.size).atexit = False
        self.map()

    def map(self):
        driver = cuda.driver()
        properties, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        on_gpu = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.type = access.location.type = on_gpu
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        if self.exportable:
            kinds = driver.CUmemAllocationHandleType
            properties.requestedHandleTypes = kinds.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        with cuda.using(0):
            for start in range(self.address, self.address + self.size, self.part_bytes):
                handle = cuda.call("cuMemCreate", self.part_bytes, properties, 0)
                cuda.call("cuMemMap", start, self.part_bytes, 0, handle, 0)
                self.parts[start] = handle, self.part_bytes
            cuda.call("cuMemSetAccess", self.address, self.size, [access], 1)


def _unmap(parts, starts):
    with cuda.using(0):
        for start in starts:
            handle, size = parts.pop(start)
            cuda.call("cuMemUnmap", start, size)
            cuda.call("cuMemRelease", handle)


def _free_virtual(parts, address, size):
    _unmap(parts, list(parts))
    with cuda.using(0):
        cuda.call("cuMemAddressFree", address, size)


class VirtualArray(GpuArray):
    """An array from the driver's virtual-memory API, on GPU 0. It is not zeroed.

    It lies in physical allocations of `part_bytes` each, and starts at an offset in the first.
    """

    def __init__(self, shape, part_bytes=2 << 20, exportable=True):
        self._allocation = _VirtualAllocation(512 + int(np.prod(shape)), part_bytes, exportable)
        self._view = self._allocation.host[512:].reshape(shape)

    @property
    def parts(self):
        """The handle and the size of each mapped allocation, by address."""
        return self._allocation.parts

    def unmap(self, which=slice(None)):
        """Give up the physical allocations, or a slice of them, and keep the addresses."""
        _unmap(self.parts, list(self.parts)[which])

    def map(self, part_bytes=None):
        """Put new memory at the same addresses."""
        self._allocation.part_bytes = part_bytes or self._allocation.part_bytes
        self._allocation.map()
