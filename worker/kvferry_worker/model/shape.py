"""Computes the shape of a model's KV blocks from its Hugging Face config.json."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from kvferry.daemon.settings import StartupError
from kvferry.daemon.text import read_text
from kvferry.types.format import Format
from kvferry.types.shards import Shard
from kvferry_worker.model import equal_layers, families
from kvferry_worker.model.config import Config
from kvferry_worker.model.layer_groups import FULL_ATTENTION, LayerGroup, ModelCache, round_up

DEFAULT_BLOCK_TOKENS = 16


@dataclass(frozen=True)
class BlockShape:
    """The shape of one rank's share of one block.

    `kv_heads` and `head_size` describe a layer of full attention, and count this rank's heads.
    `segments` is the number of equal pieces that a block has in device memory.

    A block holds the layers of one of the `layer_groups`, and is as large as the largest needs. A
    cached prefix takes `token_bytes` of a pool for each token, and `state_bytes` for the recurrent
    states and sliding windows at its end. Both count the blocks' padding.
    """

    layers: int
    kv_heads: int
    head_size: int
    segments: int
    block_bytes: int
    format: Format
    layer_groups: tuple[LayerGroup, ...]
    token_bytes: int
    state_bytes: int
    first_shards: tuple[Shard, ...]  # These are rank 0's.
    replicas: int  # Each run of this many ranks has the same bytes.

    def shards_of(self, rank: int) -> tuple[Shard, ...]:
        """Return a rank's shards. Ranks split the KV heads, and each has all of an index."""
        first = rank // self.replicas * self.kv_heads
        heads = range(first, first + self.kv_heads)
        return tuple(s if s.name else replace(s, heads=heads) for s in self.first_shards)

    def replicas_of(self, rank: int) -> range:
        """Return the ranks that have the same bytes as this one."""
        first = rank - rank % self.replicas
        return range(first, first + self.replicas)


def read_model(path: Path, ranks: int, block_tokens: int | None, dtype: str) -> BlockShape:
    """Return the block shape for a config.json, or for the folder that holds one.

    The ranks split the KV heads between them. With no `block_tokens`, the model's default is used.
    Raise StartupError if the size cannot be computed.
    """
    # Unlike Path.is_dir, os.path.isdir never raises, so `read_text` reports any bad path.
    file = path / "config.json" if os.path.isdir(path) else path  # noqa: PTH112
    try:
        config = Config(json.loads(read_text(file)))
        return _block_shape(_size_cache(config, ranks, block_tokens, dtype), ranks)
    except (json.JSONDecodeError, RecursionError) as error:
        raise StartupError(f"{file} is not valid JSON: {error}") from None
    except ValueError as error:
        raise StartupError(f"{file}: {error}") from None


def _size_cache(config: Config, ranks: int, block_tokens: int | None, dtype: str) -> ModelCache:
    # Equal layers come first whatever the family, because disk pools record what they give.
    try:
        return equal_layers.size_cache(config, ranks, block_tokens or DEFAULT_BLOCK_TOKENS, dtype)
    except ValueError:
        if not families.is_known(config):
            raise
    return families.size_cache(config, ranks, block_tokens, dtype)


def _block_shape(cache: ModelCache, ranks: int) -> BlockShape:
    block_bytes = round_up(max(group.used_bytes for group in cache.groups), cache.alignment_bytes)
    full = [group.block_tokens for group in cache.groups if group.kind == FULL_ATTENTION]
    format = Format(
        dtype=cache.dtype, block_tokens=max(full), shape=cache.shape, split=f"tensor {ranks}"
    )
    shards = cache.shards
    if cache.replicas == ranks and not shards:
        # Every rank has the whole block, so what is where within it need not be known.
        shards = (Shard(name="all layers", layers=range(1), head_bytes=block_bytes),)
    return BlockShape(
        layers=cache.layers,
        kv_heads=cache.kv_heads,
        head_size=cache.head_size,
        segments=cache.segments,
        block_bytes=block_bytes,
        format=format,
        layer_groups=cache.groups,
        token_bytes=sum(-(-block_bytes // tokens) for tokens in full),
        state_bytes=block_bytes * sum(group.state_blocks for group in cache.groups),
        first_shards=shards,
        replicas=cache.replicas,
    )
