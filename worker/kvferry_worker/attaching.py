"""Takes engines' memory as pools; proto/kvferry/v1/attach.proto describes the exchange.

A connection is closed only after its memory has been let go: engines take that as proof.
"""

import asyncio
import contextlib
import logging
import mmap
import os
import socket
import stat
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from google.protobuf.message import DecodeError

from kvferry import limits
from kvferry.checks import check_name, check_understood
from kvferry.errors import InvalidLayout, InvalidRequest, KvferryError, PoolDetached, encode_error
from kvferry.format import Format, decode_format
from kvferry.frames import receive_frame, send_frame
from kvferry.layout import Layout, Segment
from kvferry.v1.attach_pb2 import AttachRequest, AttachResponse
from kvferry.v1.types_pb2 import POOL_KIND_DEVICE
from kvferry_worker.copies import Copies
from kvferry_worker.copying.copier import Copier
from kvferry_worker.gpu import memory as gpu_memory
from kvferry_worker.inventory import Inventory
from kvferry_worker.link import Link
from kvferry_worker.pools import MemoryPool

log = logging.getLogger("kvferry.worker")

_HANDSHAKE_TIMEOUT_S = 5
_CLOSE_TIMEOUT_S = 1  # a CUDA handle that will not close is touched no more all the same
_MAX_CONNECTIONS = 2 * limits.POOLS_PER_WORKER.maximum


class _Offer(NamedTuple):
    pool: MemoryPool
    format: Format


class AttachServer:
    def __init__(
        self,
        place: tuple[str, int],
        inventory: Inventory,
        link: Link,
        copies: Copies,
        copier: Copier,
    ) -> None:
        """`place` is this worker's group and rank."""
        self._place = place
        self._inventory = inventory
        self._link = link
        self._copies = copies
        self._copier = copier
        self._one_at_a_time = asyncio.Lock()

    async def serve(self, listener: socket.socket) -> None:
        room = asyncio.Semaphore(_MAX_CONNECTIONS)
        async with asyncio.TaskGroup() as connections:
            while await room.acquire():
                await _readable(listener)
                try:
                    connection, _ = listener.accept()
                except OSError as error:
                    log.warning("cannot accept an engine: %s", error)
                    await asyncio.sleep(0.1)
                    room.release()
                    continue
                task = connections.create_task(self._serve_engine(connection))
                task.add_done_callback(lambda _: room.release())

    async def _serve_engine(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(_HANDSHAKE_TIMEOUT_S)
            try:
                pool = await self._attach(connection)
            except KvferryError as error:
                log.warning("refused to attach: %s", error)
                send_frame(
                    connection, AttachResponse(error=encode_error(error)).SerializeToString()
                )
                return
            try:
                log.info("attached", extra={"pool": pool.name, "blocks": pool.capacity})
                send_frame(connection, AttachResponse().SerializeToString())
                await _readable(connection)
            finally:
                await self._detach(pool)

    async def _attach(self, connection: socket.socket) -> MemoryPool:
        pool, format = await asyncio.to_thread(self._receive_offer, connection)
        async with self._one_at_a_time:
            prepare = partial(self._inventory.prepare, format, pool.block_bytes, [pool])
            await self._link.add(await asyncio.to_thread(prepare))
        return pool

    async def _detach(self, pool: MemoryPool) -> None:
        self._link.drop(pool.name)
        await self._copies.stop_all(PoolDetached(f"pool {pool.name} was detached"), pool)
        await asyncio.to_thread(pool.close)
        wait = partial(gpu_memory.wait_given_back, _CLOSE_TIMEOUT_S)
        if pool.gpu is not None and not await asyncio.to_thread(wait):
            log.warning("a CUDA handle has not closed, and keeps an engine's memory until it does")
        log.info("detached", extra={"pool": pool.name})

    def _receive_offer(self, connection: socket.socket) -> _Offer:
        with receive_frame(connection) as (message, descriptors):
            try:
                check_understood(request := AttachRequest.FromString(message))
            except DecodeError:
                raise InvalidRequest("the message is not an AttachRequest") from None
            if (request.group, request.rank) != self._place or not request.memory_id:
                raise InvalidRequest(f"give a memory_id, and the group and rank {self._place}")
            name, format = check_name(request.pool, "pool"), decode_format(request.format)
            limits.SEGMENTS_PER_BLOCK.check(len(request.segments))
            segments = (Segment(s.buffer, s.offset, s.stride, s.length) for s in request.segments)
            layout = Layout(request.blocks, tuple(segments))
            if request.cuda_handles:
                buffers: Sequence[object] = self._open_on_gpu(request, layout)
            else:
                buffers = _map(descriptors, layout)
        region = self._copier.region(buffers, layout)
        pool = MemoryPool(name, POOL_KIND_DEVICE, region, request.memory_id)
        pool.spec.attachment_id = request.attachment_id
        return _Offer(pool, format)

    def _open_on_gpu(self, request: AttachRequest, layout: Layout) -> list[gpu_memory.GpuMemory]:
        limits.BUFFERS_PER_POOL.check(len(request.cuda_handles))
        ordinal = self._copier.gpus.find(request.gpu_uuid).ordinal
        buffers = [gpu_memory.open_handle(ordinal, handle) for handle in request.cuda_handles]
        if len({buffer.address for buffer in buffers}) < len(buffers):
            raise InvalidLayout("two handles are of one allocation, so their blocks might overlap")
        layout.check(list(map(len, buffers)))
        return buffers


def _map(descriptors: list[int], layout: Layout) -> list[mmap.mmap | bytes]:
    files = [os.fstat(descriptor) for descriptor in descriptors]
    if not all(stat.S_ISREG(file.st_mode) for file in files):
        raise InvalidLayout("a descriptor is not of shared memory or a file")
    if len({(file.st_dev, file.st_ino) for file in files}) < len(files):
        raise InvalidLayout("two descriptors are of one file, so their blocks might overlap")
    layout.check([file.st_size for file in files])
    ends = [0] * len(files)
    for segment in layout.segments:
        ends[segment.buffer] = max(ends[segment.buffer], segment.end(layout.blocks))
    try:
        # Mapped in full now, so that no transfer pays for page faults.
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        pairs = zip(descriptors, ends, strict=True)
        return [mmap.mmap(descriptor, end, flags) if end else b"" for descriptor, end in pairs]
    except (OSError, ValueError) as error:
        raise InvalidLayout(f"the memory cannot be mapped for writing: {error}") from None


async def _readable(connection: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(connection.fileno())
