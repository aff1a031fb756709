"""Connects the core to the event loop: gives it events and the time, and performs its effects."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kvferry.daemon.transfer_metrics import TransferMetrics
from kvferry.errors import KvferryError, LeaderLost
from kvferry.protocol.encoding import encode_item
from kvferry.protocol.streams import HEARTBEATS_PER_TIMEOUT, Outbox, idle_tick_s
from kvferry_leader.core.cluster.worker_session import WorkerSession
from kvferry_leader.core.effects import Disconnect, LogWarning, RecordTransfer, SendCommand
from kvferry_leader.core.leader import Leader
from kvferry_leader.core.transfers.admission import AnyRequest
from kvferry_leader.core.transfers.operation import Operation
from kvferry_leader.term import Term

log = logging.getLogger("kvferry.leader")

TICK_S = 0.025
_DEFERRED_WORK_TICK_S = 0.002
Watcher = Callable[[], None]


class WorkerStream:
    """The sending side of one worker's stream: its queued commands, and the way to close it."""

    def __init__(self) -> None:
        self.outbox = Outbox()
        self._errors: asyncio.Queue[KvferryError] = asyncio.Queue()

    def close(self, error: KvferryError | None) -> None:
        """End the stream: at once with an error, or else when the queued commands have gone."""
        if error is None:
            self.outbox.close()
        else:
            self._errors.put_nowait(error)

    async def raise_when_closed_with_error(self) -> None:
        raise await self._errors.get()


class Driver:
    """Drives the core. It owns the workers' streams, and the callers who wait for operations.

    It is used only on the event loop's thread, and is the only code that gives the core the time.
    Once its term has ended, it gives the core no more events.
    """

    def __init__(self, core: Leader, metrics: TransferMetrics, term: Term) -> None:
        self.core = core
        self.term = term
        self.metrics = metrics
        self.worker_streams: dict[WorkerSession, WorkerStream] = {}
        self._heartbeat_outboxes: set[Outbox] = set()
        self._watchers: dict[int, dict[Watcher, None]] = {}  # by the operation's stamp
        self._became_busy = asyncio.Event()

    def event(self) -> "_Event":
        """Return a context for calls into the core. It gives the time, and performs their effects.

        Never await within it. Entering it raises LeaderLost if the term has ended.
        """
        return _Event(self)

    def submit(self, request: AnyRequest, now: float, held: bool = False) -> Operation:
        """Submit a request to the core, and count it if it is refused. Call this within `event`."""
        try:
            return self.core.submit(request, now, held)
        except KvferryError as error:
            self.metrics.refused(error)
            raise

    def stop(self, operation: Operation, error: KvferryError) -> None:
        with self.event() as now:
            self.core.stop(operation, error, now)

    def watch(self, operation: Operation, watcher: Watcher) -> None:
        """Call `watcher` once, when the operation next ends or settles."""
        self._watchers.setdefault(operation.stamp, {})[watcher] = None

    async def wait(self, operation: Operation, until_settled: bool = False) -> None:
        """Return when the operation has ended, or with `until_settled` when it has settled."""
        changed = asyncio.Event()
        while not (operation.settled if until_settled else operation.ended):
            changed.clear()
            self.watch(operation, changed.set)
            try:
                await changed.wait()
            finally:
                if not changed.is_set():
                    del self._watchers[operation.stamp][changed.set]

    @contextlib.contextmanager
    def heartbeats(self, outbox: Outbox) -> Iterator[None]:
        """Send heartbeats on a stream for as long as the `with` block lasts."""
        self._heartbeat_outboxes.add(outbox)
        try:
            yield
        finally:
            self._heartbeat_outboxes.remove(outbox)

    async def run_ticks(self) -> None:
        """Tick the core and send heartbeats, until cancelled or the term ends."""
        next_heartbeat_at = 0.0
        while True:
            await self._wait_for_next_tick()
            with self.event() as now:
                self.core.tick(now)
            if now >= next_heartbeat_at:
                next_heartbeat_at = now + self.core.heartbeat_timeout_s / HEARTBEATS_PER_TIMEOUT
                for outbox in self._heartbeat_outboxes:
                    outbox.send_heartbeat()

    def perform_effects(self) -> None:
        """Do what the core has asked for since the last call."""
        for effect in self.core.effects:
            if isinstance(effect, SendCommand):
                item = encode_item(effect.command)
                for worker in effect.workers:
                    self.worker_streams[worker].outbox.put(item)
            elif isinstance(effect, RecordTransfer):
                self.metrics.record(*effect)
            elif isinstance(effect, Disconnect):
                self.worker_streams[effect.worker].close(effect.error)
            elif isinstance(effect, LogWarning):
                log.warning(effect.message, extra=effect.fields)
            else:  # An operation has ended or settled.
                for watcher in self._watchers.pop(effect.stamp, ()):
                    watcher()
        self.core.effects.clear()
        if self.core.is_busy:
            self._became_busy.set()

    async def _wait_for_next_tick(self) -> None:
        """Sleep briefly while the core has work, and longer while it only watches heartbeats."""
        core = self.core
        if core.has_deferred_work:
            await asyncio.sleep(_DEFERRED_WORK_TICK_S)
        elif core.is_busy:
            await asyncio.sleep(TICK_S)
        else:
            self._became_busy.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(idle_tick_s(core.heartbeat_timeout_s)):
                    await self._became_busy.wait()


@dataclass(slots=True)
class _Event:
    """The context that `Driver.event` returns.

    Any exception other than a KvferryError means that the core's state cannot be trusted. The
    leader keeps no durable state, so ending the process is the safe way out.
    """

    driver: Driver

    def __enter__(self) -> float:
        if (now := time.monotonic()) >= self.driver.term.deadline:
            raise LeaderLost("this leader's term has ended")
        return now

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, KvferryError):
            log.critical("an invariant is broken; exiting", exc_info=error)
            os._exit(os.EX_SOFTWARE)
        self.driver.perform_effects()
