"""Bandwidth between the device and host pools, compared with memcpy, NIXL and torch."""

from collections.abc import Callable, Iterator
from functools import partial

from kvferry import Client
from kvferry_bench.baselines import nixl, torch_copy
from kvferry_bench.baselines.memcpy import Memcpy
from kvferry_bench.measurement.figure import Figure
from kvferry_bench.measurement.shapes import SHAPE_A, SHAPE_B, SHAPE_C, Shape
from kvferry_bench.measurement.timing import interleaved_medians
from kvferry_bench.suites.config import COPY_THREADS, BenchConfig
from kvferry_bench.suites.timed_transfers import TimedTransfers
from kvferry_engine.local_cluster import LocalCluster

# The lowest acceptable ratio to each baseline, by shape.
_GOALS: dict[str, dict[Shape, float]] = {
    "memcpy": {SHAPE_A: 0.95, SHAPE_B: 0.70, SHAPE_C: 0.25},
    "NIXL": {SHAPE_A: 3, SHAPE_B: 8},
    "torch": {SHAPE_C: 1},
}
_ATTACHED_GOALS = {SHAPE_A: 0.90, SHAPE_B: 0.70}  # These are ratios to memcpy.
_DEVICE_ROUTES = [("device", "host"), ("host", "device")]
_ALL_ROUTES = [*_DEVICE_ROUTES, ("attached", "host"), ("host", "attached")]


def measure(config: BenchConfig) -> Iterator[Figure]:
    """Yield the bandwidth of each route for each shape, once for each baseline."""
    pool_bytes, rounds = (32 << 20, 3) if config.quick else (2 << 30, 21)
    memcpy = Memcpy(pool_bytes, COPY_THREADS)
    for shape in (SHAPE_A, SHAPE_B, SHAPE_C):
        pool_blocks = pool_bytes // shape.block_bytes
        with LocalCluster(log_level="warning") as cluster, Client(cluster.address) as client:
            pools = shape.worker_settings(device=pool_blocks, host=pool_blocks)
            cluster.add_group(copy_threads=COPY_THREADS, log_level="warning", **pools)
            yield from _measure_shape(client, shape, pool_blocks, memcpy, rounds)


def _measure_shape(
    client: Client, shape: Shape, pool_blocks: int, memcpy: Memcpy, rounds: int
) -> Iterator[Figure]:
    with TimedTransfers(client, shape, pool_blocks, ["device", "host"]) as transfers:
        measurements = [partial(transfers.bandwidth, *route) for route in _ALL_ROUTES]
        measurements.append(partial(transfers.bandwidth_in_worker, "attached", "host"))
        baseline, *values, in_worker = interleaved_medians(rounds, memcpy.bandwidth, *measurements)
        for route, value in zip(_ALL_ROUTES, values, strict=True):
            yield _figure(route, shape, value, "memcpy", baseline)
        name = f"attached to host, shape {shape.name}: in the worker alone"
        yield Figure(name, in_worker, "GB/s", "memcpy", baseline)

        libraries = _installed_libraries(shape, pool_blocks, transfers.transfer_blocks)
        for library, library_bandwidth in libraries:
            for source, target in _DEVICE_ROUTES:
                value, baseline = interleaved_medians(
                    rounds // 2,
                    partial(transfers.bandwidth, source, target),
                    partial(library_bandwidth, target == "host"),
                )
                yield _figure((source, target), shape, value, library, baseline)
        transfers.verify("host", "device", "host")


def _installed_libraries(
    shape: Shape, pool_blocks: int, transfer_blocks: int
) -> Iterator[tuple[str, Callable[[bool], float]]]:
    """Set up each installed baseline in turn, and yield its name and `bandwidth(to_host)`."""
    if nixl.is_installed():
        with nixl.NixlMemory(shape, pool_blocks, transfer_blocks, COPY_THREADS) as nixl_memory:
            yield "NIXL", nixl_memory.bandwidth
    if torch_copy.is_installed():
        yield "torch", torch_copy.TorchCopy("cpu", shape, pool_blocks, transfer_blocks).bandwidth


def _figure(
    route: tuple[str, str], shape: Shape, value: float, baseline_name: str, baseline: float
) -> Figure:
    name = f"{' to '.join(route)}, shape {shape.name}"
    goal = (_ATTACHED_GOALS if "attached" in route else _GOALS[baseline_name]).get(shape)
    return Figure(name, value, "GB/s", baseline_name, baseline, at_least=goal)
