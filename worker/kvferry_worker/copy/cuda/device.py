"""One GPU's streams, and the three ways in which pieces are put on them.

A copy returns only when the GPU has done all that it was given for it, after a failure too.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import IoError
from kvferry.memory import cuda
from kvferry.memory.layout import Layout
from kvferry_worker.copy.cuda import kernel
from kvferry_worker.copy.cuda.pieces import Pieces
from kvferry_worker.memory.gpu import GpuMemory, lock
from kvferry_worker.memory.host import allocate
from kvferry_worker.memory.region import Region, Span

# By whether the source and the target are on the GPU. Each has a stream, so that they overlap.
_DIRECTIONS = (False, True), (True, False), (True, True)

# Where vLLM found a kernel to overtake the copy engines for loads, on an H100.
_MANY_PIECES, _SMALL_PIECE_BYTES = 16, 28 << 10
# Few, since under MPS the other multiprocessors are then left to the engine.
_GRID, _THREADS = 16, 512
# Its signature changed in CUDA 13, and drivers serve the one of the version that is asked for.
_BATCH_VERSION = 12080
_Batch = ctypes.CFUNCTYPE(
    ctypes.c_int,
    *[ctypes.c_void_p] * 3,  # targets, sources, lengths
    ctypes.c_size_t,
    *[ctypes.c_void_p] * 2,  # attributes, and the first copy that has each
    ctypes.c_size_t,
    *[ctypes.c_void_p] * 2,  # the copy that failed; the stream
)


class Gpu:
    """Thread-safe."""

    def __init__(
        self, ordinal: int, with_kernel: bool, on_broken: Callable[[IoError], None]
    ) -> None:
        self.ordinal, self._on_broken = ordinal, on_broken
        self._thread = threading.local()
        driver, device = cuda.driver(), cuda.call("cuDeviceGet", ordinal)
        major, minor = (
            cuda.call("cuDeviceGetAttribute", getattr(driver.CUdevice_attribute, name), device)
            for name in (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{n}" for n in ("MAJOR", "MINOR"))
        )
        with cuda.using(ordinal):
            apart = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self._streams = {way: cuda.call("cuStreamCreate", apart) for way in _DIRECTIONS}
            self._kernel = kernel.load(10 * major + minor) if with_kernel else None
        self._batch = None
        if cuda.call("cuDriverGetVersion") >= _BATCH_VERSION:
            found, _ = cuda.call("cuGetProcAddress", b"cuMemcpyBatchAsync", _BATCH_VERSION, 0)
            self._batch = _Batch(int(found)) if found else None
        self._in_order = driver.CUmemcpyAttributes()
        order = driver.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        self._in_order.srcAccessOrder = order

    def copy(self, source: Span, target: Span) -> None:
        """Whole blocks. An end that is not on this GPU is lockable."""
        (ours, source_ids), (theirs, target_ids) = source, target
        stream = self._streams[ours.gpu is not None, theirs.gpu is not None]
        try:
            with cuda.using(self.ordinal):
                pieces = Pieces(self._place(ours), self._place(theirs), source_ids, target_ids)
                small = pieces.bytes < len(pieces) * _SMALL_PIECE_BYTES
                if self._kernel is not None and small and len(pieces) >= _MANY_PIECES:
                    self._launch(pieces, stream)
                else:
                    self._enqueue(pieces, stream)
                self._wait(stream)
        except IoError as error:
            self._stop_or_break(stream, error)
            raise

    def _place(self, region: Region) -> tuple[Layout, list[int]]:
        return region.layout, list(map(self._address_of, region.buffers))

    def _address_of(self, memory: GpuMemory | NDArray[np.uint8]) -> int:
        """A GPU may know the host's memory by another address than the processor does."""
        if isinstance(memory, GpuMemory):
            return memory.address
        lock(self.ordinal, memory)
        return int(cuda.call("cuMemHostGetDevicePointer", memory.ctypes.data, 0))

    def _enqueue(self, pieces: Pieces, stream: Any) -> None:
        columns = pieces.merged()
        if self._batch is None or len(pieces) == 1:
            for target, source, length in columns.T.tolist():
                cuda.call("cuMemcpyAsync", target, source, length, stream)
            return
        first, failed = ctypes.c_size_t(0), ctypes.c_size_t()
        status = self._batch(
            *(column.ctypes.data for column in columns),
            len(pieces),
            *(self._in_order.getPtr(), ctypes.byref(first), 1),
            *(ctypes.byref(failed), int(stream)),
        )
        cuda.check("cuMemcpyBatchAsync", status)

    def _launch(self, pieces: Pieces, stream: Any) -> None:
        """The kernel reads what to copy from this thread's own page-locked table."""
        content = np.concatenate(
            [part.ravel().view(np.uint8) for part in (pieces.rows, pieces.ids)]
        )
        if len(getattr(self._thread, "table", ())) < len(content):
            self._thread.table = allocate(max(2 * len(content), 1 << 20))
        self._thread.table[: len(content)] = content
        table = self._address_of(self._thread.table)
        values = table, len(pieces.rows), table + pieces.rows.nbytes, len(pieces.ids)
        arguments = values, (ctypes.c_ulonglong,) * len(values)
        cuda.call(
            "cuLaunchKernel", self._kernel, _GRID, 1, 1, _THREADS, 1, 1, 0, stream, arguments, 0
        )

    def _wait(self, stream: Any) -> None:
        """Asleep, and not for what other threads put on the stream later."""
        flags = cuda.driver().CUevent_flags
        event = cuda.call(
            "cuEventCreate", flags.CU_EVENT_BLOCKING_SYNC | flags.CU_EVENT_DISABLE_TIMING
        )
        try:
            cuda.call("cuEventRecord", event, stream)
            cuda.call("cuEventSynchronize", event)
        finally:
            cuda.driver().cuEventDestroy(event)

    def _stop_or_break(self, stream: Any, error: IoError) -> None:
        """An error that has poisoned the context comes again with every call."""
        try:
            with cuda.using(self.ordinal):
                cuda.call("cuStreamSynchronize", stream)
        except IoError:
            self._on_broken(IoError(f"GPU {self.ordinal} is of no more use here: {error}"))
