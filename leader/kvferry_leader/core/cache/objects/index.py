"""The index of one namespace of an object store: which batch has each block, and where.

A block's *location* is its batch's number times `BLOCKS_PER_BATCH`, plus its index in the batch.
Numbers start at 1 and are never reused, so a location that outlives its batch finds nothing.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvferry.validation import limits
from kvferry.validation.ids import Index, distinct
from kvferry_leader.core.cache.block_metadata import Metadata
from kvferry_leader.core.cache.index.key_table import Keys, KeyTable

# The table also holds the keys of batches that are gone, until they have been purged.
_TABLE_CAPACITY = limits.OBJECT_STORE_BLOCKS * 9 // 8
_BATCHES_PURGED_PER_CALL = 32


@dataclass(eq=False, slots=True)
class StoredBatch:
    """One batch in the store, or on its way there."""

    name: str
    model_digest: int
    metadata: Metadata
    is_uploaded: bool = True
    number: int = 0

    @property
    def locations(self) -> Index:
        return self.number * limits.BLOCKS_PER_BATCH + np.arange(len(self.metadata))


class ObjectIndex:
    """Owns the batches of one namespace. A block that is in several is found in the last uploaded.

    It stays within its limits by forgetting the batches that were added first.
    """

    def __init__(self, layer_group_count: int) -> None:
        self.block_count = 0
        self.batches: OrderedDict[str, StoredBatch] = OrderedDict()  # by name
        self._by_number: dict[int, StoredBatch] = {}
        self._last_number = 0
        self._keys = KeyTable(_TABLE_CAPACITY)
        # This is indexed by a key's row and a layer group.
        self._locations = np.zeros((_TABLE_CAPACITY + 1, layer_group_count), np.intp)
        self._to_purge: deque[StoredBatch] = deque()

    @property
    def is_purging(self) -> bool:
        return bool(self._to_purge)

    def find(self, keys: Keys) -> Index:
        """Return the location of each key's block, by layer group. Its batch may be gone."""
        return self._locations.take(self._keys.find(keys), axis=0)

    def has(self, keys: Keys) -> NDArray[np.bool_]:
        """Return whether each key's block, by layer group, is in a batch that has been uploaded."""
        locations = self.find(keys)
        present = np.zeros(locations.size, bool)
        for batch, rows, _ in self.by_batch(locations.ravel()):
            present[rows] = batch.is_uploaded
        return present.reshape(locations.shape)

    def by_batch(self, locations: Index) -> Iterator[tuple[StoredBatch, Index, Index]]:
        """Yield the batches of these locations that are not gone, in the order of their first use.

        With each come its rows of `locations`, and those blocks' indices in the batch.
        """
        numbers, indices = np.divmod(locations, limits.BLOCKS_PER_BATCH)
        order = np.flatnonzero(numbers)
        order = order[numbers[order].argsort(kind="stable")]
        starts = np.flatnonzero(np.diff(numbers[order], prepend=0))
        ends = np.append(starts[1:], len(order))
        for run in order[starts].argsort():
            rows = order[starts[run] : ends[run]]
            if batch := self._by_number.get(int(numbers[rows[0]])):
                yield batch, rows, indices[rows]

    def add(self, batch: StoredBatch) -> None:
        """Add a batch, unless there is one of that name already."""
        self.purge()
        if batch.name in self.batches or not self._has_room_for(batch):
            return
        batch.number = self._last_number = self._last_number + 1
        self.batches[batch.name] = self._by_number[batch.number] = batch
        self.block_count += len(batch.metadata)
        self._point_keys_at(batch)
        while (
            self.block_count > limits.OBJECT_STORE_BLOCKS
            or len(self.batches) > limits.OBJECT_STORE_BATCHES
        ):
            self.remove(next(iter(self.batches)))

    def mark_uploaded(self, batch: StoredBatch) -> None:
        """Make the blocks of a batch that was added before its upload ended into hits."""
        batch.is_uploaded = True
        if batch.number in self._by_number and self._has_room_for(batch):
            self._point_keys_at(batch)

    def remove(self, name: str) -> None:
        """Forget a batch at once, and leave its keys for `purge`. An unknown name is ignored."""
        if batch := self.batches.pop(name, None):
            del self._by_number[batch.number]
            self.block_count -= len(batch.metadata)
            self._to_purge.append(batch)

    def purge(self) -> None:
        """Remove the keys of the next few batches that are gone."""
        for _ in range(min(len(self._to_purge), _BATCHES_PURGED_PER_CALL)):
            batch = self._to_purge.popleft()
            rows, layer_groups = self._keys.find(batch.metadata["key"]), batch.metadata["group"]
            is_ours = self._locations[rows, layer_groups] == batch.locations
            self._locations[rows[is_ours], layer_groups[is_ours]] = 0
            rows = distinct(rows[is_ours])
            self._keys.remove(rows[~self._locations[rows].any(axis=1)])

    def _has_room_for(self, batch: StoredBatch) -> bool:
        return len(self._keys) + len(batch.metadata) <= _TABLE_CAPACITY

    def _point_keys_at(self, batch: StoredBatch) -> None:
        """Record where a batch's blocks are. An upload may still fail, so it replaces nothing."""
        cells = self._keys.find_or_add(batch.metadata["key"]), batch.metadata["group"]
        known = self._locations[cells]
        self._locations[cells] = np.where(batch.is_uploaded | (known == 0), batch.locations, known)
