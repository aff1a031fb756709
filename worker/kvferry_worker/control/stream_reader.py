"""Reading a gRPC stream so that nothing of it is left behind, however it ends.

Once a write has failed, grpc.aio takes the call for ended and will not cancel it. Its core keeps
the call and its socket all the same, until every response has been read. Of the two ways to read,
only iterating goes on after such a failure, and only if it is never interrupted.
"""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

T = TypeVar("T")

_readers: set[asyncio.Task[None]] = set()


async def listen(call: "grpc.aio.StreamStreamCall[Any, T]", take: Callable[[T], None]) -> None:
    """Give each response to `take`, until the stream ends, `take` raises or this is cancelled."""
    ended: asyncio.Future[None] = asyncio.Future()
    # The future does not carry the error: its traceback holds the future, and so would be a cycle.
    errors: list[Exception] = []

    def end(error: Exception | None = None) -> None:
        if not ended.done():
            errors.extend([error] if error else [])
            ended.set_result(None)

    async def read_to_the_end() -> None:
        try:
            async for response in call:
                try:
                    if not ended.done():
                        take(response)
                except Exception as error:  # noqa: BLE001 - raised below
                    end(error)
        except Exception as error:  # noqa: BLE001 - raised below
            end(error)
        finally:
            end()

    _readers.add(reader := asyncio.create_task(read_to_the_end()))
    reader.add_done_callback(_readers.discard)
    try:
        await ended
        if errors:
            raise errors[0]
    finally:
        errors.clear()
        call.cancel()
