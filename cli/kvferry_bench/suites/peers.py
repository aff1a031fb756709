"""Bandwidth between two groups with checksums on, compared with a plain TCP stream and NIXL."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from kvferry import Client
from kvferry_bench.baselines import nixl
from kvferry_bench.baselines.tcp_stream import TcpStream
from kvferry_bench.measurement.figure import Figure
from kvferry_bench.measurement.shapes import SHAPE_A, SHAPE_B, Shape
from kvferry_bench.measurement.timing import interleaved_medians
from kvferry_bench.suites.config import BenchConfig
from kvferry_bench.suites.timed_transfers import TimedTransfers
from kvferry_engine.local_cluster import LocalCluster

# The lowest acceptable ratio to each baseline, by shape.
_STREAM_GOALS = {SHAPE_A: 0.85, SHAPE_B: 0.75}
_NIXL_GOALS = {SHAPE_A: 1.25, SHAPE_B: 4}
_ROUTE = "device", "far/device"


def measure(config: BenchConfig) -> Iterator[Figure]:
    """Yield the bandwidth between two groups' device pools on loopback, for shapes A and B."""
    pool_bytes, rounds = (16 << 20, 1) if config.quick else (1 << 30, 11)
    for shape in (SHAPE_A, SHAPE_B):
        pool_blocks = pool_bytes // shape.block_bytes
        with LocalCluster(log_level="warning") as cluster, Client(cluster.address) as client:
            settings = shape.worker_settings(device=pool_blocks) | {"peer_listen": "127.0.0.1:0"}
            settings["sharing_domain"] = "benchmark"  # Otherwise the leader warns of wrong KV.
            for group in ("default", "far"):
                cluster.add_group(1, group=group, log_level="warning", **settings)
            yield from _measure_shape(client, shape, pool_blocks, rounds)


def _measure_shape(client: Client, shape: Shape, pool_blocks: int, rounds: int) -> Iterator[Figure]:
    with contextlib.ExitStack() as stack:
        transfers = stack.enter_context(TimedTransfers(client, shape, pool_blocks, _ROUTE))
        stream = stack.enter_context(TcpStream())
        measurements: list[Callable[[], float]] = [
            partial(transfers.bandwidth, *_ROUTE),
            partial(stream.bandwidth, transfers.transfer_blocks * shape.block_bytes),
        ]
        if nixl.is_installed():
            tcp = stack.enter_context(nixl.NixlTcp(shape, pool_blocks, transfers.transfer_blocks))
            measurements += [partial(tcp.bandwidth, operation) for operation in ("READ", "WRITE")]
        value, stream_value, *nixl_values = interleaved_medians(rounds, *measurements)
        transfers.verify(*_ROUTE)
    name = f"group to group, shape {shape.name}"
    yield Figure(name, value, "GB/s", "a plain stream", stream_value, at_least=_STREAM_GOALS[shape])
    if nixl_values:
        fastest = max(nixl_values)
        yield Figure(name, value, "GB/s", "NIXL over TCP", fastest, at_least=_NIXL_GOALS[shape])
