"""How fast blocks move between device and host, against one large memcpy."""

import ctypes
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kvferry import Client
from kvferry_cli.bench.figures import A, B, C, Figure, Shape, medians, seconds
from kvferry_cli.bench.settings import BenchSettings
from kvferry_cli.bench.traffic import Traffic
from kvferry_cli.processes import LocalCluster
from kvferry_worker.memory import allocate

THREADS = 2
_BARS = {A: 0.80, B: 0.50, C: None}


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
    routes = [
        route for pool in ("device", "attached") for route in [(pool, "host"), ("host", pool)]
    ]
    with Traffic(client, shape, blocks, ["device", "host"]) as traffic:
        contenders = (partial(traffic.rate, *route) for route in routes)
        baseline, *rates = medians(rounds, memcpy.rate, *contenders)
        traffic.check("host", "device", "host")

    for (source, target), value in zip(routes, rates, strict=True):
        bar = None if "attached" in (source, target) else _BARS[shape]
        name = f"{source} to {target}, shape {shape.name}"
        yield Figure(name, value, "GB/s", "memcpy", baseline, at_least=bar)
