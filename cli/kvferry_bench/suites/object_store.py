"""The bandwidth of loads from an object store, beside obstore's reads of the same objects."""

import itertools
import secrets
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from kvferry import ChecksumMismatch, Client, IoError, shared_array
from kvferry_bench.measurement.figure import Figure
from kvferry_bench.measurement.shapes import SHAPE_A
from kvferry_bench.measurement.timing import interleaved_medians, wall_seconds
from kvferry_bench.suites.config import BenchConfig
from kvferry_engine.local_cluster import LocalCluster

# Each pair is the size of a request and the number in flight. The fastest pair is the baseline.
_BASELINES = [(64 << 20, 8), (8 << 20, 8), (4 << 20, 8)]
_POLL_INTERVAL_S = 0.05


def measure(config: BenchConfig) -> Iterator[Figure]:
    """Upload prompts from one group, and yield how fast another group loads them."""
    blocks, rounds = (4, 1) if config.quick else (128, 11)
    url = f"{config.object_store}".rstrip("/") + f"/benchmark-{secrets.token_hex(8)}"
    with LocalCluster(log_level="warning") as cluster, Client(cluster.address) as client:
        settings = SHAPE_A.worker_settings(host=2 * blocks) | {"object_store_timeout": 600}
        for group in ("writer", "reader"):
            cluster.add_group(
                group=group, object_store=url, model_id="benchmark", log_level="warning", **settings
            )
        # The workers have checked that obstore is installed, and that there are keys.
        from kvferry_bench.baselines.obstore_reads import ObstoreReads

        with ObstoreReads(url) as obstore:
            writer, reader = (_Engine(client, group, blocks) for group in ("writer", "reader"))
            # Each round has its own prompt, since the reader would keep one that it loads twice.
            listings: list[dict[str, int]] = [{}]
            for number in range(rounds + 1):
                writer.upload(number)
                listings.append(obstore.sizes())
            objects = [dict(new.items() - old.items()) for old, new in itertools.pairwise(listings)]
            loads: list[Iterator[float]] = [map(reader.bandwidth, itertools.count())]
            loads += [map(partial(obstore.bandwidth, *each), objects) for each in _BASELINES]
            value, *baselines = interleaved_medians(rounds, *(each.__next__ for each in loads))
    if not np.array_equal(reader.memory, writer.memory):
        raise ChecksumMismatch("blocks changed on their way through the object store")
    name = "object store to device, shape A"
    yield Figure(name, value, "GB/s", "obstore alone", max(baselines), at_least=0.8)


class _Engine:
    """Attached memory for one prompt of shape A, and its group's cache."""

    def __init__(self, client: Client, group: str, blocks: int) -> None:
        self._client, self._group, self._ids = client, group, range(blocks)
        self.memory = shared_array(
            (SHAPE_A.segments, blocks, SHAPE_A.segment_bytes // 8), np.uint64
        )
        self._attachment = client.attach("device", self.memory, block_axis=1, group=group)
        self._cache = client.open_cache(group, block_tokens=1).result()

    def upload(self, number: int) -> None:
        """Store a prompt of new bytes, and wait until the object store has it."""
        self.memory[:] = np.random.SFC64(number).random_raw(self.memory.shape)
        self._cache.store(self._cache.prompt(self._ids, salt=str(number)), self._ids).result()
        while (cache := self._client.wait_ready(self._group).cache) and cache.object_store:
            if cache.object_store.problem:
                raise IoError(cache.object_store.problem)
            if not cache.object_store.backlog:
                return
            time.sleep(_POLL_INTERVAL_S)

    def bandwidth(self, number: int) -> float:
        """Look a prompt up and load it, and return the GB/s."""
        prompt = self._cache.prompt(self._ids, salt=str(number))

        def load() -> None:
            with self._cache.lookup(prompt).result() as lease:
                if lease.load(self._ids, timeout=600).result().good_tokens != len(prompt):
                    raise IoError("a prompt that had been uploaded was not a whole hit")

        return self.memory.nbytes / wall_seconds(load) / 1e9
