"""The baseline for copies within host memory: one large contiguous memcpy."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor

from kvferry_bench.measurement.timing import wall_seconds
from kvferry_worker.memory.host import allocate


class Memcpy:
    """Copies a quarter of one buffer of `size` bytes to another, split over `threads` threads.

    Each sample takes the next quarter, so that its bytes are not in the CPU's caches.
    """

    def __init__(self, size: int, threads: int) -> None:
        self._source, self._target = allocate(size), allocate(size)
        self._source[:] = 1
        self._length = size // 4
        self._offsets = itertools.cycle(range(0, size, self._length))
        self._threads = threads
        self._executor = ThreadPoolExecutor(threads)

    def bandwidth(self) -> float:
        """Copy the next quarter and return the bandwidth in GB/s."""
        start = next(self._offsets)
        thread_bytes = self._length // self._threads

        def copy_part(thread: int) -> None:
            offset = start + thread * thread_bytes
            target, source = self._target.ctypes.data + offset, self._source.ctypes.data + offset
            ctypes.memmove(target, source, thread_bytes)

        elapsed_s = wall_seconds(lambda: list(self._executor.map(copy_part, range(self._threads))))
        return self._length / elapsed_s / 1e9
