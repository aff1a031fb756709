"""Maps an engine's shared memory into the worker, and unmaps it.

Filling or emptying the page tables of a large pool takes seconds. A system call that does so holds
the kernel's lock on the address space, which any thread needs in order to allocate, and some of
`mmap`'s methods hold the GIL as well. So the work is done a slice at a time, without the GIL.
"""

import ctypes
import errno
import logging
import mmap
import os

import numpy as np

from kvferry.errors import InvalidLayout

log = logging.getLogger("kvferry.worker")

_SLICE_BYTES = 8 << 20
_MADV_POPULATE_READ = 22  # Linux has it from 5.14 on.

_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class FileMapping(mmap.mmap):
    """A shared, writable mapping of a file. It has a descriptor of its own until it is closed."""

    def slice_starts(self) -> range:
        """Return the offset of each slice, to pass to `fault_in`."""
        return range(0, len(self), _SLICE_BYTES)

    def fault_in(self, start: int) -> None:
        """Map the pages of the slice that begins at `start`, so that no transfer pays for them."""
        failure = self._advise(start, _MADV_POPULATE_READ)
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
            self._advise(start, mmap.MADV_DONTNEED)  # If this fails, unmapping does the work.
        try:
            super().close()
        except BufferError:
            log.exception("an engine's memory stays mapped until the last view of it is dropped")

    def _advise(self, start: int, advice: int) -> int:
        """Call madvise for one slice. Return its errno, or zero."""
        # `mmap.madvise` would hold the GIL, so this calls the C library with the raw address.
        address = np.frombuffer(self, np.uint8).__array_interface__["data"][0]
        failed = _madvise(address + start, min(_SLICE_BYTES, len(self) - start), advice)
        return ctypes.get_errno() if failed else 0
