"""Remembers the disk blocks that some ranks hold and others lack, in case those come back.

A rank that starts on an unmounted disk has no labels, so no block of its group is valid. If the
other ranks were told to clear theirs, mounting the disk would bring nothing back. So a label that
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
    conflicting: Index  # These contradict the leader or another rank, so all must clear them.


class UnconfirmedLabels:
    """The stamps of one disk pool's blocks that are not valid only because some rank lacks them.

    A block has a stamp either here or in its pool, never in both.
    """

    def __init__(self) -> None:
        self.stamps: Stamps = np.zeros(0, STAMP)
        # This marks the blocks that this leader has written or emptied, whose old labels are void.
        self._overwritten: Mask = np.zeros(0, bool)
        self._ranks: set[int] = set()  # These ranks have reported their labels.
        # For each rank that lacks some labels, this marks the blocks whose labels it lacks.
        self._lacking: dict[int, Mask] = {}

    @property
    def lacking_ranks(self) -> list[int]:
        return sorted(self._lacking)

    def grow(self, blocks: int) -> None:
        more = 0, blocks - len(self.stamps)
        self.stamps, self._overwritten = np.pad(self.stamps, more), np.pad(self._overwritten, more)
        self._lacking = {rank: np.pad(mask, more) for rank, mask in self._lacking.items()}

    def discard(self, ids: Index) -> None:
        """Make sure that these blocks' earlier content never becomes valid again."""
        self.stamps[ids], self._overwritten[ids] = 0, True

    def compare(self, rank: int, labels: Stamps, valid: Stamps) -> Comparison:
        """Compare one rank's labels, and update `valid`, the stamps that all ranks agree on."""
        self._ranks.add(rank)
        if not self._lacking and np.array_equal(labels, valid):
            return Comparison(np.zeros(0, bool), np.zeros(0, np.intp))

        # First decide which stamp each block should have.
        expected, labelled = valid | self.stamps, labels != 0
        adopted = (expected == 0) & labelled & ~self._overwritten
        np.copyto(expected, labels, where=adopted)
        conflicting = np.flatnonzero(labelled & (labels != expected))
        expected[conflicting], self._overwritten[conflicting] = 0, True

        # Then work out which ranks lack it.
        still_unconfirmed = (self.stamps != 0) & (expected != 0)
        lacking = {other: mask & still_unconfirmed for other, mask in self._lacking.items()}
        if adopted.any():
            lacking = {other: adopted | lacking.get(other, False) for other in self._ranks}
        lacking[rank] = ~labelled & (expected != 0)
        self._lacking = {other: mask for other, mask in lacking.items() if mask.any()}

        # A block is valid if no rank lacks its stamp, and otherwise unconfirmed.
        unconfirmed = np.zeros(len(valid), bool)
        for mask in self._lacking.values():
            unconfirmed |= mask
        np.multiply(expected, unconfirmed, out=self.stamps)
        np.multiply(expected, ~unconfirmed, out=valid)
        return Comparison(adopted, conflicting)
