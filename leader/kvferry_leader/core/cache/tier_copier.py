"""Copies blocks from one tier to another in the background, at the lowest priority."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvferry.validation.ids import Index
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.eviction.slot_queue import SlotQueue
from kvferry_leader.core.cache.index.tree import Tree
from kvferry_leader.core.cache.task import CacheTask, finish_write
from kvferry_leader.core.cache.tiers import Tier, blocks_per_batch
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.transfers.admission import make_copy
from kvferry_leader.core.transfers.copy import Copy
from kvferry_leader.core.transfers.manager import TransferManager
from kvferry_leader.core.transfers.operation import BACKGROUND, Operation

_MAX_COPIES_IN_FLIGHT = 2
_BATCHES_PER_CALL = 8  # A batch may turn out to hold nothing that is worth copying.
_MAX_BATCH_BYTES = 64 << 20


class Backlog:
    """A queue of slots, each in it at most once. A slot that is still being filled is passed by."""

    def __init__(self, filled: NDArray[np.bool_]) -> None:
        self._sequence_numbers = np.zeros(len(filled), np.int64)  # Zero means not queued.
        self._queue = SlotQueue(self._sequence_numbers, filled.take)
        self._last_sequence_number = 0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def contains(self, slots: NDArray[np.integer]) -> NDArray[np.bool_]:
        return self._sequence_numbers.take(slots).astype(bool)

    def add(self, slots: Index) -> None:
        """Append these slots in this order. A slot that is queued already keeps its place."""
        new = slots[~self.contains(slots)]
        if len(new):
            self._last_sequence_number += 1
            self._sequence_numbers[new] = self._last_sequence_number
            self._queue.extend(new)
            self._length += len(new)

    def remove(self, slots: Index) -> None:
        if self._length:
            self._length -= int(np.count_nonzero(self._sequence_numbers[slots]))
            self._sequence_numbers[slots] = 0

    def front(self, count: int) -> Index:
        """Return the first slots that have been filled, and leave them in the queue."""
        return self._queue.front(count)


class TierCopier:
    """Owns the backlog of blocks to copy from one tier to another, and copies it in batches.

    This class does onboarding, and its subclass `Offloader` does offloading. A block in the backlog
    is not pinned, so it simply leaves the backlog if it is evicted before it is copied.
    """

    def __init__(
        self, tree: Tree, source: Tier, target: Tier, group: Group, transfers: TransferManager
    ) -> None:
        self.min_hits = 0  # A block is copied only if it has been hit this often.
        self.stopped = False
        self._tree, self._group, self._transfers = tree, group, transfers
        self._source, self._target = source, target
        self._batch_blocks = blocks_per_batch(group, [source, target], _MAX_BATCH_BYTES)
        self._backlog = Backlog(tree.filled)
        self._blocks_in_flight = 0
        self._copies_in_flight = 0

    def __len__(self) -> int:
        """Return the number of blocks that are queued or being copied."""
        return len(self._backlog) + self._blocks_in_flight

    def enqueue(self, slots: Index) -> None:
        """Queue those of these slots whose blocks should be copied. `advance` starts them."""
        self._backlog.add(self._needing_copy(slots[self._source.contains(slots)]))

    def dequeue(self, slots: Index) -> None:
        """Forget slots that no longer hold their blocks."""
        self._backlog.remove(slots)

    def advance(self, now: float) -> None:
        """Start copies from the front of the backlog, as far as there is room for them."""
        for _ in range(_BATCHES_PER_CALL):
            paused = self.stopped or self._tree.stalled_tiers
            if paused or not self._backlog or self._copies_in_flight >= _MAX_COPIES_IN_FLIGHT:
                return
            if not self._transfers.has_room(1, 2 * self._batch_blocks):
                return
            batch = self._backlog.front(self._batch_blocks)
            if not len(batch):
                return
            sources = self._worth_copying(self._needing_copy(batch))
            self._backlog.remove(batch)
            self._start_copy(sources, now)

    def on_batch_released(self, sources: Index, targets: Index, now: float) -> None:
        """Unpin a finished batch's slots, and start the next."""
        self._tree.slots.unpin(np.concatenate([sources, targets]))
        self._copies_in_flight -= 1
        self._blocks_in_flight -= len(targets)
        self.advance(now)

    def _needing_copy(self, slots: Index) -> Index:
        """Return the slots whose blocks have had enough hits, and are not in the target tier."""
        if self.min_hits:
            slots = slots[self._tree.hits[slots] >= self.min_hits]
        return self._tree.missing_from(slots, self._target.number)

    def _worth_copying(self, slots: Index) -> Index:
        """Choose among the slots at the front of the backlog, while they are still in it."""
        return slots

    def _start_copy(self, sources: Index, now: float) -> None:
        slots = self._tree.slots
        targets = self._tree.allocate_in_tier(sources, self._target.number, now)
        if not len(targets):
            return
        sources = sources[: len(targets)]
        slots.pin(sources)
        metadata = self._source.metadata(sources)
        block_metadata.set_retention(metadata, slots, sources)  # A lookup may have changed it.
        target_blocks = self._target.blocks(targets, block_metadata.encode(metadata))
        copy = make_copy(self._group, self._source.blocks(sources), target_blocks)
        copy.context = batch = _Batch(self, self._tree, sources, targets)
        self._copies_in_flight += 1
        self._blocks_in_flight += len(targets)
        self._transfers.start(Operation((copy,), BACKGROUND, context=batch), now)


@dataclass(eq=False)
class _Batch(CacheTask):
    """One background copy, with the slots that it has pinned."""

    copier: TierCopier
    tree: Tree
    sources: Index
    targets: Index

    def on_operation_ended(self, operation: Operation, now: float) -> None:
        finish_write(self.tree, self.targets, operation)

    def on_copy_released(self, copy: Copy, now: float) -> None:
        self.copier.on_batch_released(self.sources, self.targets, now)
