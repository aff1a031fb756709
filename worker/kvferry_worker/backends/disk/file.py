"""One file that this process alone has open, used in the best way that its file system allows."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import stat
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from kvferry.daemon.settings import StartupError

T = TypeVar("T")

# Of buffers, offsets and lengths. No disk in use needs more for direct I/O.
ALIGNMENT = 4096

# Not os.posix_fallocate: where the file system cannot reserve, that writes to every page instead.
_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


class File:
    """Methods raise OSError. The lock lasts until the process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.direct = False
        self.reserved = True
        self._calls_began_at: dict[int, float] = {}  # of the calls under way, by thread
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            raise StartupError(f"{path} is not a regular file")
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"{path} is in use by another worker") from None

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    @property
    def allocated_bytes(self) -> int:
        return os.fstat(self._descriptor).st_blocks * 512

    @property
    def longest_wait_s(self) -> float:
        """How long the oldest read, write or sync that is under way has taken so far."""
        now = time.monotonic()
        return now - min(self._calls_began_at.copy().values(), default=now)

    def bypass_cache(self) -> None:
        """Use direct I/O if it works. Some file systems take the flag, and refuse the reads."""
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL)
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
            self.read(0, ALIGNMENT)
        except OSError as error:
            if error.errno == errno.EINVAL:
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags)
                return
        self.direct = True

    def make_private(self) -> None:
        with contextlib.suppress(OSError):  # not every file system has permissions
            os.fchmod(self._descriptor, 0o600)

    def shorten(self, size: int) -> None:
        if self.size > size:
            os.ftruncate(self._descriptor, size)

    def reserve(self, size: int) -> None:
        before = self.size
        if _fallocate(self._descriptor, 0, 0, size) == 0:
            return
        if (number := ctypes.get_errno()) not in (errno.EOPNOTSUPP, errno.ENOSYS):
            self.shorten(before)
            raise OSError(number, os.strerror(number))
        self.reserved = False
        os.ftruncate(self._descriptor, size)

    def read(self, offset: int, length: int) -> bytes:
        """Zeros stand for what lies past the end."""
        buffer = _aligned(length)
        self.read_into(offset, buffer)
        return buffer.tobytes()

    def read_into(self, offset: int, buffer: memoryview) -> bool:
        """False if the file ends first."""
        while (count := self._timed(os.preadv, [buffer], offset)) < len(buffer):
            if count == 0 or offset + count >= self.size:
                return False
            offset, buffer = offset + count, buffer[count:]
        return True

    def write(self, offset: int, data: bytes | memoryview) -> None:
        while (count := self._timed(os.pwrite, data, offset)) < len(data):
            if count == 0:
                raise OSError(errno.EIO, "nothing could be written")
            offset, data = offset + count, data[count:]

    def write_durably(self, offset: int, data: bytes) -> None:
        buffer = _aligned(len(data))
        buffer[:] = data
        self.write(offset, buffer)
        self.sync()

    def sync(self) -> None:
        self._timed(os.fsync)

    def _timed(self, call: Callable[..., T], *arguments: Any) -> T:
        self._calls_began_at[thread := threading.get_ident()] = time.monotonic()
        try:
            return call(self._descriptor, *arguments)
        finally:
            del self._calls_began_at[thread]


def _aligned(length: int) -> memoryview:
    return memoryview(mmap.mmap(-1, length, mmap.MAP_PRIVATE))
