"""Memory that a GPU can reach: its own, an engine's, and page-locked memory of the host.

Each is given back when `give_back` is called or its last user has gone. That happens on a thread of
its own, since the driver may hang.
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
from kvferry.memory import cuda
from kvferry_worker.threads import NoThread, start_thread

log = logging.getLogger("kvferry.worker")

_CLOSE_TIMEOUT_S = 1  # A CUDA handle that will not close is touched no more all the same.

_locked: set[int] = set()  # addresses
_locking = threading.Lock()


class GpuMemory:
    def __init__(self, ordinal: int, address: int, function: str, size: int = 0) -> None:
        """`function` names the driver's call that gives the memory back."""
        self.ordinal, self.address = ordinal, address
        self.given_back = given_back = threading.Event()

        def chore() -> None:
            _call_on(ordinal, function, address)
            given_back.set()

        self.start_giving_back = _when_gone(self, chore)
        self._size = size or int(cuda.call("cuMemGetAddressRange", address)[1])

    def __len__(self) -> int:
        return self._size


def allocate_on_gpu(ordinal: int, size: int) -> GpuMemory:
    try:
        with cuda.using(ordinal):
            return GpuMemory(ordinal, int(cuda.call("cuMemAlloc", size)), "cuMemFree", size)
    except IoError as error:
        raise StartupError(f"cannot have {format_size(size)} of GPU {ordinal}: {error}") from None


def open_handle(ordinal: int, handle: bytes) -> GpuMemory:
    if len(handle) != cuda.HANDLE_BYTES:
        raise InvalidLayout(f"a CUDA IPC handle has {cuda.HANDLE_BYTES} bytes")
    _chores()  # If its thread cannot be started, nothing is opened that could not be closed.
    driver = cuda.driver()
    ctypes.memmove((theirs := driver.CUipcMemHandle()).getPtr(), handle, len(handle))
    flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    try:
        with cuda.using(ordinal):
            address = int(cuda.call("cuIpcOpenMemHandle", theirs, flags))
            return GpuMemory(ordinal, address, "cuIpcCloseMemHandle")
    except IoError as error:
        raise InvalidLayout(
            f"the engine's GPU memory cannot be opened: {error}; in containers, the engine and the"
            " worker must share the host's IPC and PID namespaces"
        ) from None


def lock(ordinal: int, memory: NDArray[np.uint8]) -> None:
    """Page-lock it for every GPU, if it is not, for as long as the array lasts."""
    if (address := memory.ctypes.data) in _locked:
        return
    with _locking, cuda.using(ordinal):
        if address not in _locked:
            driver = cuda.driver()
            flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
            cuda.call("cuMemHostRegister", address, len(memory), flags)
            _locked.add(address)
            _when_gone(memory, partial(_unlock, ordinal, address, memory.base))


def give_back(buffers: Sequence[GpuMemory]) -> None:
    """Give the buffers back now, and wait a moment for the driver to finish."""
    for buffer in buffers:
        buffer.start_giving_back()
    deadline = time.monotonic() + _CLOSE_TIMEOUT_S
    if not all(buffer.given_back.wait(deadline - time.monotonic()) for buffer in buffers):
        log.warning("a CUDA handle has not closed, and keeps an engine's memory until it does")


def _unlock(ordinal: int, address: int, mapping: object) -> None:
    """`mapping` is held until now, so that nothing else gets the address."""
    _locked.remove(address)
    _call_on(ordinal, "cuMemHostUnregister", address)


def _call_on(ordinal: int, function: str, address: int) -> None:
    with contextlib.suppress(IoError), cuda.using(ordinal):  # a broken context ends the worker
        cuda.call(function, address)


def _when_gone(owner: object, chore: Callable[[], None]) -> Callable[[], object]:
    """Queue `chore` once: when `owner` is dropped, or when the returned function is called."""
    finalizer = weakref.finalize(owner, _chores().put, chore)
    finalizer.atexit = False
    return finalizer


@cache
def _chores() -> "queue.SimpleQueue[Callable[[], None]]":
    """A finalizer may run anywhere, and so can safely do no more than put."""
    chores: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def work() -> None:
        while True:
            chore = chores.get()
            try:
                start_thread("gpu-release-one", chore)
            except NoThread:
                chore()
            del chore  # It may hold memory, and the next one may be long in coming.

    start_thread("gpu-release", work)
    return chores
