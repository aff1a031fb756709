"""Runs copies on one GPU.

Most copies go to the GPU's copy engines: in calls of cuMemcpyBatchAsync if the driver has it, and
else in one cuMemcpyAsync call for each piece. Many small pieces are faster through the kernel in
copy_blocks.cu. But a kernel takes time slices from the engine, whose process is another. That is
worth it for a load, which a request is waiting for, and by default not for a store.

A copy returns only when the GPU has finished all the work that was queued for it, even after a
failure. So nothing is written to a target after its copy has been reported.
"""

import ctypes
import threading
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import IoError
from kvferry.memory import cuda
from kvferry.memory.layout import Layout
from kvferry_worker.copy.cuda import kernel
from kvferry_worker.copy.cuda.pieces import Pieces
from kvferry_worker.memory.gpu import GpuMemory, page_lock
from kvferry_worker.memory.host import allocate
from kvferry_worker.memory.region import Region, Span

# A direction says whether the source and the target are on the GPU. Each direction has its own
# stream, so that host-to-GPU and GPU-to-host copies overlap.
_DIRECTIONS = (False, True), (True, False), (True, True)

# The kernel is used for a copy of 16 or more pieces that average under 28 KiB. That is
# where vLLM found a kernel to overtake the copy engines for loads, on an H100.
_MANY_PIECES, _SMALL_PIECE_BYTES = 16, 28 << 10
# The grid is small, so that under MPS the other multiprocessors are left to the engine.
_GRID, _THREADS = 16, 512
# cuMemcpyBatchAsync is called through its address, because the bindings want a Python object for
# each piece. Its signature changed in CUDA 13, but drivers serve the version that is asked for.
_BATCH_VERSION = 12080
# A driver has been reported to crash on a batch of 51,828 copies, and to hang with many batches
# queued (https://github.com/vllm-project/vllm/issues/49276). So each is small, and is waited for.
_MAX_BATCH_COPIES = 4096
_BatchFunction = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_void_p,  # target addresses
    ctypes.c_void_p,  # source addresses
    ctypes.c_void_p,  # lengths
    ctypes.c_size_t,  # number of copies
    ctypes.c_void_p,  # attributes
    ctypes.c_void_p,  # index of the first copy that has each attribute
    ctypes.c_size_t,  # number of attributes
    ctypes.c_void_p,  # receives the index of the copy that failed
    ctypes.c_void_p,  # stream
)


class KernelUse(Enum):
    """Which copies of many small pieces use the kernel."""

    NEVER = auto()
    TO_GPU = auto()  # Those to host memory do too, if the driver has no cuMemcpyBatchAsync.
    ALWAYS = auto()


class Gpu:
    """Owns one GPU's streams and copy kernel. It is thread-safe."""

    def __init__(
        self, ordinal: int, kernel_use: KernelUse, on_fatal_error: Callable[[IoError], None]
    ) -> None:
        """`on_fatal_error` is called, on any thread, with an error that breaks the context."""
        self.ordinal = ordinal
        self._kernel_use = kernel_use
        self._on_fatal_error = on_fatal_error
        self._thread_local = threading.local()
        driver, device = cuda.driver(), cuda.call("cuDeviceGet", ordinal)
        attributes = driver.CUdevice_attribute
        major = cuda.call(
            "cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device
        )
        minor = cuda.call(
            "cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device
        )
        with cuda.using(ordinal):
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self._streams = {
                direction: cuda.call("cuStreamCreate", flags) for direction in _DIRECTIONS
            }
            with_kernel = kernel_use is not KernelUse.NEVER
            self._kernel = kernel.load(10 * major + minor) if with_kernel else None
        self._memcpy_batch = None
        if cuda.call("cuDriverGetVersion") >= _BATCH_VERSION:
            address, _ = cuda.call("cuGetProcAddress", b"cuMemcpyBatchAsync", _BATCH_VERSION, 0)
            self._memcpy_batch = _BatchFunction(int(address)) if address else None
        self._batch_attributes = driver.CUmemcpyAttributes()
        order = driver.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        self._batch_attributes.srcAccessOrder = order

    def copy(self, source: Span, target: Span) -> None:
        """Copy whole blocks and wait for them. A side off this GPU must be `page_lockable`."""
        (from_region, source_ids), (to_region, target_ids) = source, target
        stream = self._streams[from_region.gpu is not None, to_region.gpu is not None]
        try:
            with cuda.using(self.ordinal):
                pieces = Pieces(
                    self._locate(from_region), self._locate(to_region), source_ids, target_ids
                )
                if self._suits_kernel(pieces, to_gpu=to_region.gpu is not None):
                    self._launch_kernel(pieces, stream)
                else:
                    self._enqueue_memcpys(pieces, stream)
                self._wait(stream)
        except IoError as error:
            self._drain_after_error(stream, error)
            raise

    @property
    def pci_address(self) -> str:
        """The GPU's address on the PCI bus, such as "0000:3B:00.0". MIG devices share theirs."""
        address: bytes = cuda.call(
            "cuDeviceGetPCIBusId", 32, cuda.call("cuDeviceGet", self.ordinal)
        )
        return address.partition(b"\0")[0].decode()

    def _suits_kernel(self, pieces: Pieces, to_gpu: bool) -> bool:
        is_allowed = to_gpu or self._kernel_use is KernelUse.ALWAYS or self._memcpy_batch is None
        are_small = pieces.total_bytes < len(pieces) * _SMALL_PIECE_BYTES
        return self._kernel is not None and is_allowed and are_small and len(pieces) >= _MANY_PIECES

    def _locate(self, region: Region) -> tuple[Layout, list[int]]:
        return region.layout, list(map(self._address_of, region.buffers))

    def _address_of(self, memory: GpuMemory | NDArray[np.uint8]) -> int:
        """Return the GPU's address for a buffer. For host memory it may differ from the CPU's."""
        if isinstance(memory, GpuMemory):
            return memory.address
        page_lock(self.ordinal, memory)
        return int(cuda.call("cuMemHostGetDevicePointer", memory.ctypes.data, 0))

    def _enqueue_memcpys(self, pieces: Pieces, stream: Any) -> None:
        columns = pieces.merged()
        if self._memcpy_batch is None or len(pieces) == 1:
            for target, source, length in columns.T.tolist():
                cuda.call("cuMemcpyAsync", target, source, length, stream)
            return
        first_index, failed_index = ctypes.c_size_t(0), ctypes.c_size_t()
        for start in range(0, len(pieces), _MAX_BATCH_COPIES):
            if start:
                self._wait(stream)
            batch = columns[:, start : start + _MAX_BATCH_COPIES]
            status = self._memcpy_batch(
                *(column.ctypes.data for column in batch),
                batch.shape[1],
                self._batch_attributes.getPtr(),
                ctypes.byref(first_index),
                1,
                ctypes.byref(failed_index),
                int(stream),
            )
            cuda.check("cuMemcpyBatchAsync", status)

    def _launch_kernel(self, pieces: Pieces, stream: Any) -> None:
        """Launch the kernel. It reads the pieces and ids from this thread's page-locked table."""
        content = np.concatenate(
            [part.ravel().view(np.uint8) for part in (pieces.rows, pieces.ids)]
        )
        if len(getattr(self._thread_local, "table", ())) < len(content):
            self._thread_local.table = allocate(max(2 * len(content), 1 << 20))
        self._thread_local.table[: len(content)] = content
        table = self._address_of(self._thread_local.table)
        values = table, len(pieces.rows), table + pieces.rows.nbytes, len(pieces.ids)
        arguments = values, (ctypes.c_ulonglong,) * len(values)
        cuda.call(
            "cuLaunchKernel", self._kernel, _GRID, 1, 1, _THREADS, 1, 1, 0, stream, arguments, 0
        )

    def _wait(self, stream: Any) -> None:
        """Sleep until the work queued so far is done, but not for what other threads add later."""
        flags = cuda.driver().CUevent_flags
        event = cuda.call(
            "cuEventCreate", flags.CU_EVENT_BLOCKING_SYNC | flags.CU_EVENT_DISABLE_TIMING
        )
        try:
            cuda.call("cuEventRecord", event, stream)
            cuda.call("cuEventSynchronize", event)
        finally:
            cuda.driver().cuEventDestroy(event)

    def _drain_after_error(self, stream: Any, error: IoError) -> None:
        """Wait for whatever a failed copy had queued, and report a context that is now broken.

        A sticky CUDA error is returned again by every later call, which is how it is recognized.
        """
        try:
            with cuda.using(self.ordinal):
                cuda.call("cuStreamSynchronize", stream)
        except IoError:
            self._on_fatal_error(
                IoError(f"GPU {self.ordinal} is no longer usable in this process: {error}")
            )
