"""Streams this rank's bytes of a client's read or write over a gRPC call to the leader.

A write is fetched from the leader and a read is delivered to it. Each chunk is copied on the event
loop, because that takes less time than decoding the chunk does.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import replace

import grpc

from kvferry.errors import SizeMismatch
from kvferry.protocol.chunks import SEND_CHUNK_BYTES, decode_chunk, encode_chunk
from kvferry.protocol.status import from_status
from kvferry.v1.types_pb2 import Chunk
from kvferry.v1.worker_pb2 import DeliverRequest, FetchRequest
from kvferry_worker.backends.interface import Backend, CopySpec, RunCopy, StreamedPlan, TaskPlan
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.host import allocate
from kvferry_worker.memory.region import Span

# Successive parts of a copy's blocks in host memory, each with its length in bytes.
_HostSpans = AsyncGenerator[tuple[Span, int], None]

_STAGING_BYTES = 2 << 20


class RelayBackend(Backend):
    """Copies between a client and any of this worker's pools."""

    def accepts(self, copy: CopySpec) -> bool:
        return copy.leader is not None

    def plan(self, copy: CopySpec) -> StreamedPlan:
        return _RelayedCopy(copy, self._settings.rank, self._copier)


class _RelayedCopy(TaskPlan):
    """One read or write, whose bytes are streamed at the client's pace."""

    def __init__(self, copy: CopySpec, rank: int, copier: Copier) -> None:
        super().__init__()
        assert copy.leader is not None
        self._copy = copy
        self._leader = copy.leader
        self._rank = rank
        self._copier = copier

    async def run(self, run_copy: RunCopy) -> None:
        try:
            async with contextlib.aclosing(self._host_spans(run_copy)) as spans:
                if self._copy.source:
                    await self._deliver(spans)
                else:
                    await self._fetch(spans)
        except grpc.RpcError as error:
            raise from_status(error) from None

    async def _host_spans(self, run_copy: RunCopy) -> _HostSpans:
        """Yield the copy's blocks as host memory, for the caller to read or to fill.

        Blocks in storage or on a GPU pass through a staging buffer, a few at a time. Another
        backend fills that buffer before each yield of a read, and empties it after each of a write.
        """
        copy = self._copy
        blocks = copy.source or copy.target
        assert blocks is not None
        if not copy.uses_storage and blocks.pool.gpu is None:
            yield blocks.span, copy.total_bytes
            return
        block_bytes = blocks.pool.block_bytes
        count = min(max(_STAGING_BYTES // block_bytes, 1), len(blocks.ids))
        memory = allocate(count * block_bytes)
        staging = self._copier.staging_blocks(memory, block_bytes, page_lockable=False)
        for first in range(0, len(blocks.ids), count):
            part = blocks.part(first, count)
            staged, length = staging.part(0, len(part.ids)), part.total_bytes
            if copy.source:
                await run_copy(
                    replace(copy, source=part, target=staged, total_bytes=length, leader=None)
                )
            yield staged.span, length
            if copy.target:
                await run_copy(
                    replace(copy, source=staged, target=part, total_bytes=length, leader=None)
                )

    async def _fetch(self, spans: _HostSpans) -> None:
        """Fill the spans with the bytes of a write."""
        request = FetchRequest(stamp=self._copy.stamp, rank=self._rank)
        call = self._leader.stub.Fetch(request, metadata=self._leader.metadata)
        total_bytes = self._copy.total_bytes
        pending = memoryview(b"")  # This is the part of the last chunk that has not been copied.
        try:
            async for span, length in spans:
                position = 0
                while position < length:
                    if not pending:
                        chunk = await call.read()
                        if not isinstance(chunk, Chunk):
                            raise SizeMismatch(
                                f"the write ended after {self.moved_bytes} bytes, but its blocks"
                                f" hold {total_bytes}"
                            )
                        pending = memoryview(decode_chunk(chunk))
                    part, pending = pending[: length - position], pending[length - position :]
                    self._copier.scatter(part, span, position)
                    position += len(part)
                    self.moved_bytes += len(part)
            if pending or isinstance(await call.read(), Chunk):
                raise SizeMismatch(f"the write has more than the {total_bytes} bytes of its blocks")
        finally:
            call.cancel()

    async def _deliver(self, spans: _HostSpans) -> None:
        """Send the spans as the bytes of a read."""
        call = self._leader.stub.Deliver(metadata=self._leader.metadata)
        try:
            # These errors mean that the call has ended. Awaiting it below raises the reason.
            with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.InternalError):
                async for span, length in spans:
                    for start in range(0, length, SEND_CHUNK_BYTES):
                        buffer = bytearray(min(SEND_CHUNK_BYTES, length - start))
                        self._copier.gather(span, start, buffer)
                        chunk = encode_chunk(self._rank, bytes(buffer))
                        await call.write(DeliverRequest(stamp=self._copy.stamp, chunk=chunk))
                        self.moved_bytes += len(buffer)
                await call.done_writing()
            await call
        finally:
            call.cancel()
            if call.cancelled():
                # Until it is awaited, a cancelled call is in a reference cycle with the task that
                # ran it, and keeps the channel's socket open.
                with contextlib.suppress(asyncio.CancelledError, grpc.RpcError):
                    await call
