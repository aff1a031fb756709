"""Gathers a cache's blocks into batches, and uploads them in the background.

Every stored block is queued at once. A batch leaves when it is full, or when its first block has
waited for a few seconds. A queued block is not pinned, so stores never wait for the object store.
If they outrun it, some blocks are evicted before they are uploaded.
"""

from dataclasses import dataclass

from kvferry.v1.worker_pb2 import Batch, Upload
from kvferry.validation import limits
from kvferry.validation.ids import Index, first_indices
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.block_metadata import Metadata
from kvferry_leader.core.cache.block_queue import BlockQueue
from kvferry_leader.core.cache.objects.backoff import Backoff
from kvferry_leader.core.cache.objects.index import StoredBatch
from kvferry_leader.core.cache.objects.source import ObjectSource
from kvferry_leader.core.cache.sources import CacheSource
from kvferry_leader.core.cache.task import CacheTask, OnEnded
from kvferry_leader.core.cache.tiers import blocks_per_batch
from kvferry_leader.core.transfers.admission import make_copy
from kvferry_leader.core.transfers.manager import TransferManager
from kvferry_leader.core.transfers.operation import BACKGROUND, Operation

_OPTIONS = BACKGROUND._replace(timeout_s=limits.UPLOAD_TIMEOUT_S)
_MAX_OBJECT_BYTES = 32 << 20
_MAX_UPLOADS_IN_FLIGHT = 4
_BATCHES_PER_CALL = 8  # A batch may turn out to hold nothing that still needs uploading.
_MAX_WAIT_FOR_BATCH_S = 5.0


class Uploader:
    """Owns the queue of one cache's blocks that one namespace lacks, and their uploads.

    A batch is in the index from the start of its upload, so that no other group uploads the same
    blocks. It becomes a hit only when every rank has written its object.
    """

    def __init__(self, local: CacheSource, store: ObjectSource, transfers: TransferManager) -> None:
        self.backoff = Backoff()
        self.stopped = False
        self.flushing = False  # A batch does not wait to fill, as the workers are shutting down.
        self.yields_to_drain = False  # The queue waits, while a drain uploads in its own order.
        self._local, self._store, self._transfers = local, store, transfers
        self._queue = BlockQueue()
        self._max_queued = sum(tier.capacity for tier in local.tiers)
        self._batch_blocks = blocks_per_batch(local.group, local.tiers, _MAX_OBJECT_BYTES)
        self._first_queued_at = 0.0
        self._uploads_in_flight = 0
        self._blocks_in_flight = 0

    @property
    def backlog(self) -> int:
        """The number of blocks that are queued or being uploaded."""
        return len(self._queue) + self._blocks_in_flight

    @property
    def is_keeping_up(self) -> bool:
        """Whether less than one batch is queued."""
        return len(self._queue) < self._batch_blocks

    @property
    def is_working(self) -> bool:
        """Whether nothing is known to keep uploads from succeeding."""
        return not (self.stopped or self.backoff.is_paused or self._store.namespace.problem)

    def enqueue(self, blocks: Metadata, now: float) -> None:
        """Queue those of the cache's blocks that are full, and that the store lacks."""
        if not self._queue:
            self._first_queued_at = now
        self._queue.append(self._missing(blocks[blocks["tail_tokens"] == 0]))
        self._queue.take(len(self._queue) - self._max_queued)  # The oldest are probably evicted.
        self.advance(now)

    def advance(self, now: float) -> None:
        """Start uploads from the front of the queue, as far as there is room for them."""
        for _ in range(_BATCHES_PER_CALL):
            has_waited = self.flushing or now >= self._first_queued_at + _MAX_WAIT_FOR_BATCH_S
            is_due = len(self._queue) >= (1 if has_waited else self._batch_blocks)
            if not is_due or self.yields_to_drain or not self.room():
                return
            slots = self._local.find_slots(self._missing(self._queue.take(self._batch_blocks)))
            if not has_waited:
                self._first_queued_at = now
            slots = slots[first_indices(slots)]  # A block may be queued twice.
            self.start(slots, now, self._requeue_if_failed)

    def room(self) -> int:
        """Return how many blocks `start` may be given right now."""
        can_start = (
            self.is_working
            and self._store.namespace.is_listed
            and self._uploads_in_flight < _MAX_UPLOADS_IN_FLIGHT
            and self._transfers.has_room(len(self._local.tiers), self._batch_blocks)
        )
        return self._batch_blocks if can_start else 0

    def start(self, slots: Index, now: float, on_ended: OnEnded) -> None:
        """Upload these distinct slots, as one batch for each tier. Slots of 0 are skipped."""
        local, namespace = self._local, self._store.namespace
        for tier in local.tiers:
            if not len(in_tier := slots[tier.contains(slots)]):
                continue
            name = namespace.new_batch_name(self._transfers.new_stamp(), now)
            metadata, digest = local.metadata(in_tier), self._store.model_digest
            batch = Batch(name=name, model_digest=digest, notes=block_metadata.encode(metadata))
            upload = Upload(namespace=namespace.name, batch=batch)
            copy = make_copy(local.group, tier.blocks(in_tier), None, objects=upload)
            local.pin_until_released(in_tier, copy)
            namespace.index.add(stored := StoredBatch(name, digest, metadata, is_uploaded=False))
            self._uploads_in_flight += 1
            self._blocks_in_flight += len(in_tier)
            task = _Upload(self, stored, on_ended)
            self._transfers.start(Operation((copy,), _OPTIONS, context=task), now)

    def finish(self, batch: StoredBatch, operation: Operation, now: float) -> None:
        """Make an uploaded batch a hit, or forget one whose upload has failed."""
        self._uploads_in_flight -= 1
        self._blocks_in_flight -= len(batch.metadata)
        if operation.error is None:
            self._store.namespace.index.mark_uploaded(batch)
            self.backoff.on_success()
        else:
            self._store.namespace.index.remove(batch.name)
            self.backoff.on_failure(f"an upload failed: {operation.error}", now)

    def _requeue_if_failed(self, blocks: Metadata, succeeded: bool, now: float) -> None:
        if not succeeded:
            self._queue.put_back(blocks)
        self.advance(now)

    def _missing(self, blocks: Metadata) -> Metadata:
        return blocks[~self._store.has(self._local, blocks, include_uploading=True)]


@dataclass(eq=False)
class _Upload(CacheTask):
    """One batch that is being uploaded."""

    uploader: Uploader
    batch: StoredBatch
    on_ended: OnEnded

    def on_operation_ended(self, operation: Operation, now: float) -> None:
        self.uploader.finish(self.batch, operation, now)
        self.on_ended(self.batch.metadata, operation.error is None, now)
