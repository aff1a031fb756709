"""Maps an engine's shared memory into the worker, and unmaps it.

Filling or emptying the page tables of a large pool takes seconds. A system call that does so holds
the kernel's lock on the address space, which any thread needs in order to allocate, and some of
`mmap`'s methods hold the GIL as well. So the work is done a slice at a time, without the GIL.

Copying scattered segments is up to a third faster from huge pages, but most systems do not give
shared memory any by themselves. So a mapping can also ask for its pages to be converted.
"""

import ctypes
import errno
import logging
import mmap
import os
from typing import Self

import numpy as np

from kvferry.errors import InvalidLayout
from kvferry_worker.memory.host import HUGE_PAGE_BYTES

log = logging.getLogger("kvferry.worker")

_SLICE_BYTES = 8 << 20
_MADV_POPULATE_READ = 22  # Linux has it from 5.14 on.
_MADV_COLLAPSE = 25  # Linux has it from 6.1 on.
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.mmap.restype = ctypes.c_void_p


class FileMapping(mmap.mmap):
    """A shared, writable mapping of the start of a file. Unused memory may follow the file."""

    def __new__(cls, descriptor: int, length: int) -> Self:
        if os.fstat(descriptor).st_blksize >= HUGE_PAGE_BYTES:
            # The file has huge pages already, as on hugetlbfs, and the kernel must place them.
            return super().__new__(cls, descriptor, length)
        # Huge pages need an aligned address. From 6.7 on, Linux gives one to anonymous memory of
        # this size, so the file is mapped over such memory.
        padded = -(-length // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES
        self = super().__new__(cls, -1, padded, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(self._address, length, protection, flags, descriptor, 0) != self._address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return self

    def slice_starts(self) -> range:
        """Return the offset of each slice, to pass to the next two methods."""
        return range(0, len(self), _SLICE_BYTES)

    def convert_to_huge_pages(self, start: int) -> None:
        """Ask for huge pages in one slice. Where the kernel refuses, ordinary pages stay."""
        for page in range(start, min(start + _SLICE_BYTES, len(self)), HUGE_PAGE_BYTES):
            # The kernel converts only a range that has at least one page.
            self._advise(page, mmap.PAGESIZE, _MADV_POPULATE_READ)
            self._advise(page, HUGE_PAGE_BYTES, _MADV_COLLAPSE)

    def fault_in(self, start: int) -> None:
        """Map the pages of the slice that begins at `start`, so that no transfer pays for them."""
        failure = self._advise(start, _SLICE_BYTES, _MADV_POPULATE_READ)
        if failure == errno.EINVAL:
            # An older kernel lacks that advice, so read a byte of each page. numpy drops the GIL.
            np.frombuffer(self, np.uint8)[start : start + _SLICE_BYTES : mmap.PAGESIZE].max()
        elif failure:
            raise InvalidLayout(
                f"the memory has no pages for the bytes from {start:,} on ({os.strerror(failure)}):"
                " make room in the file system that holds it, such as /dev/shm"
            )

    def close(self) -> None:
        """Unmap the file. Its content is not changed."""
        if self.closed:
            return
        for start in self.slice_starts():
            # If this fails, unmapping does the work.
            self._advise(start, _SLICE_BYTES, mmap.MADV_DONTNEED)
        try:
            super().close()
        except BufferError:
            log.exception("an engine's memory stays mapped until the last view of it is dropped")

    @property
    def _address(self) -> int:
        address: int = np.frombuffer(self, np.uint8).__array_interface__["data"][0]
        return address

    def _advise(self, start: int, length: int, advice: int) -> int:
        """Call madvise for a range, or the part of it that exists. Return its errno, or zero."""
        # `mmap.madvise` would hold the GIL, so this calls the C library with the raw address.
        failed = _libc.madvise(self._address + start, min(length, len(self) - start), advice)
        return ctypes.get_errno() if failed else 0
