"""This rank's bytes of a write or a read, on their way through the leader."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import grpc

from kvferry.errors import SizeMismatch
from kvferry.protocol.chunks import CHUNK_BYTES, decode_chunk, encode_chunk
from kvferry.protocol.status import from_status
from kvferry.v1.types_pb2 import Chunk
from kvferry.v1.worker_pb2 import DeliverRequest, FetchRequest
from kvferry_worker.backends.local.backend import Windows
from kvferry_worker.backends.plan import Plan
from kvferry_worker.copy.copier import Copier

if TYPE_CHECKING:
    from kvferry.v1.worker_pb2_grpc import WorkerServiceAsyncStub


class Relay:
    """Chunks are copied on the event loop, which takes less time than decoding them did."""

    def __init__(
        self,
        stub: WorkerServiceAsyncStub,
        metadata: tuple[tuple[str, str], ...],
        rank: int,
        copier: Copier,
    ) -> None:
        self._stub = stub
        self._metadata = metadata
        self._rank = rank
        self._copier = copier

    async def run(self, plan: Plan, windows: Windows, moved: Callable[[int], None]) -> None:
        """`windows` shows the plan's blocks in memory, a part at a time."""
        try:
            async with contextlib.aclosing(windows):
                await (self._deliver if plan.source else self._fetch)(plan, windows, moved)
        except grpc.RpcError as error:
            raise from_status(error) from None

    async def _fetch(self, plan: Plan, windows: Windows, moved: Callable[[int], None]) -> None:
        request = FetchRequest(stamp=plan.stamp, rank=self._rank)
        call = self._stub.Fetch(request, metadata=self._metadata)
        arrived, rest = 0, memoryview(b"")
        try:
            async for span, length in windows:
                position = 0
                while position < length:
                    if not rest:
                        if not isinstance(chunk := await call.read(), Chunk):
                            raise SizeMismatch(f"{arrived} bytes came, not {plan.total_bytes}")
                        rest = memoryview(decode_chunk(chunk))
                    part, rest = rest[: length - position], rest[length - position :]
                    self._copier.scatter(part, span, position)
                    position += len(part)
                    moved(arrived := arrived + len(part))
            if rest or isinstance(await call.read(), Chunk):
                raise SizeMismatch(f"more than {plan.total_bytes} bytes came")
        finally:
            call.cancel()

    async def _deliver(self, plan: Plan, windows: Windows, moved: Callable[[int], None]) -> None:
        call = self._stub.Deliver(metadata=self._metadata)
        sent = 0
        try:
            # These mean that the call has ended, and the status below says why.
            with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.InternalError):
                async for span, length in windows:
                    for start in range(0, length, CHUNK_BYTES):
                        buffer = bytearray(min(CHUNK_BYTES, length - start))
                        self._copier.gather(span, start, buffer)
                        chunk = encode_chunk(self._rank, bytes(buffer))
                        await call.write(DeliverRequest(stamp=plan.stamp, chunk=chunk))
                        moved(sent := sent + len(buffer))
                await call.done_writing()
            await call
        finally:
            call.cancel()
            if call.cancelled():
                # Until it is awaited, a cancelled call is in a reference cycle with the task that
                # ran it, and keeps the channel's socket open.
                with contextlib.suppress(asyncio.CancelledError, grpc.RpcError):
                    await call
