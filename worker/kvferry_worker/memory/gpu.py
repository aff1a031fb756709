"""Memory that a GPU can reach: GPU memory of the worker or an engine, and page-locked memory.

Memory is released when its last reference is dropped, or by `release_gpu_memory`. Each release runs
on a thread of its own, because the CUDA driver may hang.
"""

import contextlib
import ctypes
import logging
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from kvferry.daemon.settings import StartupError, format_size
from kvferry.errors import InvalidLayout, IoError
from kvferry.memory import cuda, cuda_virtual
from kvferry_worker.threads.spawn import ThreadStartError, start_thread

log = logging.getLogger("kvferry.worker")

# It is safe to stop waiting for a handle to close, because the worker no longer touches its memory.
_CLOSE_TIMEOUT_S = 1

_page_locked_addresses: set[int] = set()
_page_locking = threading.Lock()


class GpuMemory:
    """Owns one buffer on a GPU, the worker's own or an engine's, and releases it exactly once."""

    def __init__(
        self, ordinal: int, address: int, free: Callable[[], object], size: int = 0
    ) -> None:
        """`free` makes the driver's calls that release the memory."""
        self.ordinal = ordinal
        self.address = address
        self.released = released = threading.Event()

        def release() -> None:  # This must not refer to `self`, or the finalizer would never run.
            _call_ignoring_errors(ordinal, free)
            released.set()

        self.start_release = _release_when_dropped(self, release)
        self._size = size or int(cuda.call("cuMemGetAddressRange", address)[1])

    def __len__(self) -> int:
        return self._size


def allocate_on_gpu(ordinal: int, size: int) -> GpuMemory:
    """Allocate `size` bytes on a GPU, or raise StartupError."""
    try:
        with cuda.using(ordinal):
            address = int(cuda.call("cuMemAlloc", size))
            return GpuMemory(ordinal, address, partial(cuda.call, "cuMemFree", address), size)
    except IoError as error:
        raise StartupError(
            f"cannot allocate {format_size(size)} on GPU {ordinal}: {error}"
        ) from None


def open_ipc_handle(ordinal: int, handle: bytes) -> GpuMemory:
    """Map an engine's GPU allocation into this process."""
    if len(handle) != cuda.HANDLE_BYTES:
        raise InvalidLayout(f"a CUDA IPC handle has {cuda.HANDLE_BYTES} bytes, not {len(handle)}")
    # Start the release thread first, so that no handle is opened that could not be closed.
    _release_queue()
    driver = cuda.driver()
    ipc_handle = driver.CUipcMemHandle()
    ctypes.memmove(ipc_handle.getPtr(), handle, len(handle))
    flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    try:
        with cuda.using(ordinal):
            address = int(cuda.call("cuIpcOpenMemHandle", ipc_handle, flags))
            return GpuMemory(ordinal, address, partial(cuda.call, "cuIpcCloseMemHandle", address))
    except IoError as error:
        raise InvalidLayout(
            f"the engine's GPU memory cannot be opened: {error}; in containers, the engine and the"
            " worker must share the host's IPC and PID namespaces"
        ) from None


def import_allocations(ordinal: int, descriptors: Sequence[int], sizes: Sequence[int]) -> GpuMemory:
    """Map an engine's physical allocations end to end. The caller still owns the descriptors."""
    # Start the release thread first, so that nothing is mapped that could not be unmapped.
    _release_queue()
    kind = cuda_virtual.descriptor_type()
    try:
        with cuda.using(ordinal), contextlib.ExitStack() as undo:
            start = address = cuda_virtual.reserve_addresses(sum(sizes), undo)
            for descriptor, size in zip(descriptors, sizes, strict=True):
                handle = cuda.call("cuMemImportFromShareableHandle", descriptor, kind)
                try:
                    at = cuda_virtual.Mapping(address, size)
                    cuda_virtual.map_allocation(ordinal, handle, at, undo)
                finally:
                    cuda.call("cuMemRelease", handle)  # The mapping keeps the allocation alive.
                address += size
            return GpuMemory(ordinal, start, undo.pop_all().close, sum(sizes))
    except IoError as error:
        raise InvalidLayout(
            f"the engine's GPU memory cannot be mapped: {error}; each descriptor must be of one"
            " whole allocation on the GPU that the request names"
        ) from None


def page_lock(ordinal: int, memory: NDArray[np.uint8]) -> None:
    """Page-lock an array for all GPUs, for as long as it lives. A second call does nothing."""
    address = memory.ctypes.data
    if address in _page_locked_addresses:
        return
    with _page_locking, cuda.using(ordinal):
        if address not in _page_locked_addresses:
            driver = cuda.driver()
            flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
            cuda.call("cuMemHostRegister", address, len(memory), flags)
            _page_locked_addresses.add(address)
            _release_when_dropped(memory, partial(_page_unlock, ordinal, address, memory.base))


def release_gpu_memory(buffers: Sequence[GpuMemory]) -> None:
    """Release the buffers now, and wait briefly for the driver to finish."""
    for buffer in buffers:
        buffer.start_release()
    deadline = time.monotonic() + _CLOSE_TIMEOUT_S
    if not all(buffer.released.wait(deadline - time.monotonic()) for buffer in buffers):
        log.warning("a CUDA handle has not closed, and keeps an engine's memory until it does")


def _page_unlock(ordinal: int, address: int, mapping: object) -> None:
    """Undo `page_lock`. `mapping` is kept alive until now, so that its address is not reused."""
    _page_locked_addresses.remove(address)
    _call_ignoring_errors(ordinal, partial(cuda.call, "cuMemHostUnregister", address))


def _call_ignoring_errors(ordinal: int, function: Callable[[], object]) -> None:
    # An error here means that the context is broken, and a broken context ends the worker.
    with contextlib.suppress(IoError), cuda.using(ordinal):
        function()


def _release_when_dropped(owner: object, release: Callable[[], None]) -> Callable[[], object]:
    """Queue `release` once: when `owner` is dropped, or when the returned function is called."""
    finalizer = weakref.finalize(owner, _release_queue().put, release)
    finalizer.atexit = False
    return finalizer


@cache
def _release_queue() -> "queue.SimpleQueue[Callable[[], None]]":
    """Return the queue of pending releases, and on the first call start the thread that runs them.

    A finalizer may run on any thread and under any lock, so all that it can safely do is to put
    something in a SimpleQueue.
    """
    releases: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def run_releases() -> None:
        while True:
            release = releases.get()
            try:
                start_thread("gpu-release-one", release)
            except ThreadStartError:
                release()
            del release  # It may keep memory alive, and the next release may be a long way off.

    start_thread("gpu-release", run_releases)
    return releases
