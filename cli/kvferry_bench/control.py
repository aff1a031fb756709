"""What a transfer costs apart from its bytes, and what a daemon costs apart from its pools."""

import os
import statistics
import time
from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np

from kvferry import Blocks, Client, TransferFuture, TransferResult
from kvferry_bench.bare import BareCalls
from kvferry_bench.bare_relay import BareRelay
from kvferry_bench.copying import THREADS
from kvferry_bench.figures import A, C, Figure, Shape, medians, processor_seconds, seconds
from kvferry_bench.footprint import footprint_of
from kvferry_bench.settings import BenchSettings
from kvferry_engine.local_cluster import Daemon, LocalCluster

_IN_FLIGHT = 512
_POOL_BLOCKS = {C: 1024, A: 64}


def measure(settings: BenchSettings) -> Iterator[Figure]:
    quick = settings.quick
    rounds, calls = (1, 64) if quick else (9, 256)
    with LocalCluster(log_level="warning") as cluster, Client(cluster.address) as client:
        for shape, blocks in _POOL_BLOCKS.items():
            pools = shape.pools(device=blocks, host=blocks)
            cluster.add_group(
                2, group=shape.name, copy_threads=THREADS, log_level="warning", **pools
            )
        assert cluster.leader is not None
        yield _idle_memory("leader", cluster.leader)
        yield _idle_memory("worker", cluster.workers[0])
        for shape, blocks in _POOL_BLOCKS.items():
            data = bytes(blocks * shape.block_bytes)
            client.write(Blocks("device", range(blocks), shape.name), [data, data])

        with BareCalls() as bare:
            for shape in _POOL_BLOCKS:
                ours = partial(_median_seconds, client, shape, calls)
                baseline, value = medians(rounds, partial(bare.median_seconds, calls), ours)
                name = f"one block, two ranks, shape {shape.name}"
                bar = 1.8 if shape is C else None
                yield Figure(name, value * 1e6, "µs", "bare call", baseline * 1e6, at_most=bar)
            with BareRelay(ranks=2) as relay:
                timers = (partial(each.median_seconds, calls) for each in (bare, relay))
                baseline, value = medians(rounds, *timers)
            yield Figure("gRPC alone, on that path", value * 1e6, "µs", "bare call", baseline * 1e6)
            ours = partial(_rate, client, 32 * calls)
            baseline, value = medians(rounds, partial(bare.rate, 8 * calls), ours)
            yield Figure("small transfers, pipelined", value, "/s", "bare calls", baseline, 5)
        pids = os.getpid(), *(daemon.pid for daemon in cluster.daemons[:3])
        (busy_s,) = medians(rounds, partial(processor_seconds, pids, ours))
        yield Figure("processor time for one of those, in all", busy_s / (32 * calls) * 1e6, "µs")
    yield _urgent_behind_large(32 if quick else 2048, rounds)


def _one_block(client: Client, shape: Shape, serial: int) -> TransferFuture[TransferResult]:
    ids = [serial % _POOL_BLOCKS[shape]]
    return client.transfer(Blocks("device", ids, shape.name), Blocks("host", ids, shape.name))


def _median_seconds(client: Client, shape: Shape, count: int) -> float:
    def transfer(serial: int) -> None:
        _one_block(client, shape, serial).result()

    return statistics.median(seconds(partial(transfer, serial)) for serial in range(count))


def _rate(client: Client, count: int) -> float:
    futures: deque[TransferFuture[TransferResult]] = deque()
    started = time.perf_counter()
    for serial in range(count):
        futures.append(_one_block(client, C, serial))
        if len(futures) >= _IN_FLIGHT:
            futures.popleft().result()
    for future in futures:
        future.result()
    return count / (time.perf_counter() - started)


def _urgent_behind_large(blocks: int, rounds: int) -> Figure:
    sources = blocks // 8
    large = Blocks("device", np.arange(blocks) % sources), Blocks("host", range(blocks))
    small = Blocks("device", [0]), Blocks("host", [blocks])
    urgent_times, large_times = [], []
    with LocalCluster(log_level="warning") as cluster, Client(cluster.address) as client:
        pools = A.pools(device=sources, host=blocks + 1)
        cluster.add_group(copy_threads=THREADS, log_level="warning", **pools)
        client.write(Blocks("device", range(sources)), [bytes(sources * A.block_bytes)])
        for _ in range(rounds):
            started = time.perf_counter()
            future = client.transfer(*large)
            while not (future.done() or client.state().groups["default"].running):
                pass
            urgent_times.append(seconds(lambda: client.transfer(*small, priority=10).result()))
            future.result()
            large_times.append(time.perf_counter() - started)
    name = f"an urgent block behind {blocks * A.block_bytes / (1 << 30):g} GiB"
    urgent_ms, large_ms = (statistics.median(times) * 1e3 for times in (urgent_times, large_times))
    return Figure(name, urgent_ms, "ms", "the large one", large_ms, at_most=0.1)


def _idle_memory(name: str, daemon: Daemon) -> Figure:
    pools = sum(daemon.settings.get(key, 0) for key in ("device_size", "host_size"))
    return Figure(
        f"an idle {name}, beyond its pools",
        (footprint_of(daemon.pid).resident_bytes - pools) / 1e6,
        "MB",
        at_most=150,
    )
