"""Memory that a GPU can reach: its own, an engine's, and page-locked memory of the host.

Each is given back when its last user has gone, on a thread of its own: it may hang.
"""

import contextlib
import ctypes
import queue
import threading
import time
import weakref
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from kvferry import cuda
from kvferry.daemon.settings import StartupError, format_size
from kvferry.errors import InvalidLayout, IoError

_locked: set[int] = set()  # addresses
_locking = threading.Lock()
_giving_back: list[threading.Thread] = []


class GpuMemory:
    def __init__(self, ordinal: int, address: int, give_back: str, size: int = 0) -> None:
        self.ordinal, self.address = ordinal, address
        _when_gone(self, partial(_call_on, ordinal, give_back, address))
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


def wait_given_back(timeout_s: float) -> bool:
    """For all that has gone so far."""
    _chores().put((begun := threading.Event()).set)
    deadline = time.monotonic() + timeout_s
    begun.wait(timeout_s)
    for thread in (threads := list(_giving_back)):
        thread.join(max(deadline - time.monotonic(), 0))
    return not any(thread.is_alive() for thread in threads)


def _unlock(ordinal: int, address: int, mapping: object) -> None:
    """`mapping` is held until now, so that nothing else gets the address."""
    _locked.remove(address)
    _call_on(ordinal, "cuMemHostUnregister", address)


def _call_on(ordinal: int, function: str, address: int) -> None:
    with contextlib.suppress(IoError), cuda.using(ordinal):  # a broken context ends the worker
        cuda.call(function, address)


def _when_gone(owner: object, chore: Callable[[], None]) -> None:
    weakref.finalize(owner, _chores().put, chore).atexit = False


@cache
def _chores() -> "queue.SimpleQueue[Callable[[], None]]":
    """A finalizer may run anywhere, and so can safely do no more than put."""
    chores: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def work() -> None:
        while True:
            (thread := threading.Thread(target=chores.get(), daemon=True)).start()
            _giving_back[:] = [*filter(threading.Thread.is_alive, _giving_back), thread]

    threading.Thread(target=work, name="gpu-release", daemon=True).start()
    return chores
