"""Passes the bytes of writes and reads between a caller's stream and the workers' streams.

Only a few chunks of each are held at a time. A worker learns that a write is whole only after the
caller has sent exactly the right number of bytes, so a write that breaks off never counts.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator

from kvferry.errors import Cancelled, SizeMismatch, UnknownTransfer
from kvferry.protocol.chunks import CHUNK_BYTES, decode_chunk, encode_chunk
from kvferry.v1.transfer_pb2 import ReadRequest, WriteRequest
from kvferry.v1.types_pb2 import Chunk
from kvferry.validation import limits
from kvferry_leader.core.admission import payload_sizes
from kvferry_leader.core.transfer import Transfer
from kvferry_leader.hub import Hub

_QUEUED_CHUNKS = 4


class Relay:
    """One write or read."""

    def __init__(self, transfer: Transfer, blocks: int, writing: bool) -> None:
        self.transfer = transfer
        self.writing = writing
        self._left = payload_sizes(transfer.group, blocks)
        # A write has a queue for each rank; in a read, all ranks share one.
        self._queues: list[asyncio.Queue[Chunk | None]] = [
            asyncio.Queue(_QUEUED_CHUNKS) for _ in (self._left if writing else [0])
        ]
        self._over = asyncio.Event()

    async def feed(self, first: WriteRequest, rest: AsyncIterable[WriteRequest]) -> None:
        await self._feed(first.chunks)
        async for request in rest:
            await self._feed(request.chunks)
        for rank, left in enumerate(self._left):
            if left:
                raise SizeMismatch(f"rank {rank} was given {left} bytes too few", rank=rank)
        for queue in self._queues:
            await queue.put(None)

    async def deliver(self, chunk: Chunk | None) -> None:
        await self._queues[0].put(chunk)

    async def chunks(self, rank: int = 0) -> AsyncIterator[Chunk]:
        if rank >= len(self._queues):
            raise UnknownTransfer(f"the write has no rank {rank}")
        while (chunk := await self._queues[rank].get()) is not None:
            yield chunk

    async def raise_when_over(self) -> None:
        await self._over.wait()
        raise Cancelled("the caller has gone")

    def close(self) -> None:
        self._over.set()

    async def _feed(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            rank, data = (
                chunk.rank,
                decode_chunk(chunk) if chunk.HasField("checksum") else chunk.data,
            )
            limits.CHUNK_BYTES.check(len(data))
            if rank >= len(self._left) or len(data) > self._left[rank]:
                raise SizeMismatch(f"rank {rank} was given more than its blocks hold", rank=rank)
            self._left[rank] -= len(data)
            for start in range(0, len(data), CHUNK_BYTES):
                await self._queues[rank].put(encode_chunk(rank, data[start : start + CHUNK_BYTES]))


class Relays:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._open: dict[int, Relay] = {}

    def __len__(self) -> int:
        return len(self._open)

    @contextlib.contextmanager
    def open(self, request: WriteRequest | ReadRequest) -> Iterator[Relay]:
        """Submit a write or a read. It is cancelled if it has not ended on leaving."""
        limits.READS_AND_WRITES_IN_FLIGHT.check(len(self._open) + 1)
        with self._hub.turn() as now:
            transfer = self._hub.submit(request, now)
        # The count comes from the request, since a transfer that failed at once has no ids left.
        blocks = request.target if isinstance(request, WriteRequest) else request.source
        relay = Relay(transfer, len(blocks.ids), writing=isinstance(request, WriteRequest))
        self._open[transfer.stamp] = relay
        try:
            yield relay
        finally:
            del self._open[transfer.stamp]
            self._hub.stop(transfer, Cancelled("the caller has gone"))
            relay.close()

    def find(self, stamp: int, writing: bool) -> Relay:
        relay = self._open.get(stamp)
        if relay is None or relay.writing != writing:
            raise UnknownTransfer("the caller has gone")
        return relay
