"""The memory of owned pools: whether there is enough, and getting it."""

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvferry.daemon.settings import StartupError, format_size

_HUGE_PAGE = 2 << 20
# A control group's files for its limit and its usage, and the prefix of the fields in memory.stat
# that count its descendants too.
_CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_CGROUP_V2 = "memory.max", "memory.current", ""
# The page cache, which the kernel gives up before it kills anything. The fields "cache" and "file"
# would not do, because they include tmpfs and shared memory, which it cannot give up.
_RECLAIMABLE = "active_file", "inactive_file"


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeroed memory, aligned to huge pages and on them where the system allows.

    It is touched now, so that no transfer pays for page faults or meets the out-of-memory killer.
    """
    try:
        mapping = mmap.mmap(-1, -(-size // _HUGE_PAGE) * _HUGE_PAGE + _HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError as error:
        raise StartupError(f"cannot allocate {format_size(size)}: {error.strerror}") from None
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(mapping, np.uint8)
    memory = whole[-whole.ctypes.data % _HUGE_PAGE :][:size]
    memory[:: mmap.PAGESIZE] = 0
    return memory


def check_available(size: int, root: Path = Path("/")) -> None:
    """Refuse what the machine, or a container's limit, has no room for."""
    available, where = min(
        [
            (_field(root / "proc/meminfo", "MemAvailable:") << 10, "on this machine"),
            *((room, "under the container's memory limit") for room in _cgroup_room(root)),
        ]
    )
    if size > available:
        raise StartupError(
            f"the pools need {format_size(size)} of memory, but only"
            f" {format_size(max(available, 0))} is available {where}"
        )


def _cgroup_room(root: Path) -> Iterator[int]:
    """What is left under the limit of this process's control group, and of each above it."""
    with contextlib.suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            limit, usage, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
            own = Path(path.lstrip("/"))
            for level in (own, *own.parents):
                folder = root / "sys/fs/cgroup" / ("memory" if controllers else "") / level
                with contextlib.suppress(OSError, ValueError):  # not visible, or "max"
                    free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    yield free + _page_cache(folder / "memory.stat", prefix)


def _page_cache(stat: Path, prefix: str) -> int:
    fields = dict(line.split() for line in stat.read_text().splitlines())
    return sum(int(fields.get(prefix + name, 0)) for name in _RECLAIMABLE)


def _field(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])
