"""What the cache records about each block, in the 48 bytes that workers keep with its label.

The cache's index is rebuilt from these records after a restart. docs/disk.md gives their format.
"""

import numpy as np
from numpy.typing import NDArray

from kvferry.types.block_metadata import BLOCK_METADATA
from kvferry.validation import limits
from kvferry_leader.core.cache.index.hit_rules import Rules

Metadata = NDArray[np.void]

FIELDS = np.dtype(
    [
        ("key", "<u8", 2),
        # A partly filled block has the key before it here. A full block, which other groups may
        # load, has the time of its store: the leader's epoch and a stamp.
        ("parent", "<u8", 2),
        ("generation", "<u4"),
        ("duration_s", "<f4"),
        ("position", "<u2"),  # as far as it can count
        ("tail_tokens", "<u2"),
        ("group", "u1"),
        ("retention", "u1"),
        ("checksum", "<u2"),  # Version 0.1 left this zero.
    ]
)
assert FIELDS.itemsize == BLOCK_METADATA.itemsize

_WORDS = FIELDS.itemsize // 2
_WEIGHTS = np.arange(1, _WORDS, dtype=np.int64)
_PRIME = 65_521


def store_times(metadata: Metadata) -> NDArray[np.uint64]:
    """Return a view of when each full block was stored, as rows of an epoch and a stamp."""
    return metadata["parent"]


def encode(metadata: Metadata) -> bytes:
    """Set each record's checksum, and return the records as bytes."""
    metadata["checksum"] = _checksums(metadata)
    return metadata.tobytes()


def are_intact(metadata: Metadata, rules: Rules) -> NDArray[np.bool_]:
    """Tell which records can be believed. One with no checksum must at least make sense."""
    intact: NDArray[np.bool_] = metadata["checksum"] == 0
    intact |= metadata["checksum"] == _checksums(metadata)
    intact &= metadata["group"] < rules.groups
    intact &= metadata["tail_tokens"] < rules.block_tokens
    intact &= metadata["retention"] <= limits.MAX_RETENTION
    intact &= (metadata["duration_s"] >= 0) & (metadata["duration_s"] <= limits.RETENTION_S.maximum)
    return intact


def _checksums(metadata: Metadata) -> NDArray[np.int64]:
    """Return sums that any flipped bit changes, and that are never zero."""
    words = metadata.view("<u2").reshape(-1, _WORDS)
    sums: NDArray[np.int64] = words[:, :-1] @ _WEIGHTS % _PRIME + 1
    return sums
