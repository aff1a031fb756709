"""Builds a tree from the pools' labels, a page at a time so that heartbeats always pass.

A slot is put to use only when its page has been read, and no transfer from before holds it.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kvferry.validation.ids import Index
from kvferry_leader.cache.tiers import Tier
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.index.tree import Tree
from kvferry_leader.core.groups import Group
from kvferry_leader.core.transfer import Transfer

_SLOTS_PER_PAGE = 1 << 13
_MEMORY_PAGE_BYTES = 4096


class Restorer:
    """Owns the slots of a new tree until it has read their labels. Its length counts those."""

    def __init__(self, tree: Tree, tiers: list[Tier], group: Group, generation: int) -> None:
        self._tree, self._tiers, self._generation = tree, tiers, generation
        self._holders: list[tuple[Transfer, Index]] = []
        self._being_written = np.zeros(len(tree.filled), bool)
        for transfer in group.transfers.values():
            self._mind(transfer)
        self._unread = len(tree.filled) - 1
        self._now = 0.0
        self._steps: Iterator[int] = self._sort_and_read()

    def __len__(self) -> int:
        return self._unread

    def release_finished(self) -> None:
        """Unpin the slots of transfers from before the tree, as those let go of them."""
        for transfer, slots in self._holders:
            if not transfer.sides:
                self._tree.slots.unpin(slots)
        self._holders = [holder for holder in self._holders if holder[0].sides]

    def read_page(self, now: float) -> None:
        self._now, work = now, 0
        while self._unread and work < _SLOTS_PER_PAGE:
            work += next(self._steps)
        if not self._unread:
            self.close()
            self._spare_unconfirmed_blocks()

    def close(self) -> None:
        """Drop the generator, which refers to this object and so to the whole tree."""
        self._steps = iter(())

    def _spare_unconfirmed_blocks(self) -> None:
        """Overwrite those blocks last that come back if a rank's disk does."""
        for tier, free in zip(self._tiers, self._tree.slots.free, strict=True):
            if tier.pool.unconfirmed and len(ids := np.flatnonzero(tier.pool.unconfirmed.stamps)):
                free.move_to_back(tier.slots(ids))

    def _sort_and_read(self) -> Iterator[int]:
        """No label says when its block was last used. Deep blocks go first in line, since evicting
        them breaks no prefix. Yields the slots that each step has looked at."""
        by_depth: dict[float, list[tuple[Tier, Index]]] = {}
        for tier in self._tiers:
            end = tier.first_slot + tier.capacity
            for first in range(tier.first_slot, end, _SLOTS_PER_PAGE):
                page = np.arange(first, min(first + _SLOTS_PER_PAGE, end))
                self._warm(page)
                ours = self._are_ours(tier, page)
                self._put_to_use(page[~ours])
                depths = np.log2(tier.notes(slots := page[ours])["position"] + 1.0) // 0.5
                for depth in set(depths.tolist()):
                    by_depth.setdefault(depth, []).append((tier, slots[depths == depth]))
                yield len(page)
        for depth in sorted(by_depth, reverse=True):
            for tier, slots in by_depth.pop(depth):
                slots = slots[tier.notes(slots)["position"].argsort()]
                kept = slots[self._are_ours(tier, slots)]  # a read may have found damage since
                self._tree.restore(kept, tier.notes(kept), self._now)
                self._put_to_use(slots)
                yield len(slots) + _SLOTS_PER_PAGE // 64  # a step has its own cost

    def _are_ours(self, tier: Tier, slots: Index) -> NDArray[np.bool_]:
        notes = tier.notes(slots)
        ours: NDArray[np.bool_] = tier.pool.stamps[tier.ids(slots)] != 0
        ours &= (notes["generation"] == self._generation) & ~self._being_written[slots]
        ours &= block_metadata.are_intact(notes, self._tree.rules)
        return ours

    def _put_to_use(self, slots: Index) -> None:
        self._tree.slots.unpin(slots)
        self._unread -= len(slots)

    def _warm(self, page: Index) -> None:
        """Touch this page's share of the memory that would otherwise all be faulted in at once."""
        for table in self._tree.scattered:
            memory, slots = table.view(np.uint8), len(self._being_written) - 1
            start, end = (int(slot) * len(memory) // slots for slot in (page[0] - 1, page[-1]))
            memory[start:end:_MEMORY_PAGE_BYTES] |= 0

    def _mind(self, transfer: Transfer) -> None:
        for side in transfer.sides:
            for tier in self._tiers:
                if tier.pool is side.pool and len(slots := np.unique(tier.slots(side.ids))):
                    self._tree.slots.pin(slots)
                    self._holders.append((transfer, slots))
                    self._being_written[slots] |= side is transfer.target
