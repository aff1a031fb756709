"""Storage for block metadata: the 48 bytes that a block's label holds beside its stamp.

The leader's prefix cache writes its keys there, and rebuilds its index from them after a restart.
Workers treat the bytes as opaque, except for the tenant tag; see tenants.py. The protocol calls
block metadata a "note".
"""

import numpy as np
from numpy.typing import NDArray

from kvferry.validation.ids import Ids, Index

BLOCK_METADATA = np.dtype("V48")


class BlockMetadataArray:
    """The metadata of every block of one pool.

    While all entries are blank (all zeros) the array is never written, so it takes no physical
    memory.
    """

    def __init__(self, count: int) -> None:
        self.rows = np.zeros(count, BLOCK_METADATA)
        self._blank = True

    def put(self, blocks: Ids | Index | slice, metadata: bytes) -> None:
        """Set the entries of `blocks`. Empty `metadata` makes them all blank."""
        if not self._blank or metadata.strip(b"\0"):
            self.rows[blocks] = np.frombuffer(
                metadata or bytes(BLOCK_METADATA.itemsize), BLOCK_METADATA
            )
            self._blank = False

    def copy_from(self, other: "BlockMetadataArray", where: NDArray[np.bool_]) -> None:
        """Copy the entries selected by `where` from `other`, which may have fewer blocks."""
        count = len(other.rows)
        np.copyto(self.rows[:count], other.rows, where=where[:count])
        self._blank &= other._blank

    def encode(self, blocks: slice) -> bytes:
        """Return the entries of `blocks` joined, or no bytes if the whole array is blank."""
        return b"" if self._blank else self.rows[blocks].tobytes()

    def grow(self, count: int) -> None:
        """Add blank entries until there are at least `count`."""
        if count > len(self.rows):
            before, self.rows = self.rows, np.zeros(count, BLOCK_METADATA)
            if not self._blank:
                self.rows[: len(before)] = before
