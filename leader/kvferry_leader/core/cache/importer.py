"""Copies blocks from another group or from the object store into a group's own cache.

A load copies straight into the engine's memory, and leaves nothing in the cache. That suits a
prompt that is used once. A block that is loaded from elsewhere a second time is also *imported*, so
that one machine does not serve a popular prefix to the whole fleet. A drain imports blocks into the
groups that stay.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvferry.validation.ids import Index
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.block_metadata import Metadata
from kvferry_leader.core.cache.eviction.keys import hash_keys
from kvferry_leader.core.cache.offload import Offloader
from kvferry_leader.core.cache.sources import BlockSource, CacheSource, PinnedSlots
from kvferry_leader.core.cache.task import CacheTask, OnEnded, finish_write
from kvferry_leader.core.cache.tiers import Tier
from kvferry_leader.core.transfers.manager import TransferManager
from kvferry_leader.core.transfers.operation import BACKGROUND, Operation

# Imports pin at most this share of a tier, so that they never leave a store without room.
_MAX_SHARE_PINNED = 0.25
_MAX_BLOCKS_REMEMBERED = 1 << 18


class Importer:
    """Owns one cache's imports, and its memory of the blocks that it has loaded from elsewhere.

    An imported block keeps the time of its first store, so a reset still tells old from new.
    """

    def __init__(
        self,
        local: CacheSource,
        generation: int,
        offloaders: Sequence[Offloader],
        transfers: TransferManager,
    ) -> None:
        self.stopped = False
        self.blocks_in_flight = 0
        self._local, self._generation = local, generation
        self._offloaders, self._transfers = offloaders, transfers
        # This is a hash table of the blocks' hashes, in which a new one replaces any in its way.
        rows = min(16 * local.tiers[0].capacity, _MAX_BLOCKS_REMEMBERED)
        self._loaded_before = np.zeros(rows, np.uint64)

    def on_loaded(self, source: BlockSource, locations: Index, now: float) -> None:
        """Note that a load reads these blocks, and import those that an earlier load read too."""
        metadata = source.metadata(locations)
        hashes = hash_keys(metadata["key"]) + metadata["group"]
        rows = hashes % np.uint64(len(self._loaded_before))
        wanted = (self._loaded_before[rows] == hashes) & self._local.tree.lacks(metadata)
        wanted &= self._local.accepts(metadata)  # The lease may be older than a tenant's reset.
        self._loaded_before[rows] = hashes
        if wanted.any():
            slots = self.start(source, locations[wanted], self._local.tiers[0], now)
            owner, keys = self._local.tree.slots, metadata["key"][wanted][: len(slots)]
            owner.level[slots] = owner.policy.levels(keys)  # The policy has seen their lookups.
            owner.touch(slots, now)

    def room(self, tier: Tier) -> int:
        """Return how many blocks may be imported into a tier right now."""
        group = self._local.group
        stays = group.ready and not group.is_expected_to_leave
        if self.stopped or self._local.tree.stalled_tiers or not stays:
            return 0
        return max(max(int(tier.capacity * _MAX_SHARE_PINNED), 1) - self.blocks_in_flight, 0)

    def start(
        self,
        source: BlockSource,
        locations: Index,
        tier: Tier,
        now: float,
        on_ended: OnEnded | None = None,
    ) -> Index:
        """Start to import distinct blocks that the cache lacks, and return their new slots.

        If there is no room for all, the first are taken. `on_ended` is called for each copy.
        """
        local, locations = self._local, locations[: self.room(tier)]
        if not self._transfers.has_room(source.max_copies(local), 2 * len(locations)):
            return locations[:0]
        metadata = source.metadata(locations)
        slots = local.tree.allocate_described(metadata, tier.number, now)
        if not len(slots):
            return slots
        metadata["generation"] = self._generation
        targets = tier.blocks(slots, block_metadata.encode(metadata[: len(slots)]))
        self.blocks_in_flight += len(slots)
        for copy, rows, *_ in source.make_copies(local, locations[: len(slots)], targets):
            copy.context = PinnedSlots(local.tree.slots, slots[rows])
            task = _Import(self, source, slots[rows], metadata[rows], on_ended)
            self._transfers.start(Operation((copy,), BACKGROUND, context=task), now)
        return slots

    def finish(self, slots: Index, operation: Operation) -> None:
        """Make the blocks of a finished import hits and queue them for offloading, or drop them."""
        self.blocks_in_flight -= len(slots)
        finish_write(self._local.tree, slots, operation)
        for offloader in self._offloaders:
            offloader.enqueue(slots)


@dataclass(eq=False)
class _Import(CacheTask):
    """One copy of an import, with the slots that it fills."""

    importer: Importer
    source: BlockSource
    slots: Index
    metadata: Metadata
    on_ended: OnEnded | None

    def on_operation_ended(self, operation: Operation, now: float) -> None:
        self.source.on_copies_ended(operation.copies, now)
        self.importer.finish(self.slots, operation)
        if self.on_ended:
            self.on_ended(self.metadata, operation.error is None, now)
