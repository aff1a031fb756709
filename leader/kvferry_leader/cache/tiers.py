"""The tree's slots as blocks of the group's pools, and the notes from which it is rebuilt."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvferry.v1.cache_pb2 import CacheSpec
from kvferry.validation.ids import Index
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.groups import Group
from kvferry_leader.core.pools import Pool
from kvferry_leader.core.transfer import Side


class Tier(NamedTuple):
    pool: Pool
    first_id: int
    first_slot: int
    capacity: int

    def slots(self, ids: Index) -> Index:
        """Of those ids that are the cache's."""
        places = ids - self.first_id
        return places[(places >= 0) & (places < self.capacity)] + self.first_slot

    def among(self, slots: Index) -> NDArray[np.bool_]:
        return (slots >= self.first_slot) & (slots < self.first_slot + self.capacity)

    def ids(self, slots: Index) -> Index:
        return slots + (self.first_id - self.first_slot)

    def side(self, slots: Index, notes: bytes = b"") -> Side:
        return Side(self.pool, self.ids(slots), notes=notes)

    def notes(self, slots: Index) -> block_metadata.Metadata:
        return self.pool.notes.rows.take(self.ids(slots)).view(block_metadata.FIELDS)


def reserved_blocks(spec: CacheSpec, pool: Pool) -> int:
    return spec.reserved_host_blocks if pool.name == "host" else spec.reserved_disk_blocks


def find_tiers(group: Group, spec: CacheSpec) -> list[Tier]:
    tiers, first_slot = [], 1
    for pool in group.tiers:
        if (capacity := pool.capacity - (reserved := reserved_blocks(spec, pool))) > 0:
            tiers.append(Tier(pool, reserved, first_slot, capacity))
            first_slot += capacity
    return tiers
