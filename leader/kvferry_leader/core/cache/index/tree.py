"""The prefix tree: which keys the cache holds, and in which slots.

A *key* names a block of a prompt and all the tokens before it. A *node* is the tree's record of one
key. A *slot* is room for one block in one tier, such as host memory or disk. A node has at most one
slot for each layer group and tier. Nodes and slots are numbers that index numpy arrays, and 0 means
"none" for both. Row 0 of each array stays empty, so an absent key needs no special case.

Unlike a radix tree, this tree keeps no edges between full blocks. Since a key names its whole
prefix, a hash table finds a node however many of its ancestors have been evicted. Such a gap in a
prompt is a *hole*, and it needs no node.

A *partial block* is a prompt's last block when that is not full; the protocol calls it a "tail". A
longer prompt cannot guess its key without knowing how many tokens it has. So the tree keeps one
kind of edge, from the key before a partial block (its *parent*) to that block's length.

For example, take one layer group of full attention, with 4 tokens in a block. Storing a prompt of
10 tokens makes three nodes:

    position 0    key A    slot 1
    position 1    key B    slot 2    has a partial block of 2 tokens after it
    position 2    key C    slot 3    partial, with the parent B

A longer prompt with the same start has the keys [A, B, D]. `match` returns a hit of 2 blocks, with
the *hint* (position 2, 2 tokens). The client hashes its own first 2 tokens at that position, gets
C, and looks up again with C. That hit has 2 blocks and 2 tokens. If A is then evicted, B and C stay
behind a hole and the hit is 0 blocks, until a store of A alone makes all three usable again.

A store calls `allocate`, has the workers copy the blocks, calls `mark_filled` (or `drop`, if the
copy failed), and unpins the slots. A lookup calls `match`, and then `touch`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvferry.v1.cache_pb2 import Retention
from kvferry.validation import limits
from kvferry.validation.ids import Index, distinct
from kvferry_leader.core.cache.eviction.policy import Levels, Policy
from kvferry_leader.core.cache.eviction.slots import Slots
from kvferry_leader.core.cache.index.history import Fate
from kvferry_leader.core.cache.index.hit_rules import HitRules, Presence
from kvferry_leader.core.cache.index.key_table import Keys, KeyTable

# The slots of a run of blocks, indexed by [position, layer group, tier]. 0 means no slot.
SlotGrid = NDArray[np.int32]

_NO_END = 1 << 62  # This stands for the end of a retention range that has none.
_MAX_HIT_COUNT = 255


class PartialBlock(NamedTuple):
    """A block of `tokens` tokens, fewer than a full block has, at the end of a prompt."""

    position: int
    tokens: int
    # A lookup gives the partial block's own key. A store gives its parent's key, because the
    # block's own key is already the last of the store's keys.
    key: Keys


class Hit(NamedTuple):
    """The longest prefix of a prompt that the cache can serve."""

    blocks: int  # The number of full blocks.
    tail_tokens: int  # The length of the partial block after them, or 0 if there is none.
    grid: SlotGrid  # Only the slots that the hit needs. A partial block has the last row.
    # The position and length of cached partial blocks that might extend the hit, longest hit first.
    hints: list[tuple[int, int]]


class Allocation(NamedTuple):
    """The slots that a store must fill. They are pinned, and the caller must unpin them."""

    slots: Index
    key_indices: Index  # For each slot, the index of its key among the store's keys.
    layer_groups: Index  # For each slot, its layer group.
    skipped: int  # The number of blocks that were already cached or being written.
    declined: int  # The number of blocks for which there was no room.
    grid: SlotGrid  # The slots of all the wanted blocks, both new and already cached.


class TreeObserver(Protocol):
    """Is told of each change in which blocks a tree can serve."""

    def on_nodes_changed(self, nodes: Index) -> None:
        """Note that these nodes, which may repeat or be 0, have gained or lost a filled slot."""

    def on_nodes_removed(self, nodes: Index) -> None:
        """Note that these distinct nodes are gone, and may next stand for other keys."""


def slots_in(grid: NDArray[np.integer]) -> Index:
    """Return a grid's slots as a flat array, in order of position."""
    return np.asarray(grid[grid != 0], np.intp)


def in_any_tier(grid: NDArray[np.integer]) -> Presence:
    """Return, for each position and layer group, whether some tier has a slot for that block."""
    # There are so few tiers that this loop is faster than a numpy reduction.
    slots = grid[:, :, 0]
    for tier in range(1, grid.shape[2]):
        slots = slots | grid[:, :, tier]
    return slots.astype(bool)


class Tree:
    """The index of one group's cache. It owns the nodes and the slots, and only the core uses it.

    Between calls, these invariants hold:

    - A block is in at most one slot of each tier.
    - A slot that belongs to a node is filled, or else is pinned while it is being written.
    - A node exists only while it has a slot or is the parent of a partial block.

    `capacities` gives each tier's number of slots, fastest tier first. Every slot starts pinned,
    and the creator unpins it when it may be used.
    """

    def __init__(self, rules: HitRules, capacities: list[int], policy: Policy) -> None:
        self.rules = rules
        self.slots = Slots(capacities, policy)
        # This is called with slots that are about to lose their blocks, by eviction or by `drop`.
        self.on_emptied: Callable[[Index, Fate], None] = lambda *_: None
        self.observer: TreeObserver | None = None
        # A tier whose disk does not answer keeps its blocks, but they count as absent.
        self.stalled_tiers: list[int] = []

        # These arrays are indexed by slot.
        slot_count = sum(capacities) + 1
        self.filled = np.zeros(slot_count, bool)  # Every rank has finished writing the block.
        self.hits = np.zeros(slot_count, np.uint8)
        self._slot_node = np.zeros(slot_count, np.int32)
        self._slot_layer_group = np.zeros(slot_count, np.uint8)

        # These arrays are indexed by node, which is a key's row in the key table. In the worst
        # case every slot holds a partial block whose parent needs a node too.
        node_count = 2 * sum(capacities) + 1
        self.key_table = KeyTable(node_count - 1)
        shape = node_count, rules.layer_group_count, len(capacities)
        self._grid: SlotGrid = np.zeros(shape, np.int32)
        self._partial_tokens = np.zeros(node_count, np.uint16)  # A full block has 0.
        self._partial_parent = np.zeros(node_count, np.int32)
        self._has_partial_children = np.zeros(node_count, bool)
        # For each parent node, this counts the partial blocks after it by their length.
        self._partial_children: dict[int, dict[int, int]] = {}

    def __len__(self) -> int:
        """Return the number of nodes."""
        return len(self.key_table)

    @property
    def arrays_to_prefault(self) -> list[NDArray[Any]]:
        """The hash tables, whose memory should be touched a little at a time before first use.

        They are written at random places, so one long prompt would otherwise fault in nearly all
        their pages at once, and pause the leader.
        """
        return [*self.key_table.arrays_to_prefault, *self.slots.policy.arrays_to_prefault]

    # Queries. These methods change nothing.

    def match(self, keys: Keys, root: Keys, partial_blocks: Sequence[PartialBlock] = ()) -> Hit:
        """Return the longest hit for a prompt whose full blocks have these keys.

        `root` is the key before the first block, which is the parent of a partial block at position
        0. `partial_blocks` is the client's answer to an earlier hit's hints. If it is given, the
        new hit has no hints.
        """
        # With the root in front, element i is the parent of position i.
        parents = self.key_table.find(np.concatenate([root, keys]))
        grid = self.filled_full_blocks(parents[1:])
        present = in_any_tier(grid)
        blocks, partial_tokens = self.rules.longest_hit(present), 0

        for partial in sorted(partial_blocks, key=lambda p: (p.position, p.tokens), reverse=True):
            if partial.position < blocks:
                break
            node = self.key_table.find(partial.key)
            last_row = self._filled_slots(node)
            if (
                self._partial_tokens[node[0]] == partial.tokens
                and in_any_tier(last_row).all()
                and self.rules.accepts(present[: partial.position], partial.tokens)[-1]
            ):
                blocks, partial_tokens = partial.position, partial.tokens
                grid = np.concatenate([grid[:blocks], last_row])
                break

        # A lease pins the whole grid, so leave out what a layer group does not look back on.
        grid = grid[: blocks + bool(partial_tokens)]
        for layer_group, needed in enumerate(self.rules.blocks_needed(partial_tokens)):
            grid[: max(blocks - needed, 0), layer_group] = 0
        hints = [] if partial_blocks else self._hints(parents, present, blocks)
        return Hit(blocks, partial_tokens, grid, hints)

    def find_full_blocks(self, keys: Keys) -> SlotGrid:
        """Return the filled slots of these full blocks, whether or not they add up to a hit."""
        return self.filled_full_blocks(self.key_table.find(keys))

    def find_nodes(self, keys: Keys) -> Index:
        """Return each key's node, or 0 if it has none."""
        return self.key_table.find(keys)

    def filled_full_blocks(self, nodes: Index) -> SlotGrid:
        """Return these nodes' filled slots, treating partial blocks as absent.

        A caller could otherwise name one key as both kinds, and get a slot twice in one hit.
        """
        return self._filled_slots(nodes * (self._partial_tokens.take(nodes) == 0))

    def nodes_of(self, slots: Index) -> Index:
        """Return each slot's node, or 0 if the slot is empty."""
        return self._slot_node[slots].astype(np.intp)

    def slots_of(self, nodes: Index) -> SlotGrid:
        """Return these nodes' slots, filled or still being written, except in a stalled tier."""
        grid = self.all_slots_of(nodes)
        for tier in self.stalled_tiers:
            grid[:, :, tier] = 0
        return grid

    def all_slots_of(self, nodes: Index) -> SlotGrid:
        """Return these nodes' slots, including those in a stalled tier."""
        return self._grid.take(nodes, axis=0)

    def slots_in_tier(self, slots: Index, tier: int) -> NDArray[np.int32]:
        """Return, for each slot, the slot in `tier` that has the same block, or 0."""
        return np.asarray(self._grid[self._slot_node[slots], self._slot_layer_group[slots], tier])

    def missing_from(self, slots: Index, tier: int) -> Index:
        """Return those of `slots` whose block is neither in `tier` nor being copied there."""
        return slots.compress(
            (self._slot_node[slots] != 0) & (self.slots_in_tier(slots, tier) == 0)
        )

    def lacks(self, metadata: NDArray[np.void]) -> NDArray[np.bool_]:
        """Return whether each full block that these records name is in no tier, nor on its way."""
        nodes = self.key_table.find(metadata["key"])
        has_slot = self._grid[nodes, metadata["group"]].any(axis=1)
        return np.asarray(~has_slot & (self._partial_tokens[nodes] == 0))

    def occupied(self, tier: int) -> Index:
        """Return the slots of a tier that hold a block, or are being filled with one."""
        return np.flatnonzero(self.nodes_in_tier(tier)) + int(self.slots.tier_starts[tier])

    def nodes_in_tier(self, tier: int) -> NDArray[np.int32]:
        """Return a view of the node in each of a tier's slots, which is 0 for an empty slot."""
        first, end = self.slots.tier_starts[tier : tier + 2].tolist()
        return self._slot_node[first:end]

    # Recording use.

    def touch(
        self,
        grid: NDArray[np.integer],
        levels: Levels,
        first_position: int,
        retention: Sequence[Retention],
        now: float,
        call_of_key: Index | None = None,
    ) -> Index:
        """Mark a grid's blocks as just used, apply `retention` to them, and return their slots.

        The grid's first row is at `first_position` in its prompt, and `levels` has the eviction
        policy's level for each row. Earlier blocks count as the more recently used, so that a
        prompt is evicted from its end. Of merged stores, the later call counts as the more recent.
        """
        cells = np.flatnonzero(grid != 0)
        if not len(cells):
            return cells
        slots, rows = grid.ravel()[cells].astype(np.intp), cells // grid[0].size
        if len(levels):
            # A lookup has no level for a partial block. Clipping gives that block its parent's.
            self.slots.level[slots] = levels.take(rows, mode="clip")
        for span in retention:
            start_row = self._first_position_from(span.first_token) - first_position
            end_row = self._first_position_from(span.end_token or _NO_END) - first_position
            covered = slots[rows.searchsorted(start_row) : rows.searchsorted(end_row)]
            priority = span.priority if span.HasField("priority") else limits.DEFAULT_RETENTION
            self.slots.set_retention(covered, priority, span.duration_s)
        if call_of_key is not None:
            slots = slots[np.argsort(-call_of_key[rows], kind="stable")]
        self.slots.touch(slots, now)
        return slots

    def count_hits(self, slots: NDArray[np.integer]) -> None:
        """Add one to each slot's count of hits, which stops at 255."""
        self.hits[slots] = np.minimum(self.hits[slots], _MAX_HIT_COUNT - 1) + 1

    # Adding and removing blocks.

    def allocate(
        self,
        keys: Keys,
        first_position: int,
        wanted: Presence,
        now: float,
        retention: Sequence[Retention] = (),
        partial_block: PartialBlock | None = None,
        call_of_key: Index | None = None,
    ) -> Allocation:
        """Allocate slots in the first tier for the blocks of a store, evicting others if needed.

        `wanted` says which blocks the engine offers, by key and layer group. Blocks that are cached
        or being written are skipped. If there is no room for all the rest, the earliest blocks get
        the slots. If `partial_block` is given, the last key is that of a partial block.

        For merged stores, `call_of_key` has the index of each key's call. No key may be wanted
        twice.
        """
        nodes = self.key_table.find(keys)
        full_nodes = nodes[: len(keys) - bool(partial_block)]
        if np.count_nonzero(self._partial_tokens.take(full_nodes)):
            # Damaged block metadata has restored a full block as a partial one. Unless it is
            # dropped, it would never be hit and never be stored again.
            mislabelled = full_nodes[self._partial_tokens[full_nodes] != 0]
            self.drop(slots_in(self._grid[mislabelled]), Fate.DAMAGED)
            nodes = self.key_table.find(keys)

        grid = self.slots_of(nodes) * wanted[:, :, None]
        missing = np.flatnonzero(wanted & ~in_any_tier(grid))
        # Pinning the prompt's cached blocks keeps this store from evicting its own prefix.
        already_cached = slots_in(grid)
        self.slots.pin(already_cached)
        count = 0 if 0 in self.stalled_tiers else len(missing)
        slots = self.slots.acquire(0, count, self._evict)

        key_indices, layer_groups = np.divmod(missing[: len(slots)], self.rules.layer_group_count)
        nodes = self.key_table.find_or_add(keys[key_indices])
        self._link(slots, nodes, layer_groups)
        grid[key_indices, layer_groups, 0] = slots
        if partial_block and len(key_indices) and key_indices[-1] == len(keys) - 1:
            self._link_to_parents(nodes[-1:], partial_block.key, np.array([partial_block.tokens]))
        levels = self.slots.policy.levels(keys, call_of_key)
        self.touch(grid, levels, first_position, retention, now, call_of_key)
        self.slots.unpin(already_cached)

        skipped = int(np.count_nonzero(wanted)) - len(missing)
        declined = len(missing) - len(slots)
        return Allocation(slots, key_indices, layer_groups, skipped, declined, grid)

    def allocate_in_tier(self, sources: Index, tier: int, now: float) -> Index:
        """Allocate pinned slots in `tier` for the blocks in the slots `sources`, and return them.

        If there is no room for all, the result is shorter, and matches the first sources. A new
        slot inherits its source's count of hits, level and retention.
        """
        slots = self.slots.acquire(tier, len(sources), self._evict)
        sources = sources[: len(slots)]
        self._link(slots, self._slot_node[sources], self._slot_layer_group[sources])
        for column in (self.hits, self.slots.level, self.slots.retention, self.slots.duration_s):
            column[slots] = column[sources]
        self.slots.touch(slots, now)
        return slots

    def allocate_described(self, metadata: NDArray[np.void], tier: int, now: float) -> Index:
        """Allocate pinned slots in `tier` for full blocks from elsewhere, given their records.

        The blocks must be distinct and ones that `lacks` accepts. If there is no room for all, the
        result is shorter, and matches the first records.
        """
        slots = self.slots.acquire(tier, len(metadata), self._evict)
        metadata = metadata[: len(slots)]
        self._link(slots, self.key_table.find_or_add(metadata["key"]), metadata["group"])
        self.slots.set_retention(slots, metadata["retention"], metadata["duration_s"])
        self.slots.level[slots] = self.slots.policy.default_level
        self.slots.touch(slots, now)
        return slots

    def restore(self, slots: Index, metadata: NDArray[np.void], now: float) -> None:
        """Add slots that were filled before a restart, given each one's `block_metadata` record.

        If two slots of one tier have the same block, only one of them is added.
        """
        nodes = self.key_table.find_or_add(metadata["key"])
        # Each slot is written to its cell of the grid if that is vacant. When two slots claim one
        # cell, only one write lasts, and reading the cells back shows which.
        cells = nodes, metadata["group"], self.slots.tier_of(slots)
        vacant = self._grid[cells] == 0
        self._grid[tuple(axis[vacant] for axis in cells)] = slots[vacant]
        added = self._grid[cells] == slots
        slots, nodes, metadata = slots[added], nodes[added], metadata[added]

        self._link(slots, nodes, metadata["group"])
        self.filled[slots] = True
        self.slots.set_retention(slots, metadata["retention"], metadata["duration_s"])
        self.slots.level[slots] = self.slots.policy.default_level
        self.slots.touch(slots, now)
        is_partial = metadata["tail_tokens"] != 0
        self._link_to_parents(
            nodes[is_partial], metadata["parent"][is_partial], metadata["tail_tokens"][is_partial]
        )
        if self.observer:
            self.observer.on_nodes_changed(nodes)

    def mark_filled(self, slots: Index) -> None:
        """Mark these slots as readable. Slots that were dropped during the write are skipped."""
        self.filled[slots] = self._slot_node[slots] != 0
        if self.observer:
            self.observer.on_nodes_changed(self.nodes_of(slots))

    def drop(self, slots: Index, fate: Fate) -> None:
        """Remove these slots' blocks from the cache. Slots that are already empty are skipped.

        A pinned slot is not reused until it is unpinned, so a reader still gets its bytes.
        """
        slots = slots[self._slot_node[slots] != 0]
        self._unlink(slots, fate)
        self.slots.mark_empty(slots)

    def drop_partial_block(self, key: Keys) -> None:
        """Drop the block with this key from every tier, if it is cached as a partial block."""
        node = self.key_table.find(key)[0]
        if self._partial_tokens[node]:
            self.drop(slots_in(self._grid[node]), Fate.REPLACED)

    # Helpers.

    def _first_position_from(self, token: int) -> int:
        """Return the position of the first block that starts at or after this token."""
        return min(-(-token // self.rules.block_tokens), _NO_END)

    def _filled_slots(self, nodes: Index) -> SlotGrid:
        """Return these nodes' slots, without those that are still being written."""
        grid = self.slots_of(nodes)
        return grid * self.filled.take(grid)

    def _hints(self, parents: Index, present: Presence, hit_blocks: int) -> list[tuple[int, int]]:
        """Return the position and length of partial blocks that could extend a hit, best first."""
        positions = hit_blocks + np.flatnonzero(
            self._has_partial_children.take(parents[hit_blocks:])
        )
        if len(positions):
            # The longest partial block needs the fewest full blocks before it. Where even that one
            # would not be accepted, none would.
            accepted = self.rules.accepts(present, self.rules.block_tokens - 1)
            positions = positions[accepted[positions]]
        hints: list[tuple[int, int]] = []
        for position in positions[::-1].tolist():
            lengths = sorted(self._partial_children[int(parents[position])], reverse=True)
            hints += [(position, tokens) for tokens in lengths]
            if len(hints) >= limits.TAILS.maximum:
                break
        return hints[: limits.TAILS.maximum]

    def _link(
        self, slots: Index, nodes: NDArray[np.integer], layer_groups: NDArray[np.integer]
    ) -> None:
        """Give each slot to its node, for one layer group."""
        self._slot_node[slots] = nodes
        self._slot_layer_group[slots] = layer_groups
        self.hits[slots] = 0
        self._grid[nodes, layer_groups, self.slots.tier_of(slots)] = slots

    def _evict(self, slots: Index) -> None:
        self._unlink(slots, Fate.EVICTED)

    def _unlink(self, slots: Index, fate: Fate) -> None:
        """Take these slots from their nodes, and remove the nodes that are no longer needed."""
        self.on_emptied(slots, fate)
        nodes = self.nodes_of(slots)
        self._grid[nodes, self._slot_layer_group[slots], self.slots.tier_of(slots)] = 0
        self._slot_node[slots], self.filled[slots] = 0, False

        empty_nodes = self._without_slots(nodes)
        partial_nodes = empty_nodes[self._partial_tokens[empty_nodes] != 0]
        if len(partial_nodes):
            parents = self._partial_parent[partial_nodes].astype(np.intp)
            for node, parent in zip(partial_nodes.tolist(), parents.tolist(), strict=True):
                self._unlink_from_parent(node, parent)
            # A parent may have had a node only for the sake of these partial blocks.
            empty_nodes = self._without_slots(np.concatenate([empty_nodes, parents]))
        removed = empty_nodes[~self._has_partial_children[empty_nodes]]
        self.key_table.remove(removed)
        if self.observer:
            self.observer.on_nodes_removed(removed)
            self.observer.on_nodes_changed(nodes)

    def _link_to_parents(self, nodes: Index, parent_keys: Keys, lengths: Index) -> None:
        """Record that these nodes are partial blocks, with these parents and lengths in tokens."""
        # A node may be linked already, or be named once for each of its slots. It must count once.
        new = np.flatnonzero(self._partial_tokens[nodes] == 0)
        new = new[np.unique(nodes[new], return_index=True)[1]]
        parents = self.key_table.find_or_add(parent_keys[new])
        self._partial_tokens[nodes[new]] = lengths[new]
        self._partial_parent[nodes[new]] = parents
        self._has_partial_children[parents] = True
        for parent, tokens in zip(parents.tolist(), lengths[new].tolist(), strict=True):
            count_by_length = self._partial_children.setdefault(parent, {})
            count_by_length[tokens] = count_by_length.get(tokens, 0) + 1

    def _unlink_from_parent(self, node: int, parent: int) -> None:
        """Undo `_link_to_parents` for a partial block that has lost its last slot."""
        count_by_length, tokens = self._partial_children[parent], int(self._partial_tokens[node])
        self._partial_tokens[node] = 0
        count_by_length[tokens] -= 1
        if not count_by_length[tokens]:
            del count_by_length[tokens]
        if not count_by_length:
            del self._partial_children[parent]
            self._has_partial_children[parent] = False

    def _without_slots(self, nodes: Index) -> Index:
        """Return those of `nodes` that have no slot, each once."""
        return distinct(nodes[~self._grid.take(nodes, axis=0).any(axis=(1, 2))])
