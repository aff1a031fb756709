"""Turns a request into a transfer, or refuses it. Nothing here changes any state."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kvferry.errors import PoolDetached, SizeMismatch, UnknownGroup
from kvferry.protocol.encoding import read_ids
from kvferry.types.state import route_name
from kvferry.v1.cache_pb2 import CacheRequest, CacheResult
from kvferry.v1.handoff_pb2 import HandoffRequest, HandoffResult
from kvferry.v1.transfer_pb2 import ReadRequest, TransferRequest, WriteRequest
from kvferry.v1.types_pb2 import Blocks
from kvferry.v1.worker_pb2 import Copy
from kvferry.validation import limits
from kvferry.validation.requests import (
    DEFAULT_GROUP,
    check_priority,
    check_range,
    check_targets,
    check_timeout,
    has_work,
)
from kvferry_leader.core.groups import Group
from kvferry_leader.core.members import Member
from kvferry_leader.core.transfer import Side, Transfer

Request = TransferRequest | WriteRequest | ReadRequest
AnyRequest = Request | CacheRequest | HandoffRequest


class Terms(NamedTuple):
    priority: int
    timeout_s: float


def admit(
    request: Request, groups: Mapping[str, Group], check_room: Callable[[int, int], None]
) -> Transfer:
    """Check a transfer, write or read. `check_room(transfers, ids)` raises if they do not fit."""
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
        sender, group = find_group(first.group, groups), find_group(last.group, groups)
        check_attached(request.attachments, sender, group)
        reads = None if source is None else read_side(source, sender)
        writes = None if target is None else read_side(target, group)
        if sender is not group:
            group.check_can_pull_from(sender)
        if writes:
            check_writable(writes, reads)
        # Checked first, since the two halves of a refused transfer would keep each other alive.
        check_room(1 + (sender is not group), sum(len(s.ids) for s in (reads, writes) if s))
        transfer = join_sides(group, reads, writes, given, sender)
    if isinstance(request, WriteRequest) and request.sizes:
        _check_sizes(request.sizes, payload_sizes(transfer.group, len(last.ids)))
    return transfer


def terms(request: AnyRequest) -> Terms:
    timeout_s = check_timeout(request.timeout_s or limits.DEFAULT_TIMEOUT_S)
    return Terms(check_priority(request.priority), timeout_s)


def answered(given: Terms, answer: CacheResult | HandoffResult) -> Transfer:
    """One that ends as soon as it is accepted."""
    return Transfer(None, None, None, *given, route="", answer=answer)


def check_attached(attachment_ids: Sequence[int], *groups: Group) -> None:
    limits.ATTACHMENTS_PER_REQUEST.check(len(attachment_ids))
    if not attachment_ids or not all(group.ready for group in groups):
        return
    if set(attachment_ids).difference(*(group.attachment_ids for group in groups)):
        raise PoolDetached("a pool has been detached since the request was made")


def find_group(name: str, groups: Mapping[str, Group]) -> Group:
    if (name := name or DEFAULT_GROUP) not in groups:
        known = ", ".join(sorted(groups)) or "none"
        raise UnknownGroup(f"no worker of group {name!r:.60} has joined; groups: {known:.200}")
    return groups[name]


def check_writable(writes: Side, reads: Side | None = None) -> None:
    check_range(writes.ids, writes.pool.name, writes.pool.capacity)
    writes.pool.check_outside_cache(writes.ids, writes.pool.cache_from)
    check_targets(writes.ids, reads.ids if reads and reads.pool is writes.pool else None)


def join_sides(
    group: Group, reads: Side | None, writes: Side | None, given: Terms, sender: Group | None = None
) -> Transfer:
    """`sender` is the source's group, which may be another."""
    if reads:
        reads.stamps = reads.pool.check_source(reads.ids)
    transfer = Transfer(group, None, writes, *given)
    give_source(transfer, reads, sender or group)
    return transfer


def give_source(transfer: Transfer, reads: Side | None, sender: Group) -> None:
    target_kind = transfer.target.pool.kind_name if transfer.target else None
    if sender is transfer.group:
        transfer.source = reads
        transfer.route = route_name(reads.pool.kind_name if reads else None, target_kind)
    else:
        transfer.route = route_name(None, target_kind, crossing=True)
        transfer.partner = Transfer(
            sender, reads, None, transfer.priority, transfer.timeout_s, route="", partner=transfer
        )


def admit_stuck(copy: Copy, member: Member, group: Group) -> Transfer:
    """A stand-in for a copy that a worker could not stop before it joined."""
    source, target = (
        Side(group.pools[blocks.pool], member.read_ids(blocks)) if blocks.ids else None
        for blocks in (copy.source, copy.target)
    )
    if source:
        source.stamps = copy.source_stamps
    return Transfer(group, source, target, 0, limits.ABSENCE_LIMIT_S)


def payload_sizes(group: Group | None, blocks: int) -> list[int]:
    """Return the bytes that each rank moves for so many blocks. An empty transfer has no group."""
    return [blocks * size for size in group.block_bytes] if group else []


def read_side(blocks: Blocks, group: Group) -> Side:
    return Side(group.pool(blocks.pool), read_ids(blocks))


def _check_sizes(sizes: Sequence[int], needed: list[int]) -> None:
    if (given := list(sizes)) != needed and (any(given) or needed):
        raise SizeMismatch(f"the ranks need {needed} bytes, but were given {given[:200]}")
