"""Tells the leader which batches a namespace has, and keeps the object store within its size.

The leader has no connection to the store. It picks one worker to watch each namespace, and builds
its index from that worker's listings. A batch's name starts with the time of its upload, so most
polls list only the last minute or two. Now and then the whole store is listed, which finds the
batches that are gone, and those that came from a machine whose clock is behind.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from kvferry.errors import KvferryError
from kvferry.v1.worker_pb2 import Batch, Listing, Notice, Watch
from kvferry.validation import limits
from kvferry_worker.backends.object_store.object_format import ROOT, ObjectFormat, ObjectName

if TYPE_CHECKING:  # It imports obstore, which is optional.
    from kvferry_worker.backends.object_store.bucket import Bucket, StoredObject

log = logging.getLogger("kvferry.worker")

T = TypeVar("T")

_POLL_INTERVAL_S = 2.0
_FULL_LISTING_INTERVAL_S = 300.0
# A poll covers the longest time that an upload may take, and some difference between clocks.
_POLL_WINDOW_S = limits.UPLOAD_TIMEOUT_S + 30
# Deleting a little more than is needed makes full listings rare.
_FILL_AFTER_DELETING = 0.9
_BATCHES_READ_AT_ONCE = 32
_NAMES_PER_LISTING = 1000


class Watcher:
    """Watches one namespace for one leader. It owns the names that this leader has been told of."""

    def __init__(
        self, bucket: Bucket, watch: Watch, max_bytes: int, send: Callable[[Notice], None]
    ) -> None:
        self._bucket, self._watch, self._max_bytes, self._send = bucket, watch, max_bytes, send
        self._seen: set[str] = set()  # These batches were reported, or were found damaged.
        self._stored_bytes = 0
        # The last listing of the whole store counted these objects, before their batch was seen.
        self._counted_unseen: set[ObjectName] = set()
        self._next_full_listing_at = 0.0
        self._deleting_failed = False  # A failed deletion is retried only at the usual interval.

    async def run(self) -> None:
        """Poll until cancelled. Every poll ends with a listing, which says whether it worked."""
        while True:
            try:
                is_full = self._stored_bytes > self._max_bytes and not self._deleting_failed
                if is_full or time.monotonic() >= self._next_full_listing_at:
                    await self._list_everything()
                else:
                    since_ms = _clock_ms() - int(_POLL_WINDOW_S * 1000)
                    await self._list_namespace(after=f"{since_ms:013d}")
            except KvferryError as error:
                self._report(Listing(error=str(error)))
            except Exception as error:
                # The leader must hear of it, or it would trust its index for ever.
                log.exception("the listing of the object store failed")
                self._report(Listing(error=f"the listing failed with {type(error).__name__}"))
            await asyncio.sleep(_POLL_INTERVAL_S)

    async def _list_everything(self) -> None:
        """Report the whole namespace, and then delete the store's oldest objects if it is full."""
        listed = await self._list_namespace(after="")
        self._report_removed(self._seen - listed)
        objects = [each async for each in self._bucket.list(ROOT)]
        self._stored_bytes = sum(each.size for each in objects)
        self._counted_unseen = {
            name
            for name, _ in objects
            if name.namespace == self._watch.namespace and name.batch not in self._seen
        }
        self._next_full_listing_at = time.monotonic() + _FULL_LISTING_INTERVAL_S
        if self._stored_bytes > self._max_bytes:
            await self._delete_oldest(objects)

    async def _list_namespace(self, after: str) -> set[str]:
        """Report the new batches whose names sort after `after`. Return all whole ones' names."""
        sizes: dict[str, dict[int, int]] = defaultdict(dict)  # by batch and rank
        async for name, size in self._bucket.list(f"{ROOT}/{self._watch.namespace}", after):
            sizes[name.batch][name.rank] = size
        all_ranks = set(range(self._watch.ranks))
        whole = {batch for batch, by_rank in sizes.items() if by_rank.keys() >= all_ranks}
        for names in _pages(sorted(whole - self._seen), _BATCHES_READ_AT_ONCE):
            batches = await asyncio.gather(*(self._read(name, sizes[name][0]) for name in names))
            self._seen.update(names)
            self._stored_bytes += sum(
                size
                for batch in names
                for rank, size in sizes[batch].items()
                if ObjectName(self._watch.namespace, batch, rank) not in self._counted_unseen
            )
            self._report(Listing(added=filter(None, batches)))
        self._report(Listing(complete=True))
        return whole

    async def _read(self, batch: str, size: int) -> Batch | None:
        """Read a batch's block metadata from rank 0's object. Return None if that is unusable."""
        name = ObjectName(self._watch.namespace, batch, 0)
        format = ObjectFormat(name, self._watch.block_bytes)
        try:
            return format.read_batch(
                await self._bucket.get(name, format.metadata_offset(size), size)
            )
        except KvferryError as error:
            if "batch" not in error.metadata:
                raise
            log.warning("ignoring a batch in the object store: %s", error)
            return None

    async def _delete_oldest(self, objects: list[StoredObject]) -> None:
        """Delete whole batches, of any namespace, until the store is well within its size."""
        to_delete: list[ObjectName] = []
        left_bytes = self._stored_bytes
        for name, size in sorted(objects, key=lambda each: each.name.batch):
            has_room = left_bytes <= self._max_bytes * _FILL_AFTER_DELETING
            if has_room and name.batch != to_delete[-1].batch:
                break
            to_delete.append(name)
            left_bytes -= size
        try:
            await self._bucket.delete(to_delete)
        except KvferryError as error:
            log.warning("the object store holds more than --object-store-size: %s", error)
            self._deleting_failed = True
            return
        self._stored_bytes, self._deleting_failed = left_bytes, False
        self._report_removed({n.batch for n in to_delete if n.namespace == self._watch.namespace})

    def _report_removed(self, names: set[str]) -> None:
        self._seen -= names
        for page in _pages(sorted(names), _NAMES_PER_LISTING):
            self._report(Listing(removed=page))

    def _report(self, listing: Listing) -> None:
        listing.namespace, listing.stored_bytes = self._watch.namespace, self._stored_bytes
        listing.clock_ms = _clock_ms()
        self._send(Notice(listing=listing))


def _clock_ms() -> int:
    return time.time_ns() // 1_000_000


def _pages(items: Sequence[T], length: int) -> Iterator[Sequence[T]]:
    return (items[start : start + length] for start in range(0, len(items), length))
