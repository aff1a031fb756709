"""The header of both disk files, which says whose blocks they hold and in which format.

A header is the magic bytes, the version, the fields as JSON padded with spaces, and a checksum.
"""

import json
import struct
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Self

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from xxhash import xxh3_64_digest

from kvferry.errors import KvferryError, Unsupported
from kvferry.types.format import Format, mismatch
from kvferry.types.shards import check_replicas, stripe_of

HEADER_BYTES = 8192
# Version 2 adds `stripe_ranks`. A pool of whole blocks is still written as version 1.
VERSION = 2
MAGIC = b"kvferry\n"
# No later version may move the magic bytes, the version number or the checksum at the end.
_PREFIX = struct.Struct("<8sI")
_CHECKSUM_BYTES = 8
_FormatField = Annotated[str, Field(pattern=f"^({'|'.join(f.name for f in fields(Format))})$")]


@with_config(ConfigDict(extra="forbid", strict=True))
@dataclass(frozen=True)
class Header:
    """A header's fields, whose names are part of the disk format.

    The constraints are checked only when a header is read from a file.
    """

    group: str
    rank: int
    ranks: int
    block_bytes: Annotated[int, Field(gt=0)]  # Zero means unknown, and is never written.
    format: Format
    # The fields of `format` that came from the settings, rather than from an engine.
    configured: list[_FormatField]
    # The leader's group metadata, in hexadecimal.
    memo: Annotated[str, Field(pattern="^([0-9a-f]{2})*$")] = ""
    # If this is not empty, a slot holds only this rank's stripe of a block of `block_bytes`.
    stripe_ranks: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_replicas(self.stripe_ranks, self.rank, self.ranks)

    @property
    def stored_bytes(self) -> int:
        """The size of what a slot holds."""
        return len(stripe_of(self.block_bytes, self.stripe_ranks, self.rank))

    def encode(self) -> bytes:
        """Return the header as exactly HEADER_BYTES bytes."""
        values, version = asdict(self), VERSION
        if not self.stripe_ranks:
            del values["stripe_ranks"]
            version = 1
        text = json.dumps(values, ensure_ascii=False).encode()
        body = (_PREFIX.pack(MAGIC, version) + text).ljust(HEADER_BYTES - _CHECKSUM_BYTES)
        return body + xxh3_64_digest(body)

    @classmethod
    def decode(cls, data: bytes) -> Self | None:
        """Parse a header. Return None if it is damaged, is invalid or is no header at all.

        Raise Unsupported if a later version of kvferry wrote it.
        """
        body, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
        if not body.startswith(MAGIC) or xxh3_64_digest(body) != checksum:
            return None
        _, version = _PREFIX.unpack_from(body)
        if version > VERSION:
            raise Unsupported(
                f"its disk format version is {version}, and this kvferry reads up to {VERSION}"
            )
        try:
            return TypeAdapter(cls).validate_json(body[_PREFIX.size :])
        except ValidationError as invalid:
            if any(error["type"] == "unexpected_keyword_argument" for error in invalid.errors()):
                raise Unsupported(
                    "its header has a field from a later version of kvferry"
                ) from None
            return None
        except KvferryError:  # The format or the stripe is not valid.
            return None

    def check_compatible(self, wanted: "Header") -> None:
        """Raise FormatMismatch unless a worker whose settings give `wanted` may use the blocks.

        The settings may omit a field that an engine stated, because the next engine is checked
        against it. They may not omit a field that earlier settings stated: leaving out --model-id
        must not open another model's files.
        """
        for name in ("group", "rank", "ranks"):
            if getattr(self, name) != getattr(wanted, name):
                raise mismatch(name, str(getattr(self, name)), str(getattr(wanted, name)))
        for name in [*wanted.configured, *self.configured]:
            if getattr(self.format, name) != getattr(wanted.format, name):
                raise mismatch(name, getattr(self.format, name), getattr(wanted.format, name))
        if wanted.block_bytes not in (0, self.block_bytes):
            raise mismatch("block_bytes", self.block_bytes, wanted.block_bytes)
