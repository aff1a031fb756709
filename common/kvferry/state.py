"""What the leader says of the cluster; proto/kvferry/v1/transfer.proto describes each field."""

import functools
from dataclasses import dataclass, fields
from typing import Any, Self

from kvferry.format import Format
from kvferry.v1 import cache_pb2, transfer_pb2, types_pb2


def kind_name(kind: types_pb2.PoolKind.ValueType) -> str:
    return types_pb2.PoolKind.Name(kind).removeprefix("POOL_KIND_").lower()


@functools.cache
def route_name(source_kind: str | None, target_kind: str | None, crossing: bool = False) -> str:
    """As in metrics and logs. An end with no pool is the caller, or else another group."""
    other = "peer" if crossing else "caller"
    return f"{source_kind or other}_to_{target_kind or other}"


def _values(cls: Any, message: object, **converted: object) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in fields(cls)} | converted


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

    @classmethod
    def from_proto(cls, cache: cache_pb2.CacheState) -> Self:
        tiers = {tier.pool: TierState(**_values(TierState, tier)) for tier in cache.tiers}
        return cls(**_values(cls, cache, tiers=tiers))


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
    cache: CacheState | None = None

    @classmethod
    def from_proto(cls, group: transfer_pb2.GroupState) -> Self:
        workers = {w.rank: WorkerState(**_values(WorkerState, w)) for w in group.workers}
        pools = {
            p.name: PoolState(**_values(PoolState, p, kind=kind_name(p.kind))) for p in group.pools
        }
        format = Format.from_proto(group.format)
        cache = CacheState.from_proto(group.cache) if group.HasField("cache") else None
        parts = {"workers": workers, "pools": pools, "handoffs": dict(group.handoffs)}
        return cls(**_values(cls, group, format=format, cache=cache, **parts))


@dataclass(frozen=True)
class RouteTotals:
    outcomes: dict[str, int]
    bytes: int
    durations: dict[int, int]


@dataclass(frozen=True)
class ClusterState:
    epoch: int
    groups: dict[str, GroupState]
    routes: dict[str, RouteTotals]

    @classmethod
    def from_proto(cls, state: transfer_pb2.GetStateResponse) -> Self:
        groups = {group.name: GroupState.from_proto(group) for group in state.groups}
        routes = {
            r.name: RouteTotals(dict(r.outcomes), r.bytes, dict(r.durations)) for r in state.routes
        }
        return cls(state.epoch, groups, routes)
