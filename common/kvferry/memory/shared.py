"""Memory that another process can map: making it, and finding the file behind an address."""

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
from kvferry.validation.arguments import check_whole

# Linux's own numbers and call: a Python from conda is built without them.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_SHRINK = 1, 2, 1033, 2


def memory_file(name: str, size: int) -> int:
    """The descriptor of zeroed memory that has no name in any file system, and cannot shrink."""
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
    """A zeroed array that can be attached; `torch.from_numpy` makes a tensor of it.

    It has no name in any file system, so it is gone when its last user is, however that ends.
    """
    axes = [check_whole(n, "a length") for n in (shape if isinstance(shape, Sequence) else [shape])]
    count = math.prod(axes)
    try:
        size = max(1, count * np.dtype(dtype).itemsize)
    except (TypeError, ValueError):
        raise InvalidRequest(f"{dtype!r:.40} is not one of numpy's dtypes") from None
    descriptor = memory_file("kvferry", size)
    try:
        memory = mmap.mmap(descriptor, size)  # keeps a descriptor of its own
    finally:
        os.close(descriptor)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(axes)


@dataclass
class SharedMapping:
    """Addresses `start` to `end` of this process show a file, from `offset` on."""

    start: int
    end: int
    offset: int
    file: tuple[int, int]  # device and inode
    path: str

    def open(self) -> int:
        """A new descriptor of the file. Most have no name, but their maker still has them open."""
        for path in [self.path, *map(str, Path("/proc/self/fd").iterdir())]:
            with contextlib.suppress(OSError):
                found = Path(path).stat()
                # Overlay file systems report another device here than in the memory map.
                named = found.st_ino == self.file[1] and os.path.realpath(path) == self.path
                if named or (found.st_dev, found.st_ino) == self.file:
                    return os.open(path, os.O_RDWR | os.O_CLOEXEC)
        raise InvalidLayout(
            f"the memory at {self.path} cannot be passed on, as no descriptor of it is open;"
            " allocate it with kvferry.shared_array"
        )


def shared_mappings() -> list[SharedMapping]:
    """This process's writable, shared mappings, with those joined that the kernel has split."""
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
