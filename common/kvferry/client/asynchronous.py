"""`AsyncClient`, the client for asyncio.

It wraps the blocking client, and runs each blocking call on its own thread. It does not use
grpc.aio, which needs the whole process to have one event loop: a library inside an engine cannot
guarantee that.
"""

import asyncio
from collections.abc import Callable, Coroutine, Generator, Sequence
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from kvferry.client.attachment import Attachment
from kvferry.client.base_future import BaseFuture
from kvferry.client.blocking import Client
from kvferry.client.os_resources import start_thread
from kvferry.client.read_write import StreamingTransfer
from kvferry.errors import InvalidRequest
from kvferry.protocol.channels import DEFAULT_LEADER
from kvferry.protocol.tls import Tls
from kvferry.results import TransferResult
from kvferry.types.blocks import Blocks
from kvferry.validation import limits
from kvferry.validation.limits import DEFAULT_TIMEOUT_S

P = ParamSpec("P")
R = TypeVar("R")


class _BlockingCalls:
    """Runs one client's blocking calls, each on its own thread, and limits how many run at once."""

    def __init__(self) -> None:
        self._running: set[BaseFuture[Any]] = set()

    def start(self, function: Callable[[], R], enforce_limit: bool = True) -> BaseFuture[R]:
        """Run `function` on a new thread, and return an awaitable future of its result.

        Closing and fencing are exempt from the limit, because they are how other calls are ended.
        """
        if enforce_limit:
            limits.ASYNC_WAITS.check(len(self._running) + 1)
        future: BaseFuture[R] = BaseFuture()
        start_thread(partial(future._complete_with, function), "kvferry-async")
        self._running.add(future)
        future._when_done(partial(self._running.discard, future))
        return future


def _as_coroutine(
    method: Callable[Concatenate[Client, P], R], enforce_limit: bool = True
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, R]]:
    """Wrap a blocking method of `Client` as a coroutine that runs it on a thread."""

    @wraps(method)
    async def call(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await self._blocking_calls.start(
            partial(method, self._client, *args, **kwargs), enforce_limit
        )

    return call


def _delegate(
    method: Callable[Concatenate[Client, P], R],
) -> Callable[Concatenate["AsyncClient", P], R]:
    """Wrap a method of `Client` that returns a future without blocking."""

    @wraps(method)
    def call(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return method(self._client, *args, **kwargs)

    return call


def _as_async_attach(
    method: Callable[Concatenate[Client, P], Attachment],
) -> Callable[Concatenate["AsyncClient", P], "AsyncAttachment"]:
    """Wrap `Client.attach`, so that its result works with both `await` and `async with`."""

    @wraps(method)
    def call(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> AsyncAttachment:
        return AsyncAttachment(partial(method, self._client, *args, **kwargs), self._blocking_calls)

    return call


class AsyncAttachment:
    """Made by `AsyncClient.attach`: an `Attachment` whose blocking methods are coroutines.

    Await it, or use it in `async with`, to attach the memory. Its attributes can be read only after
    that.
    """

    def __init__(self, attach: Callable[[], Attachment], blocking_calls: _BlockingCalls) -> None:
        self._attach: Callable[[], Attachment] | None = attach
        self._blocking_calls = blocking_calls

    @property
    def pool(self) -> str:
        """The pool's name."""
        return self._attachment.pool

    @property
    def group(self) -> str:
        """The worker's group."""
        return self._attachment.group

    @property
    def rank(self) -> int:
        """The worker's rank."""
        return self._attachment.rank

    @property
    def blocks(self) -> int:
        """The number of blocks in the memory."""
        return self._attachment.blocks

    @property
    def block_bytes(self) -> int:
        """The size of one block, summed over all the tensors."""
        return self._attachment.block_bytes

    @property
    def attached(self) -> bool:
        """Whether a worker has the memory attached right now."""
        return self._attachment.attached

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._attachment.closed

    async def wait_attached(self, timeout: float) -> bool:
        """Wait until the memory is attached. See `Attachment.wait_attached`."""
        return await self._blocking_calls.start(partial(self._attachment.wait_attached, timeout))

    async def fence(self, timeout: float, *, pool: str | None = None) -> bool:
        """Make sure that no earlier transfer can touch the memory. See `Attachment.fence`."""
        fence = partial(self._attachment.fence, timeout, pool=pool)
        return await self._blocking_calls.start(fence, enforce_limit=False)

    async def close(self, timeout: float = limits.DEFAULT_HEARTBEAT_TIMEOUT_S) -> bool:
        """Detach the memory permanently. See `Attachment.close`."""
        return await self._blocking_calls.start(
            partial(self._attachment.close, timeout), enforce_limit=False
        )

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._attach is None:
            # The memory was attached by an earlier `await`.
            if self.closed:
                raise InvalidRequest(f"pool {self.pool} has been detached; call attach again")
            return self
        attaching = self._blocking_calls.start(self._attach)
        try:
            self._attachment = await attaching
        except asyncio.CancelledError:
            attaching._when_done(partial(_close_abandoned, attaching))
            raise
        self._attach = None  # The function would keep the tensors alive after `close`.
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _close_abandoned(attaching: BaseFuture[Attachment]) -> None:
    """Detach memory that was attached for a task that has since been cancelled."""
    if attaching.exception() is None:
        start_thread(attaching.result().close, "kvferry-async")


class AsyncClient:
    """A `Client` for asyncio, with the same arguments, methods and errors.

    The methods that block in `Client` are coroutines here. Those that return a future are plain
    methods: they submit the call at once, and the future can be awaited. A write or a read takes
    its place in the order of calls when its coroutine starts to run. Leaving an `async with` block
    closes the client.
    """

    def __init__(
        self, leader: str = DEFAULT_LEADER, *, token: str | None = None, tls: Tls | None = None
    ) -> None:
        self._client = Client(leader, token=token, tls=tls)
        self._blocking_calls = _BlockingCalls()

    transfer = _delegate(Client.transfer)
    open_cache = _delegate(Client.open_cache)
    offer = _delegate(Client.offer)
    take = _delegate(Client.take)
    decline = _delegate(Client.decline)
    locate = _delegate(Client.locate)
    drain = _delegate(Client.drain)
    cancel_drain = _delegate(Client.cancel_drain)
    attach = _as_async_attach(Client.attach)
    state = _as_coroutine(Client.state)
    wait_ready = _as_coroutine(Client.wait_ready)
    wait_settled = _as_coroutine(Client.wait_settled)
    close = _as_coroutine(Client.close, enforce_limit=False)

    async def write(
        self,
        target: Blocks,
        buffers: Sequence[Any],
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
        priority: int = 0,
    ) -> TransferResult:
        """Fill blocks with the caller's bytes. See `Client.write`.

        Cancelling the task cancels the write, and the buffers may then be changed at once.
        """
        return await self._run_streaming(
            self._client._begin_write(target, buffers, timeout, priority)
        )

    async def read(
        self, source: Blocks, *, timeout: float = DEFAULT_TIMEOUT_S, priority: int = 0
    ) -> list[bytes]:
        """Return the bytes of blocks, for each rank. See `Client.read`."""
        return await self._run_streaming(self._client._begin_read(source, timeout, priority))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        await self.close(cancel=error_type is not None)

    async def _run_streaming(self, transfer: StreamingTransfer[R]) -> R:
        try:
            return await transfer.start()
        except asyncio.CancelledError:
            transfer.cancel()
            raise
