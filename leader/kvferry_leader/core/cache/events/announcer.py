"""Compares one cache's index with what routers have been told of it, and reports the difference.

The index only marks the nodes that change. Their events are worked out later, from the state that
the nodes have by then. So a block that comes and goes between two batches costs no event, and
nothing piles up however rarely events are taken.

Layers with full attention are reported as one layer group, the first of them, since a block is of
no use unless all of them have it. Every other layer group is reported by itself, as in vLLM.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvferry.v1.cache_pb2 import ATTENTION_FULL, LayerGroup
from kvferry.validation.ids import Index
from kvferry_leader.core.cache.events.node_queue import NodeQueue
from kvferry_leader.core.cache.events.token_table import TokenTable
from kvferry_leader.core.cache.events.values import (
    BlockHashes,
    BlocksRemoved,
    BlocksStored,
    Event,
    Place,
    TokenPage,
    block_hashes,
)
from kvferry_leader.core.cache.events.walk import Walk
from kvferry_leader.core.cache.index.tree import Tree

# Whether each of some blocks is in each place, indexed by [block, place].
_Places = NDArray[np.bool_]


class Announcer:
    """Owns the tokens of one index's blocks, and the record of where each has been announced.

    A block whose record differs from the index is always due: it is among the changed nodes, or
    the removed blocks, or ahead of the sweep.
    """

    def __init__(self, tree: Tree, pools: list[str], layer_groups: Sequence[LayerGroup]) -> None:
        """The announcer observes `tree` until it is closed. `pools` names the tiers."""
        self.table = TokenTable(tree.key_table, tree.rules.block_tokens)
        self.unsaved = NodeQueue(self.table.rows)  # Their tokens are new.
        self._tree = tree
        full = [i for i, group in enumerate(layer_groups) if group.attention == ATTENTION_FULL]
        others = [[i] for i in range(len(layer_groups)) if i not in full]
        self._reported_together = [full, *others] if full else others
        self._places = [
            Place(pool, first, layer_groups[first])
            for first, *_ in self._reported_together
            for pool in pools
        ]
        self.page_blocks = max(self.table.page_blocks // len(self._reported_together), 1)
        self._removed: deque[tuple[BlockHashes, _Places]] = deque()
        self.start_over()
        tree.observer = self

    def close(self) -> None:
        self._tree.observer = None

    def start_over(self) -> None:
        """Assume that routers know of no block, so that every block is announced again."""
        self._announced: _Places = np.zeros((self.table.rows, len(self._places)), bool)
        self._changed = NodeQueue(self.table.rows)
        self._removed.clear()
        self.sweep()

    def sweep(self) -> None:
        """Compare every block again, after a change that the index does not report by node."""
        self._sweep = Walk(self.table, self.page_blocks)

    def learn(self, page: TokenPage) -> None:
        """Keep a page's new tokens, and queue their blocks to be announced and saved."""
        if len(nodes := self.table.learn(page)):
            self._changed.add(nodes)
            self.unsaved.add(nodes)

    def on_nodes_changed(self, nodes: Index) -> None:
        self._changed.add(self.table.with_tokens(nodes))

    def on_nodes_removed(self, nodes: Index) -> None:
        """Queue the removal of these nodes' blocks, and drop their tokens."""
        if not len(nodes := self.table.with_tokens(nodes)):
            return
        if len(announced := nodes[self._announced[nodes].any(axis=1)]):
            hashes = block_hashes(self.table.keys[announced])
            self._removed.append((hashes, self._announced[announced]))
            self._announced[announced] = False
        self.table.forget(nodes)

    @property
    def has_events(self) -> bool:
        return bool(self._removed or self._changed) or not self._sweep.done

    def take_events(self) -> list[Event]:
        """Return the events of the next blocks that are due, and record them as announced."""
        # Removed blocks go first, because their keys may since have come back as other nodes.
        events = self._take_removed()
        if self._removed:
            return events
        if self._sweep.done:
            nodes = self.table.with_tokens(self._changed.take(self.page_blocks))
        else:
            nodes = self._sweep.step(self.table)
        if len(nodes):
            before, now = self._announced[nodes], self._find_places(nodes)
            self._announced[nodes] = now
            # A block that moves between tiers is never reported as being in neither.
            events += self._stored_events(nodes, now & ~before)
            events += self._removed_events(block_hashes(self.table.keys[nodes]), before & ~now)
        return events

    def repeat(self, nodes: Index) -> list[Event]:
        """Return the events that tell a new subscriber what the others know of these blocks."""
        return self._stored_events(nodes, self._announced[nodes])

    def _find_places(self, nodes: Index) -> _Places:
        """Return the places in which the index has each of these nodes' blocks now."""
        in_tier = self._tree.filled_full_blocks(nodes) != 0  # by [block, layer group, tier]
        in_tier_or_faster = np.logical_or.accumulate(in_tier, axis=2)
        # A block whose layer groups are spread over tiers counts in the slowest tier that it needs.
        columns = [
            in_tier_or_faster[:, groups].all(axis=1) & in_tier[:, groups].any(axis=1)
            for groups in self._reported_together
        ]
        return np.concatenate(columns, axis=1)

    def _take_removed(self) -> list[Event]:
        # A removal has no tokens, so a batch can afford many more of them than of stores.
        chunks, room = [], 8 * self.page_blocks
        while self._removed and room:
            hashes, places = self._removed.popleft()
            if len(hashes) > room:
                self._removed.appendleft((hashes[room:], places[room:]))
            chunks.append((hashes[:room], places[:room]))
            room -= len(chunks[-1][0])
        if not chunks:
            return []
        return self._removed_events(*map(np.concatenate, zip(*chunks, strict=True)))

    def _stored_events(self, nodes: Index, places: _Places) -> list[Event]:
        return [
            BlocksStored(place, self.table.page(nodes[is_there]))
            for place, is_there in zip(self._places, places.T, strict=True)
            if is_there.any()
        ]

    def _removed_events(self, hashes: BlockHashes, places: _Places) -> list[Event]:
        return [
            BlocksRemoved(place, hashes[has_left])
            for place, has_left in zip(self._places, places.T, strict=True)
            if has_left.any()
        ]
