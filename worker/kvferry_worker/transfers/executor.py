"""Follows each copy from the leader's command to the worker's report.

1. Check the command against the pools and the sources' stamps.
2. Clear the targets' stamps, so that a half-written block is never taken for a valid one.
3. Start the copy on its backend.
4. Once nothing of the copy touches its blocks any more, stamp the targets if it succeeded.
5. Report to the leader.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kvferry.daemon.transfer_metrics import TransferMetrics
from kvferry.errors import Cancelled, KvferryError, LeaderLost, encode_error
from kvferry.v1.worker_pb2 import Copy, Notice, Order
from kvferry_worker.backends.interface import Backend, CopySpec, LeaderChannel
from kvferry_worker.copy.copier import Copier
from kvferry_worker.errors import as_kvferry_error
from kvferry_worker.memory.inventory import Inventory
from kvferry_worker.memory.pools import Pool
from kvferry_worker.memory.slices import StridedRange
from kvferry_worker.transfers.runner import CopyHandle, CopyRunner
from kvferry_worker.transfers.validation import check_copy

# A copy on storage counts as stuck if it takes longer than this to stop.
_STUCK_AFTER_S = 0.5


class _RunningCopy(NamedTuple):
    command: Copy
    copy: CopySpec
    handle: CopyHandle


class CopyExecutor:
    """Owns the worker's running copies, by stamp. Only the event loop calls it.

    Every command gets exactly one report, and only after its copy has stopped touching its blocks.
    """

    def __init__(
        self,
        inventory: Inventory,
        backends: Sequence[Backend],
        copier: Copier,
        metrics: TransferMetrics,
    ) -> None:
        self._inventory = inventory
        self._backends = backends
        self._runner = CopyRunner(backends)
        self._copier = copier
        self._metrics = metrics
        self._running: dict[int, _RunningCopy] = {}
        self._copy_ended = asyncio.Event()

    def __len__(self) -> int:
        """Return the number of copies that are queued or running."""
        return len(self._running)

    def start(self, command: Copy, leader: LeaderChannel, send: Callable[[Notice], None]) -> None:
        """Start the copy that `command` describes. `send` gets its report, now or later."""
        finish = partial(self._finish, command, time.perf_counter(), send)
        copy = None
        try:
            copy = check_copy(command, self._inventory.pools, leader)
            if copy is None:
                finish(None, None, 0)
                return
            if copy.target:
                copy.target.pool.clear_stamps(copy.target.ids)
                # The protocol calls block metadata notes.
                copy.target.pool.block_metadata.put(copy.target.ids, command.notes)
            if copy.removal is not None and not self._runner.has_backend_for(copy):
                finish(copy, None, 0)  # This worker has nothing to remove but those labels.
            elif handle := self._runner.start(self._cut_to_stripe(copy), partial(finish, copy)):
                self._running[copy.stamp] = _RunningCopy(command, copy, handle)
        except Exception as failure:  # noqa: BLE001 - the leader is told, and other copies go on
            finish(copy, as_kvferry_error(failure), 0)

    def stop(self, stamp: int) -> None:
        """Ask a copy to stop. One that has already been reported is ignored."""
        if running := self._running.get(stamp):
            running.handle.stop(Cancelled("the leader stopped the copy"))

    def raise_priority(self, stamp: int, priority: int) -> None:
        """Run the rest of a copy at a higher priority, because an urgent one depends on it."""
        if running := self._running.get(stamp):
            running.copy.priority = priority  # Copies that it starts through `RunCopy` inherit it.
            running.handle.raise_priority(priority)

    def set_heartbeat_timeout(self, seconds: float) -> None:
        """Pass the leader's heartbeat timeout on to the backends."""
        for backend in self._backends:
            backend.set_heartbeat_timeout(seconds)

    def pass_to_backends(self, command: Order, send: Callable[[Notice], None]) -> None:
        """Offer a command that is not about a copy to every backend."""
        for backend in self._backends:
            backend.on_command(command, send)

    async def on_leader_lost(self) -> None:
        """Stop all that the leader has asked for, as `stop_all` does."""
        for backend in self._backends:
            backend.on_leader_lost()
        await self.stop_all(LeaderLost("the worker lost its leader"))

    async def stop_all(self, error: KvferryError, pool: Pool | None = None) -> None:
        """Stop every copy, or only those that touch `pool`, and wait for them to end.

        Copies on storage are awaited only briefly, because a disk may hang. Those that are still
        running afterwards appear in `stuck_commands`.
        """
        chosen = [each for each in self._running.values() if not pool or each.copy.touches(pool)]
        for running in chosen:
            running.handle.stop(error)
        await self._wait_for(each.copy.stamp for each in chosen if not each.copy.uses_storage)
        with contextlib.suppress(TimeoutError):
            all_ended = self._wait_for(each.copy.stamp for each in chosen)
            await asyncio.wait_for(all_ended, _STUCK_AFTER_S)

    async def wait_until_idle(self) -> None:
        """Wait without limit for every copy to end, even a stuck one."""
        await self._wait_for(list(self._running))

    def stuck_commands(self) -> Iterator[Copy]:
        """Yield the commands of the copies that are still running after `stop_all`.

        A side whose pool has been detached is cleared, because a new pool may have taken its name.
        """
        for command, copy, _ in self._running.values():
            for named, blocks in ((command.source, copy.source), (command.target, copy.target)):
                if blocks and self._inventory.pools.get(named.pool) is not blocks.pool:
                    named.Clear()
            yield command

    def _cut_to_stripe(self, copy: CopySpec) -> CopySpec:
        """Narrow a copy's source to this rank's stripe, if only its target pool is striped."""
        source, target = copy.source, copy.target
        if not (source and target and target.pool.stripe) or source.pool.stripe:
            return copy
        stripe = StridedRange(target.pool.stripe.start, len(target.pool.stripe))
        stripes = self._copier.slice(source, (stripe,))
        return replace(copy, source=stripes, total_bytes=target.total_bytes)

    async def _wait_for(self, stamps: Iterable[int]) -> None:
        for stamp in stamps:
            while stamp in self._running:
                self._copy_ended.clear()
                await self._copy_ended.wait()

    def _finish(
        self,
        command: Copy,
        started_at: float,
        send: Callable[[Notice], None],
        copy: CopySpec | None,
        error: KvferryError | None,
        moved_bytes: int,
    ) -> None:
        """Update the targets' stamps, and report. `copy` is None if it was empty or invalid."""
        notice = Notice()
        report, stamp = notice.report, command.stamp
        try:
            if error is not None:
                if copy and copy.source:
                    # A source that has lost its stamp since the check was found damaged.
                    report.lost_ids = copy.source.pool.empty_among(copy.source.ids).tobytes()
                if copy and copy.target:
                    copy.target.pool.clear_stamps(copy.target.ids)
            elif copy and copy.target and copy.removal is None:
                copy.target.pool.set_stamps(copy.target.ids, stamp)
        except Exception as failure:  # noqa: BLE001 - a copy that is not reported never ends
            error = as_kvferry_error(failure)
        if error is not None:
            report.error.CopyFrom(encode_error(error))
        if self._running.pop(stamp, None):
            self._copy_ended.set()
        seconds = time.perf_counter() - started_at
        report.stamp, report.bytes, report.seconds = stamp, moved_bytes, seconds
        send(notice)
        # Between groups, both sides log the transfer under the receiver's stamp.
        transfer_id = command.ticket.stamp or stamp
        route = copy.route if copy else "none"
        self._metrics.record(transfer_id, route, error, moved_bytes, seconds)
