"""Removes blocks from the object store: all of them, or those of one tenant.

An object never changes. So the other tenants' blocks of a batch are first written as a new batch,
and the old one is then deleted. A removal that is interrupted loses nothing, and can be repeated.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from kvferry.daemon.lifecycle import all_of
from kvferry.errors import KvferryError
from kvferry.types.block_metadata import BLOCK_METADATA
from kvferry.types.tenants import may_belong_to
from kvferry.v1.worker_pb2 import Batch, ObjectFilter
from kvferry_worker.backends.interface import RunCopy, TaskPlan
from kvferry_worker.backends.object_store.object_format import (
    MAX_END_BYTES,
    ROOT,
    ObjectFormat,
    new_batch_name,
)

if TYPE_CHECKING:  # It imports obstore, which is optional.
    from kvferry_worker.backends.object_store.bucket import Bucket, StoredObject

_BATCHES_AT_ONCE = 16
_REWRITES_AT_ONCE = 2  # Each holds an old and a new object in memory.


class RemovalPlan(TaskPlan):
    """Removes the blocks that a filter selects. `moved_bytes` is by how much the store shrinks."""

    def __init__(self, bucket: Bucket, which: ObjectFilter) -> None:
        super().__init__()
        self._bucket, self._which = bucket, which
        self._rewrites = asyncio.Semaphore(_REWRITES_AT_ONCE)

    async def run(self, run_copy: RunCopy) -> None:
        namespace = self._which.namespace
        batches: dict[tuple[str, str], list[StoredObject]] = defaultdict(list)
        async for stored in self._bucket.list(f"{ROOT}/{namespace}" if namespace else ROOT):
            batches[stored.name.namespace, stored.name.batch].append(stored)
        if self._which.tenant:
            queue = iter(batches.values())
            await all_of(*(self._remove_tenant(queue) for _ in range(_BATCHES_AT_ONCE)))
        elif batches:
            await self._delete([stored for objects in batches.values() for stored in objects])

    async def _remove_tenant(self, queue: Iterator[list[StoredObject]]) -> None:
        """Remove the tenant's blocks from each batch of a queue that other tasks share."""
        for objects in queue:
            rewritten_bytes = 0
            try:
                _, batch = await self._read_description(objects[0])
                metadata = np.frombuffer(batch.notes, BLOCK_METADATA)
                kept = np.flatnonzero(~may_belong_to(metadata, self._which.tenant))
                if len(kept) == len(metadata):
                    continue
                if len(kept):
                    batch.notes = metadata[kept].tobytes()
                    rewritten_bytes = await self._rewrite(objects, batch, kept.tolist())
            except KvferryError as error:
                # A batch that is damaged or partly gone gives no hits, and may hold anything.
                if "batch" not in error.metadata:
                    raise
            await self._delete(objects)
            self.moved_bytes -= rewritten_bytes

    async def _read_description(self, stored: StoredObject) -> tuple[ObjectFormat, Batch]:
        """Read the end of an object, and return its format and the batch that it describes."""
        name, size = stored
        start = max(size - MAX_END_BYTES, 0)
        end = await self._bucket.get(name, start, size) if size else memoryview(b"")
        format = ObjectFormat.from_trailer(name, end)
        return format, format.read_batch(end[format.metadata_offset(size) - start :])

    async def _rewrite(self, objects: list[StoredObject], batch: Batch, kept: list[int]) -> int:
        """Write the blocks at the indices `kept` as the new `batch`, and return its size."""
        written = 0
        async with self._rewrites:
            # With the old batch's time in its name, a watcher's next poll would not find it.
            batch.name = new_batch_name()
            for name, size in objects:
                data = await self._bucket.get(name, 0, size) if size else memoryview(b"")
                old = ObjectFormat.from_trailer(name, data)
                new = ObjectFormat(name._replace(batch=batch.name), old.block_bytes)
                copied = await asyncio.to_thread(_copy_blocks, data, old, kept, new, batch)
                await self._bucket.put(new.name, copied)
                written += len(copied)
        return written

    async def _delete(self, objects: list[StoredObject]) -> None:
        await self._bucket.delete([stored.name for stored in objects])
        self.moved_bytes += sum(stored.size for stored in objects)


def _copy_blocks(
    data: memoryview, old: ObjectFormat, indices: list[int], new: ObjectFormat, batch: Batch
) -> memoryview:
    """Return a new object with some of an old one's blocks, which must be intact."""
    old.check_blocks(data, 0, indices)
    copied, stride = memoryview(bytearray(new.size(len(indices)))), new.stride
    for position, index in enumerate(indices):
        copied[position * stride :][:stride] = data[index * stride :][:stride]
    new.finish(copied, batch)
    return copied
