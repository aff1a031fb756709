"""Scalability: whether a unit of work costs more at ten times the scale, and a leader's limit."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from kvferry import Blocks, Client
from kvferry_bench.measurement.figure import Figure
from kvferry_bench.measurement.timing import cpu_seconds, interleaved_medians, wall_seconds
from kvferry_bench.suites.config import BenchConfig
from kvferry_engine.local_cluster import LocalCluster

_BLOCK_BYTES = 8
# The cost of a unit should not grow at all. This limit on its ratio leaves room for noise.
_MAX_COST_RATIO = 1.5


class _TimedGroup:
    """Adds a group with tiny blocks to a cluster, and times device-to-host transfers in it."""

    def __init__(self, cluster: LocalCluster, client: Client, ranks: int, pool_blocks: int) -> None:
        self._name = f"g{len(cluster.workers)}"
        self._client = client
        self._pool_blocks = pool_blocks
        self._random = np.random.default_rng(0)
        cluster.add_group(
            ranks,
            group=self._name,
            block_bytes=_BLOCK_BYTES,
            log_level="error",
            device_size=pool_blocks * _BLOCK_BYTES,
            host_size=pool_blocks * _BLOCK_BYTES,
        )
        client.write(Blocks("device", [0], self._name), [bytes(_BLOCK_BYTES)] * ranks)

    def ns_per_id(self, count: int) -> float:
        """Run one transfer of `count` blocks, and return its time divided by `count`."""
        request = self._request([0] * count, self._random_ids(count))
        return wall_seconds(lambda: self._client.transfer(*request).result()) / count * 1e9

    def us_per_transfer(self, count: int, clients: list[Client] | None = None) -> float:
        """Submit `count` one-block transfers, then wait for all, and return the time for each.

        If `clients` are given, the transfers are spread over them in rotation.
        """
        requests = [self._request([0], [block]) for block in self._random_ids(count)]
        assignments = zip(itertools.cycle(clients or [self._client]), requests)
        started = time.perf_counter()
        for future in [client.transfer(*request) for client, request in assignments]:
            future.result()
        return (time.perf_counter() - started) / count * 1e6

    def _random_ids(self, count: int) -> list[int]:
        ids: list[int] = self._random.choice(self._pool_blocks, count, replace=False).tolist()
        return ids

    def _request(self, source_ids: list[int], target_ids: list[int]) -> tuple[Blocks, Blocks]:
        return Blocks("device", source_ids, self._name), Blocks("host", target_ids, self._name)


def measure(config: BenchConfig) -> Iterator[Figure]:
    """Yield the unit cost as ids, pools, transfers in flight, clients and ranks grow in number."""
    pool_blocks, transfers = (1000, 10) if config.quick else (1_000_000, 1000)
    many_ranks, rounds = (3, 1) if config.quick else (64, 5)

    def compare(
        name: str,
        unit: str,
        large_scale: Callable[[], float],
        small_scale: Callable[[], float],
        baseline_name: str = "a tenth as many",
    ) -> Figure:
        value, baseline = interleaved_medians(rounds, large_scale, small_scale)
        return Figure(name, value, unit, baseline_name, baseline, at_most=_MAX_COST_RATIO)

    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(silence_limit=60, log_level="error"))
        clients = [stack.enter_context(Client(cluster.address)) for _ in range(40)]
        base_group = _TimedGroup(cluster, clients[0], 2, pool_blocks)
        large_group = _TimedGroup(cluster, clients[0], 2, 10 * pool_blocks)
        base_cost = partial(base_group.us_per_transfer, transfers)

        yield compare(
            f"an id, of {pool_blocks:,} in a transfer",
            "ns",
            partial(base_group.ns_per_id, pool_blocks),
            partial(base_group.ns_per_id, pool_blocks // 10),
        )
        yield compare(
            f"a transfer, in pools of {10 * pool_blocks:,}",
            "µs",
            partial(large_group.us_per_transfer, transfers),
            base_cost,
        )
        yield compare(
            f"a transfer, of {10 * transfers:,} in flight",
            "µs",
            partial(base_group.us_per_transfer, 10 * transfers),
            base_cost,
        )
        yield compare(
            "a transfer, from 40 clients",
            "µs",
            partial(base_cost, clients),
            partial(base_cost, clients[:4]),
        )

        wide_group = _TimedGroup(cluster, clients[0], many_ranks, pool_blocks=transfers)
        wide_cost = partial(wide_group.us_per_transfer, transfers)
        yield compare(
            f"a rank's copy, of {many_ranks} ranks",
            "µs",
            lambda: wide_cost() / many_ranks,
            lambda: base_cost() / 2,
            baseline_name="of 2",
        )

        # The leader has one thread, so its CPU time for a transfer bounds its throughput.
        assert cluster.leader is not None
        for ranks, run_transfers in ((2, base_cost), (many_ranks, wide_cost)):
            leader_cpu = partial(cpu_seconds, [cluster.leader.pid], run_transfers)
            (cpu_s,) = interleaved_medians(rounds, leader_cpu)
            yield Figure(f"a leader with a core to itself, {ranks} ranks", transfers / cpu_s, "/s")
