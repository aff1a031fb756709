"""The places where protobuf's encoding is handled directly, because its objects are slow.

They rest on one rule of that encoding: messages, when joined, read as one with all their fields.
"""

from collections import deque
from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np
from google.protobuf.message import Message

from kvferry.v1.cache_pb2 import BlockTable
from kvferry.v1.types_pb2 import Blocks
from kvferry.validation.ids import ID, Ids, Index

Item = TypeVar("Item")

_FEW_IDS = 8
_BATCH_BYTES = 1 << 20
# Small batches keep every process of the pipeline busy at once, and its event loop responsive.
_BATCH_ITEMS = 256


class _NamedBlocks(Protocol):
    group: str
    pool: str
    ids: Ids


def write_blocks(message: Blocks, blocks: _NamedBlocks) -> None:
    """Fill a Blocks message from the caller's `kvferry.Blocks`."""
    message.group, message.pool = blocks.group, blocks.pool
    write_ids(message, blocks.ids)


def read_ids(blocks: Blocks) -> Index:
    """A message's ids as one array. They are its last field, so they end its encoding."""
    if (count := len(ids := blocks.ids)) <= _FEW_IDS:
        return np.fromiter(ids, np.intp, count)
    blocks.DiscardUnknownFields()
    encoded = blocks.SerializeToString()
    return np.frombuffer(encoded, ID, count, len(encoded) - ID.itemsize * count).astype(np.intp)


def write_ids(blocks: Blocks, ids: Ids) -> None:
    blocks.MergeFromString(_field(Blocks.IDS_FIELD_NUMBER, ids.tobytes()))


def read_table(table: BlockTable) -> tuple[Index, Index]:
    """Its positions and its ids. They must be as many, so each ends one half of its encoding."""
    table.DiscardUnknownFields()
    encoded, count = table.SerializeToString(), len(table.ids)
    starts = (end - ID.itemsize * count for end in (len(encoded) // 2, len(encoded)))
    positions, ids = (np.frombuffer(encoded, ID, count, start).astype(np.intp) for start in starts)
    return positions, ids


def make_table(positions: Ids, ids: Ids) -> BlockTable:
    return BlockTable.FromString(
        _field(BlockTable.POSITIONS_FIELD_NUMBER, positions.tobytes())
        + _field(BlockTable.IDS_FIELD_NUMBER, ids.tobytes())
    )


def encode_item(item: Message) -> bytes:
    """A stream's message that holds just `item`. Each of ours has its list as field 1."""
    return _field(1, item.SerializeToString())


def take_batch(queue: deque[Item], encode: Callable[[Item], bytes]) -> bytes:
    """One message of the items at the front. It passes a mebibyte by less than one of them."""
    parts: list[bytes] = []
    size = 0
    while queue and size < _BATCH_BYTES and len(parts) < _BATCH_ITEMS:
        parts.append(encode(queue.popleft()))
        size += len(parts[-1])
    return b"".join(parts)


def _field(number: int, content: bytes) -> bytes:
    head, length = [number << 3 | 2], len(content)
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + content
