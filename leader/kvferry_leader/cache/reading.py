"""The fields of a request to a cache, checked and made into arrays. Nothing here changes state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvferry.errors import InvalidRequest, clone_error
from kvferry.protocol.encoding import read_table
from kvferry.types.format import Format, mismatch
from kvferry.types.prompt import KEY_BYTES
from kvferry.v1 import cache_pb2 as pb
from kvferry.validation import limits
from kvferry.validation.ids import Index
from kvferry.validation.requests import check_timeout
from kvferry_leader.cache.tiers import reserved_blocks
from kvferry_leader.core.cache.index.hit_rules import Rules
from kvferry_leader.core.cache.index.key_table import Keys, first_of_each
from kvferry_leader.core.cache.index.tree import Tail
from kvferry_leader.core.groups import Group
from kvferry_leader.core.pools import Pool

_SHARED_FIELDS = "block_tokens", "layer_groups", "reserved_host_blocks", "reserved_disk_blocks"


class Cells(NamedTuple):
    """An engine's blocks, by position and then by layer group."""

    positions: Index
    groups: Index
    ids: Index


class CheckedLookup(NamedTuple):
    keys: Keys
    root: Keys
    tails: list[Tail]
    retention: Sequence[pb.Retention]
    lease_s: float
    refresh_only: bool


class CheckedStore(NamedTuple):
    keys: Keys
    first: int  # the position of the first key
    pool: Pool
    cells: Cells
    tail: Tail | None
    replaces: Keys | None
    retention: Sequence[pb.Retention]


def read_lookup(call: pb.Lookup, rules: Rules) -> CheckedLookup:
    keys, retention = read_keys(call.keys, rules.groups), check_retention(call.retention)
    lease_s = check_timeout(call.lease_s or limits.DEFAULT_LEASE_S)
    limits.TAILS.check(len(call.tails))
    tails = [read_tail(t.position, t.tokens, t.key, rules, len(keys)) for t in call.tails]
    return CheckedLookup(keys, read_key(call.root), tails, retention, lease_s, call.refresh_only)


def read_store(call: pb.Store, rules: Rules, group: Group, spec: pb.CacheSpec) -> CheckedStore:
    keys, first = read_keys(call.keys, rules.groups), call.first_block
    retention = check_retention(call.retention)
    replaces = read_key(call.replaces) if call.replaces else None
    cells = read_tables(call.tables, rules, first, first + len(keys))
    tail = None
    if call.tail_tokens:
        tail = read_tail(len(keys) - 1, call.tail_tokens, call.tail_parent, rules, len(keys))
    pool = group.pool(call.pool)
    if len(cells.ids):
        pool.check_source(cells.ids)
        if pool in group.tiers:  # The spec says which blocks are the cache's, even before it opens.
            pool.check_outside_cache(cells.ids, reserved_blocks(spec, pool))
    return CheckedStore(keys, first, pool, cells, tail, replaces, retention)


def read_spec(
    given: pb.CacheSpec, format: Format, standing: pb.CacheSpec | None = None
) -> pb.CacheSpec:
    """With what it leaves out taken from the `standing` spec, or else from the defaults."""
    limits.LAYER_GROUPS.check(len(given.layer_groups))
    spec = pb.CacheSpec(
        block_tokens=format.block_tokens,
        reserved_host_blocks=0,
        reserved_disk_blocks=0,
        policy=pb.EVICTION_POLICY_LEARNED,
        spare_disk=False,
    )
    if standing is not None:
        spec.MergeFrom(standing)
        del spec.layer_groups[:]  # they are the engine's own, and so never taken for granted
    spec.MergeFrom(given)
    if not spec.block_tokens:
        raise InvalidRequest("give block_tokens, since the group's format does not")
    if format.block_tokens not in (0, spec.block_tokens):
        raise mismatch("block_tokens", format.block_tokens, spec.block_tokens)
    limits.BLOCK_TOKENS.check(spec.block_tokens)
    if not spec.layer_groups:
        spec.layer_groups.add(attention=pb.ATTENTION_FULL)
    for group in spec.layer_groups:
        known = group.attention and group.attention in pb.Attention.values()
        if not known or (group.attention == pb.ATTENTION_SLIDING_WINDOW) != bool(
            group.window_tokens
        ):
            raise InvalidRequest("a layer group needs an attention, and only a window has a size")
    if spec.policy not in pb.EvictionPolicy.values():
        raise InvalidRequest(f"there is no eviction policy {spec.policy}")
    return spec


def check_same_spec(ours: pb.CacheSpec, theirs: pb.CacheSpec) -> None:
    def shown(spec: pb.CacheSpec, field: str) -> str:
        if field != "layer_groups":
            return str(getattr(spec, field))
        names = {pb.ATTENTION_FULL: "full", pb.ATTENTION_RECURRENT: "recurrent"}
        groups = spec.layer_groups
        return ", ".join(names.get(g.attention, f"window {g.window_tokens}") for g in groups)

    for field in _SHARED_FIELDS:
        if getattr(ours, field) != getattr(theirs, field):
            error = mismatch(field, shown(ours, field), shown(theirs, field))
            raise clone_error(error, f"{error}; opening it with reset changes that, and empties it")


def read_keys(data: bytes, layer_groups: int) -> Keys:
    if len(data) % KEY_BYTES:
        raise InvalidRequest(f"a key has {KEY_BYTES} bytes")
    limits.BLOCKS_PER_CACHE_CALL.check(len(data) // KEY_BYTES * layer_groups)
    keys = np.frombuffer(data, "<u8").reshape(-1, 2)
    if len(first_of_each(keys)) < len(keys):
        raise InvalidRequest("a key occurs twice, though each must name a whole prefix")
    return keys


def read_key(data: bytes) -> Keys:
    if len(data) not in (0, KEY_BYTES):
        raise InvalidRequest(f"a key has {KEY_BYTES} bytes")
    return np.frombuffer(data or bytes(KEY_BYTES), "<u8").reshape(1, 2)


def read_tail(position: int, tokens: int, key: bytes, rules: Rules, keys: int) -> Tail:
    if not (0 < tokens < rules.block_tokens and 0 <= position <= keys):
        raise InvalidRequest(f"no prompt of {keys} keys has a tail of {tokens} at {position}")
    return Tail(position, tokens, read_key(key))


def check_retention(ranges: Sequence[pb.Retention]) -> Sequence[pb.Retention]:
    limits.RETENTION_RANGES.check(len(ranges))
    for span in ranges:
        if span.priority > limits.MAX_RETENTION or not span.duration_s >= 0:
            raise InvalidRequest(
                f"a retention runs from 0 to {limits.MAX_RETENTION}, for a time of 0 or more"
            )
        limits.RETENTION_S.check(span.duration_s)
    return ranges


def read_tables(tables: Sequence[pb.BlockTable], rules: Rules, first: int, end: int) -> Cells:
    """Positions must lie from `first` to before `end`."""
    if len(tables) != rules.groups:
        raise InvalidRequest(f"the cache has {rules.groups} layer groups, not {len(tables)}")
    columns = []
    for group, table in enumerate(tables):
        if len(table.positions) != len(table.ids):
            raise InvalidRequest("a block table needs a position for each id")
        limits.BLOCKS_PER_CACHE_CALL.check(len(table.ids))
        at, ids = read_table(table)
        if len(at) and (at[0] < first or at[-1] >= end or np.count_nonzero(at[1:] <= at[:-1])):
            raise InvalidRequest(f"a block table's positions must rise from {first} to below {end}")
        columns.append((at, np.full(len(at), group), ids))
    cells = Cells(*map(np.concatenate, zip(*columns, strict=True)))
    order = cells.positions.argsort(kind="stable")
    return Cells(*(column[order] for column in cells))
