"""A locked file that uses direct I/O and preallocation where its file system supports them."""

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

# Direct I/O needs aligned buffers, offsets and lengths. No current disk needs more than this.
ALIGNMENT = 4096
_CLOSE_POLL_S = 0.01
_FALLOC_FL_ZERO_RANGE = 0x10
_ZEROS_PER_WRITE = 1 << 20

# os.posix_fallocate is avoided because it writes to every page if the file system cannot reserve.
_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


class File:
    """Owns a file's descriptor and an exclusive lock on it, until `close`.

    Any thread may read and write, and failures raise OSError. Each call is timed, so that the event
    loop can tell a hung disk from `longest_wait_s` without touching it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.direct = False
        self.reserved = True
        self._call_started_at: dict[int, float] = {}  # For the calls in progress, by thread.
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            raise StartupError(
                f"{path} is not a regular file; remove it, or give another --disk-dir"
            )
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(
                f"{path} is in use by another worker; stop that one, or give another --group or"
                " --disk-dir"
            ) from None

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    @property
    def allocated_bytes(self) -> int:
        """The space that the file takes on the disk, which is less than `size` if it is sparse."""
        return os.fstat(self._descriptor).st_blocks * 512

    @property
    def longest_wait_s(self) -> float:
        """How long the oldest read, write or sync in progress has taken so far."""
        now = time.monotonic()
        return now - min(self._call_started_at.copy().values(), default=now)

    def close(self) -> None:
        """Wait for the calls in progress, and release the file. Later calls raise OSError."""
        descriptor, self._descriptor = self._descriptor, -1
        while self._call_started_at:  # A late call must not reach a file that reuses the number.
            time.sleep(_CLOSE_POLL_S)
        os.close(descriptor)

    def try_direct_io(self) -> None:
        """Use direct I/O if it works. Some file systems accept the flag but refuse the reads."""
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
        """Let only the owner read and write the file."""
        with contextlib.suppress(OSError):  # Not every file system has permissions.
            os.fchmod(self._descriptor, 0o600)

    def truncate_to(self, size: int) -> None:
        """Shrink the file to `size`, if it is larger."""
        if self.size > size:
            os.ftruncate(self._descriptor, size)

    def reserve(self, size: int) -> None:
        """Allocate `size` bytes. Where the file system cannot, make a sparse file of that size."""
        before = self.size
        if _fallocate(self._descriptor, 0, 0, size) == 0:
            return
        number = ctypes.get_errno()
        if number not in (errno.EOPNOTSUPP, errno.ENOSYS):
            self.truncate_to(before)
            raise OSError(number, os.strerror(number))
        self.reserved = False
        os.ftruncate(self._descriptor, size)

    def read(self, offset: int, length: int) -> bytes:
        """Return `length` bytes from `offset`, padded with zeros past the end of the file."""
        buffer = _aligned_buffer(length)
        self.read_into(offset, buffer)
        return buffer.tobytes()

    def read_into(self, offset: int, buffer: memoryview) -> bool:
        """Fill `buffer` from `offset`. Return False if the file ends first."""
        while (count := self._timed(os.preadv, [buffer], offset)) < len(buffer):
            if count == 0 or offset + count >= self.size:
                return False
            offset, buffer = offset + count, buffer[count:]
        return True

    def write(self, offset: int, data: bytes | memoryview) -> None:
        """Write all of `data` at `offset`."""
        while (count := self._timed(os.pwrite, data, offset)) < len(data):
            if count == 0:
                raise OSError(errno.EIO, "nothing could be written")
            offset, data = offset + count, data[count:]

    def zero(self, offset: int, length: int) -> None:
        """Make an aligned range read as zeros, as far as it lies within the file."""
        end = min(offset + length, self.size)
        # Most file systems can do this without writing to the range.
        if offset < end and self._timed(_fallocate, _FALLOC_FL_ZERO_RANGE, offset, end - offset):
            zeros = _aligned_buffer(_ZEROS_PER_WRITE)
            for start in range(offset, end, _ZEROS_PER_WRITE):
                self.write(start, zeros[: end - start])

    def write_durably(self, offset: int, data: bytes) -> None:
        """Write `data`, which need not be aligned in memory, and sync the file."""
        buffer = _aligned_buffer(len(data))
        buffer[:] = data
        self.write(offset, buffer)
        self.sync()

    def sync(self) -> None:
        self._timed(os.fsync)

    def _timed(self, call: Callable[..., T], *arguments: Any) -> T:
        thread = threading.get_ident()
        self._call_started_at[thread] = time.monotonic()
        try:
            return call(self._descriptor, *arguments)
        finally:
            del self._call_started_at[thread]


def _aligned_buffer(length: int) -> memoryview:
    return memoryview(mmap.mmap(-1, length, mmap.MAP_PRIVATE))
