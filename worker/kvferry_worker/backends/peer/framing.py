"""Messages on a data port. One with any bit changed is refused, and never waited for."""

import struct
from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from xxhash import xxh3_64_intdigest

from kvferry.errors import ChecksumMismatch
from kvferry.validation.requests import reject_unknown_fields

M = TypeVar("M", bound=Message)

_MAGIC = b"KVF1"
_HEADER = struct.Struct("<4sHHQ")
_MAX_LENGTH = 0xFFFF


def encode_frame(message: Message) -> bytes:
    body = message.SerializeToString()
    return _HEADER.pack(_MAGIC, len(body), len(body) ^ _MAX_LENGTH, xxh3_64_intdigest(body)) + body


def read_frame(read: Callable[[int], bytes], kind: type[M]) -> M:
    """`read(n)` gives the next n bytes, or raises."""
    magic, length, flipped, checksum = _HEADER.unpack(read(_HEADER.size))
    if magic != _MAGIC or length ^ flipped != _MAX_LENGTH:
        raise ChecksumMismatch("a frame was damaged on the network, or is not kvferry's")
    if xxh3_64_intdigest(body := read(length)) != checksum:
        raise ChecksumMismatch("a frame was damaged on the network")
    try:
        message = kind.FromString(body)
    except DecodeError:
        raise ChecksumMismatch(f"a frame is not a {kind.__name__}") from None
    reject_unknown_fields(message)
    return message
