"""Timed transfers of scattered blocks, between pools that are full of random bytes."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from kvferry import Blocks, ChecksumMismatch, Client, shared_array
from kvferry_bench.figures import Shape, seconds

_BLOCKS_PER_TRANSFER = 256


class Traffic:
    """Adds the pool "attached" to `pools`, each of which has `blocks` blocks or more.

    A pool of another group than the default one is named as GROUP/POOL.
    """

    def __init__(self, client: Client, shape: Shape, blocks: int, pools: Sequence[str]) -> None:
        self.count = min(_BLOCKS_PER_TRANSFER, blocks // 2)
        self._client, self._shape, self._blocks = client, shape, blocks
        self._random = np.random.default_rng(0)
        self._engine = shared_array((shape.segments, blocks, shape.segment_bytes // 8), np.uint64)
        for layer in self._engine:
            layer[:] = self._random.bit_generator.random_raw(layer.shape)
        self._attachment = client.attach("attached", self._engine, block_axis=1)
        for pool in pools:
            ends = Blocks("attached", range(blocks)), _blocks(pool, range(blocks))
            client.transfer(*ends, timeout=600).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._attachment.close()

    def rate(self, source: str, target: str) -> float:
        """In GB/s."""
        ends = self._anywhere(source), self._anywhere(target)
        took_s = seconds(lambda: self._client.transfer(*ends).result())
        return self.count * self._shape.block_bytes / took_s / 1e9

    def check(self, *pools: str) -> None:
        """What was timed must be a true copy: send blocks through these pools, and compare."""
        stops = [self._anywhere(pool) for pool in ("attached", *pools, "attached")]
        sent = self._engine[:, stops[0].ids]
        for ends in itertools.pairwise(stops):
            self._client.transfer(*ends).result()
        if not np.array_equal(self._engine[:, stops[-1].ids], sent):
            raise ChecksumMismatch(f"blocks of shape {self._shape.name} came back changed")

    def _anywhere(self, pool: str) -> Blocks:
        return _blocks(pool, self._random.choice(self._blocks, self.count, replace=False))


def _blocks(place: str, ids: Iterable[int]) -> Blocks:
    group, _, pool = place.rpartition("/")
    return Blocks(pool, ids, group)
