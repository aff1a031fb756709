"""Carries out the leader's orders to copy, and reports on each once it has stopped.

A target's label is cleared before its first byte is written, and set after its last.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from kvferry.daemon.transfer_metrics import TransferMetrics
from kvferry.errors import Cancelled, KvferryError, encode_error
from kvferry.v1.worker_pb2 import Copy, Notice
from kvferry_worker.backends.local.backend import Mover
from kvferry_worker.backends.peer.backend import Peers
from kvferry_worker.backends.plan import Plan, plan_copy
from kvferry_worker.backends.relay.backend import Relay
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.inventory import Inventory
from kvferry_worker.memory.pools import Pool
from kvferry_worker.transfers.scheduler import as_kvferry_error
from kvferry_worker.transfers.work import Finish, StreamWork, Work

_STUCK_AFTER_S = 0.5


class _Running(NamedTuple):
    order: Copy
    plan: Plan
    work: Work


class Copies:
    """Tracks this worker's running copies, local or between groups, until each has stopped."""

    def __init__(
        self,
        inventory: Inventory,
        copier: Copier,
        peers: Peers,
        threads: int,
        outcomes: TransferMetrics,
    ) -> None:
        self._inventory = inventory
        self._peers = peers
        self._mover = Mover(copier, threads)
        self._outcomes = outcomes
        self._running: dict[int, _Running] = {}
        self._one_stopped = asyncio.Event()

    def __len__(self) -> int:
        return len(self._running)

    def start(self, order: Copy, relay: Relay, send: Callable[[Notice], None]) -> None:
        finish = partial(self._finish, order, time.perf_counter(), send)
        plan = None
        try:
            if (plan := plan_copy(order, self._inventory.pools)) is None:
                finish(None, None, 0)
                return
            if plan.target:
                plan.target.pool.forget(plan.target.ids)
                plan.target.pool.notes.put(plan.target.ids, order.notes)
            if work := self._begin(order, plan, relay, partial(finish, plan)):
                self._running[plan.stamp] = _Running(order, plan, work)
        except Exception as failure:  # noqa: BLE001 - the leader is told, and other copies go on
            finish(plan, as_kvferry_error(failure), 0)

    def bear_silence(self, seconds: float) -> None:
        self._peers.transport.patience_s = seconds

    def stop(self, stamp: int) -> None:
        if running := self._running.get(stamp):
            running.work.stop(Cancelled("the leader stopped the copy"))

    def hurry(self, stamp: int, priority: int) -> None:
        if running := self._running.get(stamp):
            running.plan.priority = priority
            running.work.hurry(priority)

    async def stop_all(self, error: KvferryError, pool: Pool | None = None) -> None:
        """Stop every copy, or all that touch `pool`, and wait for all but those on a stuck disk."""
        chosen = [r for r in self._running.values() if not pool or r.plan.touches(pool)]
        for running in chosen:
            running.work.stop(error)
        await self._wait_for(r.plan.stamp for r in chosen if not r.plan.disk)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._wait_for(r.plan.stamp for r in chosen), _STUCK_AFTER_S)

    def still_running(self) -> Iterator[Copy]:
        """Their orders, less any end whose pool has gone: another may have taken its name."""
        for order, plan, _ in self._running.values():
            for blocks, end in ((order.source, plan.source), (order.target, plan.target)):
                if end and self._inventory.pools.get(blocks.pool) is not end.pool:
                    blocks.Clear()
            yield order

    async def _wait_for(self, stamps: Iterable[int]) -> None:
        for stamp in stamps:
            while stamp in self._running:
                self._one_stopped.clear()
                await self._one_stopped.wait()

    def _begin(self, order: Copy, plan: Plan, relay: Relay, finish: Finish) -> Work | None:
        if plan.crossing:
            return self._peers.start(plan, order.ticket, finish)
        if plan.source is None or plan.target is None:
            return StreamWork(partial(relay.run, plan, self._mover.windows(plan)), finish)
        return self._mover.start(plan, finish)

    def _finish(
        self,
        order: Copy,
        started_at: float,
        send: Callable[[Notice], None],
        plan: Plan | None,
        error: KvferryError | None,
        moved_bytes: int,
    ) -> None:
        notice = Notice()
        report, stamp = notice.report, order.stamp
        try:
            if error is not None:
                if plan and plan.source:
                    report.lost_ids = plan.source.pool.unlabelled(plan.source.ids).tobytes()
                if plan and plan.target:
                    plan.target.pool.forget(plan.target.ids)
            elif plan and plan.target:
                plan.target.pool.label(plan.target.ids, stamp)
        except Exception as failure:  # noqa: BLE001 - a copy that is not reported never ends
            error = as_kvferry_error(failure)
        if error is not None:
            report.error.CopyFrom(encode_error(error))
        if self._running.pop(stamp, None):
            self._one_stopped.set()
        report.stamp, report.bytes = stamp, moved_bytes
        report.seconds = seconds = time.perf_counter() - started_at
        send(notice)
        name, route = order.ticket.stamp or stamp, plan.route if plan else "none"
        self._outcomes.record(name, route, error, moved_bytes, seconds)
