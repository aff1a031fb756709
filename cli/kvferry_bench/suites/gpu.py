"""Bandwidth between a GPU and the host pool, compared with one large copy and with torch."""

import sys
from collections.abc import Callable, Iterator
from functools import partial

from kvferry import Client
from kvferry_bench.baselines import torch_copy
from kvferry_bench.baselines.gpu_memcpy import GpuMemcpy
from kvferry_bench.measurement.figure import Figure
from kvferry_bench.measurement.shapes import SHAPE_A, SHAPE_B, SHAPE_C, Shape
from kvferry_bench.measurement.timing import interleaved_medians
from kvferry_bench.suites.config import BenchConfig
from kvferry_bench.suites.timed_transfers import TimedTransfers
from kvferry_engine.local_cluster import LocalCluster

# The lowest acceptable ratio to each baseline, by shape.
_GOALS: dict[str, dict[Shape, float]] = {
    "one large copy": {SHAPE_A: 0.90, SHAPE_B: 0.80},
    "torch": {SHAPE_A: 1, SHAPE_B: 1},
}


def measure(config: BenchConfig) -> Iterator[Figure]:
    """Yield the bandwidth in each direction for each shape, once for each baseline."""
    gpu = config.gpu or 0
    pool_bytes, rounds = (16 << 20, 1) if config.quick else (2 << 30, 21)
    memcpy = GpuMemcpy(gpu, pool_bytes // 4)
    has_torch = torch_copy.is_installed(with_gpu=True)
    if not has_torch:
        print("torch is missing or cannot use a GPU, so it is not measured", file=sys.stderr)
    for shape in (SHAPE_A, SHAPE_B, SHAPE_C):
        pool_blocks = pool_bytes // shape.block_bytes
        with LocalCluster(log_level="warning") as cluster, Client(cluster.address) as client:
            pools = shape.worker_settings(device=pool_blocks, host=pool_blocks)
            cluster.add_group(gpu=gpu, log_level="warning", **pools)
            with TimedTransfers(client, shape, pool_blocks, ["device", "host"]) as transfers:
                baselines: dict[str, Callable[[bool], float]] = {"one large copy": memcpy.bandwidth}
                if has_torch:
                    baselines["torch"] = torch_copy.TorchCopy(
                        f"cuda:{gpu}", shape, pool_blocks, transfers.transfer_blocks
                    ).bandwidth
                yield from _measure_shape(transfers, shape, baselines, rounds)
                transfers.verify("host", "device", "host")


def _measure_shape(
    transfers: TimedTransfers,
    shape: Shape,
    baselines: dict[str, Callable[[bool], float]],
    rounds: int,
) -> Iterator[Figure]:
    for source, target in (("device", "host"), ("host", "device")):
        value, *baseline_values = interleaved_medians(
            rounds,
            partial(transfers.bandwidth, source, target),
            *(partial(bandwidth, target == "host") for bandwidth in baselines.values()),
        )
        name = f"{source} to {target}, shape {shape.name}"
        for baseline_name, baseline in zip(baselines, baseline_values, strict=True):
            goal = _GOALS[baseline_name].get(shape)
            yield Figure(name, value, "GB/s", baseline_name, baseline, at_least=goal)
