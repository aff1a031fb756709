"""The receiving end of a copy between groups: it pulls the blocks, a few chunks at a time.

Each sender gets threads of its own, and separate ones for copies that involve its disk or this
worker's. So a sender or a disk that hangs delays no other copy. A copy whose slices come from
several ranks of a group runs on the threads of the first.
"""

import asyncio
import itertools
import time
from typing import NamedTuple

from kvferry.errors import InvalidLayout, KvferryError
from kvferry.v1.types_pb2 import POOL_KIND_DISK
from kvferry_worker.backends.interface import ChunkedPlan, CopySpec, plan_whole_blocks
from kvferry_worker.backends.peer import staging
from kvferry_worker.backends.peer.context import IDLE_TIMEOUT_S, PeerContext
from kvferry_worker.backends.peer.outgoing import PullQueue
from kvferry_worker.backends.peer.puller import Puller
from kvferry_worker.backends.peer.slices import IncomingSlice, incoming_slices
from kvferry_worker.memory.pools import PoolBlocks
from kvferry_worker.memory.slices import size_of
from kvferry_worker.memory.storage import StoragePool

_MIN_PULLS_PER_THREAD = 4


class _QueueKey(NamedTuple):
    """Copies share threads and connections only if they agree in all of these."""

    address: str
    certificate_digest: bytes
    slice_bytes: int  # A connection's buffer for NIXL is made for one size.
    target_may_hang: bool
    source_may_hang: bool


class Receiver:
    """Owns a pull queue for each sender in recent use. Only the event loop calls it."""

    def __init__(self, context: PeerContext, threads_per_queue: int) -> None:
        self._context = context
        self._threads_per_queue = threads_per_queue
        self._queues: dict[_QueueKey, PullQueue] = {}

    def plan(self, copy: CopySpec) -> ChunkedPlan:
        """Return the plan that pulls the copy's blocks from the ranks that have their bytes."""
        assert copy.ticket is not None
        assert copy.target is not None
        slices = incoming_slices(copy.ticket, self._context.rank, copy.target.pool)
        sizes = [size_of(each.ranges) for each in slices]
        if sum(sizes) != copy.target.pool.block_bytes:
            raise InvalidLayout(
                f"slices of {sizes} bytes do not make up a block of {copy.target.pool.block_bytes}"
            )
        queues = [self._queue_for(copy, each) for each in slices]
        assembler = _Assembler(copy, slices, queues, self._context)

        def leave_queues() -> None:
            for queue in queues:
                queue.running_copies -= 1

        blocks_per_pull = self._blocks_per_pull(copy, max(sizes))
        plan = plan_whole_blocks(copy, assembler.pull, blocks_per_pull, queues[0].scheduler)
        plan.stop, plan.close = assembler.stop, leave_queues
        for queue in queues:
            queue.running_copies += 1
        return plan

    async def run(self) -> None:
        """Close the queues that have been idle for a while, until cancelled."""
        while True:
            await asyncio.sleep(IDLE_TIMEOUT_S / 10)
            for key, queue in list(self._queues.items()):
                if queue.running_copies:
                    continue
                cutoff = time.monotonic() - IDLE_TIMEOUT_S
                if all(outgoing.last_used_at < cutoff for outgoing in queue.idle):
                    self._queues.pop(key).close_idle()

    def _queue_for(self, copy: CopySpec, incoming: IncomingSlice) -> PullQueue:
        assert copy.ticket is not None
        port, slice_bytes = copy.ticket.senders[incoming.sender], size_of(incoming.ranges)
        may_hang = copy.uses_storage, copy.ticket.source_kind == POOL_KIND_DISK
        key = _QueueKey(port.address, port.certificate_digest, slice_bytes, *may_hang)
        if key not in self._queues:
            self._queues[key] = PullQueue(self._threads_per_queue)
        return self._queues[key]

    def _blocks_per_pull(self, copy: CopySpec, slice_bytes: int) -> int:
        """Return the size of a copy's pulls, which leaves several of them for each thread."""
        assert copy.ticket is not None
        assert copy.target is not None
        # A pull of several chunks is only for copies that go from memory to memory on the socket.
        may_hang = copy.uses_storage or copy.ticket.source_kind == POOL_KIND_DISK
        long_pulls = copy.ticket.long_pulls and not may_hang and not self._context.nixl
        per_chunk = staging.blocks_per_chunk(slice_bytes)
        pulls = self._threads_per_queue * _MIN_PULLS_PER_THREAD
        chunks = max(len(copy.target.ids) // (per_chunk * pulls), 1)
        return per_chunk * min(chunks, staging.MAX_CHUNKS_PER_PULL if long_pulls else 1)


class _Assembler:
    """Fills one copy's target blocks with the slices of all their senders. It is thread-safe."""

    def __init__(
        self,
        copy: CopySpec,
        slices: list[IncomingSlice],
        queues: list[PullQueue],
        context: PeerContext,
    ) -> None:
        assert copy.target is not None
        self._target, self._stamp, self._copier = copy.target, copy.stamp, context.copier
        self._pullers = [
            (Puller(copy, each.sender, queue, context), each.ranges)
            for each, queue in zip(slices, queues, strict=True)
        ]
        self._has_slices = bool(copy.ticket and copy.ticket.slices)
        # Each call begins with another sender, so that the senders work at the same time.
        self._turns = itertools.count(context.rank)

    def pull(self, first: int, count: int) -> None:
        """Pull the blocks at these positions of the copy's list into the target."""
        target = self._target.part(first, count)
        if not self._has_slices:
            self._pullers[0][0].pull(first, target)
        elif isinstance(target.pool, StoragePool):
            with self._copier.scratch_blocks(target.pool.block_bytes) as scratch:
                for start in range(0, count, len(scratch.ids)):
                    ids = target.ids[start : start + len(scratch.ids)]
                    self._pull_slices(first + start, scratch.part(0, len(ids)))
                    target.pool.write_blocks(scratch.part(0, len(ids)), ids, self._stamp)
        else:
            self._pull_slices(first, target)

    def stop(self, error: KvferryError) -> None:
        for puller, _ in self._pullers:
            puller.stop(error)

    def _pull_slices(self, first: int, target: PoolBlocks) -> None:
        turn = next(self._turns) % len(self._pullers)
        for puller, ranges in self._pullers[turn:] + self._pullers[:turn]:
            puller.pull(first, self._copier.slice(target, ranges))
