"""Chooses the blocks that a tenant's reset or an erase removes, and makes the copies that do it.

A removal is a copy that has only targets, and leaves them empty. So it waits for the earlier copies
of those blocks, later writes to them wait for it, and it ends when every rank has recorded it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from kvferry.errors import Unsupported
from kvferry.types.tenants import may_belong_to
from kvferry.v1.types_pb2 import POOL_KIND_DISK
from kvferry.v1.worker_pb2 import ObjectFilter, Removal
from kvferry.validation import limits
from kvferry.validation.ids import Index
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.objects.watching import Namespaces
from kvferry_leader.core.cache.task import CacheTask
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.pool import Pool
from kvferry_leader.core.transfers.copy import Copy, PoolBlocks
from kvferry_leader.core.transfers.operation import Operation, Options

# No call needs more copies: those of two pools of the largest size, and a few with no blocks.
MAX_COPIES = 2 * (limits.BLOCKS_PER_POOL.maximum // limits.IDS_PER_TRANSFER.maximum + 1) + 3


def check_can_remove(group: Group) -> None:
    for worker in group.workers.values():
        if not worker.from_engines:  # Every worker after version 0.1 states this.
            raise Unsupported(f"{worker} is too old to erase, or to reset one tenant; upgrade it")


def find_blocks(pool: Pool, tenant: int, from_disk: bool, in_flight: Iterable[Copy]) -> Index:
    """Return the cached blocks of a pool that may be a tenant's, or all if `tenant` is zero.

    With `from_disk`, a disk's result also has every block that may still hold such a block's bytes:
    the empty ones, and those whose new content has yet to be written.
    """
    metadata = pool.metadata.rows.view(block_metadata.FIELDS)
    is_cached = pool.labelled & (metadata["generation"] != 0)
    chosen = is_cached & may_belong_to(metadata, tenant) if tenant else is_cached
    if from_disk and pool.kind == POOL_KIND_DISK:
        # A block that was written by id is kept, even while a rank's disk is not mounted.
        chosen |= (pool.stamps == 0) & (is_cached | ~pool.labelled)
        for target in (copy.target for copy in in_flight):
            if target and target.pool is pool:
                chosen[target.ids] |= is_cached[target.ids]
    return np.flatnonzero(chosen)


def remove_blocks(group: Group, pool: Pool, ids: Index, from_disk: bool) -> Iterator[Copy]:
    """Yield the copies that empty these blocks. With `from_disk`, they overwrite a disk's too."""
    page = limits.IDS_PER_TRANSFER.maximum
    for start in range(0, len(ids), page):
        targets = PoolBlocks(pool, ids[start : start + page])
        yield Copy(group, None, targets, removal=Removal(from_disk=from_disk))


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
    namespaces: Namespaces

    def on_operation_ended(self, operation: Operation, now: float) -> None:
        self.namespaces.list_again()  # Even a removal that has failed may have deleted some.
