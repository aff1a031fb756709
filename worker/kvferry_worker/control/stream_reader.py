"""Reads a gRPC stream without leaking the call or its socket, however the stream ends.

Once a write has failed, grpc.aio considers the call ended and will not cancel it. gRPC's core still
keeps the call and its socket until every response has been read. `call.read()` stops working at
that point. Iterating over the call goes on, but only if it is never interrupted, so a separate task
iterates to the very end.
"""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

T = TypeVar("T")

# The event loop holds tasks only weakly, so this set keeps each reader alive until it ends.
_readers: set[asyncio.Task[None]] = set()


async def read_stream(
    call: "grpc.aio.StreamStreamCall[Any, T]", on_response: Callable[[T], None]
) -> None:
    """Pass each response to `on_response`, until that raises or the stream ends. Then cancel it."""
    ended: asyncio.Future[None] = asyncio.Future()
    # The error is not set on the future: its traceback holds the future, which would make a cycle.
    errors: list[Exception] = []

    def end(error: Exception | None = None) -> None:
        if not ended.done():
            if error:
                errors.append(error)
            ended.set_result(None)

    async def read_to_the_end() -> None:
        try:
            async for response in call:
                try:
                    if not ended.done():
                        on_response(response)
                except Exception as error:  # noqa: BLE001 - raised below
                    end(error)
        except Exception as error:  # noqa: BLE001 - raised below
            end(error)
        finally:
            end()

    reader = asyncio.create_task(read_to_the_end())
    _readers.add(reader)
    reader.add_done_callback(_readers.discard)
    try:
        await ended
        if errors:
            raise errors[0]
    finally:
        errors.clear()
        call.cancel()
