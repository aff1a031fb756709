"""Turns a request into a transfer, or refuses it. Nothing here changes any state."""

from collections.abc import Mapping

from kvferry import limits
from kvferry.checks import (
    DEFAULT_GROUP,
    check_priority,
    check_range,
    check_targets,
    check_timeout,
    has_work,
)
from kvferry.errors import SizeMismatch, UnknownGroup, Unsupported
from kvferry.state import route_name
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.transfer_pb2 import ReadRequest, TransferRequest, WriteRequest
from kvferry.v1.types_pb2 import Blocks
from kvferry.v1.worker_pb2 import Copy
from kvferry.wire import read_ids
from kvferry_leader.core.groups import Group
from kvferry_leader.core.members import Member
from kvferry_leader.core.transfer import Side, Transfer

Request = TransferRequest | WriteRequest | ReadRequest


def admit(request: Request, groups: Mapping[str, Group]) -> Transfer:
    source = None if isinstance(request, WriteRequest) else request.source
    target = None if isinstance(request, ReadRequest) else request.target
    first, last = source or target, target or source  # the caller's end matches the other
    assert first is not None
    assert last is not None
    work = has_work(len(first.ids), len(last.ids))
    given = terms(request)
    if not work:
        transfer = Transfer(None, None, None, *given)
    else:
        group = _common_group(find_group(first.group, groups), find_group(last.group, groups))
        if request.attachments:
            group.check_attached(request.attachments)
        reads = None if source is None else _side(source, group)
        writes = None if target is None else _side(target, group)
        if writes:
            check_writable(writes, reads)
        transfer = join_sides(group, reads, writes, *given)
    if isinstance(request, WriteRequest) and request.sizes:
        _check_sizes(list(request.sizes), payload_sizes(transfer))
    return transfer


def terms(request: Request | CacheRequest) -> tuple[int, float]:
    """Its priority and its timeout."""
    timeout_s = check_timeout(request.timeout_s or limits.DEFAULT_TIMEOUT_S)
    return check_priority(request.priority), timeout_s


def find_group(name: str, groups: Mapping[str, Group]) -> Group:
    if (name := name or DEFAULT_GROUP) not in groups:
        raise UnknownGroup(f"no worker of group {name!r:.60} has joined")
    return groups[name]


def check_writable(writes: Side, reads: Side | None = None) -> None:
    check_range(writes.ids, writes.pool.name, writes.pool.capacity)
    writes.pool.check_outside_cache(writes.ids)
    check_targets(writes.ids, reads.ids if reads and reads.pool is writes.pool else None)


def join_sides(
    group: Group, reads: Side | None, writes: Side | None, priority: int, timeout_s: float
) -> Transfer:
    if reads:
        reads.stamps = reads.pool.check_source(reads.ids)
    route = route_name(
        reads.pool.kind_name if reads else None, writes.pool.kind_name if writes else None
    )
    return Transfer(group, reads, writes, priority, timeout_s, route)


def admit_stuck(copy: Copy, member: Member, group: Group) -> Transfer:
    """A stand-in for a copy that a worker could not stop before it joined."""
    source, target = (
        Side(group.pools[blocks.pool], member.read_ids(blocks)) if blocks.ids else None
        for blocks in (copy.source, copy.target)
    )
    if source:
        source.stamps = copy.source_stamps
    return Transfer(group, source, target, 0, limits.ABSENCE_LIMIT_S)


def payload_sizes(transfer: Transfer) -> list[int]:
    """The bytes that each rank moves, for a transfer that has just been admitted."""
    if transfer.group is None:
        return []
    count, members = len(transfer.sides[0].ids), transfer.group.members
    return [count * members[rank].block_bytes for rank in sorted(members)]


def _common_group(first: Group, last: Group) -> Group:
    if first is not last:
        first.format.merge(last.format)
        raise Unsupported(f"blocks cannot cross from group {first.name} to group {last.name}")
    return first


def _side(blocks: Blocks, group: Group) -> Side:
    return Side(group.pool(blocks.pool), read_ids(blocks))


def _check_sizes(given: list[int], needed: list[int]) -> None:
    if given != needed and (any(given) or needed):
        raise SizeMismatch(f"the ranks need {needed} bytes, but were given {given[:200]}")
