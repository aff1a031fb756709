"""Fast paths that read and write protobuf's wire encoding directly.

Protobuf's Python objects convert a repeated field one element at a time, which is too slow for
millions of block ids. The functions here rely on three facts of the encoding instead:

- A packed list of fixed32 values is a little-endian array, so numpy can read it in place.
- Fields are serialized in the order of their numbers.
- Encoded messages that are concatenated parse as one message with the fields of them all.

Elsewhere, hot code reads a repeated field as `field[:]`. That makes a list in one call, which is
several times faster than iterating over the field.
"""

import struct
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Protocol, TypeVar

import numpy as np
from google.protobuf.message import Message

from kvferry.v1 import types_pb2
from kvferry.v1.cache_pb2 import BlockTable
from kvferry.v1.transfer_pb2 import Call, TransferRequest
from kvferry.validation.ids import ID, Ids, Index

Item = TypeVar("Item")

# Up to this many ids, iterating over the field is faster than serializing the message.
_MAX_IDS_TO_ITERATE = 8
_BATCH_BYTES = 1 << 20
# Small batches keep every process of the pipeline busy at once, and its event loop responsive.
_BATCH_ITEMS = 256
_WIRE_TYPE_LENGTH_DELIMITED = 2
_IDS, _TRANSFER = types_pb2.Blocks.IDS_FIELD_NUMBER, Call.TRANSFER_FIELD_NUMBER
_SOURCE, _TARGET = TransferRequest.SOURCE_FIELD_NUMBER, TransferRequest.TARGET_FIELD_NUMBER
_pack_two_bytes = struct.Struct("BB").pack


class _NamedBlocks(Protocol):
    group: str
    pool: str
    ids: Ids


def write_blocks(message: types_pb2.Blocks, blocks: _NamedBlocks) -> None:
    """Fill an empty Blocks message from the caller's `kvferry.Blocks`."""
    message.MergeFromString(_encode_blocks(blocks))


def make_transfer_call(source: _NamedBlocks, target: _NamedBlocks) -> Call:
    """Return a Call message for a transfer, with only its source and its target filled in."""
    request = _encode_field(_SOURCE, _encode_blocks(source))
    request += _encode_field(_TARGET, _encode_blocks(target))
    return Call.FromString(_encode_field(_TRANSFER, request))


def read_ids(message: types_pb2.Blocks) -> Index:
    """Return the ids of a Blocks message as an array."""
    ids = message.ids
    count = len(ids)
    if count <= _MAX_IDS_TO_ITERATE:
        return np.array(ids[:], np.intp)
    # The ids are the last field, so they end the encoding once unknown fields are discarded.
    message.DiscardUnknownFields()
    encoded = message.SerializeToString()
    return np.frombuffer(encoded, ID, count, len(encoded) - ID.itemsize * count).astype(np.intp)


def make_table(positions: Ids, ids: Ids) -> BlockTable:
    """Return a BlockTable message in which `ids[i]` is at `positions[i]`."""
    return BlockTable.FromString(
        _encode_field(BlockTable.POSITIONS_FIELD_NUMBER, positions.tobytes())
        + _encode_field(BlockTable.IDS_FIELD_NUMBER, ids.tobytes())
    )


def read_table(table: BlockTable) -> tuple[Index, Index]:
    """Return a BlockTable's positions and ids as arrays.

    The caller must have checked that the two lists are equally long. Each of them then ends one
    half of the encoding.
    """
    table.DiscardUnknownFields()
    encoded = table.SerializeToString()
    count = len(table.ids)
    list_bytes = ID.itemsize * count
    positions = np.frombuffer(encoded, ID, count, len(encoded) // 2 - list_bytes)
    ids = np.frombuffer(encoded, ID, count, len(encoded) - list_bytes)
    return positions.astype(np.intp), ids.astype(np.intp)


def encode_item(item: Message) -> bytes:
    """Return the encoding of a stream message whose list holds only `item`.

    Every message on the long-lived streams has its list of items as field 1. Concatenating the
    results therefore gives one message with all the items.
    """
    return _encode_field(1, item.SerializeToString())


def take_batch(queue: deque[Item], encode: Callable[[Item], bytes]) -> bytes:
    """Remove items from the front of `queue`, and return them as one encoded stream message.

    A batch ends with the item that takes it past the limit on bytes or on items.
    """
    parts: list[bytes] = []
    size = 0
    for _ in range(min(len(queue), _BATCH_ITEMS)):
        parts.append(part := encode(queue.popleft()))
        size += len(part)
        if size >= _BATCH_BYTES:
            break
    return b"".join(parts)


def _encode_blocks(blocks: _NamedBlocks) -> bytes:
    return _encode_names(blocks.group, blocks.pool) + _encode_field(_IDS, blocks.ids.tobytes())


@lru_cache(1024)
def _encode_names(group: str, pool: str) -> bytes:
    return types_pb2.Blocks(group=group, pool=pool).SerializeToString()


def _encode_field(number: int, content: bytes) -> bytes:
    """Return a field numbered below 16: its tag, its length as a varint, and its content."""
    tag, length = number << 3 | _WIRE_TYPE_LENGTH_DELIMITED, len(content)
    if length <= 0x7F:
        return _pack_two_bytes(tag, length) + content
    header = [tag]
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + content
