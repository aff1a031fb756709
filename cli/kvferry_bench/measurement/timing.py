"""Timers, and a fair way to compare several measurements on a noisy machine."""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterable


def wall_seconds(action: Callable[[], object]) -> float:
    """Call `action` and return how long it took."""
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def cpu_seconds(pids: Iterable[int], action: Callable[[], object]) -> float:
    """Call `action` and return the total CPU time that the given processes used while it ran."""
    clocks = [_cpu_clock_id(pid) for pid in pids]
    before = sum(map(time.clock_gettime, clocks))
    action()
    return sum(map(time.clock_gettime, clocks)) - before


def interleaved_medians(rounds: int, *measurements: Callable[[], float]) -> list[float]:
    """Return the median of each measurement over `rounds` rounds, after one warm-up round.

    Each round calls every measurement once. A machine whose speed drifts therefore affects them all
    alike, and their ratios stay meaningful.
    """
    results = [[measure() for measure in measurements] for _ in range(rounds + 1)]
    return [statistics.median(samples) for samples in zip(*results[1:], strict=True)]


def _cpu_clock_id(pid: int) -> int:
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return clock.value
