"""Finds a lookup's blocks in the object store's index, and makes the copies that download them."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import DeadlineExceeded, IoError
from kvferry.types.state import OBJECT_STORE
from kvferry.v1.worker_pb2 import BatchBlocks, Download
from kvferry.validation.ids import ID, Index
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.block_metadata import Metadata
from kvferry_leader.core.cache.index.key_table import Keys
from kvferry_leader.core.cache.objects.backoff import Backoff
from kvferry_leader.core.cache.objects.namespace import Namespace
from kvferry_leader.core.cache.sources import CacheSource, Locations, SourceCopy
from kvferry_leader.core.cluster import resplit
from kvferry_leader.core.transfers.admission import make_copy
from kvferry_leader.core.transfers.copy import Copy, PoolBlocks

# A load is split into up to this many copies, so that one bad object does not fail them all.
_COPIES_PER_LOAD = 8
# Blocks in further batches count as absent. This bounds the work of one call.
_MAX_BATCHES_PER_CALL = 4096


class ObjectSource:
    """One namespace as a `BlockSource` for one cache. It lasts while that cache's format does.

    Anyone may delete an object at any time, so a block that was promised may fail to load.
    """

    name = OBJECT_STORE

    def __init__(self, namespace: Namespace, model_digest: int) -> None:
        self.namespace = namespace
        self.model_digest = model_digest
        self.load_backoff = Backoff()
        self.closed = False

    @property
    def is_readable(self) -> bool:
        return not (self.closed or self.namespace.problem or self.load_backoff.is_paused)

    def find_for(self, receiver: CacheSource, keys: Keys, by_identity: bool) -> Locations:
        """Return the locations of those of these blocks that `receiver` may load."""
        grid = self.namespace.index.find(keys)
        grid *= self._usable(receiver, grid.ravel(), by_identity).reshape(grid.shape)
        return grid[:, :, None]

    def has(
        self, receiver: CacheSource, blocks: Metadata, include_uploading: bool
    ) -> NDArray[np.bool_]:
        """Return which of a cache's own blocks are in the store."""
        locations = self.namespace.index.find(blocks["key"])[
            np.arange(len(blocks)), blocks["group"]
        ]
        return self._usable(receiver, locations, bool(receiver.group.identities), include_uploading)

    def pin(self, grid: Locations) -> None:
        """Do nothing, since nothing keeps an object from being deleted."""

    def unpin(self, grid: Locations) -> None:
        """Do nothing, as `pin` does."""

    def still_readable(self, receiver: CacheSource, pinned: Locations, by_identity: bool) -> Index:
        locations = pinned[:, 0].astype(np.intp) * self.is_readable
        return locations * self._usable(receiver, locations, by_identity)

    def metadata(self, locations: Index) -> Metadata:
        metadata = np.zeros(len(locations), block_metadata.FIELDS)
        for batch, rows, indices in self.namespace.index.by_batch(locations):
            metadata[rows] = batch.metadata[indices]
        return metadata

    def max_copies(self, receiver: CacheSource) -> int:
        return _COPIES_PER_LOAD

    def make_copies(
        self, receiver: CacheSource, locations: Index, targets: PoolBlocks
    ) -> Iterator[SourceCopy]:
        batches, split = list(self.namespace.index.by_batch(locations)), receiver.group.split
        # An object holds what its rank's host pool does, which may be stripes.
        ends = resplit.End(split, targets.pool.is_striped), resplit.End(split, split.is_striped)
        slices = resplit.plan_slices(*ends, by_shards=False)
        batches_per_copy = max(-(-len(batches) // _COPIES_PER_LOAD), 1)
        for start in range(0, len(batches), batches_per_copy):
            some = batches[start : start + batches_per_copy]
            download = Download(namespace=self.namespace.name, slices=slices)
            download.batches.extend(
                BatchBlocks(batch=batch.name, ids=indices.astype(ID).tobytes())
                for batch, _, indices in some
            )
            rows = np.concatenate([rows for _, rows, _ in some])
            copy = make_copy(receiver.group, None, targets.part(rows), objects=download)
            yield SourceCopy(copy, rows, self, self.name)

    def on_copies_ended(self, copies: Sequence[Copy], now: float) -> None:
        """Forget a batch that was found damaged. After any other failure of the store, pause.

        A copy with a negative priority does not count, since it may only have waited behind others.
        """
        if not any(copy.error for copy in copies):
            self.load_backoff.on_success()
        for copy in copies:
            if copy.error and "batch" in copy.error.metadata:
                self.namespace.index.remove(copy.error.metadata["batch"])
            elif isinstance(copy.error, IoError | DeadlineExceeded) and copy.priority >= 0:
                self.load_backoff.on_failure(f"a load failed: {copy.error}", now)

    def _usable(
        self,
        receiver: CacheSource,
        locations: Index,
        by_identity: bool,
        include_uploading: bool = False,
    ) -> NDArray[np.bool_]:
        """Return whether `receiver` may take each block: one of its model that no reset covers."""
        usable = np.zeros(len(locations), bool)
        batches = self.namespace.index.by_batch(locations)
        for batch, rows, indices in islice(batches, _MAX_BATCHES_PER_CALL):
            is_our_model = by_identity or batch.model_digest == self.model_digest
            if is_our_model and (batch.is_uploaded or include_uploading):
                usable[rows] = not receiver.resets or receiver.accepts(batch.metadata[indices])
        return usable
