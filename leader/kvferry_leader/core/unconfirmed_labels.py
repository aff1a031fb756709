"""Remembers the disk blocks that some ranks hold and others lack, in case those come back.

A rank that starts on an unmounted disk has no labels, so no block of its group is valid. If the
other ranks were told to forget theirs, mounting the disk would bring nothing back. So a label that
no rank contradicts is left where it is, and its block is valid again once every rank reports it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvferry.validation.ids import STAMP, Index, Stamps

Mask = NDArray[np.bool_]  # with an entry for each block


class Comparison(NamedTuple):
    """What a rank's labels have changed."""

    adopted: Mask  # The leader had not heard of these labels.
    disputed: Index  # These contradict the leader or another rank, so all ranks must forget them.


class UnconfirmedLabels:
    """The stamps of one disk pool's blocks that are not valid only because some rank lacks them.

    A block has a stamp either here or in its pool, never in both.
    """

    def __init__(self) -> None:
        self.stamps: Stamps = np.zeros(0, STAMP)
        # A block that this leader has written or emptied takes no label that is new to the leader.
        self._decided: Mask = np.zeros(0, bool)
        self._ranks: set[int] = set()  # that have reported
        self._lacking: dict[int, Mask] = {}  # by rank, for those that lack any

    @property
    def lacking_ranks(self) -> list[int]:
        return sorted(self._lacking)

    def grow(self, blocks: int) -> None:
        more = 0, blocks - len(self.stamps)
        self.stamps, self._decided = np.pad(self.stamps, more), np.pad(self._decided, more)
        self._lacking = {rank: np.pad(mask, more) for rank, mask in self._lacking.items()}

    def discard(self, ids: Index) -> None:
        """Give up these blocks' earlier content for good."""
        self.stamps[ids], self._decided[ids] = 0, True

    def compare(self, rank: int, labels: Stamps, valid: Stamps) -> Comparison:
        """Take in one rank's labels, and update `valid`, the stamps that all ranks agree on."""
        self._ranks.add(rank)
        if not self._lacking and np.array_equal(labels, valid):
            return Comparison(np.zeros(0, bool), np.zeros(0, np.intp))
        expected, labelled = valid | self.stamps, labels != 0
        adopted = (expected == 0) & labelled & ~self._decided
        np.copyto(expected, labels, where=adopted)
        disputed = np.flatnonzero(labelled & (labels != expected))
        expected[disputed], self._decided[disputed] = 0, True

        still_unconfirmed = (self.stamps != 0) & (expected != 0)
        lacking = {other: mask & still_unconfirmed for other, mask in self._lacking.items()}
        if adopted.any():
            lacking = {other: adopted | lacking.get(other, False) for other in self._ranks}
        lacking[rank] = ~labelled & (expected != 0)
        self._lacking = {other: mask for other, mask in lacking.items() if mask.any()}

        unconfirmed = np.zeros(len(valid), bool)
        for mask in self._lacking.values():
            unconfirmed |= mask
        np.multiply(expected, unconfirmed, out=self.stamps)
        np.multiply(expected, ~unconfirmed, out=valid)
        return Comparison(adopted, disputed)
