"""Copies blocks from one tier to another, behind everything that a caller waits for."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import LimitExceeded
from kvferry.validation import limits
from kvferry.validation.ids import Index
from kvferry_leader.cache.tiers import Tier
from kvferry_leader.core.admission import Terms, join_sides
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.eviction.slots import Line
from kvferry_leader.core.cache.index.tree import Tree
from kvferry_leader.core.groups import Group
from kvferry_leader.core.scheduler import Scheduler
from kvferry_leader.core.transfer import DONE, Transfer

_TERMS = Terms(-limits.MAX_PRIORITY, limits.ABSENCE_LIMIT_S)
_TRANSFERS_AT_ONCE = 2
_BATCHES_PER_CALL = 8  # A batch may turn out to hold nothing that is worth copying.
_BYTES_PER_TRANSFER = 64 << 20
_BLOCKS_PER_TRANSFER = 4096
_SHARE_OF_TIER = 16  # so that its pins never crowd out a store


def conclude_writing(tree: Tree, slots: Index, transfer: Transfer, now: float) -> None:
    """A block becomes a hit only when every rank has it."""
    if transfer.state == DONE:
        tree.fill(slots)
    else:
        tree.drop(slots)


class Backlog:
    """A queue of slots, each in it at most once. One that is still being filled keeps its place."""

    def __init__(self, filled: NDArray[np.bool_]) -> None:
        self._tickets = np.zeros(len(filled), np.int64)  # zero for a slot that is not queued
        self._line = Line(self._tickets, filled.take)
        self._last_ticket = 0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def holds(self, slots: NDArray[np.integer]) -> NDArray[np.bool_]:
        return self._tickets.take(slots).astype(bool)

    def add(self, slots: Index) -> None:
        """Put those that are not queued yet at the back, in this order."""
        if len(slots := slots[~self.holds(slots)]):
            self._last_ticket += 1
            self._tickets[slots] = self._last_ticket
            self._line.join(slots)
            self._length += len(slots)

    def remove(self, slots: Index) -> None:
        if self._length:
            self._length -= int(np.count_nonzero(self._tickets[slots]))
            self._tickets[slots] = 0

    def front(self, count: int) -> Index:
        """Return the first slots that have been filled, and leave them in the queue."""
        return self._line.front(count)


class Background:
    """Works through a backlog of blocks that are to be copied to the tier `target`.

    A block in the backlog is not pinned. If it is evicted before its turn, it leaves the backlog.
    """

    def __init__(
        self, tree: Tree, tiers: list[Tier], target: int, group: Group, scheduler: Scheduler
    ) -> None:
        self.least_hits = 0  # that a block must have had
        self.stopped = False
        self._tree, self._group, self._scheduler = tree, group, scheduler
        self._source, self._target, self._target_index = tiers[1 - target], tiers[target], target
        block_bytes = max(member.block_bytes for member in group.members.values())
        most = min(tier.capacity // _SHARE_OF_TIER for tier in tiers)
        self._batch = max(min(most, _BYTES_PER_TRANSFER // block_bytes, _BLOCKS_PER_TRANSFER), 1)
        self._backlog = Backlog(tree.filled)
        self._blocks_in_flight = 0
        self._transfers = 0

    def __len__(self) -> int:
        """The blocks that are queued or on their way."""
        return len(self._backlog) + self._blocks_in_flight

    def offer(self, slots: Index) -> None:
        """Queue those of these slots whose blocks should be copied. `advance` starts them."""
        self._backlog.add(self._due(slots[self._source.among(slots)]))

    def withdraw(self, slots: Index) -> None:
        """Forget slots that no longer hold their blocks."""
        self._backlog.remove(slots)

    def advance(self, now: float) -> None:
        """Start copies from the front of the backlog, as far as there is room for them."""
        for _ in range(_BATCHES_PER_CALL):
            paused = self.stopped or self._tree.stalled_tier is not None
            if paused or not self._backlog or self._transfers >= _TRANSFERS_AT_ONCE:
                return
            try:
                self._scheduler.check_room(1, 2 * self._batch)
            except LimitExceeded:
                return
            if not len(batch := self._backlog.front(self._batch)):
                return
            sources = self._worth_copying(self._due(batch))
            self._backlog.remove(batch)
            self._start(sources, now)

    def _due(self, slots: Index) -> Index:
        if self.least_hits:
            slots = slots[self._tree.hits[slots] >= self.least_hits]
        return self._tree.lacking(slots, self._target_index)

    def _worth_copying(self, slots: Index) -> Index:
        """Choose among the slots at the front of the backlog, while they are still in it."""
        return slots

    def _start(self, sources: Index, now: float) -> None:
        slots = self._tree.slots
        if not len(targets := self._tree.admit_copies(sources, self._target_index, now)):
            return
        slots.pin(sources := sources[: len(targets)])
        notes = self._source.notes(sources)
        notes["retention"] = slots.retention[sources]
        notes["duration_s"] = slots.duration_s[sources]
        ends = self._source.side(sources), self._target.side(targets, block_metadata.encode(notes))
        transfer = join_sides(self._group, *ends, _TERMS)
        transfer.on_ended = partial(conclude_writing, self._tree, targets)
        transfer.on_gone = partial(self._let_go, sources, targets)
        self._transfers += 1
        self._blocks_in_flight += len(targets)
        self._scheduler.accept(transfer, now)

    def _let_go(self, sources: Index, targets: Index, now: float) -> None:
        self._tree.slots.unpin(np.concatenate([sources, targets]))
        self._transfers -= 1
        self._blocks_in_flight -= len(targets)
        self.advance(now)
