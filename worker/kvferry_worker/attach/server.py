"""Takes engines' memory as pools; proto/kvferry/v1/attach.proto describes the exchange.

A refusal is sent, and a connection is closed, only after the memory has been let go: engines take
that as proof. Whatever may block runs on a thread of its own, so no engine waits for another's.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, TypeVar

from kvferry.daemon import descriptors
from kvferry.errors import (
    InvalidRequest,
    IoError,
    KvferryError,
    PoolDetached,
    WorkerLost,
    encode_error,
)
from kvferry.protocol.frames import receive_frame, send_frame
from kvferry.types.format import Format, decode_format
from kvferry.v1.attach_pb2 import AttachResponse
from kvferry.v1.types_pb2 import Error
from kvferry.validation import limits
from kvferry.validation.requests import check_name
from kvferry_worker.attach import engine_memory
from kvferry_worker.attach.socket_file import SocketFile, readable
from kvferry_worker.control.leader_connection import Link
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.inventory import Inventory
from kvferry_worker.memory.pools import MemoryPool
from kvferry_worker.threads import NoThread, in_thread
from kvferry_worker.transfers.executor import Copies

log = logging.getLogger("kvferry.worker")

T = TypeVar("T")

_HANDSHAKE_TIMEOUT_S = 5
# Connections whose request has not arrived. One more ends the oldest of them.
_MAX_SILENT_CONNECTIONS = 64
# Connections whose request has arrived: engines that are attached, attaching or detaching.
_MAX_ENGINES = 2 * limits.POOLS_PER_WORKER.maximum


class _Offer(NamedTuple):
    pool: MemoryPool
    format: Format


class AttachServer:
    """Owns engines' connections to the attach socket, and the pool that each one attached."""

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
        self._silent: dict[socket.socket, None] = {}  # oldest first
        self._engines: set[socket.socket] = set()

    async def serve(self, socket_file: SocketFile) -> None:
        async with asyncio.TaskGroup() as tasks:
            await socket_file.serve(lambda new: tasks.create_task(self._serve_engine(new)))

    async def _serve_engine(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(_HANDSHAKE_TIMEOUT_S)
            try:
                await self._hold_pool(connection)
            except Exception as failure:  # noqa: BLE001 - one engine's failure must not end the rest
                if refusal := _as_refusal(failure):
                    send_frame(connection, AttachResponse(error=refusal).SerializeToString())
            finally:
                self._engines.discard(connection)

    async def _hold_pool(self, connection: socket.socket) -> None:
        """Attach the engine's memory, keep it until the engine hangs up, and let go of it."""
        pool, format = await self._await_offer(connection)
        try:
            await self._attach(connection, pool, format)
            log.info("attached", extra={"pool": pool.name, "blocks": pool.capacity})
            send_frame(connection, AttachResponse().SerializeToString())
            await readable(connection)
        finally:
            detaching = asyncio.create_task(self._detach(pool))
            try:
                await asyncio.shield(detaching)
            finally:
                await detaching  # Even a worker that shuts down must not close the socket earlier.

    async def _detach(self, pool: MemoryPool) -> None:
        """Stop the copies on a pool and release its memory, however far its attach had come."""
        if attached := self._inventory.pools.get(pool.name) is pool:
            self._link.drop(pool.name)
            await self._copies.stop_all(PoolDetached(f"pool {pool.name} was detached"), pool)
        try:
            await in_thread(pool.close)
        except NoThread:
            pool.close()  # A pause is better than keeping a dead engine's memory.
        if attached:
            log.info("detached", extra={"pool": pool.name})

    async def _await_offer(self, connection: socket.socket) -> _Offer:
        loop = asyncio.get_running_loop()
        if len(self._silent) >= _MAX_SILENT_CONNECTIONS:
            del self._silent[oldest := next(iter(self._silent))]
            oldest.shutdown(socket.SHUT_RD)  # Its thread then reads end-of-file.

        def heard() -> None:
            self._silent.pop(connection, None)
            self._engines.add(connection)

        self._silent[connection] = None
        try:
            on_request = partial(loop.call_soon_threadsafe, heard)
            return await in_thread(partial(self._receive_offer, connection, on_request))
        finally:
            self._silent.pop(connection, None)

    def _receive_offer(self, connection: socket.socket, on_request: Callable[[], object]) -> _Offer:
        with receive_frame(connection) as (message, files):
            if (engines := len(self._engines)) >= _MAX_ENGINES:
                limits.POOLS_PER_WORKER.check(engines + 1)
            on_request()
            request = engine_memory.decode_request(message)
            if (request.group, request.rank) != self._place or not request.memory_id:
                raise InvalidRequest(f"give a memory_id, and the group and rank {self._place}")
            check_name(request.pool, "pool")
            format = decode_format(request.format)
            return _Offer(engine_memory.open_pool(request, files, self._copier), format)

    async def _attach(self, connection: socket.socket, pool: MemoryPool, format: Format) -> None:
        # The slow steps come before the lock, so that other engines can attach meanwhile.
        if pool.gpu is None:
            warm_up = partial(engine_memory.fault_in, pool)
        else:
            warm_up = partial(self._inventory.page_lock, pool.gpu)
        await _unless_hung_up(connection, in_thread(warm_up))
        await _unless_hung_up(connection, self._one_at_a_time.acquire())
        preparing = in_thread(partial(self._inventory.prepare, format, pool.block_bytes, [pool]))
        try:
            await self._link.add(await _unless_hung_up(connection, asyncio.shield(preparing)))
        finally:
            # If the engine has left while the disk hangs, the next one must still wait its turn.
            preparing.add_done_callback(lambda _: self._one_at_a_time.release())
            del preparing  # It may hold an exception whose traceback holds this frame.


async def _unless_hung_up(connection: socket.socket, step: Awaitable[T]) -> T:
    """Await `step`, but cancel it and raise TimeoutError if the engine hangs up first."""
    loop = asyncio.get_running_loop()

    def give_up() -> None:
        loop.remove_reader(connection.fileno())
        scope.reschedule(0)

    async with asyncio.timeout(None) as scope:
        loop.add_reader(connection.fileno(), give_up)
        try:
            return await step
        finally:
            loop.remove_reader(connection.fileno())
            del step  # It may hold an exception whose traceback holds this frame.


def _as_refusal(failure: Exception) -> Error | None:
    """Log why an attach failed, and return what to tell the engine. None if it has hung up."""
    if descriptors.is_shortage(failure):
        descriptors.report_shortage()
        # An engine tries again after this error, until its own timeout.
        return encode_error(WorkerLost(f"the worker {descriptors.describe_shortage()}"))
    if isinstance(failure, KvferryError):
        log.warning("refused to attach: %s", failure)
        return encode_error(failure)
    if isinstance(failure, ConnectionError | TimeoutError):
        return None
    log.error("an attach failed", exc_info=failure)
    return encode_error(IoError(f"the worker could not attach the memory: {failure!r}"))
