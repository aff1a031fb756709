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
from kvferry_leader.core.transfers.merging import CannotMerge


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
    keys_have_identity: bool
    is_repeat: bool


class StoreRequest(NamedTuple):
    """A checked `Store`, or several merged. proto/kvferry/v1/cache.proto describes the fields."""

    keys: Keys
    positions: Index  # Each key's position in its prompt.
    tenants: Index  # Each key's tenant tag.
    pool: Pool
    # This has the engine's block id for each key and layer group, or -1 where it gave none.
    engine_ids: Index
    block_count: int
    partial_block: PartialBlock | None = None
    replaces: Keys | None = None
    retention: Sequence[pb.Retention] = ()
    call_of_key: Index | None = None  # For merged stores, the index of each key's call.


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
    flags = lookup.refresh_only, lookup.keys_have_identity, lookup.repeat or bool(partial_blocks)
    return LookupRequest(keys, root, partial_blocks, retention, lease_s, *flags)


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
    _check_store_source(pool, blocks.ids, group, spec)
    engine_ids = np.full((len(keys), rules.layer_group_count), -1)
    engine_ids[blocks.positions - first, blocks.layer_groups] = blocks.ids
    positions = np.arange(first, first + len(keys))
    tenants, count = np.full(len(keys), store.tenant), len(blocks.ids)
    return StoreRequest(
        keys, positions, tenants, pool, engine_ids, count, partial_block, replaces, retention
    )


def read_merged_stores(
    stores: Sequence[pb.Store], rules: HitRules, group: Group, spec: pb.CacheSpec
) -> StoreRequest:
    """Check stores that have one `merge_key` in one pass, and return them as a single request.

    Raises CannotMerge if one of them is malformed, or if two of them store the same key.
    """
    layer_group_count = rules.layer_group_count
    key_bytes, firsts, table_sizes = [], [], []
    position_list: list[int] = []
    id_list: list[int] = []
    for store in stores:
        key_bytes.append(store.keys)
        firsts.append(store.first_block)
        tables = store.tables[:]
        for table in tables:
            ids = table.ids[:]
            table_sizes.append(len(ids))
            id_list += ids
            position_list += table.positions[:]
            if len(position_list) != len(id_list):
                raise CannotMerge("a block table lacks a position or an id")
        if len(tables) != layer_group_count or len(key_bytes[-1]) % KEY_BYTES:
            raise CannotMerge("a store has the wrong number of tables, or part of a key")

    # These have an entry for each key.
    keys = np.frombuffer(b"".join(key_bytes), "<u8").reshape(-1, 2)
    limits.BLOCKS_PER_CACHE_CALL.check(len(keys) * layer_group_count)
    key_counts = np.array([len(data) // KEY_BYTES for data in key_bytes])
    calls = np.repeat(np.arange(len(stores)), key_counts)
    first_rows, first_positions = key_counts.cumsum() - key_counts, np.array(firsts)
    positions = np.arange(len(keys)) + (first_positions - first_rows)[calls]
    tenants = np.array([store.tenant for store in stores])[calls]

    # These have an entry for each block.
    table_numbers = np.repeat(np.arange(len(table_sizes)), table_sizes)
    block_calls, layer_groups = np.divmod(table_numbers, layer_group_count)
    offsets = np.array(position_list, np.intp) - first_positions[block_calls]
    is_misplaced = (offsets < 0) | (offsets >= key_counts[block_calls])
    is_misplaced[1:] |= (offsets[1:] <= offsets[:-1]) & (table_numbers[1:] == table_numbers[:-1])
    if np.count_nonzero(is_misplaced):
        raise CannotMerge("a block table's positions do not rise within its keys")
    block_ids = np.array(id_list, np.intp)
    engine_ids = np.full((len(keys), layer_group_count), -1)
    engine_ids[first_rows[block_calls] + offsets, layer_groups] = block_ids

    if _has_repeats(keys):
        # A key may repeat only as another store's parent key, for which that store has no block.
        keys_by_call = keys + calls[:, None].astype(np.uint64)
        if _has_repeats(keys_by_call) or _has_repeats(keys[(engine_ids >= 0).any(axis=1)]):
            raise CannotMerge("a key is stored twice")
    pool = group.find_pool(stores[0].pool)
    _check_store_source(pool, block_ids, group, spec)
    return StoreRequest(
        keys, positions, tenants, pool, engine_ids, len(block_ids), call_of_key=calls
    )


def read_keys(data: bytes, layer_group_count: int) -> Keys:
    """Return a prompt's keys as an array, with two 64-bit words in each row."""
    if len(data) % KEY_BYTES:
        raise InvalidRequest(f"a key has {KEY_BYTES} bytes, and {len(data)} is no multiple of that")
    limits.BLOCKS_PER_CACHE_CALL.check(len(data) // KEY_BYTES * layer_group_count)
    keys = np.frombuffer(data, "<u8").reshape(-1, 2)
    if _has_repeats(keys):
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
            raise InvalidRequest(
                f"the block table of layer group {layer_group} has {len(table.positions)} positions"
                f" and {len(table.ids)} ids. Give a position for each id"
            )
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


def _check_store_source(pool: Pool, ids: Index, group: Group, spec: pb.CacheSpec) -> None:
    if len(ids):
        pool.check_readable(ids)
        if pool in tier_pools(group):  # The spec is asked, since the cache may not be open yet.
            pool.check_outside_cache(ids, reserved_blocks(spec, pool))


def _has_repeats(keys: Keys) -> bool:
    return len(keys) > 1 and len(first_occurrences(keys)) < len(keys)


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
