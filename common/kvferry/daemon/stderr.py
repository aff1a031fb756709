"""A standard error that never blocks its writers, whatever its reader does.

Lines wait in a bounded queue, and one thread writes them out. When the queue is full the oldest
lines are dropped and counted, because the newest are the ones that explain an exit.
"""

import contextlib
import io
import os
import select
import stat
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

_QUEUE_BYTES = 1 << 20
_LAST_LINES_BYTES = 16 << 10
_DRAIN_TIMEOUT_S = 1.0
_STDERR = 2


class QueuedStderr(io.RawIOBase):
    """The binary stream under `sys.stderr`.

    It owns the queue and the one thread that writes it out. Any thread may call `write`. Every line
    is either written or counted in `dropped_lines`.
    """

    def __init__(self, describe_gap: Callable[[int], str]) -> None:
        """Start the writer thread. `describe_gap(n)` returns the line to log for n dropped ones."""
        self.dropped_lines = 0
        self._reported_lines = 0
        self._describe_gap = describe_gap
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        self._writing = False
        # The lock is reentrant, since a finalizer may print while this thread holds it.
        self._changed = threading.Condition(threading.RLock())
        self._descriptor = os.dup(_STDERR)
        _unblock_native_writers()
        threading.Thread(target=self._write_forever, name="stderr", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return _STDERR

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        lines = bytes(data)
        with self._changed:
            self._queue.append(lines)
            self._queued_bytes += len(lines)
            self._drop_down_to(_QUEUE_BYTES)
            self._changed.notify_all()
        return len(lines)

    def drain(self) -> None:
        """Wait until the queue has been written, for two seconds at most.

        If the reader is too slow, all but the newest lines are dropped after the first second.
        """
        with self._changed:
            if not self._changed.wait_for(self._is_drained, _DRAIN_TIMEOUT_S):
                self._drop_down_to(_LAST_LINES_BYTES)
                self._changed.wait_for(self._is_drained, _DRAIN_TIMEOUT_S)

    def _is_drained(self) -> bool:
        return not (self._queue or self._writing)

    def _drop_down_to(self, max_bytes: int) -> None:
        while self._queued_bytes > max_bytes and len(self._queue) > 1:
            self.dropped_lines += self._take_oldest().count(b"\n")

    def _take_oldest(self) -> bytes:
        lines = self._queue.popleft()
        self._queued_bytes -= len(lines)
        return lines

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue)
                self._writing = True
                dropped, batch = self.dropped_lines, self._take_oldest()
                # A write of up to PIPE_BUF is atomic, so daemons can share a pipe safely.
                while self._queue and len(batch) + len(self._queue[0]) <= select.PIPE_BUF:
                    batch += self._take_oldest()
            try:
                gap = dropped - self._reported_lines
                if gap:
                    self._write_all(f"{self._describe_gap(gap)}\n".encode())
                    self._reported_lines = dropped
                self._write_all(batch)
            except OSError:  # The reader has gone, or the disk is full.
                with self._changed:
                    self.dropped_lines += batch.count(b"\n")

    def _write_all(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # The parent process may have set O_NONBLOCK.
                poller = select.poll()
                poller.register(self._descriptor, select.POLLOUT)
                poller.poll()


def _unblock_native_writers() -> None:
    """Make direct writes to descriptor 2, such as those of UCX, lose lines instead of blocking.

    The pipe is opened again, because O_NONBLOCK on the inherited descriptor would also affect every
    other process that shares it. A socket, or another user's pipe, cannot be opened like this.
    """
    if stat.S_ISFIFO(os.fstat(_STDERR).st_mode):
        with contextlib.suppress(OSError):
            reopened = os.open(f"/proc/self/fd/{_STDERR}", os.O_WRONLY | os.O_NONBLOCK)
            os.dup2(reopened, _STDERR)
            os.close(reopened)
