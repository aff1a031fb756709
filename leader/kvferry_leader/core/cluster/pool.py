"""A pool of blocks as the leader sees it: one object for all the ranks of a group.

Every write has a unique number, its stamp, and workers label each block with the stamp of the write
that filled it. A block is valid only while all ranks report the same stamp for it. That one rule
covers a restarted leader, a restarted worker and a half-finished write.
"""

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import BlockEmpty, BlockInCache
from kvferry.types.block_metadata import BlockMetadataArray
from kvferry.types.state import kind_name
from kvferry.v1.transfer_pb2 import PoolState
from kvferry.v1.types_pb2 import POOL_KIND_DISK
from kvferry.v1.worker_pb2 import PoolSpec
from kvferry.validation.ids import STAMP, Index, Stamps, highest
from kvferry.validation.requests import check_range
from kvferry_leader.core.cluster.unconfirmed_labels import UnconfirmedLabels
from kvferry_leader.core.cluster.worker_session import Labels


class Pool:
    """Owns the stamp and the metadata of each block of one pool.

    `stamps[id]` is the stamp that the block will have on every rank once all accepted copies have
    run, and zero means that it is empty. An attached pool is an engine's own memory, which the
    engine writes without telling anyone, so it has no stamps and is never empty.
    """

    def __init__(self, spec: PoolSpec, labels: Labels | None) -> None:
        """Start from the labels of the first rank that has the pool."""
        self.name = spec.name
        self.kind = spec.kind
        self.kind_name = kind_name(spec.kind)
        self.attached = bool(spec.memory_id)
        self.identity = ""  # That of the engine that attached it, if all ranks state the same.
        self.is_striped = False  # Some ranks hold only a stripe of each block. See stripes.py.
        self.capacity = 0  # Requests may name only the blocks that every rank has.
        self.largest_capacity = 0  # The arrays are as long as the largest rank's part.
        self.stamps: Stamps = labels.stamps if labels else np.zeros(0, STAMP)
        self.metadata = labels.metadata if labels else BlockMetadataArray(0)
        # Only a disk's labels can come back after a rank has reported that it lacks them.
        self.unconfirmed = UnconfirmedLabels() if spec.kind == POOL_KIND_DISK else None
        # The blocks from this id on belong to the prefix cache, if one has been opened.
        self.first_cache_id: int | None = None

    @property
    def labelled(self) -> NDArray[np.bool_]:
        """Whether each block has a label, on all ranks or only on some."""
        return np.asarray(self._known_stamps(slice(None)) != 0)

    def is_same_kind(self, spec: PoolSpec) -> bool:
        return (self.kind, self.attached) == (spec.kind, bool(spec.memory_id))

    def merge_labels(self, rank: int, spec: PoolSpec, labels: Labels | None) -> Index:
        """Keep only the blocks that a joining rank agrees on, and return the ids of the others."""
        if spec.capacity > self.largest_capacity:
            self.largest_capacity = spec.capacity
            if self.unconfirmed:
                self.unconfirmed.grow(self.largest_capacity)
        if self.attached:
            return np.zeros(0, np.intp)
        self.stamps = self._padded(self.stamps)
        self.metadata.grow(self.largest_capacity)
        reported = self._padded(labels.stamps if labels else None)
        if self.unconfirmed is None:
            conflicting = np.flatnonzero(self.stamps != reported)
            self.mark_empty(conflicting)
            return conflicting
        adopted, conflicting = self.unconfirmed.compare(rank, reported, self.stamps)
        if labels and adopted.any():
            self.metadata.copy_from(labels.metadata, adopted)
        return conflicting

    def check_readable(self, ids: Index) -> bytes:
        """Raise unless these blocks hold something. Return the stamps that a read must find."""
        check_range(ids, self.name, self.capacity)
        if self.attached:
            return b""
        stamps = self.stamps[ids]
        if np.count_nonzero(stamps) < len(ids):
            block = ids[stamps.argmin()]
            raise BlockEmpty(
                f"block {block} of pool {self.name} holds nothing", pool=self.name, id=block
            )
        return stamps.tobytes()

    def check_outside_cache(self, ids: Index, first_cache_id: int | None) -> None:
        """Raise if a caller names a block that belongs to the prefix cache."""
        if first_cache_id is not None and (block := highest(ids)) >= first_cache_id:
            raise BlockInCache(
                f"block {block} of pool {self.name} belongs to the prefix cache, which was opened"
                f" with reserved_{self.name}_blocks of {first_cache_id}. Use a block below that,"
                " or reserve more",
                pool=self.name,
                id=block,
            )

    def record_write(self, ids: Index, stamp: int, metadata: bytes) -> None:
        """Record an accepted write before it runs, so that later reads can be accepted too."""
        if not self.attached:
            self.stamps[ids] = stamp
            self.metadata.put(ids, metadata)
            if self.unconfirmed:
                self.unconfirmed.discard(ids)

    def revoke_write(self, ids: Index, stamp: int) -> None:
        """Empty the targets of a failed write, except those that a later write has taken over."""
        if not self.attached:
            self.mark_empty(ids[self._known_stamps(ids) == stamp])

    def mark_damaged(self, ids: Index, stamps: Stamps) -> Index:
        """Empty the blocks that still have these stamps, and return their ids."""
        damaged = np.unique(ids[self._known_stamps(ids) == stamps])
        self.mark_empty(damaged)
        return damaged

    def mark_empty(self, ids: Index) -> None:
        """Treat these blocks as empty, whatever a rank may report of them later."""
        self.stamps[ids] = 0
        if self.unconfirmed:
            self.unconfirmed.discard(ids)

    def describe(self) -> PoolState:
        return PoolState(
            name=self.name,
            kind=self.kind,
            attached=self.attached,
            identity=self.identity,
            capacity=self.capacity,
            used=int(np.count_nonzero(self.stamps[: self.capacity])),
        )

    def _known_stamps(self, ids: Index | slice) -> Stamps:
        """Return each block's stamp, whether all ranks have confirmed it or only some."""
        if self.unconfirmed:
            return self.stamps[ids] | self.unconfirmed.stamps[ids]
        return self.stamps[ids]

    def _padded(self, stamps: Stamps | None) -> Stamps:
        if stamps is not None and len(stamps) == self.largest_capacity:
            return stamps
        padded = np.zeros(self.largest_capacity, STAMP)
        if stamps is not None:
            padded[: len(stamps)] = stamps
        return padded
