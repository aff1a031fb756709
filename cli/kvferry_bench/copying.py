"""How fast blocks move between device and host, against one large memcpy, NIXL and torch."""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kvferry import Client
from kvferry_bench import nixl, torch_copy
from kvferry_bench.figures import A, B, C, Figure, Shape, medians, seconds
from kvferry_bench.settings import BenchSettings
from kvferry_bench.traffic import Traffic
from kvferry_engine.local_cluster import LocalCluster
from kvferry_worker.memory.host import allocate

THREADS = 2
_GOALS: dict[str, dict[Shape, float]] = {
    "memcpy": {A: 0.95, B: 0.70, C: 0.25},
    "NIXL": {A: 3, B: 8},
    "torch": {},
}
_ROUTES = [route for pool in ("device", "attached") for route in [(pool, "host"), ("host", pool)]]


class Memcpy:
    """One large copy, shared between threads, each time from a part that no cache holds."""

    def __init__(self, size: int) -> None:
        self._source, self._target = allocate(size), allocate(size)
        self._source[:] = 1
        self.length = size // 4
        self._offsets = itertools.cycle(range(0, size, self.length))
        self._threads = ThreadPoolExecutor(THREADS)

    def rate(self) -> float:
        start, share = next(self._offsets), self.length // THREADS

        def copy(index: int) -> None:
            at = start + index * share
            ctypes.memmove(self._target.ctypes.data + at, self._source.ctypes.data + at, share)

        return self.length / seconds(lambda: list(self._threads.map(copy, range(THREADS)))) / 1e9


def measure(settings: BenchSettings) -> Iterator[Figure]:
    quick = settings.quick
    pool_bytes = 32 << 20 if quick else 2 << 30
    memcpy = Memcpy(pool_bytes)
    for shape in (A, B, C):
        blocks = pool_bytes // shape.block_bytes
        with LocalCluster(log_level="warning") as cluster, Client(cluster.address) as client:
            pools = shape.pools(device=blocks, host=blocks)
            cluster.add_group(copy_threads=THREADS, log_level="warning", **pools)
            yield from _measure_shape(client, shape, blocks, memcpy, 3 if quick else 21)


def _measure_shape(
    client: Client, shape: Shape, blocks: int, memcpy: Memcpy, rounds: int
) -> Iterator[Figure]:
    with Traffic(client, shape, blocks, ["device", "host"]) as traffic:
        contenders = (partial(traffic.rate, *route) for route in _ROUTES)
        baseline, *rates = medians(rounds, memcpy.rate, *contenders)
        for route, value in zip(_ROUTES, rates, strict=True):
            yield _figure(route, shape, value, "memcpy", baseline)
        for name, rival in _rivals(shape, blocks, traffic.count):
            for route in _ROUTES[:2]:
                turns = partial(traffic.rate, *route), partial(rival, route[1] == "host")
                value, baseline = medians(rounds // 2, *turns)
                yield _figure(route, shape, value, name, baseline)
        traffic.check("host", "device", "host")


def _rivals(shape: Shape, blocks: int, count: int) -> Iterator[tuple[str, Callable[[bool], float]]]:
    """Those that are installed."""
    if nixl.installed():
        with nixl.NixlMemory(shape, blocks, count, THREADS) as by_nixl:
            yield "NIXL", by_nixl.rate
    if torch_copy.installed():
        yield "torch", torch_copy.TorchCopy("cpu", shape, blocks, count).rate


def _figure(
    route: tuple[str, str], shape: Shape, value: float, rival: str, theirs: float
) -> Figure:
    goal = None if "attached" in route else _GOALS[rival].get(shape)
    return Figure(f"{' to '.join(route)}, shape {shape.name}", value, "GB/s", rival, theirs, goal)
