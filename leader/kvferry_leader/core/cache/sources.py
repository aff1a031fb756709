"""The places from which a cache can take blocks: itself, other groups' caches, an object store.

A source names each of its blocks by a number above zero, its *location*. In a cache that is a slot.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvferry.types.state import OBJECT_STORE, PEER
from kvferry.validation.ids import Index
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.block_metadata import Metadata
from kvferry_leader.core.cache.eviction.slots import Slots
from kvferry_leader.core.cache.index.key_table import Keys
from kvferry_leader.core.cache.index.tree import Hit, SlotGrid, Tree, in_any_tier, slots_in
from kvferry_leader.core.cache.resets import Resets
from kvferry_leader.core.cache.task import CacheTask
from kvferry_leader.core.cache.tiers import Tier, tier_names
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.sharing import can_pull
from kvferry_leader.core.transfers.admission import make_copy
from kvferry_leader.core.transfers.copy import Copy, PoolBlocks

# The locations of a run of blocks, indexed by [position, layer group, tier]. 0 means none.
Locations = NDArray[np.integer]


class BlockSource(Protocol):
    """A place from which a cache, the `receiver`, can be promised blocks and later copy them.

    Wherever it appears, `by_identity` says that the keys are salted with an engine's identity.
    """

    @property
    def name(self) -> str:
        """The one of `source_names` under which another cache counts this source."""

    def pin(self, grid: Locations) -> None:
        """Keep these blocks until `unpin`, as far as that is in this source's power."""

    def unpin(self, grid: Locations) -> None:
        """Undo `pin`."""

    def still_readable(self, receiver: CacheSource, pinned: Locations, by_identity: bool) -> Index:
        """Return the best location of each block that can still be read, and 0 for the others.

        `pinned` has a row for each block, with its location in each tier.
        """

    def metadata(self, locations: Index) -> Metadata:
        """Return a copy of the metadata of readable blocks."""

    def max_copies(self, receiver: CacheSource) -> int:
        """Return the most copies that `make_copies` can start. One that is pulled counts twice."""

    def make_copies(
        self, receiver: CacheSource, locations: Index, targets: PoolBlocks
    ) -> Iterator[SourceCopy]:
        """Yield copies that fill each target from its readable location. Those of 0 are skipped."""

    def on_copies_ended(self, copies: Sequence[Copy], now: float) -> None:
        """Learn from the outcome of the copies that were made for one load or import."""


class SourceCopy(NamedTuple):
    """A copy from a source, with the rows of the targets that it fills."""

    copy: Copy
    rows: Index
    source: BlockSource
    source_name: str  # For a cache's own blocks this is the name of their tier.


class HitPart(NamedTuple):
    """The blocks that one source contributes to a hit."""

    source: BlockSource
    grid: Locations


@dataclass(eq=False)
class CacheSource:
    """One group's cache as a `BlockSource`, for itself and for other groups."""

    group: Group
    tiers: list[Tier]
    tree: Tree
    resets: Resets
    bit: int = 0  # This stands for the cache in the directory of keys. Zero if it does not share.
    closed: bool = False  # The cache has been reset or rebuilt, so its slots may hold anything.
    name = PEER

    def can_serve(self, receiver: CacheSource, by_identity: bool) -> bool:
        """Whether another group may be promised blocks from this cache."""
        if self.closed or self.tree.rules.signature != receiver.tree.rules.signature:
            return False
        return can_pull(receiver.group, self.group, by_identity)

    def find_for(self, receiver: CacheSource, keys: Keys) -> SlotGrid:
        """Return these full blocks' slots, except those stored before `receiver` was reset."""
        grid = self.tree.find_full_blocks(keys)
        if receiver.resets and grid.any():
            grid[grid != 0] *= receiver.accepts(self.metadata(slots_in(grid)))
        return grid

    def accepts(self, metadata: Metadata) -> NDArray[np.bool_]:
        """Return which of these blocks this cache may take: all, unless it has been reset."""
        return self.resets.allow(metadata)

    def find_slots(self, metadata: Metadata) -> Index:
        """Return the fastest slot of each full block that these records name, or 0."""
        grid = self.tree.find_full_blocks(metadata["key"])
        rows = np.arange(len(grid))
        by_tier = grid[rows, metadata["group"]]
        return np.asarray(by_tier[rows, (by_tier != 0).argmax(axis=1)], np.intp)

    def pin(self, grid: Locations) -> None:
        self.tree.slots.pin(slots_in(grid))

    def unpin(self, grid: Locations) -> None:
        self.tree.slots.unpin(slots_in(grid))

    def still_readable(self, receiver: CacheSource, pinned: Locations, by_identity: bool) -> Index:
        fastest = np.zeros(len(pinned), np.intp)
        if self is not receiver and not self.can_serve(receiver, by_identity):
            return fastest
        # The pool is asked, and not the tree. A block that was dropped from the tree after the
        # lookup is no hit any more, but its pinned slot still has the right bytes.
        for tier in reversed(self.tiers):
            rows = np.flatnonzero(pinned[:, tier.number])
            slots = pinned[rows, tier.number].astype(np.intp)
            intact = tier.pool.stamps[tier.ids(slots)] != 0
            fastest[rows[intact]] = slots[intact]
        return fastest

    def metadata(self, locations: Index) -> Metadata:
        metadata = np.zeros(len(locations), block_metadata.FIELDS)
        for tier in self.tiers:
            in_tier = tier.contains(locations)
            metadata[in_tier] = tier.metadata(locations[in_tier])
        block_metadata.set_retention(metadata, self.tree.slots, locations)
        return metadata

    def max_copies(self, receiver: CacheSource) -> int:
        copies = sum(tier.kind.copies_per_load for tier in self.tiers)
        return 2 * copies if self is not receiver or self.group.split.is_striped else copies

    def make_copies(
        self, receiver: CacheSource, locations: Index, targets: PoolBlocks
    ) -> Iterator[SourceCopy]:
        for tier in self.tiers:
            all_rows = np.flatnonzero(tier.contains(locations))
            count = min(len(all_rows), tier.kind.copies_per_load)
            for rows in np.array_split(all_rows, count) if count else ():
                slots = locations[rows]
                copy = make_copy(receiver.group, tier.blocks(slots), targets.part(rows), self.group)
                self.pin_until_released(slots, copy.source_side)
                yield SourceCopy(copy, rows, self, tier.pool.name if self is receiver else PEER)

    def on_copies_ended(self, copies: Sequence[Copy], now: float) -> None:
        """Do nothing, since workers report damaged blocks and failed peers by themselves."""

    def pin_until_released(self, slots: Index, copy: Copy) -> None:
        """Pin the slots that a copy reads, for as long as a worker may touch them."""
        self.tree.slots.pin(slots)
        copy.context = PinnedSlots(self.tree.slots, slots)


@dataclass(eq=False)
class PinnedSlots(CacheTask):
    """Owns one pin on each of a copy's slots, and gives it up when the copy is released."""

    owner: Slots
    slots: Index

    def on_copy_released(self, copy: Copy, now: float) -> None:
        self.owner.unpin(self.slots)


def source_names() -> list[str]:
    """Return the names under which hits and loaded bytes are counted, with the fastest first."""
    return [*tier_names(), PEER, OBJECT_STORE]


def count_hit_by_source(
    tiers: Sequence[Tier], hit: Hit, parts: Sequence[HitPart]
) -> dict[str, int]:
    """Count a hit's positions for each of `source_names`, by the slowest source that each needs.

    A position that no layer group needs counts as the hit's last one does.
    """
    grid, names = hit.grid[: hit.blocks], source_names()
    sources = np.full(grid.shape[:2], -1, np.int8)
    for tier in reversed(tiers):
        sources[grid[:, :, tier.number] != 0] = names.index(tier.pool.name)
    for part in parts:
        sources[in_any_tier(part.grid)] = names.index(part.source.name)
    slowest = sources.max(axis=1)
    slowest[slowest < 0] = slowest[-1:].max(initial=0)
    return dict(zip(names, np.bincount(slowest).tolist(), strict=False))
