"""What a process holds, and whether that grows over time."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kvferry_bench.workloads.ledger import BrokenPromise

SPARE_DESCRIPTORS = 8  # connections come and go
_SPARE_SHARE_OF_MEMORY = 0.05
# The leader's malloc arenas take minutes to reach their size, so less time cannot show a leak.
LONG_ENOUGH_S = 600


class Footprint(NamedTuple):
    resident_bytes: int
    descriptors: int


def footprint_of(pid: int) -> Footprint:
    process = Path("/proc", str(pid))
    status = (process / "status").read_text().split()
    resident_kib = int(status[status.index("VmRSS:") + 1])
    return Footprint(resident_kib << 10, len(list((process / "fd").iterdir())))


def by_quarter(samples: Sequence[Footprint]) -> list[Footprint]:
    """The medians of each quarter of the samples, of which there must be four at least."""
    quarters = (samples[n * len(samples) // 4 : (n + 1) * len(samples) // 4] for n in range(4))
    return [Footprint(*map(statistics.median_low, zip(*part, strict=True))) for part in quarters]


def check_flat(name: str, quarters: Sequence[Footprint], seconds: float) -> None:
    """The first quarter is for warming up."""
    early, late = quarters[1], quarters[-1]
    grown = late.resident_bytes > early.resident_bytes * (1 + _SPARE_SHARE_OF_MEMORY)
    if grown and seconds >= LONG_ENOUGH_S:
        sizes = f"{early.resident_bytes:,} to {late.resident_bytes:,} bytes"
        raise BrokenPromise(f"the memory of {name} has grown from {sizes}")
    if late.descriptors > early.descriptors + SPARE_DESCRIPTORS:
        counts = f"{early.descriptors} to {late.descriptors}"
        raise BrokenPromise(f"the file descriptors of {name} have grown from {counts}")
