"""Passes the bytes of `Client.write` and `Client.read` between the caller and the workers.

These are the only block bytes that pass through the leader, and only a few chunks of each call are
held at a time. A worker learns that a write is complete only after the caller has sent exactly the
right number of bytes, so a write that breaks off fails.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator

from kvferry.errors import Cancelled, SizeMismatch, UnknownTransfer
from kvferry.protocol.chunks import SEND_CHUNK_BYTES, decode_chunk, encode_chunk
from kvferry.v1.transfer_pb2 import ReadRequest, WriteRequest
from kvferry.v1.types_pb2 import Chunk
from kvferry.validation import limits
from kvferry_leader.core.transfers.admission import payload_sizes
from kvferry_leader.core.transfers.operation import Operation
from kvferry_leader.driver import Driver

_QUEUED_CHUNKS = 4


class Relay:
    """Owns the queued chunks of one write or read. None in a queue marks the end of the chunks."""

    def __init__(self, operation: Operation, blocks: int, is_write: bool) -> None:
        self.operation = operation
        self.is_write = is_write
        self._bytes_left = payload_sizes(operation, blocks)  # by rank
        # A write has a queue for each rank. In a read, all ranks share one.
        self._queues: list[asyncio.Queue[Chunk | None]] = [
            asyncio.Queue(_QUEUED_CHUNKS) for _ in range(len(self._bytes_left) if is_write else 1)
        ]
        self._closed = asyncio.Event()

    async def take_write(self, first: WriteRequest, rest: AsyncIterable[WriteRequest]) -> None:
        """Queue all the caller's bytes. Raise SizeMismatch if a rank gets too many or too few."""
        await self._put_write_chunks(first.chunks)
        async for request in rest:
            await self._put_write_chunks(request.chunks)
        for rank, left in enumerate(self._bytes_left):
            if left:
                raise SizeMismatch(f"rank {rank} was given {left} bytes too few", rank=rank)
        for queue in self._queues:
            await queue.put(None)

    async def put_read_chunk(self, chunk: Chunk | None) -> None:
        await self._queues[0].put(chunk)

    async def chunks(self, rank: int = 0) -> AsyncIterator[Chunk]:
        """Yield one rank's chunks of a write, or all ranks' chunks of a read."""
        if rank >= len(self._queues):
            raise UnknownTransfer(f"the write has no rank {rank}")
        while (chunk := await self._queues[rank].get()) is not None:
            yield chunk

    async def raise_when_closed(self) -> None:
        await self._closed.wait()
        raise Cancelled("the caller has gone")

    def close(self) -> None:
        self._closed.set()

    async def _put_write_chunks(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            rank = chunk.rank
            data = decode_chunk(chunk) if chunk.HasField("checksum") else chunk.data
            limits.CHUNK_BYTES.check(len(data))
            if rank >= len(self._bytes_left) or len(data) > self._bytes_left[rank]:
                raise SizeMismatch(f"rank {rank} was given more than its blocks hold", rank=rank)
            self._bytes_left[rank] -= len(data)
            for start in range(0, len(data), SEND_CHUNK_BYTES):
                await self._queues[rank].put(
                    encode_chunk(rank, data[start : start + SEND_CHUNK_BYTES])
                )


class Relays:
    """Owns the relays of the open writes and reads, which workers find by their copy's stamp."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._open: dict[int, Relay] = {}

    def __len__(self) -> int:
        return len(self._open)

    @contextlib.contextmanager
    def open(self, request: WriteRequest | ReadRequest) -> Iterator[Relay]:
        """Submit a write or a read. Leaving the `with` statement cancels it, if it is open."""
        limits.READS_AND_WRITES_IN_FLIGHT.check(len(self._open) + 1)
        with self._driver.event() as now:
            operation = self._driver.submit(request, now)
        # The count comes from the request, since a copy that failed at once has no ids left.
        blocks = request.target if isinstance(request, WriteRequest) else request.source
        relay = Relay(operation, len(blocks.ids), is_write=isinstance(request, WriteRequest))
        self._open[operation.stamp] = relay
        try:
            yield relay
        finally:
            del self._open[operation.stamp]
            self._driver.stop(operation, Cancelled("the caller has gone"))
            relay.close()

    def find(self, stamp: int, is_write: bool) -> Relay:
        relay = self._open.get(stamp)
        if relay is None or relay.is_write != is_write:
            raise UnknownTransfer("the caller has gone")
        return relay
