"""The client for asyncio.

It is the blocking client with each wait moved to a thread of its own. gRPC's own asyncio layer
wants one event loop for the whole process, which a library inside someone's engine cannot promise.
"""

import asyncio
from collections.abc import Callable, Coroutine, Generator, Sequence
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from kvferry.client.attachment import Attachment
from kvferry.client.base_future import BaseFuture
from kvferry.client.blocking import Client
from kvferry.client.payload import Exchange
from kvferry.client.resources import start_thread
from kvferry.errors import InvalidRequest
from kvferry.protocol.channels import DEFAULT_LEADER, Tls
from kvferry.types.blocks import Blocks
from kvferry.types.results import TransferResult
from kvferry.validation import limits
from kvferry.validation.limits import DEFAULT_TIMEOUT_S

P = ParamSpec("P")
R = TypeVar("R")


class _Waits:
    """Runs each of one client's blocking calls on its own thread, up to a limit."""

    def __init__(self) -> None:
        self._open: set[BaseFuture[Any]] = set()

    def start(self, function: Callable[[], R], limited: bool = True) -> BaseFuture[R]:
        """Closing and fencing are not `limited`, since they are how other waits are ended."""
        if limited:
            limits.ASYNC_WAITS.check(len(self._open) + 1)
        future: BaseFuture[R] = BaseFuture()
        start_thread(partial(future._end_with, function), "kvferry-async")
        self._open.add(future)
        future._when_done(partial(self._open.discard, future))
        return future


def _in_thread(
    method: Callable[Concatenate[Client, P], R], limited: bool = True
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, R]]:
    @wraps(method)
    async def call(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await self._waits.start(partial(method, self._client, *args, **kwargs), limited)

    return call


def _at_once(
    method: Callable[Concatenate[Client, P], R],
) -> Callable[Concatenate["AsyncClient", P], R]:
    @wraps(method)
    def call(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return method(self._client, *args, **kwargs)

    return call


def _attaching(
    method: Callable[Concatenate[Client, P], Attachment],
) -> Callable[Concatenate["AsyncClient", P], "AsyncAttachment"]:
    @wraps(method)
    def call(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> AsyncAttachment:
        return AsyncAttachment(partial(method, self._client, *args, **kwargs), self._waits)

    return call


class AsyncAttachment:
    """Made by `AsyncClient.attach`. Await it, or use it with `async with`; see `Attachment`."""

    def __init__(self, attach: Callable[[], Attachment], waits: _Waits) -> None:
        self._attach: Callable[[], Attachment] | None = attach
        self._waits = waits

    @property
    def pool(self) -> str:
        return self._attachment.pool

    @property
    def group(self) -> str:
        return self._attachment.group

    @property
    def rank(self) -> int:
        return self._attachment.rank

    @property
    def blocks(self) -> int:
        return self._attachment.blocks

    @property
    def block_bytes(self) -> int:
        return self._attachment.block_bytes

    @property
    def attached(self) -> bool:
        return self._attachment.attached

    @property
    def closed(self) -> bool:
        return self._attachment.closed

    async def wait_attached(self, timeout: float) -> bool:
        return await self._waits.start(partial(self._attachment.wait_attached, timeout))

    async def fence(self, timeout: float, *, pool: str | None = None) -> bool:
        fence = partial(self._attachment.fence, timeout, pool=pool)
        return await self._waits.start(fence, limited=False)

    async def close(self, timeout: float = limits.DEFAULT_HEARTBEAT_TIMEOUT_S) -> bool:
        return await self._waits.start(partial(self._attachment.close, timeout), limited=False)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._attach is None:
            return self._still_open()
        attaching = self._waits.start(self._attach)
        try:
            self._attachment = await attaching
        except asyncio.CancelledError:
            attaching._when_done(partial(_close_unwanted, attaching))
            raise
        self._attach = None  # It holds the tensors.
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _still_open(self) -> Self:
        if self.closed:
            raise InvalidRequest(f"pool {self.pool} has been detached; call attach again")
        return self


def _close_unwanted(attaching: BaseFuture[Attachment]) -> None:
    """Detach what was attached for a task that has been cancelled, and so cannot close it."""
    if attaching.exception() is None:
        start_thread(attaching.result().close, "kvferry-async")


class AsyncClient:
    """`Client`, with each method that waits made a coroutine.

    What returns a future does not wait: it submits at once, and the future is awaited.
    A write or a read takes its place in the order when its coroutine starts.
    """

    def __init__(
        self, leader: str = DEFAULT_LEADER, *, token: str | None = None, tls: Tls | None = None
    ) -> None:
        self._client = Client(leader, token=token, tls=tls)
        self._waits = _Waits()

    transfer = _at_once(Client.transfer)
    open_cache = _at_once(Client.open_cache)
    offer = _at_once(Client.offer)
    take = _at_once(Client.take)
    decline = _at_once(Client.decline)
    locate = _at_once(Client.locate)
    attach = _attaching(Client.attach)
    state = _in_thread(Client.state)
    wait_ready = _in_thread(Client.wait_ready)
    wait_settled = _in_thread(Client.wait_settled)
    close = _in_thread(Client.close, limited=False)

    async def write(
        self,
        target: Blocks,
        buffers: Sequence[Any],
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
        priority: int = 0,
    ) -> TransferResult:
        return await self._exchange(self._client._begin_write(target, buffers, timeout, priority))

    async def read(
        self, source: Blocks, *, timeout: float = DEFAULT_TIMEOUT_S, priority: int = 0
    ) -> list[bytes]:
        return await self._exchange(self._client._begin_read(source, timeout, priority))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        await self.close(cancel=error_type is not None)

    async def _exchange(self, exchange: Exchange[R]) -> R:
        try:
            return await exchange.start()
        except asyncio.CancelledError:
            exchange.cancel()
            raise
