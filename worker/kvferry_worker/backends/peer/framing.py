"""Frames the messages on a data port, so that a change to any bit is detected.

The header repeats the length with its bits inverted. So a damaged length is refused at once, and
does not leave the reader waiting for bytes that will never come.
"""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from xxhash import xxh3_64_intdigest

from kvferry.errors import ChecksumMismatch
from kvferry.v1.peer_pb2 import Reply
from kvferry.validation.requests import reject_unknown_fields

MessageT = TypeVar("MessageT", bound=Message)

_MAGIC = b"KVF1"
_HEADER = struct.Struct("<4sHHQ")  # The magic, the length, the inverted length and the checksum.
_MAX_LENGTH = 0xFFFF


def encode_frame(message: Message) -> bytes:
    """Return the message's bytes, preceded by a header."""
    return _with_header(message.SerializeToString())


@lru_cache(64)
def encode_chunk_frame(length: int) -> bytes:
    """Return the frame that goes before a chunk's bytes on the socket.

    The frame shifts the chunk within the kernel's buffers. If that shift is under 32 bytes, AMD's
    Zen 3 copies the chunk seven times more slowly. So the frame is made longer, by repeating its
    message, which protobuf reads as the same message.
    """
    return _with_header(Reply(length=length).SerializeToString() * 32)


def read_frame(read: Callable[[int], bytes], message_class: type[MessageT]) -> MessageT:
    """Read one message, or raise ChecksumMismatch. `read(n)` must return exactly n bytes."""
    magic, length, inverted_length, checksum = _HEADER.unpack(read(_HEADER.size))
    if magic != _MAGIC or length ^ inverted_length != _MAX_LENGTH:
        raise ChecksumMismatch("a frame was damaged on the network, or is not kvferry's")
    body = read(length)
    if xxh3_64_intdigest(body) != checksum:
        raise ChecksumMismatch("a frame was damaged on the network")
    try:
        message = message_class.FromString(body)
    except DecodeError:
        raise ChecksumMismatch(f"a frame is not a {message_class.__name__}") from None
    reject_unknown_fields(message)
    return message


def _with_header(body: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, len(body), len(body) ^ _MAX_LENGTH, xxh3_64_intdigest(body)) + body
