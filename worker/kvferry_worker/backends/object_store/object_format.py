"""The names and the bytes of the objects. This is a released format; see docs/object-store.md.

One upload is a *batch*, and each rank writes its part of the batch as one object:

    block 0, its checksum, block 1, its checksum, ..., each block's metadata, the trailer

Every checksum is seeded with the object's path and the position of what it covers. So bytes that
are intact but in the wrong place, such as a copy of another object, count as damaged too.
"""

import re
import secrets
import struct
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from kvferry.errors import ChecksumMismatch
from kvferry.memory.layout import Layout, Segment
from kvferry.types.block_metadata import BLOCK_METADATA
from kvferry.v1.worker_pb2 import Batch
from kvferry.validation import limits

_VERSION = 1
ROOT = f"v{_VERSION}"  # All namespaces are in this folder.

_MAGIC = b"kvferry\0"
_CHECKSUM_BYTES = 8
# The magic, the version, the number of blocks, the size of a block, and the model id's digest.
_TRAILER = struct.Struct("<8sIIQQ")
_TRAILER_BYTES = _TRAILER.size + _CHECKSUM_BYTES
# This many bytes at the end of an object always include all of its block metadata.
MAX_END_BYTES = limits.BLOCKS_PER_BATCH * BLOCK_METADATA.itemsize + _TRAILER_BYTES
_PATH = re.compile(rf"{ROOT}/([0-9a-f]{{32}})/([0-9]{{13}}-[0-9a-f]{{16}})\.(0|[1-9][0-9]*)")


class ObjectName(NamedTuple):
    """Names one rank's object of a batch."""

    namespace: str
    batch: str
    rank: int

    @classmethod
    def parse(cls, path: str) -> "ObjectName | None":
        """Return the name that a path stands for, or None if the object is not one of ours."""
        match = _PATH.fullmatch(path)
        return cls(match[1], match[2], int(match[3])) if match else None

    @property
    def path(self) -> str:
        """The object's path below the store's prefix."""
        return f"{ROOT}/{self.namespace}/{self.batch}.{self.rank}"


def new_batch_name() -> str:
    """Return a name for a batch that is written now, and that no leader has named."""
    return f"{time.time_ns() // 1_000_000:013d}-{secrets.token_hex(8)}"


@dataclass(frozen=True)
class ObjectFormat:
    """Lays out, writes and checks the bytes of one object, whose blocks have `block_bytes` each."""

    name: ObjectName
    block_bytes: int

    @classmethod
    def from_trailer(cls, name: ObjectName, end: memoryview) -> "ObjectFormat":
        """Return the format that an object's last bytes state. `read_batch` then checks it."""
        trailer = bytes(end[-_TRAILER_BYTES:]).rjust(_TRAILER_BYTES, b"\0")
        _, _, _, block_bytes, _ = _TRAILER.unpack_from(trailer)
        return cls(name, block_bytes)

    @property
    def stride(self) -> int:
        """The distance from one block to the next."""
        return self.block_bytes + _CHECKSUM_BYTES

    def size(self, count: int) -> int:
        """Return the size of the object if it has this many blocks."""
        return count * (self.stride + BLOCK_METADATA.itemsize) + _TRAILER_BYTES

    def layout(self, count: int) -> Layout:
        """Return the layout of this many consecutive blocks of the object."""
        return Layout(count, (Segment(0, 0, self.stride, self.block_bytes),))

    def finish(self, data: memoryview, batch: Batch) -> None:
        """Complete an object in which only the blocks have been written."""
        count = len(batch.notes) // BLOCK_METADATA.itemsize
        for index in range(count):
            self._write_checksum(data[index * self.stride :][: self.stride], index)
        trailer = _TRAILER.pack(_MAGIC, _VERSION, count, self.block_bytes, batch.model_digest)
        end = data[count * self.stride :]
        end[:-_CHECKSUM_BYTES] = batch.notes + trailer
        self._write_checksum(end, count)

    def check_blocks(self, data: memoryview, first: int, indices: Iterable[int]) -> None:
        """Raise ChecksumMismatch unless these blocks are intact. `data` starts at block `first`."""
        for index in indices:
            block = data[(index - first) * self.stride :][: self.stride]
            if len(block) < self.stride or not self._is_intact(block, index):
                raise self._damaged(f"block {index} is cut short, or does not match its checksum")

    def metadata_offset(self, size: int) -> int:
        """Return where the block metadata starts in an object of this size."""
        count, rest = divmod(size - _TRAILER_BYTES, self.stride + BLOCK_METADATA.itemsize)
        if count < 1 or rest:
            raise self._damaged(f"its {size:,} bytes are not a whole number of blocks")
        return count * self.stride

    def read_batch(self, end: memoryview) -> Batch:
        """Return the batch that the object describes, given its bytes from `metadata_offset` on."""
        count, rest = divmod(len(end) - _TRAILER_BYTES, BLOCK_METADATA.itemsize)
        if count < 1 or rest or not self._is_intact(end, count):
            raise self._damaged("its block metadata does not match its checksum")
        *fields, model_digest = _TRAILER.unpack(end[-_TRAILER_BYTES:-_CHECKSUM_BYTES])
        if fields != [_MAGIC, _VERSION, count, self.block_bytes]:
            raise self._damaged("its trailer is of another format")
        notes = bytes(end[:-_TRAILER_BYTES])
        return Batch(name=self.name.batch, model_digest=model_digest, notes=notes)

    def _write_checksum(self, part: memoryview, position: int) -> None:
        part[-_CHECKSUM_BYTES:] = self._checksum(part, position)

    def _is_intact(self, part: memoryview, position: int) -> bool:
        return part[-_CHECKSUM_BYTES:] == self._checksum(part, position)

    def _checksum(self, part: memoryview, position: int) -> bytes:
        """Return the checksum that belongs in the last bytes of `part`."""
        seed = xxh3_64_intdigest(self.name.path.encode(), position)
        return xxh3_64_digest(part[:-_CHECKSUM_BYTES], seed)

    def _damaged(self, why: str) -> ChecksumMismatch:
        return ChecksumMismatch(f"object {self.name.path} is damaged: {why}", batch=self.name.batch)
