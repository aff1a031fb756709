"""Facts about the machine, which are printed with the figures that were measured on it."""

import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

from kvferry.memory import cuda
from kvferry_worker.copy.copier import PATHS


class CpuTicks(NamedTuple):
    """The CPU time since boot, in clock ticks, that was used here or stolen by a hypervisor."""

    busy: int
    stolen: int


def describe_machine(gpu: int | None) -> str:
    """Return one line that names the GPU (if given), the CPU, its cores and the copy kernel."""
    model_name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model_name[1] if model_name else platform.machine()
    description = f"{processor}, {len(os.sched_getaffinity(0))} cores, copy path {PATHS[0]}"
    return description if gpu is None else f"{_gpu_name(gpu)}, {description}"


def read_cpu_ticks() -> CpuTicks:
    """Return the machine's CPU time so far, summed over all cores."""
    user, nice, system, *_, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    return CpuTicks(user + nice + system, stolen)


def stolen_fraction_since(before: CpuTicks) -> float:
    """Return the fraction of the CPU time wanted since `before` that a hypervisor took away.

    Stolen time skews the ratios, because it slows kvferry's many processes more than it slows the
    two of a baseline.
    """
    now = read_cpu_ticks()
    busy, stolen = now.busy - before.busy, now.stolen - before.stolen
    return stolen / (busy + stolen)


def _gpu_name(gpu: int) -> str:
    name: bytes = cuda.call("cuDeviceGetName", 100, cuda.call("cuDeviceGet", gpu))
    return name.partition(b"\0")[0].decode()
