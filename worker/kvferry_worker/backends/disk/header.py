"""What both of a pool's files start with: whose blocks they hold, and what the bytes mean."""

import json
import struct
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Self

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from xxhash import xxh3_64_digest

from kvferry.errors import KvferryError, Unsupported
from kvferry.types.format import Format, mismatch

HEADER_BYTES = 8192
VERSION = 1
MAGIC = b"kvferry\n"
# With the checksum at the end, the part that no later version may change.
_START = struct.Struct("<8sI")
_CHECKSUM_BYTES = 8
_FormatField = Annotated[str, Field(pattern=f"^({'|'.join(f.name for f in fields(Format))})$")]


@with_config(ConfigDict(extra="forbid", strict=True))
@dataclass(frozen=True)
class Header:
    """A header's content. The constraints are checked only when one is read from a file."""

    group: str
    rank: int
    ranks: int
    block_bytes: Annotated[int, Field(gt=0)]  # It is zero while unknown, but is never written so.
    format: Format
    configured: list[_FormatField]  # those that came from settings, not from an engine
    memo: Annotated[str, Field(pattern="^([0-9a-f]{2})*$")] = ""  # the leader's, in hexadecimal

    def encode(self) -> bytes:
        text = json.dumps(asdict(self), ensure_ascii=False).encode()
        body = (_START.pack(MAGIC, VERSION) + text).ljust(HEADER_BYTES - _CHECKSUM_BYTES)
        return body + xxh3_64_digest(body)

    @classmethod
    def decode(cls, data: bytes) -> Self | None:
        """Read a header. Returns None if it is damaged, makes no sense, or is no header at all."""
        body, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
        if not body.startswith(MAGIC) or xxh3_64_digest(body) != checksum:
            return None
        if (version := _START.unpack_from(body)[1]) > VERSION:
            raise Unsupported(f"its disk format version is {version}, and this is {VERSION}")
        try:
            return TypeAdapter(cls).validate_json(body[_START.size :])
        except ValidationError as invalid:
            if any(error["type"] == "unexpected_keyword_argument" for error in invalid.errors()):
                raise Unsupported(
                    "its header has a field from a later version of kvferry"
                ) from None
            return None
        except KvferryError:  # from the format's own checks
            return None

    def check_serves(self, wanted: "Header") -> None:
        """Whether a worker with these settings may have the blocks.

        What an engine stated may be left out, since the next engine is checked against it. What
        the settings stated may not: leaving out --model-id must not open another model's files.
        """
        for name in ("group", "rank", "ranks"):
            if getattr(self, name) != getattr(wanted, name):
                raise mismatch(name, str(getattr(self, name)), str(getattr(wanted, name)))
        for name in [*wanted.configured, *self.configured]:
            if getattr(self.format, name) != getattr(wanted.format, name):
                raise mismatch(name, getattr(self.format, name), getattr(wanted.format, name))
        if wanted.block_bytes not in (0, self.block_bytes):
            raise mismatch("block_bytes", self.block_bytes, wanted.block_bytes)
