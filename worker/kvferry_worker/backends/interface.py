"""The interface between the code that runs copies and the backends that move their bytes.

For each copy, the worker finds the backend that `accepts` it, and asks that backend for a `plan`.
There are two kinds of plan:

- A `ChunkedPlan` says how large a chunk is, how to run one, and on which threads. The worker then
  takes care of priorities, the deadline and stopping. Most backends return this kind.
- A `StreamedPlan` is for a copy whose pace is set by another process, so that there is nothing to
  schedule. The worker only starts it and stops it. `TaskPlan` makes one of a coroutine.

A backend only moves bytes. The worker has checked the command and cleared the targets' labels
beforehand, and it labels the targets and reports to the leader afterwards. A backend whose pool
outlives the process must also save those labels, as memory/storage.py describes.
"""

from __future__ import annotations

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from prometheus_client.core import Metric

from kvferry.errors import IoError, KvferryError
from kvferry.types.format import Format
from kvferry.types.state import CALLER, OBJECT_STORE, PEER, route_name
from kvferry.v1.worker_pb2 import Download, Hello, Notice, Order, Removal, Ticket, Upload
from kvferry_worker.copy.copier import Copier
from kvferry_worker.errors import as_kvferry_error
from kvferry_worker.memory.pools import Pool, PoolBlocks
from kvferry_worker.memory.storage import Storage, StoragePool
from kvferry_worker.settings import WorkerSettings
from kvferry_worker.threads.scheduler import Scheduler

if TYPE_CHECKING:  # This class exists only in the generated type stubs.
    from kvferry.v1.worker_pb2_grpc import WorkerServiceAsyncStub


class LeaderChannel(NamedTuple):
    """What is needed to make further calls to the leader that sent a command."""

    stub: WorkerServiceAsyncStub
    metadata: tuple[tuple[str, str], ...]


@dataclass(slots=True)
class CopySpec:
    """This rank's part of a copy, checked against the worker's pools.

    `source` or `target` is None if that side is outside this worker. That side is then another
    worker, reached with `ticket`; a client, reached through `leader`; or the object store, in which
    `objects` names the blocks.
    A `removal` has no source, and may have no target either.
    """

    stamp: int  # This names the copy, and becomes the stamp of its targets.
    source: PoolBlocks | None
    target: PoolBlocks | None
    total_bytes: int
    priority: int
    deadline: float  # This is on the clock of `time.monotonic`.
    ticket: Ticket | None = None
    leader: LeaderChannel | None = None
    objects: Upload | Download | None = None
    removal: Removal | None = None

    @property
    def route(self) -> str:
        """The copy's name in metrics, such as `host_to_disk`."""
        if self.removal is not None:
            return "removal"
        outside = PEER if self.ticket else OBJECT_STORE if self.objects else CALLER
        return route_name(
            self.source.pool.kind_name if self.source else outside,
            self.target.pool.kind_name if self.target else outside,
        )

    @property
    def uses_storage(self) -> bool:
        """Whether either side is in this worker's storage, so that the copy may hang."""
        sides = self.source, self.target
        return any(side and isinstance(side.pool, StoragePool) for side in sides)

    def touches(self, pool: Pool) -> bool:
        """Return whether the copy reads or writes this pool."""
        return any(side and side.pool is pool for side in (self.source, self.target))


# Called once on the event loop, when nothing of a copy touches its blocks any more. The arguments
# are the error, if the copy failed, and the number of bytes that it moved.
OnDone = Callable[[KvferryError | None, int], None]
# Runs another copy on whichever backend accepts it, and raises its error if it fails.
RunCopy = Callable[[CopySpec], Awaitable[None]]


@dataclass(slots=True)
class ChunkedPlan:
    """A copy that the worker runs chunk by chunk, in order of priority."""

    # Moves one chunk, given its offset in the copy and its length in bytes. Chunks may run at the
    # same time on different threads. An exception fails the copy.
    run_chunk: Callable[[int, int], None]
    chunk_bytes: int
    # The threads to run on. With None, the whole copy runs at once on the event loop.
    scheduler: Scheduler | None
    # Interrupts the chunks that are running when the copy is stopped. Without it, they run to
    # their end. It is called on the event loop.
    stop: Callable[[KvferryError], None] | None = None
    # Frees what the plan holds. It is called on the event loop once the copy has ended.
    close: Callable[[], None] | None = None


class StreamedPlan(Protocol):
    """A copy that runs at the pace of the process at its other end. The event loop calls it."""

    def start(self, on_done: OnDone, run_copy: RunCopy) -> None:
        """Start the copy, without blocking. Call `on_done` later, never from within this call."""

    def stop(self, error: KvferryError) -> None:
        """Ask the copy to end with `error`. It calls `on_done` once it has stopped."""


class TaskPlan(ABC):
    """A streamed plan that runs as a task on the event loop. Stopping it cancels that task."""

    def __init__(self) -> None:
        self.moved_bytes = 0
        self._stop_reason: KvferryError | None = None
        self._task: asyncio.Task[None] | None = None  # This is set only while the copy runs.

    @abstractmethod
    async def run(self, run_copy: RunCopy) -> None:
        """Move the bytes, and count them in `moved_bytes`. An exception fails the copy."""

    def start(self, on_done: OnDone, run_copy: RunCopy) -> None:
        self._on_done = on_done
        self._task = asyncio.create_task(self.run(run_copy))
        self._task.add_done_callback(self._on_task_done)

    def stop(self, error: KvferryError) -> None:
        if self._task and self._stop_reason is None:
            self._stop_reason = error
            self._task.cancel()

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        # The task holds its exception, whose traceback holds this object and the copy's buffers.
        # Keeping the task would therefore close a reference cycle.
        self._task = None
        error: KvferryError | None = None
        if task.cancelled():
            error = self._stop_reason or IoError("the copy's connection was closed")
        elif failure := task.exception():
            error = as_kvferry_error(failure)
        self._on_done(error, self.moved_bytes)


Plan = ChunkedPlan | StreamedPlan


class Backend(ABC):
    """One way of moving blocks. A worker has one instance of each, for as long as it runs.

    Only `accepts` and `plan` must be implemented. Unless a method says otherwise, it runs on the
    event loop, and must not block.
    """

    def __init__(self, settings: WorkerSettings, copier: Copier) -> None:
        """Raise StartupError if the settings cannot work."""
        self._settings = settings
        self._copier = copier

    @abstractmethod
    def accepts(self, copy: CopySpec) -> bool:
        """Return whether this backend can run the copy. The first one that accepts it runs it."""

    @abstractmethod
    def plan(self, copy: CopySpec) -> Plan:
        """Return how to run a copy that this backend accepts. The worker starts it right away."""

    def open_storage(self, format: Format, block_bytes: int) -> Storage | None:
        """Open the storage that this backend adds as a pool, if any.

        This is called once at startup, on a thread, and may block. The arguments are what the
        settings state; `block_bytes` is zero if they leave it open.
        """
        return None

    def describe(self, hello: Hello) -> None:
        """Fill in what the leader needs to know about this backend."""
        return

    def set_heartbeat_timeout(self, seconds: float) -> None:
        """Adopt the leader's heartbeat timeout, each time that the worker joins a leader."""
        return

    def on_command(self, command: Order, send: Callable[[Notice], None]) -> None:
        """Carry out a command that the worker itself does not know, if it is for this backend."""
        return

    def on_leader_lost(self) -> None:
        """Stop what `on_command` has started, since the stream to the leader has ended."""
        return

    def collect_metrics(self) -> Iterable[Metric]:
        """Return this backend's own metrics."""
        return ()

    async def run(self) -> None:
        """Do background work until cancelled. If this returns or raises, the worker exits."""
        await asyncio.Future()


def plan_whole_blocks(
    copy: CopySpec,
    copy_blocks: Callable[[int, int], None],
    blocks_per_chunk: int,
    scheduler: Scheduler,
) -> ChunkedPlan:
    """Return a plan whose chunks are whole blocks, for a copy into one of this worker's pools.

    `copy_blocks(first, count)` moves the blocks at those positions of the copy's list. A target in
    storage is committed by whichever thread finishes the last chunk.
    """
    target, stamp = copy.target, copy.stamp
    assert target is not None
    block_bytes = target.pool.block_bytes
    # `next` on a counter is atomic, so exactly one thread sees zero.
    chunks_left = itertools.count((len(target.ids) - 1) // blocks_per_chunk, -1)

    def run_chunk(start: int, length: int) -> None:
        copy_blocks(start // block_bytes, length // block_bytes)
        if next(chunks_left) == 0 and isinstance(target.pool, StoragePool):
            target.pool.commit(target.ids, stamp)

    return ChunkedPlan(run_chunk, blocks_per_chunk * block_bytes, scheduler)
