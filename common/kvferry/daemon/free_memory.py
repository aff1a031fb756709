"""Finds how much more memory this process may use, on its machine and in its container."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

# A control group's files for its limit and its usage, and the prefix of the fields in memory.stat
# that count its descendants too.
_CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_CGROUP_V2 = "memory.max", "memory.current", ""
# These fields count the page cache, which the kernel reclaims before it kills a process. The fields
# "cache" and "file" would be wrong, because they include tmpfs and shared memory, which it cannot.
_RECLAIMABLE = "active_file", "inactive_file"


def free_memory(root: Path = Path("/")) -> tuple[int, str]:
    """Return the bytes that are available, and words for where the tightest bound is."""
    available, where = min(
        [
            (_read_number(root / "proc/meminfo", "MemAvailable:") << 10, "on this machine"),
            *((room, "under the container's memory limit") for room in _cgroup_room(root)),
        ]
    )
    return max(available, 0), where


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
