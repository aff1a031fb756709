"""What a benchmark yields, and how contenders are timed."""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """The bar is on the ratio to the baseline, or on the value itself if there is none."""

    name: str
    value: float
    unit: str
    baseline_name: str = ""
    baseline: float | None = None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.baseline is None else self.value / self.baseline

    @property
    def met(self) -> bool | None:
        judged = self.value if self.ratio is None else self.ratio
        if self.at_least is not None:
            return judged >= self.at_least
        return None if self.at_most is None else judged <= self.at_most


@dataclass(frozen=True)
class Shape:
    name: str
    segments: int
    segment_bytes: int

    @property
    def block_bytes(self) -> int:
        return self.segments * self.segment_bytes

    def pools(self, **blocks: int) -> dict[str, int]:
        """A worker's settings for pools of so many blocks."""
        sizes = {f"{name}_size": count * self.block_bytes for name, count in blocks.items()}
        return {"block_bytes": self.block_bytes, "segments": self.segments, **sizes}


A = Shape("A", 64, 32 << 10)  # Llama-3-8B
B = Shape("B", 160, 4 << 10)  # one rank in eight of Llama-3-70B
C = Shape("C", 48, 512)  # a tiny model


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def processor_seconds(pids: Iterable[int], action: Callable[[], object]) -> float:
    """What these processes use between them, meanwhile."""
    clocks = []
    for pid in pids:
        ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock := ctypes.c_int()))
        clocks.append(clock.value)
    before = sum(map(time.clock_gettime, clocks))
    action()
    return sum(map(time.clock_gettime, clocks)) - before


def medians(rounds: int, *contenders: Callable[[], float]) -> list[float]:
    """Each contender's median over rounds taken in turn, after one round to warm up."""
    results = [[contender() for contender in contenders] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*results[1:], strict=True)]
