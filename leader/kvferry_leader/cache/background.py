"""Copies blocks from one tier to another, behind everything that a caller waits for.

A slot is in the backlog at most once, and is not pinned there: if it is evicted first, so be it.
"""

from collections import deque
from functools import partial

import numpy as np

from kvferry import limits
from kvferry.errors import LimitExceeded
from kvferry.ids import Index
from kvferry_leader.cache.tiers import Tier
from kvferry_leader.cache.tree import Tree
from kvferry_leader.core.admission import Terms, join_sides
from kvferry_leader.core.groups import Group
from kvferry_leader.core.scheduler import Scheduler
from kvferry_leader.core.transfer import DONE, Transfer

_TERMS = Terms(-limits.MAX_PRIORITY, limits.ABSENCE_LIMIT_S)
_TRANSFERS_AT_ONCE = 2
_BYTES_PER_TRANSFER = 64 << 20
_BLOCKS_PER_TRANSFER = 4096
_SHARE_OF_TIER = 16  # so that its pins never crowd out a store


def conclude_writing(tree: Tree, slots: Index, transfer: Transfer, now: float) -> None:
    """A block becomes a hit only when every rank has it."""
    if transfer.state == DONE:
        tree.fill(slots)
    else:
        tree.drop(slots)


class Background:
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
        self._backlog: deque[Index] = deque()
        self._queued = np.zeros(len(tree.filled), bool)
        self._blocks = 0  # queued or on their way
        self._transfers = 0

    def __len__(self) -> int:
        return self._blocks

    def offer(self, slots: Index, now: float) -> None:
        slots = slots[self._source.among(slots)]
        if len(slots) and len(slots := self._due(slots[~self._queued[slots]])):
            self._queued[slots] = True
            self._backlog.append(slots)
            self._blocks += len(slots)
            self.advance(now)

    def advance(self, now: float) -> None:
        while self._backlog and self._transfers < _TRANSFERS_AT_ONCE:
            if self.stopped or not self._group.ready:
                return
            try:
                self._scheduler.check_room(1, 2 * self._batch)
            except LimitExceeded:
                return
            self._start(self._due(self._next_batch()), now)

    def _due(self, slots: Index) -> Index:
        slots = slots[self._tree.hits[slots] >= self.least_hits]
        return self._tree.lacking(slots, self._target_index)

    def _next_batch(self) -> Index:
        parts, room = [], self._batch
        while self._backlog and room:
            if len(slots := self._backlog.popleft()) > room:
                self._backlog.appendleft(slots[room:])
            parts.append(slots[:room])
            room -= len(parts[-1])
        batch = np.concatenate(parts)
        self._queued[batch] = False
        self._blocks -= len(batch)
        return batch

    def _start(self, sources: Index, now: float) -> None:
        slots = self._tree.slots
        if not len(targets := self._tree.admit_copies(sources, self._target_index, now)):
            return
        slots.pin(sources := sources[: len(targets)])
        notes = self._source.notes(sources)
        notes["retention"], notes["duration_s"] = (
            slots.retention[sources],
            slots.duration_s[sources],
        )
        ends = self._source.side(sources), self._target.side(targets, notes.tobytes())
        transfer = join_sides(self._group, *ends, _TERMS)
        transfer.on_ended = partial(conclude_writing, self._tree, targets)
        transfer.on_gone = partial(self._let_go, sources, targets)
        self._transfers += 1
        self._blocks += len(targets)
        self._scheduler.accept(transfer, now)

    def _let_go(self, sources: Index, targets: Index, now: float) -> None:
        self._tree.slots.unpin(np.concatenate([sources, targets]))
        self._transfers -= 1
        self._blocks -= len(targets)
        self.advance(now)
