"""How long a new leader takes to learn what the workers hold."""

import time
from collections.abc import Iterator
from functools import partial

from kvferry import Blocks, Client
from kvferry_bench.figures import Figure, medians
from kvferry_bench.settings import BenchSettings
from kvferry_bench.workloads.ledger import BrokenPromise
from kvferry_engine.local_cluster import LocalCluster

_BLOCK_BYTES = 8
_RANKS = 2
_BLOCKS_PER_WRITE = 1_000_000


def measure(settings: BenchSettings) -> Iterator[Figure]:
    blocks, rounds = (1000, 0) if settings.quick else (1_000_000, 5)
    usual, tenfold = (_median_ms(count, rounds) for count in (blocks, 10 * blocks))
    yield Figure(f"a new leader ready, {blocks:,} blocks", usual, "ms", at_most=10_000)
    name = f"a new leader ready, {10 * blocks:,} blocks"
    yield Figure(name, tenfold, "ms", "a tenth as many", usual, at_most=10)


def _median_ms(blocks: int, rounds: int) -> float:
    with LocalCluster(log_level="error") as cluster, Client(cluster.address) as client:
        size = blocks * _BLOCK_BYTES
        cluster.add_group(_RANKS, block_bytes=_BLOCK_BYTES, host_size=size, log_level="error")
        for first in range(0, blocks, _BLOCKS_PER_WRITE):
            ids = range(blocks)[first : first + _BLOCKS_PER_WRITE]
            client.write(Blocks("host", ids), [bytes(len(ids) * _BLOCK_BYTES)] * _RANKS)
        restart = partial(_restart_ms, cluster, client, blocks)
        return medians(rounds, restart)[0] if rounds else restart()


def _restart_ms(cluster: LocalCluster, client: Client, blocks: int) -> float:
    assert cluster.leader is not None
    cluster.leader.kill()
    started = time.perf_counter()
    cluster.leader.start()
    if (known := client.wait_ready(timeout=600).pools["host"].used) != blocks:
        raise BrokenPromise(f"a new leader knows {known:,} blocks of {blocks:,}")
    return (time.perf_counter() - started) * 1e3
