"""The client for asyncio.

It is the blocking client with its waits moved to threads. gRPC's own asyncio layer wants one event
loop for the whole process, which a library inside someone's engine cannot promise.
"""

import asyncio
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from kvferry import limits
from kvferry.blocks import Blocks
from kvferry.channels import DEFAULT_LEADER, Tls
from kvferry.client.attachment import Attachment
from kvferry.client.blocking import Client
from kvferry.client.payload import Exchange
from kvferry.limits import DEFAULT_TIMEOUT_S
from kvferry.results import TransferResult

P = ParamSpec("P")
R = TypeVar("R")


def _in_thread(
    method: Callable[Concatenate[Client, P], R],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, R]]:
    @wraps(method)
    async def call(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await self._run(partial(method, self._client, *args, **kwargs))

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
        return AsyncAttachment(partial(method, self._client, *args, **kwargs))

    return call


class AsyncAttachment:
    """Made by `AsyncClient.attach`. Await it, or use it with `async with`; see `Attachment`."""

    def __init__(self, attach: Callable[[], Attachment]) -> None:
        self._attach = attach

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
        return await asyncio.to_thread(self._attachment.wait_attached, timeout)

    async def fence(self, timeout: float, *, pool: str | None = None) -> bool:
        return await asyncio.to_thread(self._attachment.fence, timeout, pool=pool)

    async def close(self, timeout: float = limits.DEFAULT_SILENCE_LIMIT_S) -> bool:
        return await asyncio.to_thread(self._attachment.close, timeout)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._attachment = await asyncio.to_thread(self._attach)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncClient:
    """`Client`, with each method that waits made a coroutine.

    What returns a future does not wait: it submits at once, and the future is awaited.
    A write or a read takes its place in the order when its coroutine starts.
    """

    def __init__(
        self, leader: str = DEFAULT_LEADER, *, token: str | None = None, tls: Tls | None = None
    ) -> None:
        self._client = Client(leader, token=token, tls=tls)
        # Not the loop's default executor, which a few slow reads would take from everyone else.
        self._threads = ThreadPoolExecutor(64, "kvferry-async")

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
    close = _in_thread(Client.close)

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

    async def _run(self, function: Callable[[], R]) -> R:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function)

    async def _exchange(self, exchange: Exchange[R]) -> R:
        running = asyncio.wrap_future(self._threads.submit(exchange.run))
        try:
            # Shielded, because it must run even if cancelled: later calls wait for its turn to end.
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            exchange.cancel()
            running.add_done_callback(asyncio.Future.exception)
            raise
