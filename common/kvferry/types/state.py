"""A snapshot of the cluster, as `Client.state` returns it.

The classes mirror the messages of the same names in proto/kvferry/v1, which document every field.
"""

import functools
from dataclasses import dataclass, field
from inspect import get_annotations
from typing import TypeVar

from kvferry.types.format import Format, decode_format
from kvferry.v1 import cache_pb2, transfer_pb2, types_pb2

T = TypeVar("T")

# These are the ends of a route that are not among a worker's own pools.
CALLER, PEER, OBJECT_STORE = "caller", "peer", "object_store"


def kind_name(kind: types_pb2.PoolKind.ValueType) -> str:
    """Return the name of a pool kind, such as "host"."""
    return types_pb2.PoolKind.Name(kind).removeprefix("POOL_KIND_").lower()


@functools.cache
def route_name(source_kind: str, target_kind: str) -> str:
    """Return a route's name for metrics and logs, such as "device_to_host"."""
    return f"{source_kind}_to_{target_kind}"


@dataclass(frozen=True)
class WorkerState:
    """One connected worker. `silent_seconds` is the time since the leader last heard from it."""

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
    accepts_identity: bool = False
    stripe_width: int = 1
    object_store: str = ""


@dataclass(frozen=True)
class PoolState:
    """One pool, over all ranks of its group. `capacity` and `used` count blocks.

    `identity` is what its engine passed to `Client.attach`, and is empty for any other pool.
    """

    name: str
    kind: str
    attached: bool
    capacity: int
    used: int
    memory: str
    identity: str = ""


@dataclass(frozen=True)
class TierState:
    """One tier of a prefix cache. Every field counts blocks."""

    capacity: int
    used: int
    pinned: int
    evicted_blocks: int


@dataclass(frozen=True)
class SourceTotals:
    """The hits that one source has given a cache, and the bytes that were loaded from it."""

    hit_blocks: int
    loaded_bytes: int


@dataclass(frozen=True)
class ObjectStoreState:
    """A group's object store. `problem` says why it is out of use, and is empty if all is well.

    `blocks` counts those of the group's model and format, and `stored_bytes` covers all models.
    `backlog` counts the group's blocks that wait to be uploaded.
    """

    url: str
    problem: str
    blocks: int
    stored_bytes: int
    backlog: int


@dataclass(frozen=True)
class DrainState:
    """The progress of a drain. If it has ended with blocks left, `problem` says why.

    `skipped_blocks` needed no copy, because they were elsewhere already or had been evicted.
    """

    running: bool
    total_blocks: int
    moved_blocks: int
    skipped_blocks: int
    problem: str

    @property
    def left_blocks(self) -> int:
        """The number of blocks that only the drained group has so far."""
        return self.total_blocks - self.moved_blocks - self.skipped_blocks


@dataclass(frozen=True)
class CacheState:
    """A group's prefix cache.

    `restoring` counts the blocks whose labels the leader has yet to read, and `backlog` those that
    have yet to be offloaded, onboarded or imported. Lookups requested `asked_blocks` and found
    `hit_blocks`, of which `borrowed_blocks` were remote hits. Stores found no room for
    `declined_blocks`. `sources` divides the hits among "host", "disk", "peer" and "object_store".
    The last three fields count blocks by the reasons that docs/operating.md lists.
    """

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
    sources: dict[str, SourceTotals] = field(default_factory=dict)
    object_store: ObjectStoreState | None = None
    missed_blocks: dict[str, int] = field(default_factory=dict)
    removed_blocks: dict[str, int] = field(default_factory=dict)
    declined_blocks_by_reason: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class GroupState:
    """One group, which is the workers of one model replica.

    `waiting`, `running` and `unsettled` count transfers. `offers` counts the handoffs that wait
    for a receiver, and `handoffs` counts the finished ones by outcome.
    """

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
    drain: DrainState | None = None


@dataclass(frozen=True)
class RouteTotals:
    """The finished transfers of one route, such as "device_to_host", since the leader started.

    `durations_us` is a histogram that maps each bucket's upper bound to its own count.
    """

    outcomes: dict[str, int]
    bytes: int
    durations_us: dict[int, int]


@dataclass(frozen=True)
class ClusterState:
    """The groups and routes that a leader knows. `epoch` changes when the leader restarts.

    `term` rises with each elected leader, and is zero without an election. While `just_started`,
    which lasts for a heartbeat timeout, some groups may have yet to join.
    """

    epoch: int
    groups: dict[str, GroupState]
    routes: dict[str, RouteTotals]
    term: int = 0
    just_started: bool = False


def decode_state(state: transfer_pb2.GetStateResponse) -> ClusterState:
    """Return the snapshot that a GetState response describes."""
    groups = {group.name: _decode_group(group) for group in state.groups}
    routes = {
        r.name: RouteTotals(dict(r.outcomes), r.bytes, dict(r.durations_us)) for r in state.routes
    }
    return ClusterState(state.epoch, groups, routes, state.term, state.just_started)


def _decode_group(group: transfer_pb2.GroupState) -> GroupState:
    return _decode(
        GroupState,
        group,
        format=decode_format(group.format),
        workers={worker.rank: _decode(WorkerState, worker) for worker in group.workers},
        pools={p.name: _decode(PoolState, p, kind=kind_name(p.kind)) for p in group.pools},
        handoffs=dict(group.handoffs),
        cache=_decode_cache(group.cache) if group.HasField("cache") else None,
        drain=_decode(DrainState, group.drain) if group.HasField("drain") else None,
    )


def _decode_cache(cache: cache_pb2.CacheState) -> CacheState:
    has_object_store = cache.HasField("object_store")
    return _decode(
        CacheState,
        cache,
        tiers={tier.pool: _decode(TierState, tier) for tier in cache.tiers},
        sources={source.name: _decode(SourceTotals, source) for source in cache.sources},
        object_store=_decode(ObjectStoreState, cache.object_store) if has_object_store else None,
        missed_blocks=dict(cache.missed_blocks),
        removed_blocks=dict(cache.removed_blocks),
        declined_blocks_by_reason=dict(cache.declined_blocks_by_reason),
    )


def _decode(kind: type[T], message: object, /, **converted: object) -> T:
    """Build a `kind` from the message's fields of the same names, except those in `converted`."""
    return kind(**{name: getattr(message, name) for name in get_annotations(kind)} | converted)
