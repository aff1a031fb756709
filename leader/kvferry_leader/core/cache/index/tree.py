"""Which keys the cache holds, and in which slots.

A node has one slot for each layer group and tier. Since a key names its whole prefix, a node is
found by its key however many of its ancestors are gone, and a hole needs no node. The one edge
that is kept leads to a partly filled block, whose key a prompt that goes on could not guess.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvferry.v1.cache_pb2 import Retention
from kvferry.validation import limits
from kvferry.validation.ids import Index, distinct
from kvferry_leader.core.cache.eviction.policy import Levels, Policy
from kvferry_leader.core.cache.eviction.slots import Slots
from kvferry_leader.core.cache.index.hit_rules import Presence, Rules
from kvferry_leader.core.cache.index.key_table import KeyIndex, Keys

Grid = NDArray[np.int32]  # slots by position, layer group and tier
_NO_END = 1 << 62


class Tail(NamedTuple):
    position: int
    tokens: int
    key: Keys  # its own in a lookup; its parent's in a store


class Hit(NamedTuple):
    blocks: int
    tail_tokens: int
    grid: Grid  # only what is needed
    hints: list[tuple[int, int]]  # a position and a count of tokens


class Admitted(NamedTuple):
    """Slots that are pinned and wait to be filled, with what each is for."""

    slots: Index
    places: Index  # among the keys
    groups: Index
    skipped: int
    declined: int
    grid: Grid  # all the slots of what was wanted, old and new


def flatten(grid: Grid) -> Index:
    return np.asarray(grid[grid != 0], np.intp)


class Tree:
    """The cache's index. It owns the slots, and every block is in at most one slot of each tier."""

    def __init__(self, rules: Rules, capacities: list[int], policy: Policy) -> None:
        self.rules = rules
        self.slots = Slots(capacities, policy)
        self.on_emptied: Callable[[Index], None] = lambda _: None  # by eviction or by `drop`
        self.stalled_tier: int | None = None  # Its blocks are kept, but count as absent.
        slots, nodes = sum(capacities) + 1, 2 * sum(capacities) + 1  # each may have a parent
        self.filled = np.zeros(slots, bool)  # on every rank
        self.hits = np.zeros(slots, np.uint8)
        self._node = np.zeros(slots, np.int32)
        self._group = np.zeros(slots, np.uint8)
        self._index = KeyIndex(nodes - 1)
        self._grid: Grid = np.zeros((nodes, rules.groups, len(capacities)), np.int32)
        self._tail_tokens = np.zeros(nodes, np.uint16)
        self._tail_parent = np.zeros(nodes, np.int32)
        self._has_tails = np.zeros(nodes, bool)
        self._tails: dict[int, dict[int, int]] = {}  # by parent: how many of each length

    def __len__(self) -> int:
        return len(self._index)

    @property
    def scattered(self) -> list[NDArray[Any]]:
        """The tables that are written all over. One call would fault in all their pages."""
        return [*self._index.scattered, *self.slots.policy.scattered]

    def match(self, keys: Keys, root: Keys, tails: Sequence[Tail] = ()) -> Hit:
        """Changes nothing."""
        nodes = self._index.find(np.concatenate([root, keys]))
        grid = self._full_blocks(nodes[1:])
        present = any_tier(grid)
        blocks, tokens = self.rules.longest(present), 0
        for tail in sorted(tails, key=lambda tail: tail[:2], reverse=True):
            if tail.position < blocks:
                break
            last = self._filled_slots(node := self._index.find(tail.key))
            whole = self._tail_tokens[node[0]] == tail.tokens and any_tier(last).all()
            if whole and self.rules.accepts(present[: tail.position], tail.tokens)[-1]:
                blocks, tokens = tail.position, tail.tokens
                grid = np.concatenate([grid[:blocks], last])
                break
        grid = grid[: blocks + bool(tokens)]
        for group, needed in enumerate(self.rules.needed(tokens)):
            grid[: max(blocks - needed, 0), group] = 0
        return Hit(blocks, tokens, grid, [] if tails else self._hints(nodes, present, blocks))

    def held(self, keys: Keys) -> Grid:
        """The slots of all that it has of these full blocks, hit or no hit. Changes nothing."""
        return self._full_blocks(self._index.find(keys))

    def find_nodes(self, keys: Keys) -> Index:
        """Return each key's node, or zero if it has none."""
        return self._index.find(keys)

    def nodes_of(self, slots: Index) -> Index:
        return self._node[slots].astype(np.intp)

    def slots_of(self, nodes: Index) -> Grid:
        """Return these nodes' slots, whether filled or still being written."""
        grid = self._grid.take(nodes, axis=0)
        if self.stalled_tier is not None:
            grid[:, :, self.stalled_tier] = 0
        return grid

    def copies_of(self, slots: Index, tier: int) -> NDArray[np.int32]:
        """Return the slots in `tier` that hold the same blocks as these, or zero."""
        return np.asarray(self._grid[self._node[slots], self._group[slots], tier])

    def occupied(self, tier: int) -> Index:
        """Return the slots of a tier that hold a block, or are being filled with one."""
        first, end = self.slots.starts[tier : tier + 2].tolist()
        return np.flatnonzero(self._node[first:end]) + int(first)

    def use(
        self, grid: Grid, levels: Levels, first: int, retention: Sequence[Retention], now: float
    ) -> Index:
        """Mark blocks from position `first` on as just used, so that a head outlives its tail."""
        if not len(cells := np.flatnonzero(grid != 0)):
            return cells
        slots, places = grid.ravel()[cells].astype(np.intp), cells // grid[0].size
        if len(levels):  # a partly filled block takes its parent's
            self.slots.level[slots] = levels.take(places, mode="clip")
        for span in retention:
            bounds = span.first_token, span.end_token or _NO_END
            start, end = (min(-(-at // self.rules.block_tokens), _NO_END) - first for at in bounds)
            within = slots[places.searchsorted(start) : places.searchsorted(end)]
            stated = span.HasField("priority")
            self.slots.retention[within] = span.priority if stated else limits.DEFAULT_RETENTION
            self.slots.duration_s[within] = span.duration_s
        self.slots.use(slots, now)
        return slots

    def count_hits(self, slots: NDArray[np.integer]) -> None:
        self.hits[slots] = np.minimum(self.hits[slots], 254) + 1

    def admit(
        self,
        keys: Keys,
        first: int,
        wanted: Presence,
        now: float,
        retention: Sequence[Retention] = (),
        tail: Tail | None = None,
    ) -> Admitted:
        """Find room in the first tier for what is wanted and is not there, from the head on."""
        nodes = self._index.find(keys)
        full = nodes[: len(keys) - bool(tail)]
        if np.count_nonzero(self._tail_tokens.take(full)):
            # Damaged metadata has made a full block pass for a partly filled one. It would never
            # be hit, and never be stored again.
            self.drop(flatten(self._grid[full[self._tail_tokens[full] != 0]]))
            nodes = self._index.find(keys)
        held = self.slots_of(nodes) * wanted[:, :, None]
        missing = np.flatnonzero(wanted & ~any_tier(held))
        self.slots.pin(kept := flatten(held))
        slots = self.slots.take(0, 0 if self.stalled_tier == 0 else len(missing), self._unlink)
        places, groups = np.divmod(missing[: len(slots)], self.rules.groups)
        nodes = self._index.find_or_add(keys[places])
        self._link(slots, nodes, groups)
        held[places, groups, 0] = slots
        if tail and len(places) and places[-1] == len(keys) - 1:
            self._hang_tails(nodes[-1:], tail.key, np.array([tail.tokens]))
        self.use(held, self.slots.policy.levels(keys), first, retention, now)
        self.slots.unpin(kept)
        skipped = int(np.count_nonzero(wanted)) - len(missing)
        return Admitted(slots, places, groups, skipped, len(missing) - len(slots), held)

    def lacking(self, slots: Index, tier: int) -> Index:
        """Return the slots that have a block which is neither in `tier` nor on its way there."""
        return slots.compress((self._node[slots] != 0) & (self.copies_of(slots, tier) == 0))

    def admit_copies(self, sources: Index, tier: int, now: float) -> Index:
        """Slots in `tier`, pinned, for as many of these as there is room for."""
        slots = self.slots.take(tier, len(sources), self._unlink)
        sources = sources[: len(slots)]
        self._link(slots, self._node[sources], self._group[sources])
        for column in (self.hits, self.slots.level, self.slots.retention, self.slots.duration_s):
            column[slots] = column[sources]
        self.slots.use(slots, now)
        return slots

    def restore(self, slots: Index, notes: NDArray[np.void], now: float) -> None:
        """Take in filled slots by their notes. Of two with the same block, one is left out."""
        nodes, groups = self._index.find_or_add(notes["key"]), notes["group"]
        cells = nodes, groups, self.slots.tier_of(slots)
        vacant = self._grid[cells] == 0
        self._grid[tuple(axis[vacant] for axis in cells)] = slots[vacant]
        taken = self._grid[cells] == slots
        slots, nodes, notes = slots[taken], nodes[taken], notes[taken]
        self._link(slots, nodes, notes["group"])
        self.filled[slots] = True
        self.slots.retention[slots] = notes["retention"]
        self.slots.duration_s[slots] = notes["duration_s"]
        self.slots.level[slots] = self.slots.policy.usual_level
        self.slots.use(slots, now)
        tails = notes["tail_tokens"] != 0
        self._hang_tails(nodes[tails], notes["parent"][tails], notes["tail_tokens"][tails])

    def fill(self, slots: Index) -> None:
        """But not those that have been dropped meanwhile."""
        self.filled[slots] = self._node[slots] != 0

    def drop(self, slots: Index) -> None:
        """Whoever has them pinned keeps their bytes."""
        self._unlink(slots := slots[self._node[slots] != 0])
        self.slots.retire(slots)

    def drop_tail(self, key: Keys) -> None:
        if self._tail_tokens[node := self._index.find(key)[0]]:
            self.drop(flatten(self._grid[node]))

    def _full_blocks(self, nodes: Index) -> Grid:
        """A partly filled block never passes for a full one, so no slot is in a hit twice."""
        return self._filled_slots(nodes * (self._tail_tokens.take(nodes) == 0))

    def _filled_slots(self, nodes: Index) -> Grid:
        grid = self.slots_of(nodes)
        return grid * self.filled.take(grid)

    def _hints(self, parents: Index, present: Presence, blocks: int) -> list[tuple[int, int]]:
        places = blocks + np.flatnonzero(self._has_tails.take(parents[blocks:]))
        if len(places):
            places = places[self.rules.accepts(present, self.rules.block_tokens - 1)[places]]
        hints: list[tuple[int, int]] = []
        for place in places[::-1].tolist():
            hints += [(place, n) for n in sorted(self._tails[int(parents[place])], reverse=True)]
            if len(hints) >= limits.TAILS.maximum:
                break
        return hints[: limits.TAILS.maximum]

    def _link(self, slots: Index, nodes: NDArray[np.integer], groups: NDArray[np.integer]) -> None:
        self._node[slots], self._group[slots], self.hits[slots] = nodes, groups, 0
        self._grid[nodes, groups, self.slots.tier_of(slots)] = slots

    def _hang_tails(self, nodes: Index, parent_keys: Keys, lengths: Index) -> None:
        fresh = np.flatnonzero(self._tail_tokens[nodes] == 0)
        fresh = fresh[np.unique(nodes[fresh], return_index=True)[1]]
        parents = self._index.find_or_add(parent_keys[fresh])
        self._tail_tokens[nodes[fresh]], self._tail_parent[nodes[fresh]] = lengths[fresh], parents
        self._has_tails[parents] = True
        for parent, tokens in zip(parents.tolist(), lengths[fresh].tolist(), strict=True):
            counts = self._tails.setdefault(parent, {})
            counts[tokens] = counts.get(tokens, 0) + 1

    def _unlink(self, slots: Index) -> None:
        self.on_emptied(slots)
        nodes = self.nodes_of(slots)
        self._grid[nodes, self._group[slots], self.slots.tier_of(slots)] = 0
        self._node[slots], self.filled[slots] = 0, False
        bare = self._without_slots(nodes)
        if len(tails := bare[self._tail_tokens[bare] != 0]):
            parents = self._tail_parent[tails].astype(np.intp)
            for node, parent in zip(tails.tolist(), parents.tolist(), strict=True):
                self._unhang_tail(node, parent)
            bare = self._without_slots(np.concatenate([bare, parents]))
        self._index.remove(bare[~self._has_tails[bare]])

    def _unhang_tail(self, node: int, parent: int) -> None:
        counts, tokens = self._tails[parent], int(self._tail_tokens[node])
        self._tail_tokens[node] = 0
        counts[tokens] -= 1
        if not counts[tokens]:
            del counts[tokens]
        if not counts:
            del self._tails[parent]
            self._has_tails[parent] = False

    def _without_slots(self, nodes: Index) -> Index:
        """Return the nodes that have no slot, each once."""
        return distinct(nodes[~self._grid.take(nodes, axis=0).any(axis=(1, 2))])


def any_tier(grid: Grid) -> Presence:
    return (grid[:, :, 0] | grid[:, :, -1]).astype(bool)  # there are two at most
