"""The control path's overhead: latency and throughput of tiny transfers, and idle memory."""

import os
import statistics
import time
from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np

from kvferry import Blocks, Client, TransferFuture, TransferResult
from kvferry_bench.baselines.grpc_relay import GrpcRelay
from kvferry_bench.baselines.grpc_unary import GrpcUnaryEcho
from kvferry_bench.footprint import footprint_of
from kvferry_bench.measurement.figure import Figure
from kvferry_bench.measurement.shapes import SHAPE_A, SHAPE_C, Shape
from kvferry_bench.measurement.timing import cpu_seconds, interleaved_medians, wall_seconds
from kvferry_bench.suites.config import COPY_THREADS, BenchConfig
from kvferry_engine.local_cluster import Daemon, LocalCluster

_RANKS = 2
_MAX_IN_FLIGHT = 512
_POOL_BLOCKS = {SHAPE_C: 1024, SHAPE_A: 64}  # Each shape gets a group, which is named after it.


def measure(config: BenchConfig) -> Iterator[Figure]:
    """Yield idle memory, latency, throughput, and the latency of a high-priority transfer."""
    rounds, calls = (1, 64) if config.quick else (9, 256)
    with LocalCluster(log_level="warning") as cluster, Client(cluster.address) as client:
        for shape, blocks in _POOL_BLOCKS.items():
            pools = shape.worker_settings(device=blocks, host=blocks)
            cluster.add_group(
                _RANKS, group=shape.name, copy_threads=COPY_THREADS, log_level="warning", **pools
            )
        assert cluster.leader is not None
        yield _measure_idle_memory("leader", cluster.leader)
        yield _measure_idle_memory("worker", cluster.workers[0])
        for shape, blocks in _POOL_BLOCKS.items():
            data = bytes(blocks * shape.block_bytes)
            client.write(Blocks("device", range(blocks), shape.name), [data] * _RANKS)

        pipelined_transfers = 32 * calls
        throughput = partial(_transfers_per_second, client, pipelined_transfers)
        with GrpcUnaryEcho() as echo:
            yield from _measure_latency(client, echo, rounds, calls)
            echo_throughput = partial(echo.calls_per_second, 8 * calls)
            baseline, value = interleaved_medians(rounds, echo_throughput, throughput)
            name = "small transfers, pipelined"
            yield Figure(name, value, "/s", "bare calls", baseline, at_least=6)

        # The first workers are those of shape C's group, which runs the pipelined transfers.
        pids = [os.getpid(), cluster.leader.pid, *(w.pid for w in cluster.workers[:_RANKS])]
        for whose, counted in (("all", pids), ("the client", pids[:1])):
            (cpu_s,) = interleaved_medians(rounds, partial(cpu_seconds, counted, throughput))
            cpu_us_each = cpu_s / pipelined_transfers * 1e6
            yield Figure(f"processor time for one of those, in {whose}", cpu_us_each, "µs")
    yield _measure_priority(32 if config.quick else 2048, rounds)


def _measure_latency(
    client: Client, echo: GrpcUnaryEcho, rounds: int, calls: int
) -> Iterator[Figure]:
    """Yield the latency of a one-block transfer, and of an empty message on the same path."""
    echo_latency = partial(echo.median_latency_s, calls)
    for shape in _POOL_BLOCKS:
        transfer_latency = partial(_median_latency_s, client, shape, calls)
        echo_s, transfer_s = interleaved_medians(rounds, echo_latency, transfer_latency)
        name = f"one block, two ranks, shape {shape.name}"
        goal = 2.0 if shape is SHAPE_C else None
        yield Figure(name, transfer_s * 1e6, "µs", "bare call", echo_s * 1e6, at_most=goal)
    with GrpcRelay(_RANKS) as relay:
        relay_latency = partial(relay.median_latency_s, calls)
        echo_s, relay_s = interleaved_medians(rounds, echo_latency, relay_latency)
    yield Figure("gRPC alone, on that path", relay_s * 1e6, "µs", "bare call", echo_s * 1e6)


def _submit_one_block(client: Client, shape: Shape, serial: int) -> TransferFuture[TransferResult]:
    ids = [serial % _POOL_BLOCKS[shape]]
    return client.transfer(Blocks("device", ids, shape.name), Blocks("host", ids, shape.name))


def _median_latency_s(client: Client, shape: Shape, count: int) -> float:
    def transfer(serial: int) -> None:
        _submit_one_block(client, shape, serial).result()

    return statistics.median(wall_seconds(partial(transfer, serial)) for serial in range(count))


def _transfers_per_second(client: Client, count: int) -> float:
    in_flight: deque[TransferFuture[TransferResult]] = deque()
    started = time.perf_counter()
    for serial in range(count):
        in_flight.append(_submit_one_block(client, SHAPE_C, serial))
        if len(in_flight) >= _MAX_IN_FLIGHT:
            in_flight.popleft().result()
    for future in in_flight:
        future.result()
    return count / (time.perf_counter() - started)


def _measure_priority(large_blocks: int, rounds: int) -> Figure:
    """Time a one-block transfer of high priority that is submitted while a large one runs."""
    source_blocks = large_blocks // 8
    large_source = Blocks("device", np.arange(large_blocks) % source_blocks)
    large = large_source, Blocks("host", range(large_blocks))
    small = Blocks("device", [0]), Blocks("host", [large_blocks])
    small_times_s, large_times_s = [], []
    with LocalCluster(log_level="warning") as cluster, Client(cluster.address) as client:
        pools = SHAPE_A.worker_settings(device=source_blocks, host=large_blocks + 1)
        cluster.add_group(copy_threads=COPY_THREADS, log_level="warning", **pools)
        client.write(
            Blocks("device", range(source_blocks)), [bytes(source_blocks * SHAPE_A.block_bytes)]
        )
        for _ in range(rounds):
            started = time.perf_counter()
            large_future = client.transfer(*large)
            while not (large_future.done() or client.state().groups["default"].running):
                pass
            small_s = wall_seconds(lambda: client.transfer(*small, priority=10).result())
            small_times_s.append(small_s)
            large_future.result()
            large_times_s.append(time.perf_counter() - started)
    name = f"an urgent block behind {large_blocks * SHAPE_A.block_bytes / (1 << 30):g} GiB"
    small_ms = statistics.median(small_times_s) * 1e3
    large_ms = statistics.median(large_times_s) * 1e3
    return Figure(name, small_ms, "ms", "the large one", large_ms, at_most=0.1)


def _measure_idle_memory(role: str, daemon: Daemon) -> Figure:
    pool_bytes = sum(daemon.settings.get(key, 0) for key in ("device_size", "host_size"))
    overhead_mb = (footprint_of(daemon.pid).resident_bytes - pool_bytes) / 1e6
    return Figure(f"an idle {role}, beyond its pools", overhead_mb, "MB", at_most=150)
