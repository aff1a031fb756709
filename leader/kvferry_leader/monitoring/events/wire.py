"""Encodes the core's events as the msgpack batches that vLLM publishes."""

import time
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from kvferry.v1.cache_pb2 import ATTENTION_FULL, ATTENTION_RECURRENT, ATTENTION_SLIDING_WINDOW
from kvferry_leader.core.cache.events.values import (
    BlocksRemoved,
    BlocksStored,
    Event,
    Namespace,
    block_hashes,
)

_HOST_MEDIUM = "CPU"
_STORAGE_MEDIUM = "STORAGE"  # This is vLLM's word for every tier below host memory.
_KINDS = {
    ATTENTION_FULL: "full_attention",
    ATTENTION_SLIDING_WINDOW: "sliding_window",
    ATTENTION_RECURRENT: "mamba",
}
_DATA_PARALLEL_RANK = 0  # Each replica is a group, and has a stream of its own.
NUMBER_BYTES = 8


class Batch(NamedTuple):
    """Encoded events, with their sequence number."""

    number: int
    payload: bytes

    def frames(self, topic: bytes) -> list[bytes]:
        return [topic, self.number.to_bytes(NUMBER_BYTES, "big", signed=True), self.payload]


END_OF_REPLAY = Batch(-1, b"").frames(topic=b"")


def encode_batch(number: int, events: Iterable[Event]) -> Batch:
    maps: list[dict[str, object]] = []
    for event in events:
        if isinstance(event, BlocksStored):
            maps += _stored(event)
        elif isinstance(event, BlocksRemoved):
            maps.append(_removed(event))
        else:
            maps.append({"type": "AllBlocksCleared"})
    return Batch(number, msgspec.msgpack.encode([time.time(), maps, _DATA_PARALLEL_RANK]))


def _stored(event: BlocksStored) -> Iterator[dict[str, object]]:
    """Yield a `BlockStored` for each run of blocks in which one is the parent of the next."""
    place, (namespaces, keys, parents, tokens) = event
    block_tokens = tokens.shape[1]
    shared: dict[str, object] = {
        "type": "BlockStored",
        "block_size": block_tokens,
        "lora_id": None,
        "medium": _medium(place.pool),
        "group_idx": place.layer_group_index,
        "kv_cache_spec_kind": _KINDS.get(place.layer_group.attention, "unknown"),
    }
    if place.layer_group.attention == ATTENTION_SLIDING_WINDOW:
        shared["kv_cache_spec_sliding_window"] = place.layer_group.window_tokens
    hashes, parent_hashes = block_hashes(keys).tolist(), block_hashes(parents).tolist()
    has_parent, token_ids = (parents[:, 0] | parents[:, 1]).tolist(), tokens.ravel().tolist()
    starts_run = (parents[1:] != keys[:-1]).any(axis=1)
    starts_run |= np.array([a != b for a, b in pairwise(namespaces)], bool)
    for start, end in pairwise([0, *(np.flatnonzero(starts_run) + 1).tolist(), len(hashes)]):
        yield {
            **shared,
            "block_hashes": hashes[start:end],
            "parent_block_hash": parent_hashes[start] if has_parent[start] else None,
            "token_ids": token_ids[start * block_tokens : end * block_tokens],
            **_namespace_fields(namespaces[start], end - start, not has_parent[start]),
        }


def _namespace_fields(namespace: Namespace, blocks: int, starts_prompt: bool) -> dict[str, object]:
    """Return a run's salt and adapter, both where vLLM puts them and where Dynamo reads them."""
    cache_salt, lora_name = namespace
    fields: dict[str, object] = {"lora_name": lora_name or None}
    if cache_salt:
        fields["cache_salt"] = cache_salt
    # In vLLM, every block has the adapter as an extra key, and only the first has the salt.
    of_each = [lora_name] if lora_name else []
    of_first = [*of_each, cache_salt] if cache_salt and starts_prompt else of_each
    if of_first:
        fields["extra_keys"] = [of_first, *[of_each or None] * (blocks - 1)]
    return fields


def _removed(event: BlocksRemoved) -> dict[str, object]:
    return {
        "type": "BlockRemoved",
        "block_hashes": event.hashes.tolist(),
        "medium": _medium(event.place.pool),
        "group_idx": event.place.layer_group_index,
    }


def _medium(pool: str) -> str:
    return _HOST_MEDIUM if pool == "host" else _STORAGE_MEDIUM
