"""Checks a request against the cluster, and builds its operation. Nothing here changes state.

The cache and handoffs build their own operations with the same checks.
"""

from collections.abc import Callable, Sequence

import numpy as np

from kvferry.errors import PoolDetached, SizeMismatch, Unsupported
from kvferry.protocol.encoding import read_ids
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.handoff_pb2 import HandoffRequest
from kvferry.v1.transfer_pb2 import ReadRequest, TransferRequest, WriteRequest
from kvferry.v1.types_pb2 import Blocks
from kvferry.v1.worker_pb2 import Download, Upload
from kvferry.validation import limits
from kvferry.validation.requests import (
    check_counts,
    check_priority,
    check_range,
    check_targets,
    check_timeout,
    warn_if_empty,
)
from kvferry_leader.core.cluster.cluster import Cluster
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.pool import Pool
from kvferry_leader.core.cluster.sharing import check_can_pull
from kvferry_leader.core.transfers.copy import Copy, PoolBlocks
from kvferry_leader.core.transfers.merging import CannotMerge, check_size_and_pools, shared_options
from kvferry_leader.core.transfers.operation import Operation, Options

CopyRequest = TransferRequest | WriteRequest | ReadRequest
AnyRequest = CopyRequest | CacheRequest | HandoffRequest


def admit(
    request: CopyRequest, cluster: Cluster, check_room: Callable[[int, int], None]
) -> Operation:
    """Check a transfer, write or read, and return its operation. An empty one has no copy.

    `check_room(copies, ids)` raises if that much more work would pass the leader's limits.
    """
    source = None if isinstance(request, WriteRequest) else request.source
    target = None if isinstance(request, ReadRequest) else request.target
    # A write or a read names only one end, so that end is used for both.
    from_blocks, to_blocks = source or target, target or source
    assert from_blocks is not None
    assert to_blocks is not None
    check_counts(len(from_blocks.ids), len(to_blocks.ids))
    is_empty = warn_if_empty(len(from_blocks.ids))
    operation = Operation((), read_options(request))
    if not is_empty:
        sender, group = cluster.find_group(from_blocks.group), cluster.find_group(to_blocks.group)
        check_attached(request.attachments, sender, group)
        reads = None if source is None else find_blocks(source, sender)
        writes = None if target is None else find_blocks(target, group)
        if sender is not group:
            check_can_pull(group, sender)
        if writes:
            check_writable(writes, reads)
        if source is None or target is None:
            _check_holds_whole_blocks(group.find_pool(to_blocks.pool), group)
        # This comes first because two linked copies form a reference cycle, which would leak.
        ids = (len(reads.ids) if reads else 0) + (len(writes.ids) if writes else 0)
        check_room(1 if sender is group and not group.split.is_striped else 2, ids)
        operation.copies = (make_copy(group, reads, writes, sender),)
    if isinstance(request, WriteRequest) and request.sizes:
        _check_sizes(request.sizes, payload_sizes(operation, len(to_blocks.ids)))
    return operation


def admit_merged(
    requests: Sequence[TransferRequest],
    cluster: Cluster,
    check_room: Callable[[int, int], None],
    can_start_now: Callable[[PoolBlocks, PoolBlocks], bool],
) -> list[Operation]:
    """Check transfers that have one `merge_key`, and return their operations, which share a copy.

    Their blocks get the checks of a single transfer, which also find any conflict between them.
    """
    first, options = requests[0], shared_options(requests)
    group = cluster.find_group(first.target.group)
    if cluster.find_group(first.source.group) is not group:
        raise CannotMerge("the transfers are between groups")
    pools = group.find_pool(first.source.pool), group.find_pool(first.target.pool)
    check_size_and_pools(group, len(requests), *pools)
    if pools[0].is_striped and not pools[1].is_striped:
        raise CannotMerge("the ranks must pull each other's stripes")
    check_attached(first.attachments, group)

    source_ids: list[int] = []
    target_ids: list[int] = []
    sizes = []
    for request in requests:
        sources, targets = request.source.ids[:], request.target.ids[:]
        if not 0 < len(sources) == len(targets):
            raise CannotMerge("a transfer is empty, or has unequal counts")
        source_ids += sources
        target_ids += targets
        sizes.append(len(sources))
    check_size_and_pools(group, len(source_ids))
    source = PoolBlocks(pools[0], np.array(source_ids, np.intp))
    target = PoolBlocks(pools[1], np.array(target_ids, np.intp))
    check_writable(target, source)
    check_room(len(requests), 2 * len(source_ids))
    copies = (make_copy(group, source, target),)
    if not can_start_now(source, target):
        raise CannotMerge("a transfer must wait for an earlier one")
    return [Operation(copies, options, merged_blocks=size) for size in sizes]


def read_options(request: AnyRequest) -> Options:
    timeout_s = check_timeout(request.timeout_s or limits.DEFAULT_TIMEOUT_S)
    return Options(check_priority(request.priority), timeout_s)


def find_blocks(blocks: Blocks, group: Group) -> PoolBlocks:
    return PoolBlocks(group.find_pool(blocks.pool), read_ids(blocks))


def check_attached(attachment_ids: Sequence[int], *groups: Group) -> None:
    """Refuse a request that was made for an attachment which has ended since.

    Otherwise a late request could reach another engine's memory under the same pool name.
    """
    limits.ATTACHMENTS_PER_REQUEST.check(len(attachment_ids))
    if not attachment_ids or not all(group.ready for group in groups):
        return
    if set(attachment_ids).difference(*(group.attachment_ids for group in groups)):
        raise PoolDetached("a pool has been detached since the request was made")


def check_writable(target: PoolBlocks, source: PoolBlocks | None = None) -> None:
    """Raise unless a caller may write these blocks, in a copy that reads `source`."""
    pool = target.pool
    check_range(target.ids, pool.name, pool.capacity)
    pool.check_outside_cache(target.ids, pool.first_cache_id)
    check_targets(target.ids, source.ids if source and source.pool is pool else None)


def make_copy(
    group: Group,
    source: PoolBlocks | None,
    target: PoolBlocks | None,
    sender: Group | None = None,
    objects: Upload | Download | None = None,
) -> Copy:
    """Return a copy for `group` to run. `sender` is the source's group, if that is another.

    Raises BlockEmpty if a source block holds nothing.
    """
    if source:
        source.stamps = source.pool.check_readable(source.ids)
    copy = Copy(group, None, target, objects=objects)
    copy.set_source(source, sender or group)
    return copy


def payload_sizes(operation: Operation, blocks: int) -> list[int]:
    """Return the bytes that each rank moves in a write or a read. An empty one has no ranks."""
    return [blocks * size for copy in operation.copies for size in copy.group.block_bytes]


def _check_holds_whole_blocks(pool: Pool, group: Group) -> None:
    if pool.is_striped:
        raise Unsupported(
            f"the ranks of group {group.name} hold only stripes in pool {pool.name}, so it cannot"
            " be read or written directly. Transfer the blocks to or from a device pool"
        )


def _check_sizes(sizes: Sequence[int], needed: list[int]) -> None:
    given = list(sizes)
    if given != needed and (any(given) or needed):
        raise SizeMismatch(f"the ranks need {needed} bytes, but were given {given[:200]}")
