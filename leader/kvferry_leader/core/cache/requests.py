"""Checks the fields of a lookup, load or store, and turns them into arrays. It changes no state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvferry.errors import InvalidRequest
from kvferry.protocol.encoding import read_table
from kvferry.types.prompt import KEY_BYTES
from kvferry.v1 import cache_pb2 as pb
from kvferry.validation import limits
from kvferry.validation.ids import Index
from kvferry.validation.requests import check_timeout
from kvferry_leader.core.cache.index.hit_rules import HitRules
from kvferry_leader.core.cache.index.key_table import Keys, first_occurrences
from kvferry_leader.core.cache.index.tree import PartialBlock
from kvferry_leader.core.cache.tiers import reserved_blocks, tier_pools
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.pool import Pool


class EngineBlocks(NamedTuple):
    """An engine's block tables as three columns, with a row for each block, sorted by position."""

    positions: Index
    layer_groups: Index
    ids: Index


class LookupRequest(NamedTuple):
    """A checked `Lookup`. proto/kvferry/v1/cache.proto describes the fields."""

    keys: Keys
    root: Keys
    partial_blocks: list[PartialBlock]
    retention: Sequence[pb.Retention]
    lease_s: float
    refresh_only: bool


class StoreRequest(NamedTuple):
    """A checked `Store`. proto/kvferry/v1/cache.proto describes the fields."""

    keys: Keys
    first_position: int  # This is the position of the first key in its prompt.
    pool: Pool
    blocks: EngineBlocks
    partial_block: PartialBlock | None
    replaces: Keys | None
    retention: Sequence[pb.Retention]


def read_lookup(lookup: pb.Lookup, rules: HitRules) -> LookupRequest:
    keys = read_keys(lookup.keys, rules.layer_group_count)
    retention = _check_retention(lookup.retention)
    lease_s = check_timeout(lookup.lease_s or limits.DEFAULT_LEASE_S)
    limits.TAILS.check(len(lookup.tails))
    partial_blocks = [
        _read_partial_block(tail.position, tail.tokens, tail.key, rules, len(keys))
        for tail in lookup.tails
    ]
    root = _read_key(lookup.root)
    return LookupRequest(keys, root, partial_blocks, retention, lease_s, lookup.refresh_only)


def read_store(store: pb.Store, rules: HitRules, group: Group, spec: pb.CacheSpec) -> StoreRequest:
    keys, first = read_keys(store.keys, rules.layer_group_count), store.first_block
    retention = _check_retention(store.retention)
    replaces = _read_key(store.replaces) if store.replaces else None
    blocks = read_block_tables(store.tables, rules, first, first + len(keys))
    partial_block = None
    if store.tail_tokens:
        partial_block = _read_partial_block(
            len(keys) - 1, store.tail_tokens, store.tail_parent, rules, len(keys)
        )
    pool = group.find_pool(store.pool)
    if len(blocks.ids):
        pool.check_readable(blocks.ids)
        if pool in tier_pools(group):  # The spec is asked, since the cache may not be open yet.
            pool.check_outside_cache(blocks.ids, reserved_blocks(spec, pool))
    return StoreRequest(keys, first, pool, blocks, partial_block, replaces, retention)


def read_keys(data: bytes, layer_group_count: int) -> Keys:
    """Return a prompt's keys as an array, with two 64-bit words in each row."""
    if len(data) % KEY_BYTES:
        raise InvalidRequest(f"a key has {KEY_BYTES} bytes, and {len(data)} is no multiple of that")
    limits.BLOCKS_PER_CACHE_CALL.check(len(data) // KEY_BYTES * layer_group_count)
    keys = np.frombuffer(data, "<u8").reshape(-1, 2)
    if len(first_occurrences(keys)) < len(keys):
        raise InvalidRequest("a key occurs twice, though each must name a whole prefix")
    return keys


def read_block_tables(
    tables: Sequence[pb.BlockTable], rules: HitRules, first: int, end: int
) -> EngineBlocks:
    """Merge an engine's block tables, one for each layer group, with positions in [first, end)."""
    if len(tables) != rules.layer_group_count:
        raise InvalidRequest(
            f"the cache has {rules.layer_group_count} layer groups, not {len(tables)}."
            " Give one block table for each"
        )
    columns = []
    for layer_group, table in enumerate(tables):
        if len(table.positions) != len(table.ids):
            raise InvalidRequest("a block table needs a position for each id")
        limits.BLOCKS_PER_CACHE_CALL.check(len(table.ids))
        positions, ids = read_table(table)
        if len(positions) and (
            positions[0] < first
            or positions[-1] >= end
            or np.count_nonzero(positions[1:] <= positions[:-1])
        ):
            raise InvalidRequest(f"a block table's positions must rise from {first} to below {end}")
        columns.append((positions, np.full(len(positions), layer_group), ids))
    blocks = EngineBlocks(*map(np.concatenate, zip(*columns, strict=True)))
    order = blocks.positions.argsort(kind="stable")
    return EngineBlocks(*(column[order] for column in blocks))


def _read_key(data: bytes) -> Keys:
    """Return one key as an array of one row. An empty field means the all-zero key."""
    if len(data) not in (0, KEY_BYTES):
        raise InvalidRequest(f"a key has {KEY_BYTES} bytes, and this one has {len(data)}")
    return np.frombuffer(data or bytes(KEY_BYTES), "<u8").reshape(1, 2)


def _read_partial_block(
    position: int, tokens: int, key: bytes, rules: HitRules, key_count: int
) -> PartialBlock:
    if not (0 < tokens < rules.block_tokens and 0 <= position <= key_count):
        raise InvalidRequest(
            f"a prompt of {key_count} keys, with {rules.block_tokens} tokens in a block, cannot"
            f" have a partial block (a tail) of {tokens} tokens at position {position}"
        )
    return PartialBlock(position, tokens, _read_key(key))


def _check_retention(ranges: Sequence[pb.Retention]) -> Sequence[pb.Retention]:
    limits.RETENTION_RANGES.check(len(ranges))
    for span in ranges:
        if span.priority > limits.MAX_RETENTION or not span.duration_s >= 0:
            raise InvalidRequest(
                f"a retention has a priority from 0 to {limits.MAX_RETENTION} and a duration of 0"
                f" or more, and this one has {span.priority} and {span.duration_s:g}"
            )
        limits.RETENTION_S.check(span.duration_s)
    return ranges
