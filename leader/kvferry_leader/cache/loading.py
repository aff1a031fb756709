"""A load as transfers: from each group that has a share of the hit, one from host memory and
several from disk, so that one can fail alone."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from kvferry.errors import BlockEmpty, InvalidRequest, clone_error
from kvferry.v1.cache_pb2 import CacheResult
from kvferry.validation.ids import Index
from kvferry_leader.cache.reading import Cells
from kvferry_leader.cache.sharing import Holder, Share
from kvferry_leader.core.admission import Terms, answered, join_sides
from kvferry_leader.core.cache.index.tree import Hit
from kvferry_leader.core.pools import Pool
from kvferry_leader.core.transfer import DONE, Side, Transfer

_PARTS_FROM_DISK = 16


class Loading:
    """Making one changes nothing. The first share is the group's own."""

    def __init__(self, shares: list[Share], hit: Hit, cells: Cells, first: int) -> None:
        copies = [grid[cells.positions, cells.groups].astype(np.intp) for _, grid in shares]
        leased = np.bitwise_or.reduce([slots[:, 0] | slots[:, -1] for slots in copies])
        if len(unleased := np.flatnonzero(leased == 0)):
            position, group = cells.positions[unleased[0]], cells.groups[unleased[0]]
            raise InvalidRequest(
                f"layer group {group} needs no block at position {position}, and the lease has"
                " none: give a placeholder there"
            )
        self._holders = [share.holder for share in shares]
        self._own, self._cells = self._holders[0], cells
        self._length, self._first = (hit.blocks, hit.tail_tokens), first
        self.sources = list(map(self._best_copies, self._holders, copies))  # zero where it has none
        self.most_transfers = (_PARTS_FROM_DISK + 1) * (2 * len(shares) - 1) + 1

    def transfer(self, pool: Pool, terms: Terms) -> Transfer:
        parts = [
            part
            for holder, sources in zip(self._holders, self.sources, strict=True)
            for part in self._parts_from(holder, sources, pool, terms)
        ]
        if len(lost := np.flatnonzero(np.bitwise_or.reduce(self.sources) == 0)):
            # It never runs. Failing in its turn empties its targets, as any failure does.
            part = Transfer(self._own.group, None, Side(pool, self._cells.ids[lost]), *terms, "")
            position = self._cells.positions[lost[0]]
            part.error = BlockEmpty(f"the block at position {position} has been lost")
            parts.append((part, lost))
        whole = answered(terms, CacheResult())
        whole.parts = [part for part, _ in parts]
        whole.on_ended = partial(self._say_what_is_good, parts)
        return whole

    def _best_copies(self, holder: Holder, copies: Index) -> Index:
        if holder is not self._own and not holder.lends_to(self._own):
            return np.zeros(len(copies), np.intp)
        # One that has been replaced is no hit any more, but its bytes are still this reader's.
        for index, tier in enumerate(holder.tiers):
            slots = copies[:, index]
            slots[slots != 0] *= tier.pool.stamps[tier.ids(slots[slots != 0])] != 0
        return np.where(copies[:, 0], copies[:, 0], copies[:, -1])

    def _parts_from(
        self, holder: Holder, sources: Index, pool: Pool, terms: Terms
    ) -> Iterator[tuple[Transfer, Index]]:
        for tier in holder.tiers:
            cells = np.flatnonzero(tier.among(sources))
            count = min(len(cells), _PARTS_FROM_DISK if tier.pool.name == "disk" else 1)
            for piece in np.array_split(cells, count) if count else ():
                slots = sources[piece]
                ends = tier.side(slots), Side(pool, self._cells.ids[piece])
                part = join_sides(self._own.group, *ends, terms, holder.group)
                holder.tree.slots.pin(slots)
                part.reader.on_gone = partial(_unpin, holder, slots)
                yield part, piece

    def _say_what_is_good(
        self, parts: list[tuple[Transfer, Index]], whole: Transfer, now: float
    ) -> None:
        rules, (blocks, tail_tokens) = self._own.tree.rules, self._length
        arrived = np.zeros((blocks + 1, rules.groups), bool)
        arrived[: self._first] = True
        for part, piece in parts:
            arrived[self._cells.positions[piece], self._cells.groups[piece]] = part.state == DONE
        if not (arrived[-1].all() and rules.accepts(arrived[:-1], tail_tokens)[-1]):
            blocks, tail_tokens = rules.longest(arrived[:-1]), 0
        whole.answer = CacheResult(blocks=blocks, tail_tokens=tail_tokens)
        if error := whole.error:
            good = blocks * rules.block_tokens + tail_tokens
            whole.error = clone_error(error, good_tokens=good)


def _unpin(holder: Holder, slots: Index, now: float) -> None:
    holder.tree.slots.unpin(slots)
