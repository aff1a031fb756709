"""A minimal GPU array, which stands in for a torch tensor in the tests."""

import copy
import weakref

import numpy as np

from kvferry.memory import cuda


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
