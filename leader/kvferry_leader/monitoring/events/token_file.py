"""The format of a file of tokens: a series of frames, each with one page.

A frame is the length and the CRC-32 of its body, in 4 little-endian bytes each, and then the body,
which is msgpack. A leader may be killed in mid-write, so a reader stops at the first frame that is
incomplete, damaged or of another version. The format is private: a file that cannot be read costs
no more than one that is lost.
"""

import struct
import zlib

import msgspec

from kvferry_leader.core.cache.events.requests import decode_page
from kvferry_leader.core.cache.events.values import Namespace, TokenPage

MAX_FRAME_BYTES = 1 << 20  # A page's tokens and longest names take less than half of this.
_HEADER = struct.Struct("<II")


class _Body(msgspec.Struct, array_like=True, tag="tokens.1"):
    namespaces: list[Namespace]  # Each is here once.
    namespace_indices: list[int]
    keys: bytes
    parents: bytes
    tokens: bytes


def encode_frame(page: TokenPage) -> bytes:
    """Return a page's frame, or no bytes if the page is empty."""
    if not page.namespaces:
        return b""
    numbered: dict[Namespace, int] = {}
    indices = [numbered.setdefault(namespace, len(numbered)) for namespace in page.namespaces]
    arrays = page.keys.tobytes(), page.parents.tobytes(), page.tokens.tobytes()
    body = msgspec.msgpack.encode(_Body(list(numbered), indices, *arrays))
    return _HEADER.pack(len(body), zlib.crc32(body)) + body


def decode_frame(data: memoryview) -> tuple[TokenPage, int] | None:
    """Return the first page in `data` and its frame's length, or None if there is no good one."""
    if len(data) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack_from(data)
    encoded = data[_HEADER.size :][:length]
    if zlib.crc32(encoded) != checksum:
        return None
    try:
        body = msgspec.msgpack.decode(encoded, type=_Body)
        namespaces = [body.namespaces[index] for index in body.namespace_indices]
        return decode_page(namespaces, body.keys, body.parents, body.tokens), _HEADER.size + length
    except (msgspec.DecodeError, IndexError, ValueError):
        return None
