"""Remembers the disk blocks that some ranks hold and others lack, in case those come back.

A rank that starts on an unmounted disk has no labels, so no block of its group is valid. If the
other ranks were told to forget theirs, mounting the disk would bring nothing back. So a label that
no rank contradicts is left where it is, and its block is valid again once every rank reports it.
"""

from typing import NamedTuple

import numpy as np

from kvferry.ids import STAMP, Index, Stamps


class Comparison(NamedTuple):
    """What a rank's labels have changed, as block ids."""

    adopted: Index  # The leader had not heard of these labels.
    disputed: Index  # These contradict the leader or another rank, so all ranks must forget them.


class PartialLabels:
    """The stamps of one disk pool's blocks that are not valid only because some rank lacks them.

    A block has a stamp either here or in its pool, never in both.
    """

    def __init__(self) -> None:
        self.stamps: Stamps = np.zeros(0, STAMP)
        # A block that this leader has written or emptied takes no label that is new to the leader.
        self._decided = np.zeros(0, bool)
        self._lacking: dict[int, Index] = {}  # by each rank that has reported

    def grow(self, blocks: int) -> None:
        more = 0, blocks - len(self.stamps)
        self.stamps, self._decided = np.pad(self.stamps, more), np.pad(self._decided, more)

    def discard(self, ids: Index) -> None:
        """Give up these blocks' earlier content for good."""
        self.stamps[ids], self._decided[ids] = 0, True

    def compare(self, rank: int, labels: Stamps, valid: Stamps) -> Comparison:
        """Take in one rank's labels, and update `valid`, the stamps that all ranks agree on."""
        expected = valid | self.stamps
        adopted = np.flatnonzero((expected == 0) & (labels != 0) & ~self._decided)
        expected[adopted] = labels[adopted]
        disputed = np.flatnonzero((labels != 0) & (labels != expected))
        expected[disputed], self._decided[disputed] = 0, True

        for other, ids in self._lacking.items():
            self._lacking[other] = np.concatenate([ids[self.stamps[ids] != 0], adopted])
        self._lacking[rank] = np.flatnonzero((labels == 0) & (expected != 0))
        self.stamps = np.zeros(len(valid), STAMP)
        valid[:] = expected
        for ids in self._lacking.values():
            self.stamps[ids], valid[ids] = expected[ids], 0
        return Comparison(adopted, disputed)
