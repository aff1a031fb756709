"""Allocates host memory that another process can map, and finds the file behind an address."""

import contextlib
import ctypes
import fcntl
import math
import mmap
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kvferry.errors import InvalidLayout, InvalidRequest
from kvferry.validation.arguments import check_int

# Python from conda is built without os.memfd_create and these constants, so libc is called instead.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_SHRINK = 1, 2, 1033, 2


def memory_file(name: str, size: int) -> int:
    """Create a zeroed, anonymous in-memory file that cannot shrink, and return its descriptor."""
    create = ctypes.CDLL(None, use_errno=True).memfd_create
    descriptor: int = create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def shared_array(shape: int | Sequence[int], dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """Return a zeroed array in shared memory, which can be attached to a worker.

    `torch.from_numpy` turns it into a tensor. The memory has no name in any file system, so it is
    freed when the last process that uses it exits, even if that process is killed.
    """
    axes = [check_int(n, "a length") for n in (shape if isinstance(shape, Sequence) else [shape])]
    count = math.prod(axes)
    try:
        size = max(1, count * np.dtype(dtype).itemsize)
    except (TypeError, ValueError):
        raise InvalidRequest(f"{dtype!r:.40} is not one of numpy's dtypes") from None
    descriptor = memory_file("kvferry", size)
    try:
        memory = mmap.mmap(descriptor, size)  # The mapping keeps a duplicate descriptor.
    finally:
        os.close(descriptor)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(axes)


@dataclass
class SharedMapping:
    """A file that this process has mapped at addresses `start` to `end`, from its `offset` on."""

    start: int
    end: int
    offset: int
    file: tuple[int, int]  # The file's device and inode numbers.
    path: str

    def open(self) -> int:
        """Return a new descriptor of the mapped file.

        Most such files have no path, so this also searches the process's open descriptors.
        """
        for path in [self.path, *map(str, Path("/proc/self/fd").iterdir())]:
            with contextlib.suppress(OSError):
                found = Path(path).stat()
                # Overlay file systems report another device here than in the memory map.
                same_path = found.st_ino == self.file[1] and os.path.realpath(path) == self.path
                if same_path or (found.st_dev, found.st_ino) == self.file:
                    return os.open(path, os.O_RDWR | os.O_CLOEXEC)
        raise InvalidLayout(
            f"the memory at {self.path} cannot be shared with a worker, because its file is no"
            " longer open; allocate it with kvferry.shared_array"
        )


def shared_mappings() -> list[SharedMapping]:
    """Return this process's writable shared mappings, rejoining any that the kernel has split."""
    mappings: list[SharedMapping] = []
    for mapping in _read_memory_map():
        last = mappings[-1] if mappings else None
        if (
            last
            and (last.file, last.end) == (mapping.file, mapping.start)
            and last.offset + last.end - last.start == mapping.offset
        ):
            last.end = mapping.end
        else:
            mappings.append(mapping)
    return mappings


def _read_memory_map() -> Iterator[SharedMapping]:
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")[:-1]:
        span, permissions, offset, device, inode, *path = line.split(maxsplit=5)
        if permissions.startswith("rw") and permissions.endswith("s"):
            start, end = (int(address, 16) for address in span.split("-"))
            file = os.makedev(*(int(part, 16) for part in device.split(":"))), int(inode)
            yield SharedMapping(start, end, int(offset, 16), file, "".join(path))
