"""Where the blocks of one size lie in a disk pool's files."""

from typing import NamedTuple

import numpy as np

from kvferry.types.block_metadata import BLOCK_METADATA
from kvferry.validation.ids import STAMP
from kvferry_worker.backends.disk.file import ALIGNMENT
from kvferry_worker.backends.disk.header import HEADER_BYTES

RECORD = np.dtype([("stamp", STAMP), ("checksum", "<u8"), ("metadata", BLOCK_METADATA)])


class Geometry(NamedTuple):
    """Converts numbers of blocks to sizes in bytes, which leave out the files' headers."""

    block_bytes: int

    @property
    def slot_bytes(self) -> int:
        return -(-self.block_bytes // ALIGNMENT) * ALIGNMENT

    @property
    def bytes_per_block(self) -> int:
        """What a block takes in both files together."""
        return self.slot_bytes + RECORD.itemsize

    def data_bytes(self, blocks: int) -> int:
        """Return where the first `blocks` slots end."""
        # Slots that start at multiples of their size straddle fewer of a disk's internal units.
        return -HEADER_BYTES % self.slot_bytes + blocks * self.slot_bytes

    def index_bytes(self, blocks: int) -> int:
        """Return where the first `blocks` records end."""
        return blocks * RECORD.itemsize
