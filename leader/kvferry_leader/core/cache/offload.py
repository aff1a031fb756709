"""Chooses which blocks are offloaded to a slower tier, such as from host memory to disk.

Every stored block is queued for offloading at once, not when it is evicted. If stores outrun the
disk, some blocks are evicted from host memory before they are written. Full attention can use no
block beyond such a hole, so the rest of that prompt is then not written either.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from kvferry.validation.ids import Index
from kvferry_leader.core.cache.index.hit_rules import Presence
from kvferry_leader.core.cache.index.key_table import Keys
from kvferry_leader.core.cache.index.tree import SlotGrid, Tree
from kvferry_leader.core.cache.tier_copier import TierCopier
from kvferry_leader.core.cache.tiers import Tier
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.transfers.manager import TransferManager

# More blocks than this are ordered by their position alone, since ranking would block the leader.
_MAX_BLOCKS_RANKED = 1 << 18
# 2**17 blocks exceed the longest prompt. The bound also ends the loop if keys form a cycle.
_MAX_DOUBLINGS = 17


class Offloader(TierCopier):
    """Offloads blocks to one slower tier. A block is written only if its prefix will be there too.

    For that it keeps, for each source slot, the key of the block before it in its prompt: its
    parent. The key is zero where it is not known, as for a prompt's first block or after a restart,
    and such a block is always written.
    """

    def __init__(
        self,
        tree: Tree,
        source: Tier,
        target: Tier,
        group: Group,
        transfers: TransferManager,
        cached_in_other_groups: Callable[[Keys], Presence],
    ) -> None:
        super().__init__(tree, source, target, group, transfers)
        self._parent_keys = np.zeros((source.first_slot + source.capacity, 2), np.uint64)
        self._cached_in_other_groups = cached_in_other_groups

    def enqueue_prompt(self, keys: Keys, grid: SlotGrid, call_of_key: Index | None = None) -> None:
        """Queue a run of a prompt's blocks in order. Row i of `grid` has the slots of key i.

        For merged stores, `call_of_key` has the index of each key's call.
        """
        in_source = grid[:, :, self._source.number]
        rows, layer_groups = in_source.nonzero()
        slots = in_source[rows, layer_groups].astype(np.intp)
        has_parent = rows > 0
        if call_of_key is not None:
            has_parent &= call_of_key[rows] == call_of_key[rows - 1]
        self._parent_keys[slots[has_parent]] = keys[rows[has_parent] - 1]
        self.enqueue(slots)

    def dequeue(self, slots: Index) -> None:
        super().dequeue(slots)
        self._parent_keys[slots[slots < len(self._parent_keys)]] = 0

    def enqueue_all_best_first(self) -> None:
        """Queue every block that the target lacks, beginning with those that would be evicted last.

        If the target cannot hold them all, the rest are left out, since they would evict the best.
        """
        slots = self._tree.occupied(self._source.number)
        self._backlog.remove(slots)
        if len(slots) <= self._target.capacity:
            slots = self._needing_copy(slots)
        positions = self._source.metadata(slots)["position"]
        if len(slots) <= _MAX_BLOCKS_RANKED:
            order = np.lexsort((positions, -self._keep_ranks(slots)))
        else:
            order = positions.argsort(kind="stable")
        self.enqueue(slots[order[: self._target.capacity]])

    def count_not_offloaded(self) -> int:
        """Count the blocks that should be in the target tier, and are only in the source."""
        tree = self._tree
        slots = tree.occupied(self._source.number)
        slots = slots[tree.filled[slots] & (tree.hits[slots] >= self.min_hits)]
        return int(np.count_nonzero(~tree.filled[tree.slots_in_tier(slots, self._target.number)]))

    def _keep_ranks(self, slots: Index) -> Index:
        """Rank the slots by how long they would be kept. A block ranks with its best successor."""
        nodes, node_of_slot = np.unique(self._tree.nodes_of(slots), return_inverse=True)
        values = np.zeros(len(nodes), np.intp)
        np.maximum.at(values, node_of_slot, self._tree.slots.eviction_positions(slots))
        parents = self._tree.find_nodes(self._parent_keys[slots])
        parent_is_here = np.isin(parents, nodes) & self._parent_keys[slots].any(axis=1)
        # Each node passes its value to an ancestor: its parent, then its grandparent, then the
        # node four blocks before it, and so on. A node with no parent here points to itself.
        ancestor = np.arange(len(nodes))
        ancestor[node_of_slot[parent_is_here]] = nodes.searchsorted(parents[parent_is_here])
        for _ in range(_MAX_DOUBLINGS):
            np.maximum.at(values, ancestor, values.copy())
            further = ancestor[ancestor]
            if np.array_equal(further, ancestor):
                break
            ancestor = further
        return values.take(node_of_slot)

    def _worth_copying(self, slots: Index) -> Index:
        """Leave out the blocks whose parent is neither in the target tier nor queued for it."""
        parent_keys = self._parent_keys[slots]
        parents = self._tree.find_nodes(parent_keys)
        parent_is_known: NDArray[np.bool_] = np.logical_or(*parent_keys.T)
        grid, rules = self._tree.slots_of(parents), self._tree.rules
        in_target, in_source = grid[:, :, self._target.number], grid[:, :, self._source.number]
        will_be_there = (in_target != 0) | self._backlog.contains(in_source)
        orphaned = parent_is_known & ~rules.can_continue_past(will_be_there)
        if not orphaned.any():
            return slots
        # A parent that another group has serves as well, since a remote hit can use it.
        is_remote = rules.can_continue_past(self._cached_in_other_groups(parent_keys))
        left_out: set[int] = set()  # Leaving out a block also orphans its children in this batch.
        nodes = self._tree.nodes_of(slots).tolist()
        for index, (node, parent) in enumerate(zip(nodes, parents.tolist(), strict=True)):
            orphaned[index] = not is_remote[index] and (orphaned[index] or parent in left_out)
            if orphaned[index]:
                left_out.add(node)
        return slots.compress(~orphaned)
