"""Allocates host memory for the worker's own pools, and checks first that enough is available."""

import contextlib
import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvferry.daemon.free_memory import free_memory
from kvferry.daemon.settings import StartupError, format_size

HUGE_PAGE_BYTES = 2 << 20
# One thread faults in this much at a time.
_TOUCH_BYTES = 256 << 20
_MAX_TOUCH_THREADS = 16
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # These are from glibc's malloc.h.


def allocate(size: int) -> NDArray[np.uint8]:
    """Return zeroed memory that is aligned to huge pages, and backed by them where possible.

    Every page is touched now, so that no transfer pays for page faults or triggers the
    out-of-memory killer.
    """
    huge_pages = -(-size // HUGE_PAGE_BYTES) + 1  # The extra page leaves room to align the start.
    try:
        mapping = mmap.mmap(-1, huge_pages * HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    except OSError as error:
        raise StartupError(f"cannot allocate {format_size(size)}: {error.strerror}") from None
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(mapping, np.uint8)
    padding = -whole.ctypes.data % HUGE_PAGE_BYTES
    memory = whole[padding : padding + size]
    _touch(memory)
    return memory


def keep_freed_buffers() -> None:
    """Have malloc keep freed buffers of some megabytes for reuse, in the whole process.

    By default it returns them to the kernel, and every page of the next one is faulted in again.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # Only glibc has it.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def check_available(size: int, root: Path = Path("/")) -> None:
    """Raise StartupError if the machine, or a container's limit, has no room for `size` bytes."""
    available, where = free_memory(root)
    if size > available:
        raise StartupError(
            f"the pools need {format_size(size)} of memory, but only"
            f" {format_size(available)} is available {where}"
        )


def _touch(memory: NDArray[np.uint8]) -> None:
    """Write to every page. The kernel zeroes each on first use, so several threads are faster."""
    parts = [
        memory[start : start + _TOUCH_BYTES : mmap.PAGESIZE]
        for start in range(0, len(memory), _TOUCH_BYTES)
    ]
    if len(parts) > 1:
        threads = min(len(os.sched_getaffinity(0)), _MAX_TOUCH_THREADS)
        # If a thread cannot be started, this thread does the work below.
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(threads) as executor:
            list(executor.map(lambda part: np.copyto(part, 0), parts))
            return
    memory[:: mmap.PAGESIZE] = 0
