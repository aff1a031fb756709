"""An object store that outlives leaders and workers, and a worker's watch of it."""

from typing import NamedTuple

import numpy as np

from kvferry import ChecksumMismatch, IoError
from kvferry.types.tenants import may_belong_to
from kvferry.v1 import worker_pb2 as pb
from kvferry_leader.core.cache import block_metadata
from tests.simulator.model_worker import ids_of


class StoredObject(NamedTuple):
    batch: pb.Batch
    content: list  # which bytes of the model each block holds
    values: list


class ObjectStore:
    def __init__(self):
        self.objects = {}  # by namespace, batch and rank
        self.is_down = False

    def put(self, upload, rank, content, values):
        self._check_up()
        name = upload.namespace, upload.batch.name, rank
        assert name not in self.objects, "an object was overwritten"
        self.objects[name] = StoredObject(upload.batch, content, values)

    def get(self, namespace, batch, rank):
        self._check_up()
        if (namespace, batch, rank) not in self.objects:
            raise ChecksumMismatch("the object is missing or damaged", batch=batch)
        return self.objects[namespace, batch, rank]

    def remove(self, which):
        """Delete whole the batches that have a selected block."""
        self._check_up()
        for name, stored in list(self.objects.items()):
            blocks = np.frombuffer(stored.batch.notes, block_metadata.FIELDS)
            is_tenants = not which.tenant or may_belong_to(blocks, which.tenant).any()
            if which.namespace in ("", name[0]) and is_tenants:
                del self.objects[name]

    def check_download(self, download, asked):
        """Check that a download names the blocks of these keys and layer groups, in this order.

        The values would not show it, since a few keys are stored with many values.
        """
        named = [(each.batch, index) for each in download.batches for index in ids_of(each.ids)]
        for (batch, index), expected in zip(named, asked, strict=True):
            if stored := self.objects.get((download.namespace, batch, 0)):
                block = np.frombuffer(stored.batch.notes, block_metadata.FIELDS)[index]
                found = block["key"].tobytes(), block["group"]
                assert found == expected, "a download names another block"

    def list(self, watch, seen, now):
        """Return the next listing for a watcher that has reported `seen`, and update that."""
        listing = pb.Listing(namespace=watch.namespace, clock_ms=int(1000 * now))
        if self.is_down:
            listing.error = "the store is down"
            return listing
        whole = {
            batch: stored.batch
            for (namespace, batch, _), stored in sorted(self.objects.items(), key=lambda o: o[0])
            if namespace == watch.namespace
            and all((namespace, batch, rank) in self.objects for rank in range(watch.ranks))
        }
        listing.added.extend(batch for name, batch in whole.items() if name not in seen)
        listing.removed.extend(sorted(seen - whole.keys()))
        listing.complete = True
        seen.clear()
        seen.update(whole)
        return listing

    def _check_up(self):
        if self.is_down:
            raise IoError("the store is down")
