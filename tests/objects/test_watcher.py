"""The watcher of an object store, against a bucket in memory."""

import asyncio

import pytest

from kvferry.v1.worker_pb2 import Watch
from kvferry_worker.backends.object_store import watcher
from kvferry_worker.backends.object_store.bucket import StoredObject
from kvferry_worker.backends.object_store.object_format import ObjectName

NAMESPACE, BATCH, OBJECT_BYTES = "a" * 32, "1" * 13 + "-" + "b" * 16, 1000


class GrowingBucket:
    """Each rank's object of one batch appears after a given number of listings."""

    def __init__(self, appears_after):
        self.appears_after, self.listings = appears_after, 0

    async def list(self, folder, after=""):
        for rank, listings in enumerate(self.appears_after):
            if self.listings >= listings:
                yield StoredObject(ObjectName(NAMESPACE, BATCH, rank), OBJECT_BYTES)
        self.listings += 1

    async def get(self, name, start, end):
        return memoryview(bytes(OBJECT_BYTES))[start:end]


@pytest.mark.parametrize("appears_after", [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 3)])
def test_an_object_is_counted_once_whenever_it_appears(appears_after, monkeypatch):
    monkeypatch.setattr(watcher, "_POLL_INTERVAL_S", 0)
    bucket, notices = GrowingBucket(appears_after), []

    async def watch_for_five_listings():
        watch = Watch(namespace=NAMESPACE, ranks=2, block_bytes=64)
        task = asyncio.create_task(watcher.Watcher(bucket, watch, 1 << 20, notices.append).run())
        while bucket.listings < 5:
            await asyncio.sleep(0)
        task.cancel()

    asyncio.run(watch_for_five_listings())
    last = notices[-1].listing
    assert (last.error, last.stored_bytes) == ("", 2 * OBJECT_BYTES)
