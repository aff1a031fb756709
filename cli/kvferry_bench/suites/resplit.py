"""Bandwidth between groups of different parallelism, and of loads from stripes."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from kvferry import Blocks, ChecksumMismatch, Client
from kvferry_bench.measurement.figure import Figure
from kvferry_bench.measurement.shapes import SHAPE_A
from kvferry_bench.measurement.timing import interleaved_medians, wall_seconds
from kvferry_bench.scratch import scratch_folder
from kvferry_bench.suites.config import BenchConfig
from kvferry_engine.local_cluster import LocalCluster

_HEADS, _HEAD_BYTES = 8, 16 * 128 * 2
# On one rank, a block of this model has shape A.
_LLAMA = {"num_hidden_layers": 32, "num_key_value_heads": _HEADS, "head_dim": 128}
_DEEPSEEK = {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
_LATENT_BLOCK_BYTES, _LATENT_RANKS = 61 * 576 * 16 * 2, 4
_DISTINCT_BLOCKS = 4


def measure(config: BenchConfig) -> Iterator[Figure]:
    """Yield each bandwidth beside that of the same blocks with no re-split, or with no stripes."""
    pool_blocks, rounds = (8, 1) if config.quick else (512, 11)
    for measure_part, model in ((_measure_resplits, _LLAMA), (_measure_stripes, _DEEPSEEK)):
        with (
            scratch_folder(None) as folder,
            LocalCluster(log_level="warning") as cluster,
            Client(cluster.address) as client,
        ):
            path = Path(folder, "config.json")
            path.write_text(json.dumps(model | {"torch_dtype": "bfloat16"}))
            yield from measure_part(_Groups(cluster, client, path, pool_blocks), rounds)


class _Groups:
    """Starts groups of one model, fills their pools, and times transfers of half a pool."""

    def __init__(self, cluster: LocalCluster, client: Client, model: Path, blocks: int) -> None:
        self.client, self.pool_blocks = client, blocks
        self._cluster, self._model = cluster, model
        self._random = np.random.default_rng(0)

    def start(self, name: str, ranks: int, **settings: object) -> None:
        shared = {"model": self._model, "model_id": "benchmark", "log_level": "warning"}
        self._cluster.add_group(ranks, group=name, **shared, **settings)

    def fill(self, group: str, block_bytes: int, ranks: int) -> bytes:
        """Fill a device pool with a few random blocks, the same on each rank, and return those."""
        data = self._random.bytes(_DISTINCT_BLOCKS * block_bytes)
        self.client.write(Blocks("device", range(_DISTINCT_BLOCKS), group), [data] * ranks)
        rest = np.arange(_DISTINCT_BLOCKS, self.pool_blocks)
        source = Blocks("device", rest % _DISTINCT_BLOCKS, group)
        self.client.transfer(source, Blocks("device", rest, group)).result()
        return data

    def copy_all(self, sender: str, source_pool: str, receiver: str, target_pool: str) -> None:
        ids = range(self.pool_blocks)
        source, target = Blocks(source_pool, ids, sender), Blocks(target_pool, ids, receiver)
        self.client.transfer(source, target).result()

    def check(self, group: str, expected: list[bytes]) -> None:
        if self.client.read(Blocks("device", range(_DISTINCT_BLOCKS), group)) != expected:
            raise ChecksumMismatch(f"the ranks of group {group} got other bytes than their own")

    def bandwidth(self, sender: str, source_pool: str, receiver: str) -> float:
        """Copy random blocks to a device pool, and return the GB/s that all ranks received."""
        source, target = (
            Blocks(pool, self._random.permutation(self.pool_blocks)[::2], group)
            for group, pool in ((sender, source_pool), (receiver, "device"))
        )
        received: list[int] = []
        transfer = partial(self.client.transfer, source, target)
        elapsed_s = wall_seconds(lambda: received.append(transfer().result().bytes))
        return received[0] / elapsed_s / 1e9


def _measure_resplits(groups: _Groups, rounds: int) -> Iterator[Figure]:
    for name, ranks in {"1": 1, "other-1": 1, "2": 2, "other-2": 2, "4": 4}.items():
        device_size = groups.pool_blocks * SHAPE_A.block_bytes // ranks
        groups.start(name, ranks, device_size=device_size, peer_listen="127.0.0.1:0")
    whole = np.frombuffer(groups.fill("1", SHAPE_A.block_bytes, 1), np.uint8)
    for ranks in (2, 4):
        groups.copy_all("1", "device", str(ranks), "device")
        parts = np.split(whole.reshape(-1, _HEADS, _HEAD_BYTES), ranks, axis=1)
        groups.check(str(ranks), [part.tobytes() for part in parts])
    equal = [("1", "other-1"), ("2", "other-2")]
    unequal = [("1", "2"), ("2", "1"), ("1", "4"), ("4", "1")]
    measurements = (partial(groups.bandwidth, a, "device", b) for a, b in equal + unequal)
    values = interleaved_medians(rounds, *measurements)
    baseline = max(values[: len(equal)])
    for (sender, receiver), value in zip(unequal, values[len(equal) :], strict=True):
        name = f"re-split from {sender} to {receiver} ranks, shape A"
        yield Figure(name, value, "GB/s", "equal ranks", baseline, at_least=0.8)


def _measure_stripes(groups: _Groups, rounds: int) -> Iterator[Figure]:
    size = groups.pool_blocks * _LATENT_BLOCK_BYTES
    for name, width in {"striped": _LATENT_RANKS, "whole": 1}.items():
        pools = {"device_size": size, "host_size": size // width + (size >> 4)}
        groups.start(name, _LATENT_RANKS, stripe_width=width, **pools)
        data = groups.fill(name, _LATENT_BLOCK_BYTES, _LATENT_RANKS)
        groups.copy_all(name, "device", name, "host")
        groups.fill(name, _LATENT_BLOCK_BYTES, _LATENT_RANKS)
        groups.copy_all(name, "host", name, "device")
        groups.check(name, [data] * _LATENT_RANKS)
    loads = (partial(groups.bandwidth, name, "host", name) for name in ("striped", "whole"))
    value, baseline = interleaved_medians(rounds, *loads)
    name = f"host to device, latent KV in {_LATENT_RANKS} stripes"
    yield Figure(name, value, "GB/s", "whole blocks", baseline)
