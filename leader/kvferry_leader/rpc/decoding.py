"""Decodes requests, and refuses those that would take too long to decode.

Protobuf's parser cannot be interrupted, and its time follows the number of fields, not of bytes:
40 MiB of ids is one copy, but 40 MiB of empty layer groups is twenty million objects. So the fields
of a large message are counted in its encoding before the parser sees it.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from kvferry.errors import InvalidRequest
from kvferry.validation import limits

M = TypeVar("M", bound=Message)

# A field takes a byte at least, so a message of this size is within the limits.
_SMALL_MESSAGE_BYTES = min(limits.FIELDS_PER_REQUEST.maximum, limits.TEXT_FIELD_BYTES.maximum)
_VARINT, _LENGTH_DELIMITED = 0, 2  # These are protobuf's wire types.
_FIXED_WIDTHS = {1: 8, 5: 4}  # The other two wire types have values of this many bytes.
# Packed lists of these are decoded number by number. No request has a list of other varints.
_VARINT_TYPES = FieldDescriptor.TYPE_UINT32, FieldDescriptor.TYPE_UINT64


class _Field(NamedTuple):
    """One field of an encoded message, with the offsets at which its value starts and ends."""

    number: int
    wire_type: int
    start: int
    end: int


def decode(kind: type[M], data: bytes) -> M:
    """Parse `data`. Raises InvalidRequest if it is malformed, and LimitExceeded if too complex."""
    try:
        if len(data) > _SMALL_MESSAGE_BYTES:
            _count_fields(data, 0, len(data), kind.DESCRIPTOR, 0)
        return kind.FromString(data)
    except DecodeError:
        raise _malformed(kind) from None


def split_batch(kind: type[Message], data: bytes) -> Iterator[bytes]:
    """Split a message whose only field is a list. Each part is small, or else has only one item."""
    start = end = 0
    try:
        for field in _fields(data, 0, len(data)) if len(data) > _SMALL_MESSAGE_BYTES else ():
            if field.end - start > _SMALL_MESSAGE_BYTES and end > start:
                yield data[start:end]
                start = end
            end = field.end
    except DecodeError:
        raise _malformed(kind) from None
    yield data[start:]


def first_tag(batch: bytes) -> int:
    """Return the tag of the first call in a SessionRequest that was too complex to decode."""
    call = next(_fields(batch, 0, len(batch)))
    first = next(_fields(batch, call.start, call.end))
    is_tag = (first.number, first.wire_type) == (1, _VARINT)
    return _read_varint(batch, first.start)[0] & (1 << 64) - 1 if is_tag else 0


def _malformed(kind: type[Message]) -> InvalidRequest:
    return InvalidRequest(f"the message is not a {kind.DESCRIPTOR.name}")


def _count_fields(data: bytes, start: int, end: int, descriptor: Any, count: int) -> int:
    """Add the fields of one message, at any depth, to `count`. Raises once that is too many."""
    for field in _fields(data, start, end):
        count += 1
        known = descriptor.fields_by_number.get(field.number)
        if known and field.wire_type == _LENGTH_DELIMITED:
            if known.message_type:
                count = _count_fields(data, field.start, field.end, known.message_type, count)
            elif known.type in _VARINT_TYPES:
                count += field.end - field.start
            elif known.type == FieldDescriptor.TYPE_STRING:  # Errors and logs quote these.
                limits.TEXT_FIELD_BYTES.check(field.end - field.start)
        limits.FIELDS_PER_REQUEST.check(count)
    return count


def _fields(data: bytes, position: int, end: int) -> Iterator[_Field]:
    """Yield a message's fields. A list of ids counts as one, whether or not it is packed."""
    while position < end:
        key, start = _read_varint(data, position)
        wire_type = key & 7
        if wire_type == _VARINT:
            position = _read_varint(data, start)[1]
        elif wire_type == _LENGTH_DELIMITED:
            length, start = _read_varint(data, start)
            position = start + length
        elif wire_type in _FIXED_WIDTHS:
            position = start + _FIXED_WIDTHS[wire_type]
            if key < 0x80 and (more := _repeats_of(key).match(data, position, end)):
                position = more.end()
        else:
            raise DecodeError
        if position > end:
            raise DecodeError
        yield _Field(key >> 3, wire_type, start, position)


@cache
def _repeats_of(key: int) -> re.Pattern[bytes]:
    """Match further values of a fixed-width field, as an encoder that does not pack writes them."""
    return re.compile(rb"(?:\x%02x.{%d})++" % (key, _FIXED_WIDTHS[key & 7]), re.DOTALL)


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the number at `position`, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError
