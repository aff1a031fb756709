"""kvferry's side of the bandwidth suites: timed transfers of randomly scattered blocks."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from kvferry import Blocks, ChecksumMismatch, Client, shared_array
from kvferry_bench.measurement.shapes import Shape
from kvferry_bench.measurement.timing import wall_seconds

_MAX_TRANSFER_BLOCKS = 256


class TimedTransfers:
    """Fills pools with random bytes, and times transfers of `transfer_blocks` blocks between them.

    It attaches memory of its own as the pool "attached", as an engine would, and fills the first
    `pool_blocks` blocks of each of `pools` from there. A pool that is not in the default group is
    named as GROUP/POOL. Leaving the context detaches the memory.
    """

    def __init__(
        self, client: Client, shape: Shape, pool_blocks: int, pools: Sequence[str]
    ) -> None:
        self.transfer_blocks = min(_MAX_TRANSFER_BLOCKS, pool_blocks // 2)
        self._client = client
        self._shape = shape
        self._pool_blocks = pool_blocks
        self._random = np.random.default_rng(0)
        dimensions = shape.segments, pool_blocks, shape.segment_bytes // 8
        self._memory = shared_array(dimensions, np.uint64)
        for layer in self._memory:
            layer[:] = self._random.bit_generator.random_raw(layer.shape)
        self._attachment = client.attach("attached", self._memory, block_axis=1)
        all_ids = range(pool_blocks)
        for pool in pools:
            source, target = Blocks("attached", all_ids), _blocks(pool, all_ids)
            client.transfer(source, target, timeout=600).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._attachment.close()

    def bandwidth(self, source_pool: str, target_pool: str) -> float:
        """Run one transfer of random blocks and return its bandwidth in GB/s."""
        source, target = self._random_blocks(source_pool), self._random_blocks(target_pool)
        elapsed_s = wall_seconds(lambda: self._client.transfer(source, target).result())
        return self.transfer_blocks * self._shape.block_bytes / elapsed_s / 1e9

    def bandwidth_in_worker(self, source_pool: str, target_pool: str) -> float:
        """Like `bandwidth`, but by the worker's clock, which leaves out the round trip to it."""
        source, target = self._random_blocks(source_pool), self._random_blocks(target_pool)
        (rank,) = self._client.transfer(source, target).result().ranks
        return rank.bytes / rank.seconds / 1e9

    def verify(self, *pools: str) -> None:
        """Send blocks through `pools` in order and compare them, to show that the copies work."""
        path = [self._random_blocks(pool) for pool in ("attached", *pools, "attached")]
        sent = self._memory[:, path[0].ids]
        for source, target in itertools.pairwise(path):
            self._client.transfer(source, target).result()
        if not np.array_equal(self._memory[:, path[-1].ids], sent):
            raise ChecksumMismatch(
                f"blocks of shape {self._shape.name} changed on their way through"
                f" {', '.join(pools)}"
            )

    def _random_blocks(self, pool: str) -> Blocks:
        ids = self._random.choice(self._pool_blocks, self.transfer_blocks, replace=False)
        return _blocks(pool, ids)


def _blocks(qualified_pool: str, ids: Iterable[int]) -> Blocks:
    group, _, pool = qualified_pool.rpartition("/")
    return Blocks(pool, ids, group)
