"""Reads how much memory and how many file descriptors a process holds."""

from pathlib import Path
from typing import NamedTuple


class Footprint(NamedTuple):
    """A process's resident memory and its number of open file descriptors."""

    resident_bytes: int
    descriptors: int


def footprint_of(pid: int) -> Footprint:
    """Return a process's current footprint, as /proc reports it."""
    process = Path("/proc", str(pid))
    status = (process / "status").read_text().split()
    resident_kib = int(status[status.index("VmRSS:") + 1])
    return Footprint(resident_kib << 10, len(list((process / "fd").iterdir())))
