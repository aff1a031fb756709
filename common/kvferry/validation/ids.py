"""Builds and inspects arrays of block ids, quickly for both a few ids and millions."""

import struct
from collections.abc import Iterable, Mapping, Set
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import BlockOutOfRange, InvalidRequest
from kvferry.validation import limits

# Block ids in the type that the protocol uses.
Ids = NDArray[np.uint32]
# Block ids in numpy's index type. Indexing an array with any other type is far slower.
Index = NDArray[np.intp]
# A block's stamp is that of the copy that last filled it.
Stamps = NDArray[np.uint64]
# These are the encodings of an id and a stamp in messages.
ID = np.dtype("<u4")
STAMP = np.dtype("<u8")
_Integer = TypeVar("_Integer", np.uint32, np.intp)

# For up to this many ids, plain Python is faster than the fixed cost of a numpy call.
_FEW = 32
_PACKERS = [struct.Struct(f"<{count}I").pack for count in range(_FEW + 1)]
_ONLY_INT = {int}  # A bool or a float would be packed too, but is no id.


def transfer_id(stamp: int) -> str:
    """Return the name of the transfer with this stamp, as shown in results and logs."""
    return stamp.to_bytes(8).hex()


def as_ids(values: Iterable[int]) -> Ids:
    """Return a read-only copy of `values`, which must be integers that fit in 32 unsigned bits."""
    if type(values) is list and len(values) <= _FEW and _ONLY_INT.issuperset(map(type, values)):
        try:
            return np.frombuffer(_PACKERS[len(values)](*values), ID)
        except struct.error:
            pass  # The general path below says which id is bad.
    if isinstance(values, range):
        limits.IDS_PER_TRANSFER.check(len(values))
        values = np.arange(values.start, values.stop, values.step)
    elif isinstance(values, str | bytes | Set | Mapping) or not isinstance(values, Iterable):
        raise InvalidRequest(f"block ids must be a sequence of integers, not {values!r:.40}")
    try:
        wide = np.asarray(values if hasattr(values, "__getitem__") else list(values))
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"block ids must be a flat sequence of integers: {error}") from None
    if wide.ndim != 1 or (wide.size and wide.dtype.kind not in "iu"):
        raise InvalidRequest(
            f"block ids must be a flat sequence of integers, not {wide.dtype} of shape {wide.shape}"
        )
    ids = wide.astype(ID)
    wrapped = ids != wide
    if np.count_nonzero(wrapped):
        raise BlockOutOfRange(f"no pool has a block {wide[wrapped][0]}", id=wide[wrapped][0])
    ids.flags.writeable = False
    return ids


def highest(ids: Ids | Index) -> int:
    """Return the largest id. There must be at least one."""
    return max(ids.tolist()) if len(ids) <= _FEW else int(ids.max())


def distinct(ids: NDArray[_Integer]) -> NDArray[_Integer]:
    """Return each id once, in ascending order. This is many times faster than `np.unique`."""
    ordered = np.sort(ids)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def first_indices(values: NDArray[Any]) -> Index:
    """Return the index at which each distinct value first occurs, in ascending order."""
    return np.sort(np.unique(values, return_index=True)[1])


def find_repeat(ids: Ids | Index) -> int | None:
    """Return an id that occurs more than once, or None if all are distinct."""
    count = len(ids)
    if count < 2 or (count <= _FEW and len(set(ids.tolist())) == count):
        return None
    ordered = np.sort(ids)
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    return int(repeats[0]) if len(repeats) else None


def find_common(left: Ids | Index, right: Ids | Index) -> int | None:
    """Return an id that occurs in both arrays, or None if they are disjoint."""
    if len(left) <= _FEW and set(left.tolist()).isdisjoint(right.tolist()):
        return None
    left_sorted, right_sorted = np.sort(left), np.sort(right)
    nearest = right_sorted.take(right_sorted.searchsorted(left_sorted), mode="clip")
    common = left_sorted[nearest == left_sorted]
    return int(common[0]) if len(common) else None
