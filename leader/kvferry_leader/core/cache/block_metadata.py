"""The cache's record of each block: the 48 bytes of metadata that workers keep in its label.

The leader stores nothing itself, so it rebuilds the cache's index from these records after a
restart. Workers treat them as opaque bytes, except that they read the tenant tag to erase objects.
The records are written to disk, so their layout and field names are a released format, which
docs/disk.md describes. The protocol calls them "notes".
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvferry.types.block_metadata import BLOCK_METADATA
from kvferry.types.tenants import TAG_OFFSET
from kvferry.validation import limits
from kvferry.validation.ids import Index
from kvferry_leader.core.cache.eviction.slots import Slots
from kvferry_leader.core.cache.index.hit_rules import HitRules

Metadata = NDArray[np.void]  # An array of records whose dtype is `FIELDS`.

FIELDS = np.dtype(
    [
        ("key", "<u8", 2),
        # A partial block has its parent's key here. A full block needs no parent, and has the
        # fields of `_ORIGIN` instead.
        ("parent", "<u8", 2),
        # A record counts only if this equals the cache config's generation, which a reset changes.
        ("generation", "<u4"),
        # The retention priority expires this long after the last use. 0 means that it never does.
        ("duration_s", "<f4"),
        ("position", "<u2"),  # The block's position in its prompt, capped at 65,535.
        ("tail_tokens", "<u2"),  # The length of a partial block. A full block has 0.
        ("group", "u1"),  # The layer group, not a group of workers.
        ("retention", "u1"),  # The retention priority.
        ("checksum", "<u2"),  # Version 0.1 wrote 0 here, which means "no checksum".
    ]
)
assert FIELDS.itemsize == BLOCK_METADATA.itemsize

# These say when a full block was stored, and for whom. Only the low half of the epoch is kept.
_ORIGIN = np.dtype(
    {
        "names": ["epoch", "tenant", "stamp"],
        "formats": ["<u4", "<u4", "<u8"],
        "offsets": [16, TAG_OFFSET, 24],
        "itemsize": FIELDS.itemsize,
    }
)
_EPOCH_MASK = 0xFFFFFFFF

_WORDS_PER_RECORD = FIELDS.itemsize // 2
_CHECKSUM_WEIGHTS = np.arange(1, _WORDS_PER_RECORD, dtype=np.int64)
_CHECKSUM_MODULUS = 65_521  # This is the largest prime that fits in 16 bits.


def set_origin(metadata: Metadata, epoch: int, stamp: int, tenants: ArrayLike) -> None:
    """Record the time of these full blocks' store, and their tenant tags.

    A group whose cache has been reset uses both to refuse remote hits on older blocks.
    """
    origin = metadata.view(_ORIGIN)
    origin["epoch"], origin["tenant"], origin["stamp"] = epoch & _EPOCH_MASK, tenants, stamp


def stored_since(metadata: Metadata, first_stamps: Mapping[int, int]) -> NDArray[np.bool_]:
    """Return whether each full block was stored in one of these epochs, from its first stamp on."""
    origin = metadata.view(_ORIGIN)
    epochs, stamps = origin["epoch"], origin["stamp"]
    is_later = np.zeros(len(metadata), bool)
    for epoch, first_stamp in first_stamps.items():
        is_later |= (epochs == np.uint32(epoch & _EPOCH_MASK)) & (stamps >= np.uint64(first_stamp))
    return is_later


def set_retention(metadata: Metadata, owner: Slots, slots: Index) -> None:
    """Give each record the retention that its slot has now."""
    metadata["retention"], metadata["duration_s"] = owner.retention[slots], owner.duration_s[slots]


def encode(metadata: Metadata) -> bytes:
    """Set each record's checksum in place, and return the records as bytes."""
    metadata["checksum"] = _checksums(metadata)
    return metadata.tobytes()


def are_intact(metadata: Metadata, rules: HitRules) -> NDArray[np.bool_]:
    """Return whether each record is undamaged.

    Its checksum must match, if it has one, and its fields must be in range for this cache.
    """
    intact: NDArray[np.bool_] = metadata["checksum"] == 0
    intact |= metadata["checksum"] == _checksums(metadata)
    intact &= metadata["group"] < rules.layer_group_count
    intact &= metadata["tail_tokens"] < rules.block_tokens
    intact &= metadata["retention"] <= limits.MAX_RETENTION
    intact &= (metadata["duration_s"] >= 0) & (metadata["duration_s"] <= limits.RETENTION_S.maximum)
    return intact


def _checksums(metadata: Metadata) -> NDArray[np.int64]:
    """Return each record's checksum: a weighted sum of all its 16-bit words but the last.

    Flipping any one bit changes the checksum, and it is never 0.
    """
    words = metadata.view("<u2").reshape(-1, _WORDS_PER_RECORD)
    sums: NDArray[np.int64] = words[:, :-1] @ _CHECKSUM_WEIGHTS % _CHECKSUM_MODULUS + 1
    return sums
