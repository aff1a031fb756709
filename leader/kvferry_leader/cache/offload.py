"""Chooses which blocks go from host memory to disk, and in what order.

When stores outrun the disk, some blocks are evicted from host memory before they are written. Full
attention can use no block beyond such a gap, so the rest of that prompt is not written either.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from kvferry.validation.ids import Index
from kvferry_leader.cache.background import Background
from kvferry_leader.cache.tiers import Tier
from kvferry_leader.core.cache.index.hit_rules import Presence
from kvferry_leader.core.cache.index.key_table import Keys
from kvferry_leader.core.cache.index.tree import Grid, Tree
from kvferry_leader.core.groups import Group
from kvferry_leader.core.scheduler import Scheduler

_HOST, _DISK = 0, 1
_MAX_BLOCKS_RANKED = 1 << 18  # Ranking more would hold up the leader. They go by position instead.
_MAX_DOUBLINGS = 17  # These span the longest prompt. Keys that form a loop would never end.


class Offloader(Background):
    """The background copies to disk. A block is written only if the block before it will last.

    It keeps, for each host slot, the key of the block before it in its prompt. That is zero where
    it is not known, as for a prompt's first block or after a restart, and such a block is written.
    """

    def __init__(
        self,
        tree: Tree,
        tiers: list[Tier],
        group: Group,
        scheduler: Scheduler,
        held_by_other_groups: Callable[[Keys], Presence],
    ) -> None:
        super().__init__(tree, tiers, _DISK, group, scheduler)
        self._parent_keys = np.zeros((tiers[_DISK].first_slot, 2), np.uint64)
        self._held_by_other_groups = held_by_other_groups

    def offer_prompt(self, keys: Keys, grid: Grid) -> None:
        """Queue a run of a prompt's blocks, head first. Row i of `grid` has the slots of key i."""
        places, groups = grid[:, :, _HOST].nonzero()
        slots = grid[places, groups, _HOST].astype(np.intp)
        follow = places > 0
        self._parent_keys[slots[follow]] = keys[places[follow] - 1]
        self.offer(slots)

    def withdraw(self, slots: Index) -> None:
        super().withdraw(slots)
        self._parent_keys[slots[slots < len(self._parent_keys)]] = 0

    def queue_all_by_value(self) -> None:
        """Queue every host block that the disk lacks, with those first that would be evicted last.

        If the disk cannot hold them all, the rest are left out, since they would evict the best.
        """
        slots = self._tree.occupied(_HOST)
        self._backlog.remove(slots)
        if len(slots) <= self._target.capacity:
            slots = self._due(slots)
        positions = self._source.notes(slots)["position"]
        if len(slots) <= _MAX_BLOCKS_RANKED:
            order = np.lexsort((positions, -self._values(slots)))
        else:
            order = positions.argsort(kind="stable")
        self.offer(slots[order[: self._target.capacity]])

    def count_unwritten(self) -> int:
        """Count the blocks that should be on disk, and that only host memory has."""
        slots = self._tree.occupied(_HOST)
        slots = slots[self._tree.filled[slots] & (self._tree.hits[slots] >= self.least_hits)]
        return int(np.count_nonzero(~self._tree.filled[self._tree.copies_of(slots, _DISK)]))

    def _values(self, slots: Index) -> Index:
        """Rank the slots. A block is worth as much as the best of the blocks that need it."""
        nodes, node_of_slot = np.unique(self._tree.nodes_of(slots), return_inverse=True)
        values = np.zeros(len(nodes), np.intp)
        np.maximum.at(values, node_of_slot, self._tree.slots.rank(slots))
        parents = self._tree.find_nodes(self._parent_keys[slots])
        among_these = np.isin(parents, nodes) & self._parent_keys[slots].any(axis=1)
        ancestor = np.arange(len(nodes))
        ancestor[node_of_slot[among_these]] = nodes.searchsorted(parents[among_these])
        for _ in range(_MAX_DOUBLINGS):  # Each round reaches twice as far up the prompts.
            np.maximum.at(values, ancestor, values.copy())
            if np.array_equal(further := ancestor[ancestor], ancestor):
                break
            ancestor = further
        return values.take(node_of_slot)

    def _worth_copying(self, slots: Index) -> Index:
        parent_keys = self._parent_keys[slots]
        parents = self._tree.find_nodes(parent_keys)
        known: NDArray[np.bool_] = np.logical_or(*parent_keys.T)
        grid = self._tree.slots_of(parents)
        lasts = (grid[:, :, _DISK] != 0) | self._backlog.holds(grid[:, :, _HOST])
        orphaned = known & ~self._tree.rules.continues(lasts)
        if not orphaned.any():
            return slots
        # A prefix that another group holds serves as well as one on this disk.
        shared = self._tree.rules.continues(self._held_by_other_groups(parent_keys))
        left_out: set[int] = set()
        nodes = self._tree.nodes_of(slots).tolist()
        for index, (node, parent) in enumerate(zip(nodes, parents.tolist(), strict=True)):
            orphaned[index] = not shared[index] and (orphaned[index] or parent in left_out)
            if orphaned[index]:
                left_out.add(node)
        return slots.compress(~orphaned)
