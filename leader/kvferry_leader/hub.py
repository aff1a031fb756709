"""Joins the core to the event loop: gives it the time, and carries out its effects."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvferry.daemon.transfer_metrics import TransferMetrics
from kvferry.errors import KvferryError
from kvferry.protocol.encoding import encode_item
from kvferry.protocol.streams import HEARTBEATS_PER_TIMEOUT, Outbox
from kvferry.v1.transfer_pb2 import TransferResult
from kvferry_leader.core.admission import AnyRequest
from kvferry_leader.core.effects import Dismissed, Ended, Send, Warned
from kvferry_leader.core.leader import Leader
from kvferry_leader.core.members import Member
from kvferry_leader.core.transfer import Transfer
from kvferry_leader.pacing import Pacer

log = logging.getLogger("kvferry.leader")

TICK_S = 0.025
_BUSY_TICK_S = 0.002  # between the pages of long work
Watcher = Callable[[Transfer], None]


@dataclass
class WorkerLink:
    """The way to one worker."""

    outbox: Outbox = field(default_factory=Outbox)
    _errors: asyncio.Queue[KvferryError] = field(default_factory=asyncio.Queue)

    def dismiss(self, error: KvferryError | None) -> None:
        if error is None:
            self.outbox.close()
        else:
            self._errors.put_nowait(error)

    async def raise_when_dismissed(self) -> None:
        raise await self._errors.get()


class Hub:
    """Drives the core. It owns the workers' links, and the callers who wait for transfers."""

    def __init__(self, core: Leader, outcomes: TransferMetrics) -> None:
        self.core = core
        self.links: dict[Member, WorkerLink] = {}
        self.outcomes = outcomes
        self.pacer = Pacer()
        self._outboxes: set[Outbox] = set()
        self._watchers: dict[Transfer, dict[Watcher, None]] = {}

    @contextlib.contextmanager
    def turn(self) -> Iterator[float]:
        """Every call into the core happens within a turn, which yields the time. Never await in it.

        Anything but a refusal means that the core's state can't be trusted. The leader stores
        nothing, so ending the process is the safe way out.
        """
        try:
            yield time.monotonic()
        except KvferryError:
            raise
        except Exception:
            log.critical("an invariant is broken; exiting", exc_info=True)
            os._exit(os.EX_SOFTWARE)
        finally:
            self._carry_out_effects()

    def submit(self, request: AnyRequest, now: float, held: bool = False) -> Transfer:
        """Call within a turn."""
        try:
            return self.core.submit(request, now, held)
        except KvferryError as error:
            self.outcomes.refused(error)
            raise

    def stop(self, transfer: Transfer, error: KvferryError) -> None:
        with self.turn() as now:
            self.core.stop(transfer, error, now)

    def watch(self, transfer: Transfer, watcher: Watcher) -> None:
        """Call `watcher` once, when the transfer next ends or settles."""
        self._watchers.setdefault(transfer, {})[watcher] = None

    async def wait(self, transfer: Transfer, until_settled: bool = False) -> None:
        changed = asyncio.Event()

        def wake(_: Transfer) -> None:
            changed.set()

        while not (transfer.settled if until_settled else transfer.ended):
            changed.clear()
            self.watch(transfer, wake)
            try:
                await changed.wait()
            finally:
                if not changed.is_set():
                    del self._watchers[transfer][wake]

    def result(self, transfer: Transfer) -> TransferResult:
        result = TransferResult()
        transfer.describe(self.core.epoch, result)
        return result

    @contextlib.contextmanager
    def heartbeats(self, outbox: Outbox) -> Iterator[None]:
        self._outboxes.add(outbox)
        try:
            yield
        finally:
            self._outboxes.remove(outbox)

    async def keep_time(self) -> None:
        next_beat_at = 0.0
        while True:
            await asyncio.sleep(_BUSY_TICK_S if self.core.has_deferred_work else TICK_S)
            with self.turn() as now:
                self.core.tick(now)
            if now >= next_beat_at:
                next_beat_at = now + self.core.welcome.silence_limit_s / HEARTBEATS_PER_TIMEOUT
                for outbox in self._outboxes:
                    outbox.send_heartbeat()

    def _carry_out_effects(self) -> None:
        for effect in self.core.effects:
            if isinstance(effect, Send):
                item = encode_item(effect.order)
                for member in effect.members:
                    self.links[member].outbox.put(item)
            elif isinstance(effect, Dismissed):
                self.links[effect.member].dismiss(effect.error)
            elif isinstance(effect, Warned):
                log.warning(effect.message, extra=effect.facts)
            else:
                transfer = effect.transfer
                if isinstance(effect, Ended) and transfer.route:
                    self.outcomes.record(
                        transfer.stamp,
                        transfer.route,
                        transfer.error,
                        transfer.bytes,
                        transfer.seconds,
                    )
                for watcher in self._watchers.pop(transfer, ()):
                    watcher(transfer)
        self.core.effects.clear()
