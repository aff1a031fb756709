"""Decides when a worker that did not report on a copy can no longer touch that copy's blocks.

A lost worker may be dead, or only frozen or cut off and still writing. Its copies therefore fail
at once, but stay unsettled, with their blocks out of use, until one of these happens:

- The same process reconnects. It has then stopped all its copies, except those that it reports as
  stuck. A stuck copy settles when the worker reports on it.
- Another process takes the rank. That process has pools of its own, so only an engine's attached
  memory is still in danger. The memory is safe once the engine attaches it again, since an engine
  does that only after the old worker has let go of it. If the old worker takes the rank back, with
  the memory still attached, its stuck copies settle only when it reports on them.
- `limits.PRESUMED_DEAD_AFTER_S` passes, and the worker counts as dead.
"""

from kvferry.errors import Cancelled, WorkerLost, reason_number
from kvferry.v1 import worker_pb2
from kvferry.validation import limits
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.worker_session import WorkerSession
from kvferry_leader.core.transfers.copy import ENDED, Copy, PoolBlocks, RankResult
from kvferry_leader.core.transfers.scheduler import Scheduler


class Fencing:
    """Updates the copies of lost and returning workers. It owns the stuck copies' guards."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        # For each worker, the guards of its stuck copies, by the stamp that it knows them by.
        self._guards: dict[WorkerSession, dict[int, Copy]] = {}

    def on_worker_lost(self, group: Group, worker: WorkerSession, why: str, now: float) -> None:
        """Fail every copy of the group. The lost worker may still be running its part of them."""
        self._guards.pop(worker, None)
        error = WorkerLost(f"{worker} {why}", rank=worker.rank)
        result = RankResult(reason_number(error))
        for copy in self._scheduler.copies_of(group):
            if copy.state < ENDED:
                # Even a rank that had finished has failed, since its blocks may be gone with it.
                copy.rank_results[worker.rank] = result
            elif copy.busy_workers.get(worker.rank) is worker:
                self._scheduler.timers.set(copy, now + limits.PRESUMED_DEAD_AFTER_S)
            self._scheduler.stop(copy, error)
            self._scheduler.recheck(copy)

    def on_rank_replaced(self, group: Group, rank: int, successor: WorkerSession | None) -> None:
        """Stop waiting for a lost session, now that `successor`, or nobody, has its rank."""
        for copy in self._scheduler.copies_of(group):
            if (lost := copy.busy_workers.get(rank)) and not lost.joined:
                del copy.busy_workers[rank]
                is_replaced = successor is None or successor.incarnation != lost.incarnation
                if is_replaced and copy.target and copy.target.memory_ids:
                    copy.unfenced_memory_ids += (copy.target.memory_ids[rank],)
                self._scheduler.recheck(copy)
            if successor and copy.stamp in successor.stuck_copies:
                copy.busy_workers[rank] = successor

    def on_memory_attached(self, memory_id: int) -> None:
        """Record that no earlier worker can write this engine memory any more."""
        for copy in self._scheduler.copies.values():
            if memory_id in copy.unfenced_memory_ids:
                others = (other for other in copy.unfenced_memory_ids if other != memory_id)
                copy.unfenced_memory_ids = tuple(others)
                self._scheduler.recheck(copy)

    def reserve_stuck_blocks(self, group: Group, worker: WorkerSession, now: float) -> None:
        """Keep the blocks of a joining worker's stuck copies out of use until it reports on them.

        An earlier leader may have started those copies, so each gets a guard: a failed copy
        of the same blocks, which only this worker is running.
        """
        while worker.stuck_copies:
            stamp, command = worker.stuck_copies.popitem()
            guard = _guard_for(command, group, worker)
            guard.stamp = self._scheduler.new_stamp()
            guard.accepted_at, guard.timeout_s = now, limits.PRESUMED_DEAD_AFTER_S
            guard.mark_dispatched({worker.rank: worker})
            self._guards.setdefault(worker, {})[stamp] = guard
            self._scheduler.add_failed(guard, Cancelled(f"the copy is stuck on {worker}"))

    def pop_guard(self, worker: WorkerSession, stamp: int) -> Copy | None:
        """Return the guard of the stuck copy that a worker reports on, if there is one."""
        guards = self._guards.get(worker)
        return guards.pop(stamp, None) if guards else None


def _guard_for(command: worker_pb2.Copy, group: Group, worker: WorkerSession) -> Copy:
    source, target = (
        PoolBlocks(group.pools[blocks.pool], worker.decode_ids(blocks)) if blocks.ids else None
        for blocks in (command.source, command.target)
    )
    if source:
        source.stamps = command.source_stamps
    return Copy(group, source, target)
