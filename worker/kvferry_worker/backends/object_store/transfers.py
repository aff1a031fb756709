"""Runs one upload or download. The object store's client only ever touches buffers of its own.

Another backend copies the blocks between those buffers and the pool. So a request that hangs can
be abandoned at once, and a block reaches its target only after its checksum has been checked.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import IoError
from kvferry.v1.types_pb2 import POOL_KIND_HOST
from kvferry.v1.worker_pb2 import Download, Upload
from kvferry.validation.ids import ID, Ids
from kvferry.validation.requests import check_counts
from kvferry_worker.backends.interface import CopySpec, RunCopy, TaskPlan
from kvferry_worker.backends.object_store.object_format import ObjectFormat, ObjectName
from kvferry_worker.copy.copier import Copier
from kvferry_worker.errors import as_kvferry_error
from kvferry_worker.memory.host import allocate
from kvferry_worker.memory.pools import MemoryPool, PoolBlocks
from kvferry_worker.memory.slices import decode_ranges

if TYPE_CHECKING:  # It imports obstore, which is optional.
    from kvferry_worker.backends.object_store.bucket import Bucket

_MAX_REQUEST_BYTES = 8 << 20
# Reading this many bytes that are not needed is cheaper than making another request.
_MAX_GAP_BYTES = 1 << 20


class Context(NamedTuple):
    """What all of a worker's uploads and downloads share."""

    bucket: Bucket
    copier: Copier
    rank: int
    timeout_s: float  # A whole download may take this long.


class UploadPlan(TaskPlan):
    """Writes a copy's source blocks as this rank's object of a new batch."""

    def __init__(self, copy: CopySpec, upload: Upload, context: Context) -> None:
        super().__init__()
        self._copy, self._upload, self._context = copy, upload, context

    async def run(self, run_copy: RunCopy) -> None:
        source, batch, context = self._copy.source, self._upload.batch, self._context
        assert source is not None
        name = ObjectName(self._upload.namespace, batch.name, context.rank)
        format, count = ObjectFormat(name, source.pool.block_bytes), len(source.ids)
        data = await asyncio.to_thread(allocate, format.size(count))
        staged = _blocks_in(data, format, np.arange(count, dtype=ID), context.copier)
        await run_copy(replace(self._copy, target=staged, objects=None))
        await asyncio.to_thread(format.finish, data.data, batch)
        await context.bucket.put(name, data.data)
        self.moved_bytes = source.total_bytes


class _Request(NamedTuple):
    """One read of a range of an object: the blocks in it, in ascending order, and their targets."""

    format: ObjectFormat
    indices: Ids
    target: PoolBlocks


class DownloadPlan(TaskPlan):
    """Fills a copy's target blocks from the object store, with several requests at a time."""

    def __init__(
        self, copy: CopySpec, download: Download, context: Context, connections: asyncio.Semaphore
    ) -> None:
        """Each request holds one of `connections` until its blocks are in the target."""
        super().__init__()
        self._copy, self._download = copy, download
        self._context, self._connections = context, connections

    async def run(self, run_copy: RunCopy) -> None:
        timeout_s, requests = self._context.timeout_s, list(self._requests())
        try:
            async with asyncio.timeout(timeout_s), asyncio.TaskGroup() as tasks:
                for request in requests:
                    tasks.create_task(self._read(request, run_copy))
        except TimeoutError:
            raise IoError(
                f"the object store did not deliver {self._copy.total_bytes:,} bytes within the"
                f" --object-store-timeout of {timeout_s:g} s"
            ) from None
        except ExceptionGroup as failures:
            raise as_kvferry_error(failures.exceptions[0]) from None

    async def _read(self, request: _Request, run_copy: RunCopy) -> None:
        """Make one request, verify its blocks, and copy them into their targets."""
        format, indices, target = request
        first, end = int(indices[0]), int(indices[-1]) + 1
        bucket, copier = self._context.bucket, self._context.copier
        async with self._connections:
            data = await bucket.get(format.name, first * format.stride, end * format.stride)
            await asyncio.to_thread(format.check_blocks, data, first, indices.tolist())
            source = _blocks_in(np.frombuffer(data, np.uint8), format, indices - first, copier)
            size = target.total_bytes
            await run_copy(
                replace(self._copy, source=source, target=target, total_bytes=size, objects=None)
            )
            self.moved_bytes += size

    def _requests(self) -> Iterator[_Request]:
        """Yield the requests, beginning with those for the first targets."""
        batches = [(each.batch, np.frombuffer(each.ids, ID)) for each in self._download.batches]
        targets, first_row = self._targets_by_rank(), 0
        for batch, indices in batches:
            rows = first_row + indices.argsort()
            for rank, target in targets.items():
                name = ObjectName(self._download.namespace, batch, rank)
                format = ObjectFormat(name, target.pool.block_bytes)
                ascending = indices[rows - first_row]
                for run in _runs_to_request(ascending.tolist(), format.stride):
                    blocks = PoolBlocks(target.pool, target.ids[rows[run]])
                    yield _Request(format, ascending[run], blocks)
            first_row += len(indices)

    def _targets_by_rank(self) -> dict[int, PoolBlocks]:
        """Return the part of the target blocks that each rank's objects fill."""
        target, rank, copier = self._copy.target, self._context.rank, self._context.copier
        assert target is not None
        listed = sum(len(each.ids) for each in self._download.batches) // ID.itemsize
        check_counts(listed, len(target.ids))
        if not self._download.slices:
            return {rank: target}
        return {
            each.sender: copier.slice(target, decode_ranges(each.target, target.pool.block_bytes))
            for each in self._download.slices
            if each.receiver == rank
        }


def _runs_to_request(indices: list[int], stride: int) -> Iterator[slice]:
    """Divide the ascending indices of an object's blocks into runs that are one request each."""
    start = 0
    for position in range(1, len(indices)):
        gap_bytes = (indices[position] - indices[position - 1] - 1) * stride
        bytes_before = (indices[position] - indices[start]) * stride
        if gap_bytes > _MAX_GAP_BYTES or bytes_before >= _MAX_REQUEST_BYTES:
            yield slice(start, position)
            start = position
    yield slice(start, len(indices))


def _blocks_in(
    data: NDArray[np.uint8], format: ObjectFormat, ids: Ids, copier: Copier
) -> PoolBlocks:
    """Wrap the bytes of an object, from the start of some block on, as one side of a copy."""
    region = copier.region([data], format.layout(int(ids[-1]) + 1))
    return PoolBlocks(MemoryPool("staging", POOL_KIND_HOST, region), ids)
