"""How fast blocks move between a GPU and the host, against one large copy and against torch."""

import sys
from collections.abc import Callable, Iterator
from functools import partial

from kvferry import Client
from kvferry.memory import cuda
from kvferry_bench import torch_copy
from kvferry_bench.figures import A, B, C, Figure, Shape, medians, seconds
from kvferry_bench.settings import BenchSettings
from kvferry_bench.traffic import Traffic
from kvferry_engine.local_cluster import LocalCluster
from kvferry_worker.memory.gpu import allocate_on_gpu, lock
from kvferry_worker.memory.host import allocate

_BARS = {A: 0.90, B: 0.80, C: None}


def name_of(gpu: int) -> str:
    name: bytes = cuda.call("cuDeviceGetName", 100, cuda.call("cuDeviceGet", gpu))
    return name.partition(b"\0")[0].decode()


class LargeCopy:
    def __init__(self, gpu: int, size: int) -> None:
        self._gpu, self._on_gpu, self._host = gpu, allocate_on_gpu(gpu, size), allocate(size)
        lock(gpu, self._host)
        with cuda.using(gpu):
            self._stream = cuda.call("cuStreamCreate", 0)

    def rate(self, to_host: bool) -> float:
        ends = self._host.ctypes.data, self._on_gpu.address

        def copy() -> None:
            cuda.call(
                "cuMemcpyAsync", *ends[:: 1 if to_host else -1], len(self._host), self._stream
            )
            cuda.call("cuStreamSynchronize", self._stream)

        with cuda.using(self._gpu):
            return len(self._host) / seconds(copy) / 1e9


def measure(settings: BenchSettings) -> Iterator[Figure]:
    gpu = settings.gpu or 0
    pool_bytes, rounds = (16 << 20, 1) if settings.quick else (2 << 30, 21)
    large = LargeCopy(gpu, pool_bytes // 4)
    if not (torch := torch_copy.installed(with_gpu=True)):
        print("torch has no GPU here, so the bar against it is not measured", file=sys.stderr)
    for shape in (A, B, C):
        blocks = pool_bytes // shape.block_bytes
        with LocalCluster(log_level="warning") as cluster, Client(cluster.address) as client:
            cluster.add_group(
                gpu=gpu, log_level="warning", **shape.pools(device=blocks, host=blocks)
            )
            with Traffic(client, shape, blocks, ["device", "host"]) as traffic:
                rivals: list[Callable[[bool], float]] = [large.rate]
                if torch:
                    by_torch = torch_copy.TorchCopy(f"cuda:{gpu}", shape, blocks, traffic.count)
                    rivals.append(by_torch.rate)
                yield from _measure_shape(traffic, shape, rivals, rounds)
                traffic.check("host", "device", "host")


def _measure_shape(
    traffic: Traffic, shape: Shape, rivals: list[Callable[[bool], float]], rounds: int
) -> Iterator[Figure]:
    for source, target in (("device", "host"), ("host", "device")):
        others = (partial(rival, target == "host") for rival in rivals)
        value, large, *by_torch = medians(rounds, partial(traffic.rate, source, target), *others)
        name = f"{source} to {target}, shape {shape.name}"
        yield Figure(name, value, "GB/s", "one large copy", large, _BARS[shape])
        for baseline in by_torch:
            yield Figure(name, value, "GB/s", "torch", baseline, _BARS[shape] and 1)
