"""Whether a unit of work costs more among ten times as many, and what a leader can carry."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from kvferry import Blocks, Client
from kvferry_bench.figures import Figure, medians, processor_seconds, seconds
from kvferry_bench.settings import BenchSettings
from kvferry_engine.local_cluster import LocalCluster

_BLOCK_BYTES = 8
_ROOM_FOR_NOISE = 1.5


class _Group:
    def __init__(self, cluster: LocalCluster, client: Client, ranks: int, blocks: int) -> None:
        self._name, self._client, self._blocks = f"g{len(cluster.workers)}", client, blocks
        self._random = np.random.default_rng(0)
        sizes = dict.fromkeys(["device_size", "host_size"], blocks * _BLOCK_BYTES)
        own = {"group": self._name, "block_bytes": _BLOCK_BYTES, "log_level": "error", **sizes}
        cluster.add_group(ranks, **own)
        client.write(Blocks("device", [0], self._name), [bytes(_BLOCK_BYTES)] * ranks)

    def per_id(self, count: int) -> float:
        ends = self._ends([0] * count, self._anywhere(count))
        return seconds(lambda: self._client.transfer(*ends).result()) / count * 1e9

    def per_transfer(self, count: int, clients: list[Client] | None = None) -> float:
        """All are submitted before any is waited for."""
        requests = [self._ends([0], [block]) for block in self._anywhere(count)]
        turns = zip(itertools.cycle(clients or [self._client]), requests)
        started = time.perf_counter()
        for future in [client.transfer(*ends) for client, ends in turns]:
            future.result()
        return (time.perf_counter() - started) / count * 1e6

    def _anywhere(self, count: int) -> list[int]:
        ids: list[int] = self._random.choice(self._blocks, count, replace=False).tolist()
        return ids

    def _ends(self, sources: list[int], targets: list[int]) -> tuple[Blocks, Blocks]:
        return Blocks("device", sources, self._name), Blocks("host", targets, self._name)


def measure(settings: BenchSettings) -> Iterator[Figure]:
    blocks, few, ranks, rounds = (1000, 10, 3, 1) if settings.quick else (1_000_000, 1000, 64, 5)

    def compare(
        name: str, unit: str, more: Callable[[], float], than: str, less: Callable[[], float]
    ) -> Figure:
        value, baseline = medians(rounds, more, less)
        return Figure(name, value, unit, than, baseline, at_most=_ROOM_FOR_NOISE)

    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(silence_limit=60, log_level="error"))
        clients = [stack.enter_context(Client(cluster.address)) for _ in range(40)]
        usual, large = (_Group(cluster, clients[0], 2, n) for n in (blocks, 10 * blocks))
        ids, each, tenth = usual.per_id, partial(usual.per_transfer, few), "a tenth as many"
        cases = {
            f"a transfer, in pools of {10 * blocks:,}": (partial(large.per_transfer, few), each),
            f"a transfer, of {10 * few:,} in flight": (partial(usual.per_transfer, 10 * few), each),
            "a transfer, from 40 clients": (partial(each, clients), partial(each, clients[:4])),
        }
        name = f"an id, of {blocks:,} in a transfer"
        yield compare(name, "ns", partial(ids, blocks), tenth, partial(ids, blocks // 10))
        for name, (more, less) in cases.items():
            yield compare(name, "µs", more, tenth, less)

        wide = partial(_Group(cluster, clients[0], ranks, few).per_transfer, few)
        name = f"a rank's copy, of {ranks} ranks"
        yield compare(name, "µs", lambda: wide() / ranks, "of 2", lambda: each() / 2)
        assert cluster.leader is not None
        for count, load in ((2, each), (ranks, wide)):
            [busy_s] = medians(rounds, partial(processor_seconds, [cluster.leader.pid], load))
            yield Figure(f"a leader with a core to itself, {count} ranks", few / busy_s, "/s")
