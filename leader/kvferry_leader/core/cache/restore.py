"""Rebuilds a cache's index from its pools' labels, after a restart of the leader or a worker.

The labels are read a page at a time, so that heartbeats and requests get through in between. The
cache serves meanwhile, with the slots that have been read so far.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvferry.validation.ids import Index
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.index.tree import Tree
from kvferry_leader.core.cache.tiers import Tier
from kvferry_leader.core.transfers.copy import Copy

_SLOTS_PER_PAGE = 1 << 13
_MEMORY_PAGE_BYTES = 4096


class Restorer:
    """Owns the slots of a new tree, which all start out pinned, until it has read their labels.

    A slot that a copy from before the tree still uses stays pinned until that copy releases it.
    """

    def __init__(
        self,
        tree: Tree,
        tiers: list[Tier],
        earlier_copies: Iterable[Copy],
        generation: int,
        arrays_to_prefault: list[NDArray[Any]],
    ) -> None:
        """Only the blocks that were stored under `generation` are restored.

        Meanwhile the memory of the tree's hash tables, and of `arrays_to_prefault`, is touched.
        """
        self._arrays_to_prefault = arrays_to_prefault
        self.slots_left = len(tree.filled) - 1
        self._tree, self._tiers, self._generation = tree, tiers, generation
        self._pinned_for: list[tuple[Copy, Index]] = []
        self._being_written = np.zeros(len(tree.filled), bool)
        for copy in earlier_copies:
            self._pin_slots_of(copy)
        self._now = 0.0
        self._steps: Iterator[int] = self._read_labels()

    @property
    def done(self) -> bool:
        return not self.slots_left

    def read_page(self, now: float) -> None:
        self._now, work = now, 0
        while self.slots_left and work < _SLOTS_PER_PAGE:
            work += next(self._steps)
        if self.done:
            self.close()
            self._reuse_unconfirmed_blocks_last()

    def unpin_finished_copies(self) -> None:
        """Unpin the slots of the earlier copies that have released their blocks."""
        for copy, slots in self._pinned_for:
            if not copy.claimed_blocks:
                self._tree.slots.unpin(slots)
        self._pinned_for = [(c, slots) for c, slots in self._pinned_for if c.claimed_blocks]

    def close(self) -> None:
        """Drop the generator, which refers to this object and so to the whole tree."""
        self._steps = iter(())

    def _read_labels(self) -> Iterator[int]:
        """Restore every slot in small steps, and yield about how many slots each step looked at.

        No label says when its block was last used. So the blocks that lie deepest in their prompts
        are restored first, which makes them the first to be evicted: that breaks no prefix. The
        first pass frees the slots that hold nothing, and sorts the others into buckets by depth.
        """
        by_depth: dict[float, list[tuple[Tier, Index]]] = {}
        for tier in self._tiers:
            end = tier.first_slot + tier.capacity
            # The slots freed last are used first, and a disk pool's file grows from its start.
            for first in reversed(range(tier.first_slot, end, _SLOTS_PER_PAGE)):
                page = np.arange(first, min(first + _SLOTS_PER_PAGE, end))
                self._prefault(page)
                valid = self._valid_block_mask(tier, page)
                self._hand_to_cache(page[~valid])
                slots = page[valid]
                # There are two buckets for each doubling of the position.
                depths = np.log2(tier.metadata(slots)["position"] + 1.0) // 0.5
                for depth in set(depths.tolist()):
                    by_depth.setdefault(depth, []).append((tier, slots[depths == depth]))
                yield len(page)
        for depth in sorted(by_depth, reverse=True):
            for tier, slots in by_depth.pop(depth):
                slots = slots[tier.metadata(slots)["position"].argsort()]
                # A read may have found damage since the first pass.
                kept = slots[self._valid_block_mask(tier, slots)]
                self._tree.restore(kept, tier.metadata(kept), self._now)
                self._hand_to_cache(slots)
                yield len(slots) + _SLOTS_PER_PAGE // 64  # Even a small step has a fixed cost.

    def _valid_block_mask(self, tier: Tier, slots: Index) -> NDArray[np.bool_]:
        """Tell which slots hold a whole block of this cache, with metadata that can be believed."""
        metadata = tier.metadata(slots)
        valid: NDArray[np.bool_] = tier.pool.stamps[tier.ids(slots)] != 0
        valid &= (metadata["generation"] == self._generation) & ~self._being_written[slots]
        valid &= block_metadata.are_intact(metadata, self._tree.rules)
        return valid

    def _hand_to_cache(self, slots: Index) -> None:
        self._tree.slots.unpin(slots)
        self.slots_left -= len(slots)

    def _prefault(self, page: Index) -> None:
        """Touch this page's share of the memory that would otherwise all be faulted in at once."""
        slot_count = len(self._being_written) - 1
        for table in (*self._tree.arrays_to_prefault, *self._arrays_to_prefault):
            memory = table.view(np.uint8)
            start, end = (int(slot) * len(memory) // slot_count for slot in (page[0] - 1, page[-1]))
            memory[start:end:_MEMORY_PAGE_BYTES] |= 0

    def _pin_slots_of(self, copy: Copy) -> None:
        for blocks in copy.claimed_blocks:
            for tier in self._tiers:
                if tier.pool is blocks.pool and len(slots := np.unique(tier.slots(blocks.ids))):
                    self._tree.slots.pin(slots)
                    self._pinned_for.append((copy, slots))
                    self._being_written[slots] |= blocks is copy.target

    def _reuse_unconfirmed_blocks_last(self) -> None:
        """Reuse last the free slots whose blocks would be valid if a missing disk came back."""
        for tier, free in zip(self._tiers, self._tree.slots.free, strict=True):
            if tier.pool.unconfirmed and len(ids := np.flatnonzero(tier.pool.unconfirmed.stamps)):
                free.move_to_back(tier.slots(ids))
