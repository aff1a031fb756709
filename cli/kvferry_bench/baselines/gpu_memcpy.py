"""The baseline for copies to and from a GPU: one large contiguous cuMemcpyAsync."""

from kvferry.memory import cuda
from kvferry_bench.measurement.timing import wall_seconds
from kvferry_worker.memory.gpu import allocate_on_gpu, page_lock
from kvferry_worker.memory.host import allocate


class GpuMemcpy:
    """Copies `size` bytes between GPU memory and page-locked host memory."""

    def __init__(self, gpu: int, size: int) -> None:
        self._gpu = gpu
        self._device = allocate_on_gpu(gpu, size)
        self._host = allocate(size)
        page_lock(gpu, self._host)
        with cuda.using(gpu):
            self._stream = cuda.call("cuStreamCreate", 0)

    def bandwidth(self, to_host: bool) -> float:
        """Copy the whole buffer once and return the bandwidth in GB/s."""
        host, device = self._host.ctypes.data, self._device.address
        target, source = (host, device) if to_host else (device, host)

        def copy() -> None:
            cuda.call("cuMemcpyAsync", target, source, len(self._host), self._stream)
            cuda.call("cuStreamSynchronize", self._stream)

        with cuda.using(self._gpu):
            return len(self._host) / wall_seconds(copy) / 1e9
