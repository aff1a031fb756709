"""What one leader can serve: decoding engines' stores, many groups, and a whole fleet's traffic."""

import contextlib
import math
import random
import statistics
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from kvferry import Blocks, Cache, Client, Stored, TransferFuture
from kvferry.types.prompt import KEY_BYTES
from kvferry_bench.baselines.grpc_unary import GrpcUnaryEcho
from kvferry_bench.errors import CheckFailed
from kvferry_bench.footprint import footprint_of
from kvferry_bench.measurement.figure import Figure
from kvferry_bench.measurement.timing import cpu_seconds, interleaved_medians, wall_seconds
from kvferry_bench.stand_in_workers import ENGINE_POOL, StandInWorkers
from kvferry_bench.suites.config import BenchConfig
from kvferry_bench.workloads.fleet import BLOCK_TOKENS, SEQUENCES, Fleet, Served
from kvferry_engine.local_cluster import LocalCluster

_RANKS = 4
_BLOCK_BYTES = 4096
_PROMPT_BLOCKS = 752  # This is the trace's mean.
_PROBE_INTERVAL_S = 0.005
_random = random.Random(0)


def measure(config: BenchConfig) -> Iterator[Figure]:
    """Yield the cost of a decode store and of a miss, and the load that one leader sustains."""
    yield _measure_decode_stores(*((1, 2) if config.quick else (9, 32)))
    yield from _measure_misses(*((1, 4) if config.quick else (9, 256)))
    yield from _measure_fleet(*((0.5, 2, 1 << 10) if config.quick else (15, 32, 1 << 15)))


def _measure_decode_stores(rounds: int, steps: int) -> Figure:
    """Measure the leader's CPU time for one store, while every sequence has one in flight."""
    with (
        LocalCluster(log_level="warning") as cluster,
        Client(cluster.address) as client,
        GrpcUnaryEcho() as echo,
    ):
        # The cache is full after the warm-up round, so that every store evicts a block.
        sizes = {"device_size": _BLOCK_BYTES, "host_size": steps * SEQUENCES * _BLOCK_BYTES}
        cluster.add_group(_RANKS, block_bytes=_BLOCK_BYTES, log_level="warning", **sizes)
        client.write(Blocks("device", [0]), [bytes(_BLOCK_BYTES)] * _RANKS)
        cache = client.open_cache(block_tokens=BLOCK_TOKENS).result()
        assert cluster.leader is not None
        leader_cpu = partial(cpu_seconds, [cluster.leader.pid], partial(_decode, cache, steps))
        cpu_s, calls_per_s = interleaved_medians(
            rounds, leader_cpu, partial(echo.calls_per_second, 2048)
        )
    name, store_us = "leader CPU for a one-block store", cpu_s / (steps * SEQUENCES) * 1e6
    return Figure(name, store_us, "µs", "bare call", 1e6 / calls_per_s, at_most=0.25)


def _decode(cache: Cache, steps: int) -> None:
    """Store `steps` blocks of each sequence. A sequence waits for one store before its next."""
    sequences = [_random_keys(1) for _ in range(SEQUENCES)]
    table = [0] * (steps + 1)
    in_flight: deque[TransferFuture[Stored]] = deque()
    for _ in range(steps):
        for keys in sequences:
            if len(in_flight) == SEQUENCES and in_flight.popleft().result().stored != 1:
                raise CheckFailed("a store of one new block did not store one block")
            keys += _random_keys(1)
            in_flight.append(cache.store(keys, table, first_block=len(keys) - 1))
    for future in in_flight:
        future.result()


def _measure_misses(rounds: int, groups: int) -> Iterator[Figure]:
    """Time a lookup that no group can serve, among many groups and in a group that is alone."""
    with contextlib.ExitStack() as stack:
        alone, _ = _open_caches(stack, 1)
        among_many, empty_cache_bytes = _open_caches(stack, groups)
        many_s, alone_s = interleaved_medians(
            rounds,
            *(partial(_median_miss_s, cache) for cache in (among_many, alone)),
        )
    name = f"a lookup that misses, {groups} groups"
    yield Figure(name, many_s * 1e6, "µs", "one group", alone_s * 1e6, at_most=2)
    yield Figure("the leader's memory, an empty cache", empty_cache_bytes / 1e3, "kB")


def _open_caches(stack: contextlib.ExitStack, groups: int) -> tuple[Cache, float]:
    """Start a leader whose groups each have one prompt cached.

    Return one of the caches, and the leader's memory for each of them while it was still empty.
    """
    cluster = stack.enter_context(LocalCluster(log_level="error", silence_limit=60))
    workers = stack.enter_context(StandInWorkers(cluster.address, groups, 1, 4096))
    client = stack.enter_context(Client(cluster.address))
    assert cluster.leader is not None
    before_bytes = footprint_of(cluster.leader.pid).resident_bytes
    caches = [_open_cache(client, group) for group in workers.groups]
    growth_bytes = footprint_of(cluster.leader.pid).resident_bytes - before_bytes
    for cache in caches:
        cache.store(_random_keys(32), range(32)).result()
    return caches[0], growth_bytes / groups


def _median_miss_s(cache: Cache) -> float:
    return statistics.median(_time_miss(cache) for _ in range(64))


def _time_miss(cache: Cache) -> float:
    keys = _random_keys(_PROMPT_BLOCKS)
    return wall_seconds(lambda: cache.lookup(keys).result())


def _measure_fleet(seconds: float, groups: int, host_blocks: int) -> Iterator[Figure]:
    """Run a fleet as fast as it goes, and then time lookups while it runs at half that rate."""
    with (
        LocalCluster(log_level="error", silence_limit=60) as cluster,
        StandInWorkers(cluster.address, groups, _RANKS, host_blocks) as workers,
        Client(cluster.address) as client,
        # The fleet has its own process, so that its threads do not delay the timed lookups.
        ProcessPoolExecutor(1, get_context("spawn")) as fleet,
    ):
        assert cluster.leader is not None
        fleet.submit(_start_fleet, cluster.address, workers.groups).result()
        while not _are_all_caches_full(client):
            fleet.submit(_serve, seconds / 3).result()
        runs: list[Served] = []
        cpu_s = cpu_seconds(
            [cluster.leader.pid], lambda: runs.append(fleet.submit(_serve, seconds).result())
        )
        (full,) = runs
        half = fleet.submit(_serve, seconds, full.steps / full.seconds / 2)
        cache = _open_cache(client, workers.groups[0])
        lookups_s: list[float] = []
        while not half.done() or len(lookups_s) < 2:
            lookups_s.append(_time_miss(cache))
            time.sleep(_PROBE_INTERVAL_S)
        half.result()
        fleet.submit(_stop_fleet).result()

    tokens, size = full.prompt_tokens + full.generated_tokens, f"{groups} groups of {_RANKS} ranks"
    yield Figure(f"tokens served, {size}", tokens / full.seconds, "/s")
    yield Figure("generated tokens among those", full.generated_tokens / full.seconds, "/s")
    yield Figure("tokens for each second of leader CPU", tokens / cpu_s, "/s")
    yield Figure(
        "generated tokens for each second of leader CPU", full.generated_tokens / cpu_s, "/s"
    )
    p99_s = statistics.quantiles(lookups_s, n=100, method="inclusive")[-1]
    yield Figure("a lookup at half that load, median", statistics.median(lookups_s) * 1e3, "ms")
    yield Figure("a lookup at half that load, 99th percentile", p99_s * 1e3, "ms")


def _are_all_caches_full(client: Client) -> bool:
    groups = client.state().groups.values()
    return all(group.cache and group.cache.tiers["host"].evicted_blocks for group in groups)


# These three functions run in the fleet's process, which keeps the fleet between them.
_fleet_stack = contextlib.ExitStack()
_fleets: list[Fleet] = []


def _start_fleet(leader: str, groups: list[str]) -> None:
    _fleets.append(Fleet(_fleet_stack, leader, groups))


def _serve(seconds: float, steps_per_s: float = math.inf) -> Served:
    return _fleets[-1].serve(seconds, steps_per_s)


def _stop_fleet() -> None:
    _fleet_stack.close()


def _open_cache(client: Client, group: str) -> Cache:
    return client.open_cache(group, pool=ENGINE_POOL, block_tokens=BLOCK_TOKENS).result()


def _random_keys(count: int) -> list[bytes]:
    return [_random.randbytes(KEY_BYTES) for _ in range(count)]
