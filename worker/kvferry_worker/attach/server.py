"""Serves engines' attach requests. proto/kvferry/v1/attach.proto describes the exchange.

A refusal is sent, and a connection is closed, only after the engine's memory has been released,
because engines take either as proof that the worker can no longer write to it. Every step that may
block runs on a thread of its own, so one engine never waits for another.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from kvferry.daemon import descriptors
from kvferry.errors import (
    FormatMismatch,
    GroupNotReady,
    InvalidRequest,
    IoError,
    KvferryError,
    PoolDetached,
    WorkerLost,
    encode_error,
)
from kvferry.protocol.frames import receive_frame, send_frame
from kvferry.types.format import Format, decode_format, encode_format
from kvferry.types.shards import Shard, check_replicas, decode_shards
from kvferry.v1.attach_pb2 import AttachResponse
from kvferry.v1.types_pb2 import Error
from kvferry.v1.worker_pb2 import FormatRequest, Verdict
from kvferry.validation import limits
from kvferry.validation.requests import check_name
from kvferry_worker.attach import engine_memory
from kvferry_worker.attach.socket_file import SocketFile, wait_readable
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.inventory import Inventory, NewPools
from kvferry_worker.memory.pools import MemoryPool
from kvferry_worker.memory.storage import WantedBlocks
from kvferry_worker.settings import WorkerSettings
from kvferry_worker.threads.spawn import ThreadStartError, run_in_new_thread
from kvferry_worker.transfers.executor import CopyExecutor

log = logging.getLogger("kvferry.worker")

T = TypeVar("T")

_HANDSHAKE_TIMEOUT_S = 5
# This bounds the connections whose request has not arrived. One more evicts the oldest of them.
_MAX_PENDING_CONNECTIONS = 64
# This bounds the connections whose request has arrived: engines attaching, attached or detaching.
_MAX_ENGINES = 2 * limits.POOLS_PER_WORKER.maximum


class PoolRegistrar(Protocol):
    """Adds pools to the inventory and removes them, in step with the leader."""

    async def add_pools(self, pools: NewPools) -> None:
        """Add the pools if the leader accepts them, and else raise. Calls must not overlap."""

    async def request_format(self, request: FormatRequest) -> Verdict:
        """Return the leader's consent to a format, or raise. No `add_pools` may overlap with it."""

    async def request_stripes(self, replicas: Sequence[int]) -> tuple[int, ...]:
        """Return the ranks to share blocks with, or raise. No other call may overlap with it."""

    def rejoin_with(self, wanted: WantedBlocks) -> None:
        """Leave the group for a moment, to bring back blocks that were set aside."""

    def drop_pool(self, name: str) -> None:
        """Remove a pool, so that no further copy on it starts."""


class _OpenedPool(NamedTuple):
    """An engine's memory that is mapped but not yet attached, and what the engine said of it."""

    pool: MemoryPool
    format: Format
    shards: tuple[Shard, ...]
    replicas: tuple[int, ...]


class AttachServer:
    """Owns engines' connections to the attach socket, and the pool that each one attached.

    A pool stays attached for exactly as long as its engine keeps the connection open.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        inventory: Inventory,
        registrar: PoolRegistrar,
        executor: CopyExecutor,
        copier: Copier,
    ) -> None:
        self._settings = settings
        self._inventory = inventory
        self._registrar = registrar
        self._executor = executor
        self._copier = copier
        self._pending: dict[socket.socket, None] = {}  # This is an ordered set, oldest first.
        self._engines: set[socket.socket] = set()

    async def serve(self, socket_file: SocketFile) -> None:
        """Serve engines until cancelled, and then detach all their pools."""
        async with asyncio.TaskGroup() as tasks:
            await socket_file.serve(lambda new: tasks.create_task(self._serve_engine(new)))

    async def _serve_engine(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(_HANDSHAKE_TIMEOUT_S)
            try:
                await self._attach_until_disconnected(connection)
            except Exception as failure:  # noqa: BLE001 - one engine's failure must not end the rest
                if refusal := _as_refusal(failure):
                    send_frame(connection, AttachResponse(error=refusal).SerializeToString())
            finally:
                self._engines.discard(connection)

    async def _attach_until_disconnected(self, connection: socket.socket) -> None:
        """Attach the engine's memory, keep it until the engine disconnects, and release it."""
        opened = await self._wait_for_request(connection)
        pool = opened.pool
        try:
            await self._attach(connection, opened)
            log.info("attached", extra={"pool": pool.name, "blocks": pool.capacity})
            send_frame(connection, AttachResponse().SerializeToString())
            await wait_readable(connection)
        finally:
            detaching = asyncio.create_task(self._detach(pool))
            try:
                await asyncio.shield(detaching)
            finally:
                await detaching  # Even a worker that shuts down must not close the socket earlier.

    async def _wait_for_request(self, connection: socket.socket) -> _OpenedPool:
        """Run `_receive_request` on a thread. Until the request arrives, it can be evicted."""
        loop = asyncio.get_running_loop()
        if len(self._pending) >= _MAX_PENDING_CONNECTIONS:
            oldest = next(iter(self._pending))
            del self._pending[oldest]
            oldest.shutdown(socket.SHUT_RD)  # Its thread then reads end-of-file.

        def count_as_engine() -> None:
            self._pending.pop(connection, None)
            self._engines.add(connection)

        self._pending[connection] = None
        try:
            on_request = partial(loop.call_soon_threadsafe, count_as_engine)
            return await run_in_new_thread(partial(self._receive_request, connection, on_request))
        finally:
            self._pending.pop(connection, None)

    def _receive_request(
        self, connection: socket.socket, on_request: Callable[[], object]
    ) -> _OpenedPool:
        """Read and check the engine's request, and open its memory. This blocks."""
        with receive_frame(connection) as (message, files):
            engines = len(self._engines)
            if engines >= _MAX_ENGINES:
                limits.POOLS_PER_WORKER.check(engines + 1)  # This raises the limit's usual error.
            on_request()
            request = engine_memory.decode_request(message)
            group, rank = self._settings.group, self._settings.rank
            if (request.group, request.rank) != (group, rank):
                raise InvalidRequest(
                    f"this socket belongs to rank {rank} of group {group}, but the request names"
                    f" rank {request.rank} of group {request.group!r:.60}"
                )
            if not request.memory_id:
                raise InvalidRequest("the request has no memory_id")
            check_name(request.pool, "pool")
            format = decode_format(request.format)
            block_bytes = sum(segment.length for segment in request.segments)
            shards = decode_shards(request.shards, block_bytes)
            replicas = check_replicas(request.replicas, rank, self._settings.ranks)
            pool = engine_memory.open_pool(request, files, self._copier)
            return _OpenedPool(pool, format, shards, replicas)

    async def _attach(self, connection: socket.socket, opened: _OpenedPool) -> None:
        """Prepare the memory for fast copies, and add the pool with the leader's consent."""
        pool, format, lock = opened.pool, opened.format, self._inventory.changing
        if pool.spec.identity:
            # An engine that must wait for its group asks often, so it is spared the slow steps.
            await _unless_disconnected(connection, lock.acquire())
            try:
                await self._agree_on_format(pool, format)
            finally:
                lock.release()
        # The slow steps come before the lock, so that other engines can attach meanwhile.
        if pool.gpu is None:
            warm_up = partial(engine_memory.fault_in, pool)
        else:
            warm_up = partial(self._inventory.page_lock, pool.gpu)
        await _unless_disconnected(connection, run_in_new_thread(warm_up))
        await _unless_disconnected(connection, lock.acquire())
        preparing = None
        try:
            if pool.spec.identity:
                format = await self._agree_on_format(pool, format)
            stripe_ranks = self._settings.limit_stripe_width(opened.replicas, pool.block_bytes)
            if stripe_ranks and not self._inventory.block_bytes:
                stripe_ranks = await self._registrar.request_stripes(stripe_ranks)
            prepare = partial(
                self._inventory.prepare, shards=opened.shards, stripe_ranks=stripe_ranks
            )
            preparing = run_in_new_thread(partial(prepare, format, pool.block_bytes, [pool]))
            new_pools = await _unless_disconnected(connection, asyncio.shield(preparing))
            await self._add_pools(new_pools, pool)
        finally:
            if preparing is None:
                lock.release()
            else:
                # If this engine left while `prepare` hangs on the disk, the next must still wait.
                preparing.add_done_callback(lambda _: lock.release())
            del preparing  # It may hold an exception whose traceback holds this frame.

    async def _agree_on_format(self, pool: MemoryPool, format: Format) -> Format:
        """Return the format to attach an engine with an identity under, or raise why not yet."""
        request = FormatRequest(
            format=encode_format(format),
            block_bytes=pool.block_bytes,
            layer_groups=pool.spec.layer_groups,
        )
        verdict = await self._registrar.request_format(request)
        model_id = verdict.model_id if verdict.HasField("model_id") else None
        wanted = WantedBlocks(verdict.format_name, format, pool.block_bytes, model_id)
        if self._inventory.can_bring_back(wanted):
            self._registrar.rejoin_with(wanted)
            raise GroupNotReady("the worker is bringing back the disk blocks of this format")
        return format if model_id is None else replace(format, model_id=model_id)

    async def _add_pools(self, new_pools: NewPools, pool: MemoryPool) -> None:
        """Have the leader accept the pools, of which `pool` is the engine's."""
        try:
            await self._registrar.add_pools(new_pools)
        except FormatMismatch as error:
            if not pool.spec.identity or error.metadata.get("field") == "stripe_ranks":
                raise
            # The leader had agreed, so another engine has reached another rank since. The next
            # attempt learns whether to adopt that engine's model id, to wait, or to give up.
            raise GroupNotReady(f"another engine is attaching: {error}") from None

    async def _detach(self, pool: MemoryPool) -> None:
        """Stop the copies on a pool and release its memory, however far its attach had come."""
        was_attached = self._inventory.pools.get(pool.name) is pool
        if was_attached:
            self._registrar.drop_pool(pool.name)
            await self._executor.stop_all(PoolDetached(f"pool {pool.name} was detached"), pool)
        try:
            await run_in_new_thread(pool.close)
        except ThreadStartError:
            pool.close()  # Blocking the event loop is better than keeping a dead engine's memory.
        if was_attached:
            log.info("detached", extra={"pool": pool.name})


async def _unless_disconnected(connection: socket.socket, step: Awaitable[T]) -> T:
    """Await `step`, but cancel it and raise TimeoutError if the engine disconnects first."""
    loop = asyncio.get_running_loop()

    def cancel_step() -> None:
        loop.remove_reader(connection.fileno())
        timeout.reschedule(0)

    async with asyncio.timeout(None) as timeout:
        # The engine sends nothing after its request, so a readable socket means end-of-file.
        loop.add_reader(connection.fileno(), cancel_step)
        try:
            return await step
        finally:
            loop.remove_reader(connection.fileno())
            del step  # It may hold an exception whose traceback holds this frame.


def _as_refusal(failure: Exception) -> Error | None:
    """Log why an attach failed, and return what to tell the engine, or None if it has left."""
    if descriptors.is_shortage(failure):
        descriptors.report_shortage()
        # An engine tries again after this error, until its own timeout.
        return encode_error(WorkerLost(f"the worker {descriptors.describe_shortage()}"))
    if isinstance(failure, KvferryError):
        # An engine repeats its request for as long as the group's format keeps it waiting.
        is_waiting = isinstance(failure, GroupNotReady) or "waiting" in failure.metadata
        log.log(logging.DEBUG if is_waiting else logging.WARNING, "refused to attach: %s", failure)
        return encode_error(failure)
    if isinstance(failure, ConnectionError | TimeoutError):
        return None
    log.error("an attach failed", exc_info=failure)
    return encode_error(IoError(f"the worker could not attach the memory: {failure!r}"))
