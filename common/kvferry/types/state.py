"""What the leader says of the cluster; proto/kvferry/v1/transfer.proto describes each field."""

import functools
from dataclasses import dataclass
from inspect import get_annotations
from typing import TypeVar

from kvferry.types.format import Format, decode_format
from kvferry.v1 import transfer_pb2, types_pb2

T = TypeVar("T")


def kind_name(kind: types_pb2.PoolKind.ValueType) -> str:
    return types_pb2.PoolKind.Name(kind).removeprefix("POOL_KIND_").lower()


@functools.cache
def route_name(source_kind: str | None, target_kind: str | None, crossing: bool = False) -> str:
    """As in metrics and logs. An end with no pool is the caller, or else another group."""
    other = "peer" if crossing else "caller"
    return f"{source_kind or other}_to_{target_kind or other}"


@dataclass(frozen=True)
class WorkerState:
    rank: int
    hostname: str
    pid: int
    block_bytes: int
    socket_path: str
    metrics_address: str
    copy_path: str
    copies: int
    copy_seconds: float
    silent_seconds: float
    disk_mode: str
    peer_address: str
    peer_transport: str


@dataclass(frozen=True)
class PoolState:
    name: str
    kind: str
    attached: bool
    capacity: int
    used: int
    memory: str


@dataclass(frozen=True)
class TierState:
    capacity: int
    used: int
    pinned: int
    evicted_blocks: int


@dataclass(frozen=True)
class CacheState:
    tiers: dict[str, TierState]
    leases: int
    restoring: int
    backlog: int
    asked_blocks: int
    hit_blocks: int
    stored_blocks: int
    skipped_blocks: int
    declined_blocks: int
    borrowed_blocks: int


@dataclass(frozen=True)
class GroupState:
    name: str
    ready: bool
    ranks: int
    format: Format
    workers: dict[int, WorkerState]
    pools: dict[str, PoolState]
    waiting: int
    running: int
    unsettled: int
    offers: int
    handoffs: dict[str, int]
    cache: CacheState | None
    sharing_domain: str = ""


@dataclass(frozen=True)
class RouteTotals:
    outcomes: dict[str, int]
    bytes: int
    durations_us: dict[int, int]


@dataclass(frozen=True)
class ClusterState:
    epoch: int
    groups: dict[str, GroupState]
    routes: dict[str, RouteTotals]


def decode_state(state: transfer_pb2.GetStateResponse) -> ClusterState:
    groups = {group.name: _decode_group(group) for group in state.groups}
    routes = {
        r.name: RouteTotals(dict(r.outcomes), r.bytes, dict(r.durations_us)) for r in state.routes
    }
    return ClusterState(state.epoch, groups, routes)


def _decode_group(group: transfer_pb2.GroupState) -> GroupState:
    tiers = {tier.pool: _decode(TierState, tier) for tier in group.cache.tiers}
    return _decode(
        GroupState,
        group,
        format=decode_format(group.format),
        workers={worker.rank: _decode(WorkerState, worker) for worker in group.workers},
        pools={p.name: _decode(PoolState, p, kind=kind_name(p.kind)) for p in group.pools},
        handoffs=dict(group.handoffs),
        cache=_decode(CacheState, group.cache, tiers=tiers) if group.HasField("cache") else None,
    )


def _decode(kind: type[T], message: object, /, **converted: object) -> T:
    """Each field from the message's of the same name, unless it is given."""
    return kind(**{name: getattr(message, name) for name in get_annotations(kind)} | converted)
