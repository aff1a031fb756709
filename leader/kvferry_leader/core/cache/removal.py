"""Chooses the blocks that a tenant's reset or an erase removes, and makes the copies that do it.

A removal is a copy that has only targets, and leaves them empty. So it waits for the earlier copies
of those blocks, later writes to them wait for it, and it ends when every rank has recorded it.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kvferry.errors import Unsupported
from kvferry.types.tenants import may_belong_to
from kvferry.v1.types_pb2 import POOL_KIND_DISK
from kvferry.v1.worker_pb2 import ObjectFilter, Removal
from kvferry.validation import limits
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.cache import Cache
from kvferry_leader.core.cache.index.history import Fate
from kvferry_leader.core.cache.objects.watching import Namespaces
from kvferry_leader.core.cache.task import CacheTask
from kvferry_leader.core.cache.tiers import tier_names, tier_pools
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.pool import Pool
from kvferry_leader.core.cluster.unconfirmed_labels import Mask
from kvferry_leader.core.transfers.copy import Copy, PoolBlocks
from kvferry_leader.core.transfers.manager import TransferManager
from kvferry_leader.core.transfers.operation import Operation, Options

# A write waits for the whole copy that removes its target, so the copies are kept small.
_BLOCKS_PER_COPY = 1 << 16
# A removal names every empty block, so it starts only with this share of the limit free.
_SHARE_OF_IDS_NEEDED = 0.75


def check_can_remove(group: Group, transfers: TransferManager) -> None:
    """Raise unless every rank can remove blocks from all its tiers, and the leader has room."""
    for worker in group.workers.values():
        if not worker.from_engines:  # Every worker after version 0.1 states this.
            raise Unsupported(f"{worker} is too old to erase, or to reset one tenant; upgrade it")
    # A pool that one rank lacks just now is no tier, but may become one again with its old blocks.
    pools = [group.find_pool(name) for name in tier_names() if name in group.pools]
    copies = sum(pool.largest_capacity // _BLOCKS_PER_COPY + 2 for pool in pools) + 3
    transfers.check_room(copies, int(limits.IDS_IN_FLIGHT.maximum * _SHARE_OF_IDS_NEEDED))


def remove_from_tiers(
    group: Group, cache: Cache | None, tenant: int, from_disk: bool, in_flight: Iterable[Copy]
) -> tuple[list[Copy], int]:
    """Drop a tenant's blocks from the cache, or all if `tenant` is zero.

    Returns the copies that empty those blocks, and how many the cache had. With `from_disk`, the
    copies also overwrite the disk's blocks.
    """
    copies, removed = [], 0
    for pool in tier_pools(group):
        in_use, being_written = _claimed_blocks(pool, in_flight)
        chosen = choose_blocks(pool, tenant, from_disk, being_written)
        removed += cache.drop_blocks(pool, np.flatnonzero(chosen), Fate.RESET) if cache else 0
        # The blocks in use get copies of their own, so that the others can be reused at once.
        for ids in map(np.flatnonzero, (chosen & ~in_use, chosen & in_use)):
            for start in range(0, len(ids), _BLOCKS_PER_COPY):
                targets = PoolBlocks(pool, ids[start : start + _BLOCKS_PER_COPY])
                copies.append(Copy(group, None, targets, removal=Removal(from_disk=from_disk)))
    return copies, removed


def choose_blocks(pool: Pool, tenant: int, from_disk: bool, being_written: Mask) -> Mask:
    """Select the cached blocks of a pool that may be a tenant's, or all if `tenant` is zero.

    The result also has the empty blocks, and those whose new content has yet to be written. The
    workers may still have an older block there, which a restarted leader would bring back.
    """
    metadata = pool.metadata.rows.view(block_metadata.FIELDS)
    is_cached = pool.labelled & (metadata["generation"] != 0)
    belongs = is_cached & may_belong_to(metadata, tenant) if tenant else is_cached
    chosen: Mask = belongs | ~pool.labelled | (is_cached & being_written)
    if from_disk and pool.kind == POOL_KIND_DISK:
        # Some ranks may have older bytes in a block that they do not all agree on. One that was
        # written by id is kept, even while a rank's disk is not mounted.
        chosen |= is_cached & (pool.stamps == 0)
    return chosen


def _claimed_blocks(pool: Pool, copies: Iterable[Copy]) -> tuple[Mask, Mask]:
    """Select the blocks of a pool that these copies use, and those among them that they write."""
    in_use, being_written = np.zeros((2, pool.largest_capacity), bool)
    for copy in copies:
        for blocks in copy.claimed_blocks:
            if blocks.pool is pool:
                in_use[blocks.ids] = True
                being_written[blocks.ids] |= blocks is copy.target
    return in_use, being_written


def remove_earlier_formats(group: Group) -> Copy:
    """Return the copy that deletes the disk files which the group's workers have set aside."""
    return Copy(group, None, None, removal=Removal(from_disk=True))


def remove_objects(
    group: Group, which: ObjectFilter, namespaces: Namespaces, options: Options
) -> Operation:
    """Return the operation that removes blocks from the group's object store."""
    copy = Copy(group, None, None, removal=Removal(from_objects=which))
    return Operation((copy,), options, context=_ObjectRemoval(namespaces))


@dataclass(eq=False)
class _ObjectRemoval(CacheTask):
    """Brings the leader's indexes of the object store up to date when an erase has ended."""

    namespaces: Namespaces

    def on_operation_ended(self, operation: Operation, now: float) -> None:
        self.namespaces.list_again()  # Even a removal that has failed may have deleted some.
