"""A cache's ordered list of tiers, and how its slots map to the blocks of the tiers' pools.

Slots are numbered from 1 through all the tiers. Suppose that the host pool has 10 blocks, of which
callers have reserved 2, and that the disk pool has 100. Then slots 1 to 8 are host blocks 2 to 9,
and slots 9 to 108 are disk blocks 0 to 99.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvferry.v1.cache_pb2 import CacheSpec
from kvferry.validation import limits
from kvferry.validation.ids import Index
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.pool import Pool
from kvferry_leader.core.transfers.copy import PoolBlocks

# A batch pins its slots. At a sixteenth of a tier at most, it never leaves a store without room.
_MIN_BATCHES_PER_TIER = 16


class TierKind(NamedTuple):
    """A pool that a cache uses as a tier, if the group's workers have it."""

    pool: str
    # A load is split into up to this many copies, so that one bad block does not fail them all.
    copies_per_load: int


# The fastest comes first. Stores go to the first tier that a group has. From there every block is
# offloaded to each later tier, and a block that is hit often is onboarded to the first again.
TIER_KINDS = (TierKind("host", copies_per_load=1), TierKind("disk", copies_per_load=16))


def tier_names() -> list[str]:
    return [kind.pool for kind in TIER_KINDS]


class Tier(NamedTuple):
    """The part of one pool that belongs to a cache."""

    number: int  # This is its index in the list of tiers, and in the last axis of a slot grid.
    kind: TierKind
    pool: Pool
    first_id: int
    first_slot: int
    capacity: int

    def contains(self, slots: Index) -> NDArray[np.bool_]:
        return (slots >= self.first_slot) & (slots < self.first_slot + self.capacity)

    def slots(self, ids: Index) -> Index:
        """Return the slots of these block ids, leaving out the blocks that are not the cache's."""
        offsets = ids - self.first_id
        return offsets[(offsets >= 0) & (offsets < self.capacity)] + self.first_slot

    def ids(self, slots: Index) -> Index:
        return slots + (self.first_id - self.first_slot)

    def blocks(self, slots: Index, metadata: bytes = b"") -> PoolBlocks:
        """Return these slots as the source of a copy, or with `metadata` as its target."""
        return PoolBlocks(self.pool, self.ids(slots), metadata=metadata)

    def metadata(self, slots: Index) -> block_metadata.Metadata:
        """Return a copy of these slots' block metadata."""
        return self.pool.metadata.rows.take(self.ids(slots)).view(block_metadata.FIELDS)


def blocks_per_batch(group: Group, tiers: Iterable[Tier], max_bytes: int) -> int:
    """Return how many blocks one background copy takes, if it pins slots in these tiers.

    `max_bytes` bounds what each rank copies. A batch has one block at least.
    """
    blocks = limits.BLOCKS_PER_BATCH
    for tier in tiers:
        block_bytes = max(group.split.bytes_kept(tier.pool.is_striped))
        blocks = min(blocks, tier.capacity // _MIN_BATCHES_PER_TIER, max_bytes // block_bytes)
    return max(blocks, 1)


def tier_pools(group: Group) -> dict[Pool, TierKind]:
    """Return the group's pools that a cache uses, the fastest first. An engine's is never one."""
    pools = ((group.usable_pools.get(kind.pool), kind) for kind in TIER_KINDS)
    return {pool: kind for pool, kind in pools if pool and not pool.attached}


def reserved_blocks(spec: CacheSpec, pool: Pool) -> int:
    """Return how many blocks at the start of a pool callers have kept for their own use."""
    reserved = {"host": spec.reserved_host_blocks, "disk": spec.reserved_disk_blocks}
    return reserved.get(pool.name, 0)


def find_tiers(group: Group, spec: CacheSpec) -> list[Tier]:
    """Return the tiers of the group's cache. A pool that is wholly reserved is left out."""
    tiers: list[Tier] = []
    first_slot = 1
    for pool, kind in tier_pools(group).items():
        reserved = reserved_blocks(spec, pool)
        if (capacity := pool.capacity - reserved) > 0:
            tiers.append(Tier(len(tiers), kind, pool, reserved, first_slot, capacity))
            first_slot += capacity
    return tiers
