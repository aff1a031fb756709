"""Moves each copy through the states that copy.py lists.

The public methods act on the copy that an event names, and queue the others that it affects. `run`
then takes the consequences one step at a time, where a step is one look at one copy. A step acts on
the copy as it finds it, so steps may be taken late, twice or in any order. That lets one event,
such as a lost worker with 100,000 copies, be spread over many ticks.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from kvferry.errors import (
    Cancelled,
    DeadlineExceeded,
    DependencyFailed,
    KvferryError,
    clone_error,
    decode_error,
    reason_number,
)
from kvferry.v1.types_pb2 import REASON_UNSPECIFIED
from kvferry.v1.worker_pb2 import Report
from kvferry.validation import limits
from kvferry.validation.ids import ID, STAMP, Index, transfer_id
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.pool import Pool
from kvferry_leader.core.cluster.worker_session import WorkerSession
from kvferry_leader.core.effects import Effect, RecordTransfer
from kvferry_leader.core.transfers.copy import (
    ENDED,
    HELD,
    RELEASED,
    RUNNING,
    SETTLED,
    STOPPING,
    WAITING,
    Copy,
    PoolBlocks,
    RankResult,
)
from kvferry_leader.core.transfers.dependencies import Claim, DependencyTracker
from kvferry_leader.core.transfers.dispatch import Dispatcher
from kvferry_leader.core.transfers.timers import Timers

# This many steps take some tens of milliseconds, which is how long one event may keep the loop.
STEPS_PER_EVENT = 1024


class DamagedBlocks(NamedTuple):
    """Blocks that a worker found damaged or missing when it read them. They are now empty."""

    pool: Pool
    ids: Index


class Scheduler:
    """Owns every copy from its acceptance until it is released, and the claims that order them.

    A copy keeps its claims for as long as any worker may touch its blocks. A failed copy empties
    its targets even if it never ran, since a later read would otherwise get old bytes or an error,
    depending on a race. Their labels are cleared once the earlier copies of them have finished.
    """

    def __init__(
        self, epoch: int, dispatcher: Dispatcher, effects: list[Effect], stop_timeout_s: float
    ) -> None:
        """Stamps count up from `epoch`. Workers get `stop_timeout_s` to stop a copy."""
        self.copies: dict[int, Copy] = {}  # by stamp
        self.calls_in_flight = 0
        self.ids_in_flight = 0
        self.timers = Timers(self.copies)
        # These copies have ended, settled or been released. The transfer manager empties this.
        self.changed: dict[Copy, None] = {}
        self._last_stamp = epoch
        self._dispatcher = dispatcher
        self._effects = effects
        self._stop_timeout_s = stop_timeout_s
        self._copies_by_group: dict[Group, dict[int, Copy]] = {}
        self._trackers: WeakKeyDictionary[Pool, DependencyTracker[Copy]] = WeakKeyDictionary()
        self._queue: deque[Copy] = deque()  # These get a step in this event.
        self._deferred: deque[Copy] = deque()  # These get a step in a later tick.

    def new_stamp(self, count: int = 1) -> int:
        """Return the first of `count` consecutive stamps that have not been used."""
        self._last_stamp += count
        return self._last_stamp - count + 1

    def copies_of(self, group: Group) -> Iterable[Copy]:
        return self._copies_by_group.get(group, {}).values()

    def can_start_now(self, source: PoolBlocks, target: PoolBlocks | None = None) -> bool:
        """Whether a copy of these blocks would not have to wait for any other."""
        return self._tracker(source.pool).can_read_now(source.ids) and (
            target is None or self._tracker(target.pool).can_write_now(target.ids)
        )

    # What can happen to a copy

    def add(self, copy: Copy) -> None:
        """Accept a copy that has its stamp and timeout, behind all that were accepted before."""
        self._register(copy)
        if target := copy.target:
            stamp = copy.stamp if copy.removal is None else 0
            target.pool.record_write(target.ids, stamp, target.metadata)
            target.claim = self._tracker(target.pool).write(target.ids, copy)
            self.ids_in_flight += len(target.ids)
        self._claim_source(copy)

    def add_failed(self, copy: Copy, error: KvferryError) -> None:
        """Accept a copy that has failed already, to keep its blocks out of use until it settles."""
        copy.error = error
        copy.move_to(ENDED)
        self.add(copy)
        self._propagate_failure(copy)

    def proceed(self, copy: Copy) -> None:
        """Let a held copy start once its claims are granted."""
        if copy.state == HELD:
            copy.move_to(WAITING)
            self._queue.append(copy)

    def finish_held(self, copy: Copy, now: float) -> None:
        """End a held copy as a success, without running it."""
        self._end(copy, now)
        self._queue.append(copy)

    def hand_over(self, held: Copy, taker: Copy, now: float) -> None:
        """Pass a held copy's claim to `taker`, which has just been given those source blocks.

        So `taker` reads what the blocks held when they were claimed, whatever has been accepted
        since. It also keeps the earlier of the two deadlines.
        """
        assert held.source is not None
        self.ids_in_flight -= len(held.source.ids)
        claim, held.source = held.source.claim, None
        taker.move_to(WAITING)
        taker.timeout_s = min(taker.deadline, held.deadline) - taker.accepted_at
        self.timers.set(taker, taker.deadline)
        self._claim_source(taker, claim)
        self.finish_held(held, now)

    def stop(self, copy: Copy, error: KvferryError) -> None:
        """Make a copy and its counterpart fail with `error`, unless they finish first."""
        if copy.state >= ENDED or copy.error is not None:
            return
        # An error that was raised would keep its frames alive, and they refer to the copy.
        copy.error = clone_error(error) if error.__traceback__ else error
        self._dispatcher.stop(copy)
        self._queue.append(copy)
        if copy.counterpart:
            self.stop(copy.counterpart, error)

    def finish_soon(self, copy: Copy) -> None:
        """Give a copy, and all that it waits for, the highest priority."""
        if copy.state < ENDED and copy.priority < limits.MAX_PRIORITY:
            self._dispatcher.raise_priority(copy, limits.MAX_PRIORITY)
            self._raise_priority_of_dependencies(copy)

    def on_report(self, copy: Copy, worker: WorkerSession, report: Report) -> DamagedBlocks | None:
        """Record that one rank's part of a copy has ended. Return any damage that it found."""
        damaged = self._empty_damaged_sources(copy, report.lost_ids) if report.lost_ids else None
        del copy.busy_workers[worker.rank]
        error = _reported_error(worker, report) if report.HasField("error") else None
        if copy.state < ENDED:
            reason = reason_number(error) if error else REASON_UNSPECIFIED
            # A rank that was lost in the meantime has a result already, and stays failed.
            result = RankResult(reason, report.bytes, report.seconds)
            copy.rank_results.setdefault(worker.rank, result)
            copy.bytes += report.bytes
        if error:
            self.stop(copy, error)
        self._queue.append(copy)
        return damaged

    def recheck(self, copy: Copy) -> None:
        """Queue a step for a copy whose busy workers or unfenced memory have changed."""
        self._queue.append(copy)

    def expire_deadlines(self, now: float) -> None:
        """Act on the timers that have fired. What a timer means depends on its copy's state."""
        for copy in self.timers.pop_expired(now, STEPS_PER_EVENT):
            if copy.state >= ENDED:  # A worker that has been lost for this long counts as dead.
                copy.busy_workers = {w.rank: w for w in copy.connected_busy_workers()}
                copy.unfenced_memory_ids = ()
            elif copy.state == STOPPING:  # A live worker has not stopped, so its I/O is stuck.
                self._end(copy, now)
            else:
                self.stop(copy, _deadline_exceeded(copy))
            self._queue.append(copy)

    # Taking steps

    @property
    def has_deferred_work(self) -> bool:
        return bool(self._deferred) or self.timers.overdue

    def resume_deferred(self) -> None:
        """Queue the oldest of the steps that earlier events had to defer."""
        for _ in range(min(len(self._deferred), STEPS_PER_EVENT)):
            self._queue.append(self._deferred.popleft())

    def run(self, now: float, steps_taken: int) -> int:
        """Take the queued steps, and return how many this event has now taken in all."""
        queue = self._queue
        while queue:
            if steps_taken >= STEPS_PER_EVENT:
                # The rest are set aside, so that other callers' copies do not queue behind them.
                self._deferred += queue
                queue.clear()
                break
            self._step(queue.popleft(), now)
            steps_taken += 1
        return steps_taken

    def _step(self, copy: Copy, now: float) -> None:
        """Make every transition that the copy is ready for."""
        if copy.state <= WAITING:
            if copy.error is not None:
                self._end(copy, now)
            elif copy.can_start:
                self._start(copy, now)
        elif copy.state < ENDED:
            if not (copy.busy_workers and copy.connected_busy_workers()):
                self._end(copy, now)
            elif copy.error is not None and copy.state == RUNNING:
                copy.move_to(STOPPING)
                self.timers.set(copy, now + self._stop_timeout_s)
        if ENDED <= copy.state < RELEASED and not copy.busy_workers:
            self._release(copy)

    def _start(self, copy: Copy, now: float) -> None:
        if now >= copy.deadline:
            self.stop(copy, _deadline_exceeded(copy))
            return
        # The sender goes first, so that it usually has the ticket before the receiver shows it.
        for each in copy.source_side.with_counterpart:
            each.move_to(RUNNING)
            self._dispatcher.start(each, now)

    def _end(self, copy: Copy, now: float) -> None:
        """Decide whether the copy has succeeded, and settle it if no worker can still be at it."""
        copy.move_to(ENDED)
        if copy.error is not None:
            ranks, results = copy.group.ranks, copy.rank_results
            if sum(not result.reason for result in results.values()) == ranks:
                copy.error = None  # Every rank had finished before it could be stopped.
            else:
                for rank in range(ranks):
                    results.setdefault(rank, RankResult(reason_number(copy.error)))
                self._propagate_failure(copy)
        if counterpart := copy.counterpart:
            copy.counterpart = counterpart.counterpart = None
            self.stop(counterpart, Cancelled("the other group's side of the transfer has ended"))
        if copy.busy_workers or copy.unfenced_memory_ids:
            self.timers.set(copy, now + limits.PRESUMED_DEAD_AFTER_S)
        else:
            copy.move_to(SETTLED)
        if copy.route:
            seconds = now - copy.accepted_at
            self._effects.append(
                RecordTransfer(copy.stamp, copy.route, copy.error, copy.bytes, seconds, copy.calls)
            )
        self.changed[copy] = None

    def _release(self, copy: Copy) -> None:
        """Give up the claims of an ended copy that no worker is running.

        The target's claim is kept until the claims before it have been released.
        """
        if source := copy.source:
            self._release_claim(source)
            copy.source = None
        if (target := copy.target) and not target.claim.waits_for:
            if copy.error is not None and not target.pool.attached:
                self._dispatcher.clear_labels(copy.group, target.pool.name, target.ids)
            self._release_claim(target)
            copy.target = None
        if copy.state == ENDED and not copy.unfenced_memory_ids:
            copy.move_to(SETTLED)
        if copy.state == SETTLED and copy.target is None:
            copy.move_to(RELEASED)
            self._unregister(copy)
        self.changed[copy] = None

    # Claims and failures

    def _claim_source(self, copy: Copy, inherited: Claim[Copy] | None = None) -> None:
        """Claim the blocks that the copy reads. Between groups, this adds the sender's copy."""
        source_side = copy.source_side
        if source_side is not copy:
            source_side.stamp, source_side.priority = self.new_stamp(), copy.priority
            source_side.accepted_at, source_side.timeout_s = copy.accepted_at, copy.timeout_s
            self._register(source_side)
            self._queue.append(source_side)
        if source := source_side.source:
            source.claim = inherited or self._tracker(source.pool).read(source.ids, source_side)
            source.claim.owner = source_side
            self.ids_in_flight += len(source.ids)
            for write in source.claim.waits_for:
                if write.owner and write.owner.failed:
                    self.stop(source_side, _dependency_failed(write.owner, source.ids))
        if not copy.can_start:
            self._raise_priority_of_dependencies(copy)
        self._queue.append(copy)

    def _release_claim(self, blocks: PoolBlocks) -> None:
        self.ids_in_flight -= len(blocks.ids)
        self._queue += self._trackers[blocks.pool].release(blocks.claim)

    def _raise_priority_of_dependencies(self, waiter: Copy) -> None:
        """Make all that a copy waits for as urgent as it is. This is priority inheritance."""
        for dependency in waiter.dependencies(lambda other: other.priority < waiter.priority):
            for each in dependency.with_counterpart:
                self._dispatcher.raise_priority(each, waiter.priority)

    def _propagate_failure(self, copy: Copy) -> None:
        """Mark a failed copy's targets as empty, and stop the copies that were to read them."""
        if target := copy.target:
            target.pool.revoke_write(target.ids, copy.stamp)
            for claim in target.claim.dependents:
                if claim.owner and not claim.writes:
                    self.stop(claim.owner, _dependency_failed(copy, claim.ids))

    def _empty_damaged_sources(self, copy: Copy, lost_ids: bytes) -> DamagedBlocks | None:
        """Empty blocks on all ranks, since a block that one rank has lost is of no use."""
        source = copy.source
        if (
            source is None
            or len(source.stamps) != len(source.ids) * STAMP.itemsize
            or len(lost_ids) % ID.itemsize
        ):
            return None
        is_lost = np.isin(source.ids, np.frombuffer(lost_ids, ID))
        ids, stamps = source.ids[is_lost], np.frombuffer(source.stamps, STAMP)[is_lost]
        self._dispatcher.clear_labels(copy.group, source.pool.name, ids)
        return DamagedBlocks(source.pool, source.pool.mark_damaged(ids, stamps))

    def _register(self, copy: Copy) -> None:
        self.copies[copy.stamp] = copy
        self.calls_in_flight += copy.calls
        self._copies_by_group.setdefault(copy.group, {})[copy.stamp] = copy
        self.timers.set(copy, copy.deadline)

    def _unregister(self, copy: Copy) -> None:
        of_group = self._copies_by_group[copy.group]
        del self.copies[copy.stamp], of_group[copy.stamp]
        self.calls_in_flight -= copy.calls
        if not of_group:
            del self._copies_by_group[copy.group]

    def _tracker(self, pool: Pool) -> DependencyTracker[Copy]:
        tracker = self._trackers.get(pool)
        if tracker is None:
            tracker = self._trackers[pool] = DependencyTracker()
        if tracker.capacity < pool.largest_capacity:
            tracker.grow(pool.largest_capacity)
        return tracker


def _reported_error(worker: WorkerSession, report: Report) -> KvferryError:
    error = decode_error(report.error)
    return clone_error(error, f"{worker}: {error}", rank=worker.rank)


def _deadline_exceeded(copy: Copy) -> KvferryError:
    if copy.timeout_s < 1e-6:  # Clients send what is left of their time, and never zero.
        return DeadlineExceeded("the transfer's time had run out when it reached the leader")
    return DeadlineExceeded(f"the transfer did not end within {copy.timeout_s:.3g} s")


def _dependency_failed(cause: Copy, source_ids: Index) -> KvferryError:
    name = transfer_id(cause.stamp_of_call_writing(source_ids))
    return DependencyFailed(f"transfer {name}, which was to fill a source, failed", on=name)
