"""What labels hold beside their stamps. A note's meaning is the leader's alone."""

import numpy as np
from numpy.typing import NDArray

from kvferry.validation.ids import Ids, Index

BLOCK_METADATA = np.dtype("V48")


class BlockMetadataArray:
    """A note for each block of a pool. They take no memory while all are blank."""

    def __init__(self, count: int) -> None:
        self.rows = np.zeros(count, BLOCK_METADATA)
        self._blank = True

    def put(self, blocks: Ids | Index | slice, notes: bytes) -> None:
        """No bytes stand for blank notes."""
        if not self._blank or notes.strip(b"\0"):
            self.rows[blocks] = np.frombuffer(
                notes or bytes(BLOCK_METADATA.itemsize), BLOCK_METADATA
            )
            self._blank = False

    def copy_from(self, other: "BlockMetadataArray", where: NDArray[np.bool_]) -> None:
        """Take the notes of the marked blocks from `other`, which may have fewer blocks."""
        count = len(other.rows)
        np.copyto(self.rows[:count], other.rows, where=where[:count])
        self._blank &= other._blank

    def encode(self, blocks: slice) -> bytes:
        return b"" if self._blank else self.rows[blocks].tobytes()

    def grow(self, count: int) -> None:
        if count > len(self.rows):
            before, self.rows = self.rows, np.zeros(count, BLOCK_METADATA)
            if not self._blank:
                self.rows[: len(before)] = before
