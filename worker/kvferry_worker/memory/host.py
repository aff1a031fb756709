"""Allocates host memory for the worker's own pools, and checks first that enough is available."""

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvferry.daemon.settings import StartupError, format_size

HUGE_PAGE_BYTES = 2 << 20
# A control group's files for its limit and its usage, and the prefix of the fields in memory.stat
# that count its descendants too.
_CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_CGROUP_V2 = "memory.max", "memory.current", ""
# These fields count the page cache, which the kernel reclaims before it kills a process. The fields
# "cache" and "file" would be wrong, because they include tmpfs and shared memory, which it cannot.
_RECLAIMABLE = "active_file", "inactive_file"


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
    memory[:: mmap.PAGESIZE] = 0
    return memory


def check_available(size: int, root: Path = Path("/")) -> None:
    """Raise StartupError if the machine, or a container's limit, has no room for `size` bytes."""
    available, where = min(
        [
            (_read_number(root / "proc/meminfo", "MemAvailable:") << 10, "on this machine"),
            *((room, "under the container's memory limit") for room in _cgroup_room(root)),
        ]
    )
    if size > available:
        raise StartupError(
            f"the pools need {format_size(size)} of memory, but only"
            f" {format_size(max(available, 0))} is available {where}"
        )


def _cgroup_room(root: Path) -> Iterator[int]:
    """Yield the bytes left under the limit of this process's control group and of each ancestor."""
    with contextlib.suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            limit, usage, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
            own = Path(path.lstrip("/"))
            for level in (own, *own.parents):
                folder = root / "sys/fs/cgroup" / ("memory" if controllers else "") / level
                # The folder may not be visible in a container, and the limit may be "max".
                with contextlib.suppress(OSError, ValueError):
                    free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    yield free + _page_cache_bytes(folder / "memory.stat", prefix)


def _page_cache_bytes(stat: Path, prefix: str) -> int:
    fields = dict(line.split() for line in stat.read_text().splitlines())
    return sum(int(fields.get(prefix + name, 0)) for name in _RECLAIMABLE)


def _read_number(path: Path, name: str) -> int:
    """Return the number that follows the word `name` in a file such as /proc/meminfo."""
    words = path.read_text().split()
    return int(words[words.index(name) + 1])
