"""Reuses temporary buffers, so that their number follows the copies that run at the same time."""

import asyncio
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

Buffer = TypeVar("Buffer")

_IDLE_TIMEOUT_S = 60.0


class BufferPool(Generic[Buffer]):
    """Owns the buffers that no thread is using, by the size of their blocks. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Each buffer is kept with the time at which it was returned, the oldest first.
        self._idle: defaultdict[int, deque[tuple[float, Buffer]]] = defaultdict(deque)

    @contextmanager
    def borrow(self, block_bytes: int, allocate: Callable[[int], Buffer]) -> Iterator[Buffer]:
        """Yield the most recently used buffer for blocks of this size, or else a new one.

        After an error the buffer is dropped, since a copy that failed may not be done with it.
        """
        with self._lock:
            idle = self._idle[block_bytes]
            buffer = idle.pop()[1] if idle else None
        if buffer is None:
            buffer = allocate(block_bytes)
        yield buffer
        with self._lock:
            idle.append((time.monotonic(), buffer))

    def free_idle(self, idle_s: float) -> None:
        """Free the buffers that have not been used for `idle_s` seconds."""
        cutoff = time.monotonic() - idle_s
        with self._lock:
            for idle in self._idle.values():
                while idle and idle[0][0] <= cutoff:
                    idle.popleft()

    async def run(self) -> None:
        """Free the buffers that have been idle for a while, until cancelled."""
        while True:
            await asyncio.sleep(_IDLE_TIMEOUT_S / 10)
            self.free_idle(_IDLE_TIMEOUT_S)
