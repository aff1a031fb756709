"""A pool as the leader sees it: one for all ranks.

A block's stamp here is the one it will bear on every rank when all accepted transfers have run.
Zero means empty. An attached pool has no stamps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from kvferry.errors import BlockEmpty, BlockInCache
from kvferry.types.block_metadata import BlockMetadataArray
from kvferry.types.state import kind_name
from kvferry.v1.transfer_pb2 import PoolState
from kvferry.v1.types_pb2 import POOL_KIND_DISK
from kvferry.v1.worker_pb2 import PoolSpec
from kvferry.validation.ids import STAMP, Index, Stamps, highest
from kvferry.validation.requests import check_range
from kvferry_leader.core.members import Labels
from kvferry_leader.core.order import BlockOrder
from kvferry_leader.core.unconfirmed_labels import UnconfirmedLabels

if TYPE_CHECKING:
    from kvferry_leader.core.transfer import Transfer


class Pool:
    """Owns the stamp and the note of each block, and the order of the transfers that use it."""

    def __init__(self, spec: PoolSpec, labels: Labels | None) -> None:
        """Start from the word of the first rank to have it."""
        self.name = spec.name
        self.kind = spec.kind
        self.kind_name = kind_name(spec.kind)
        self.attached = bool(spec.memory_id)
        self.capacity = 0
        self.order: BlockOrder[Transfer] = BlockOrder()
        self._size = 0
        self.stamps: Stamps = labels.stamps if labels else np.zeros(0, STAMP)
        self.notes = labels.notes if labels else BlockMetadataArray(0)
        # Only a disk's labels can come back after a rank has reported that it lacks them.
        self.unconfirmed = UnconfirmedLabels() if spec.kind == POOL_KIND_DISK else None
        self.cache_from: int | None = None  # the first id that has been handed to a cache
        self.on_lost: Callable[[Index], None] | None = None

    def matches(self, spec: PoolSpec) -> bool:
        return (self.kind, self.attached) == (spec.kind, bool(spec.memory_id))

    def take_in(self, rank: int, spec: PoolSpec, labels: Labels | None) -> Index:
        """Keep only what one more rank agrees with. Returns the blocks in dispute."""
        if spec.capacity > self._size:
            self._size = spec.capacity
            self.order.grow(self._size)
            if self.unconfirmed:
                self.unconfirmed.grow(self._size)
        if self.attached:
            return np.zeros(0, np.intp)
        self.stamps = self._padded(self.stamps)
        self.notes.grow(self._size)
        reported = self._padded(labels.stamps if labels else None)
        if self.unconfirmed is None:
            self.mark_empty(disputed := np.flatnonzero(self.stamps != reported))
            return disputed
        adopted, disputed = self.unconfirmed.compare(rank, reported, self.stamps)
        if labels and adopted.any():
            self.notes.copy_from(labels.notes, adopted)
        return disputed

    def check_source(self, ids: Index) -> bytes:
        """The stamps that a read of these blocks must find."""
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

    def check_outside_cache(self, ids: Index, cache_from: int | None) -> None:
        if cache_from is not None and (block := highest(ids)) >= cache_from:
            raise BlockInCache(
                f"block {block} of pool {self.name} is the cache's; it was opened with"
                f" reserved_{self.name}_blocks of {cache_from}",
                pool=self.name,
                id=block,
            )

    def promise(self, ids: Index, stamp: int, notes: bytes) -> None:
        if not self.attached:
            self.stamps[ids] = stamp
            self.notes.put(ids, notes)
            if self.unconfirmed:
                self.unconfirmed.discard(ids)

    def mark_empty(self, ids: Index) -> None:
        """Take these blocks for empty, whatever a rank may report of them later."""
        self.stamps[ids] = 0
        if self.unconfirmed:
            self.unconfirmed.discard(ids)

    def lose(self, ids: Index, stamps: Stamps) -> None:
        """What these stamps name has turned out damaged."""
        lost = np.unique(ids[self._known_stamps(ids) == stamps])
        self.mark_empty(lost)
        if self.on_lost:
            self.on_lost(lost)

    def retract(self, ids: Index, stamp: int) -> None:
        """Empty the blocks that bear this stamp; the others belong to later writes."""
        if not self.attached:
            self.mark_empty(ids[self._known_stamps(ids) == stamp])

    def describe(self) -> PoolState:
        return PoolState(
            name=self.name,
            kind=self.kind,
            attached=self.attached,
            capacity=self.capacity,
            used=int(np.count_nonzero(self.stamps[: self.capacity])),
        )

    def _known_stamps(self, ids: Index) -> Stamps:
        return (
            self.stamps[ids] | self.unconfirmed.stamps[ids]
            if self.unconfirmed
            else self.stamps[ids]
        )

    def _padded(self, stamps: Stamps | None) -> Stamps:
        if stamps is not None and len(stamps) == self._size:
            return stamps
        padded = np.zeros(self._size, STAMP)
        if stamps is not None:
            padded[: len(stamps)] = stamps
        return padded
