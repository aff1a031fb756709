"""How long a restarted leader takes to learn from the workers which blocks they hold."""

import time
from collections.abc import Iterator
from functools import partial

from kvferry import Blocks, Client
from kvferry_bench.errors import CheckFailed
from kvferry_bench.measurement.figure import Figure
from kvferry_bench.measurement.timing import interleaved_medians
from kvferry_bench.suites.config import BenchConfig
from kvferry_engine.local_cluster import LocalCluster

_BLOCK_BYTES = 8
_RANKS = 2
_BLOCKS_PER_WRITE = 1_000_000


def measure(config: BenchConfig) -> Iterator[Figure]:
    """Yield the recovery time for two pool sizes, one ten times the other."""
    blocks, rounds = (1000, 0) if config.quick else (1_000_000, 5)
    small_ms = _median_recovery_ms(blocks, rounds)
    large_ms = _median_recovery_ms(10 * blocks, rounds)
    yield Figure(f"a new leader ready, {blocks:,} blocks", small_ms, "ms", at_most=10_000)
    name = f"a new leader ready, {10 * blocks:,} blocks"
    yield Figure(name, large_ms, "ms", "a tenth as many", small_ms, at_most=10)


def _median_recovery_ms(blocks: int, rounds: int) -> float:
    """Fill a host pool and time restarts of its leader. Zero `rounds` means a single restart."""
    with LocalCluster(log_level="error") as cluster, Client(cluster.address) as client:
        size = blocks * _BLOCK_BYTES
        cluster.add_group(_RANKS, block_bytes=_BLOCK_BYTES, host_size=size, log_level="error")
        for first in range(0, blocks, _BLOCKS_PER_WRITE):
            ids = range(first, min(first + _BLOCKS_PER_WRITE, blocks))
            client.write(Blocks("host", ids), [bytes(len(ids) * _BLOCK_BYTES)] * _RANKS)
        restart = partial(_restart_leader_ms, cluster, client, blocks)
        return interleaved_medians(rounds, restart)[0] if rounds else restart()


def _restart_leader_ms(cluster: LocalCluster, client: Client, blocks: int) -> float:
    assert cluster.leader is not None
    cluster.leader.kill()
    started = time.perf_counter()
    cluster.leader.start()
    recovered = client.wait_ready(timeout=600).pools["host"].used
    if recovered != blocks:
        raise CheckFailed(f"a restarted leader recovered {recovered:,} of {blocks:,} blocks")
    return (time.perf_counter() - started) * 1e3
