"""A load as transfers: one from host memory, and several from disk, so that one can fail alone."""

from functools import partial

import numpy as np

from kvferry.errors import BlockEmpty, InvalidRequest
from kvferry.ids import Index
from kvferry.v1.cache_pb2 import CacheResult
from kvferry_leader.cache.reading import Cells
from kvferry_leader.cache.tiers import Tier
from kvferry_leader.cache.tree import Hit, Tree
from kvferry_leader.core.admission import join_sides
from kvferry_leader.core.groups import Group
from kvferry_leader.core.pools import Pool
from kvferry_leader.core.transfer import DONE, Side, Transfer

MOST_PARTS = 18
_PARTS_FROM_DISK = 16


class Loading:
    """Making one changes nothing."""

    def __init__(self, tree: Tree, tiers: list[Tier], hit: Hit, cells: Cells, first: int) -> None:
        copies = hit.grid[cells.positions, cells.groups].astype(np.intp)
        if len(unleased := np.flatnonzero((copies[:, 0] | copies[:, -1]) == 0)):
            position, group = cells.positions[unleased[0]], cells.groups[unleased[0]]
            raise InvalidRequest(
                f"layer group {group} needs no block at position {position}, and the lease has"
                " none: give a placeholder there"
            )
        self._tree, self._tiers, self._cells = tree, tiers, cells
        self._length, self._first = (hit.blocks, hit.tail_tokens), first
        # One that has been replaced is no hit any more, but its bytes are still this reader's.
        for index, tier in enumerate(tiers):
            slots = copies[:, index]
            slots[slots != 0] *= tier.pool.stamps[tier.ids(slots[slots != 0])] != 0
        self.sources = np.where(copies[:, 0], copies[:, 0], copies[:, -1])  # zero where lost

    def transfer(self, group: Group, pool: Pool, priority: int, timeout_s: float) -> Transfer:
        whole = Transfer(None, None, None, priority, timeout_s, route="", answer=CacheResult())
        parts: list[tuple[Transfer, Index]] = []
        for tier in self._tiers:
            cells = np.flatnonzero(tier.among(self.sources))
            count = min(len(cells), _PARTS_FROM_DISK if tier.pool.name == "disk" else 1)
            for piece in np.array_split(cells, count) if count else ():
                slots = self.sources[piece]
                ends = tier.side(slots), Side(pool, self._cells.ids[piece])
                part = join_sides(group, *ends, priority, timeout_s)
                self._tree.slots.pin(slots)
                part.on_gone = partial(self._unpin, slots)
                parts.append((part, piece))
        if len(lost := np.flatnonzero(self.sources == 0)):
            # It never runs. Failing in its turn empties its targets, as any failure does.
            part = Transfer(group, None, Side(pool, self._cells.ids[lost]), priority, timeout_s, "")
            position = self._cells.positions[lost[0]]
            part.error = BlockEmpty(f"the block at position {position} has been lost")
            parts.append((part, lost))
        whole.parts = [part for part, _ in parts]
        whole.on_ended = partial(self._say_what_is_good, parts)
        return whole

    def _unpin(self, slots: Index, now: float) -> None:
        self._tree.slots.unpin(slots)

    def _say_what_is_good(
        self, parts: list[tuple[Transfer, Index]], whole: Transfer, now: float
    ) -> None:
        rules, (blocks, tail_tokens) = self._tree.rules, self._length
        arrived = np.zeros((blocks + 1, rules.groups), bool)
        arrived[: self._first] = True
        for part, piece in parts:
            arrived[self._cells.positions[piece], self._cells.groups[piece]] = part.state == DONE
        if not (arrived[-1].all() and rules.accepts(arrived[:-1], tail_tokens)[-1]):
            blocks, tail_tokens = rules.longest(arrived[:-1]), 0
        whole.answer = CacheResult(blocks=blocks, tail_tokens=tail_tokens)
        if error := whole.error:
            good = blocks * rules.block_tokens + tail_tokens
            whole.error = type(error)(str(error), **error.metadata | {"good_tokens": good})
