"""The entry to the transfer layer: starts operations, and reports their completions as values."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvferry.errors import KvferryError
from kvferry.v1.transfer_pb2 import GroupState
from kvferry.v1.worker_pb2 import Report
from kvferry.validation import limits
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.worker_session import WorkerSession
from kvferry_leader.core.effects import Effect, NotifyEnded, NotifySettled
from kvferry_leader.core.transfers.admission import AnyRequest
from kvferry_leader.core.transfers.copy import (
    ENDED,
    HELD,
    RELEASED,
    RUNNING,
    SETTLED,
    STOPPING,
    WAITING,
    Copy,
    MergedCalls,
)
from kvferry_leader.core.transfers.dispatch import Dispatcher
from kvferry_leader.core.transfers.fencing import Fencing
from kvferry_leader.core.transfers.operation import Operation
from kvferry_leader.core.transfers.request_table import RequestTable
from kvferry_leader.core.transfers.scheduler import DamagedBlocks, Scheduler


class OperationEnded(NamedTuple):
    """An operation has succeeded or failed. Its maker may still change its result or error."""

    operation: Operation
    context: object


class CopyReleased(NamedTuple):
    """A copy holds no blocks any more, so its maker may unpin and reuse them."""

    copy: Copy
    context: object


Completion = OperationEnded | CopyReleased


class TransferManager:
    """Owns the operations that have not settled, and knows which of them wait for each copy.

    No method has its full effect until `advance` has run, which the leader does after each event.
    """

    def __init__(
        self, epoch: int, secret: bytes, effects: list[Effect], stop_timeout_s: float
    ) -> None:
        self.epoch = epoch
        self.dispatcher = Dispatcher(secret, effects)
        self.scheduler = Scheduler(epoch, self.dispatcher, effects, stop_timeout_s)
        self.fencing = Fencing(self.scheduler)
        self.requests = RequestTable()
        self._effects = effects
        # A copy usually has one operation. That of a handoff, or of merged calls, has several.
        self._operations_of: dict[Copy, tuple[Operation, ...]] = {}
        self._completions: deque[Completion] = deque()

    def new_stamp(self) -> int:
        """Return a number that is greater than every stamp that this leader has given out."""
        return self.scheduler.new_stamp()

    def check_room(self, copies: int, ids: int) -> None:
        """Raise LimitExceeded unless this many more copies and block ids may be in flight."""
        limits.TRANSFERS_IN_FLIGHT.check(self.scheduler.calls_in_flight + copies)
        limits.IDS_IN_FLIGHT.check(self.scheduler.ids_in_flight + ids)

    def has_room(self, copies: int, ids: int) -> bool:
        """Whether `check_room` would pass."""
        return (
            self.scheduler.calls_in_flight + copies <= limits.TRANSFERS_IN_FLIGHT.maximum
            and self.scheduler.ids_in_flight + ids <= limits.IDS_IN_FLIGHT.maximum
        )

    def start(self, operation: Operation, now: float, request: AnyRequest | None = None) -> None:
        """Accept an operation. `request` is the caller's, unless the leader starts it itself."""
        scheduler, copies = self.scheduler, operation.copies
        operation.stamp, operation.accepted_at = scheduler.new_stamp(), now
        if request is not None:
            self.requests.add(request, operation)
        for copy in copies:
            # An only copy shares the stamp, so that the caller's and the workers' logs agree.
            copy.stamp = operation.stamp if len(copies) == 1 else scheduler.new_stamp()
            copy.priority, copy.timeout_s = operation.options
            copy.accepted_at = now
            self._operations_of[copy] = (operation,)
            scheduler.add(copy)
        if not copies:
            self._update(operation, now)

    def start_merged(
        self, operations: Sequence[Operation], requests: Sequence[AnyRequest], now: float
    ) -> None:
        """Accept the operations of merged calls. Those that have any blocks share one copy."""
        sharing = tuple(operation for operation in operations if operation.copies)
        first_stamp = self.scheduler.new_stamp(len(sharing))
        for stamp, operation in enumerate(sharing, first_stamp):
            operation.stamp = stamp
        for operation, request in zip(operations, requests, strict=True):
            if operation.copies:
                operation.accepted_at = now
                self.requests.add(request, operation)
            else:
                self.start(operation, now, request)
        if sharing:
            (copy,), sizes = sharing[0].copies, [operation.merged_blocks for operation in sharing]
            copy.merged = MergedCalls(sizes, sum(sizes))
            copy.stamp, copy.accepted_at = first_stamp, now
            copy.priority, copy.timeout_s = sharing[0].options
            self._operations_of[copy] = sharing
            self.scheduler.add(copy)

    def proceed(self, operation: Operation) -> None:
        """Let the copies of a held operation run."""
        for copy in operation.copies:
            self.scheduler.proceed(copy)

    def stop(self, operation: Operation, error: KvferryError) -> None:
        """Make an operation fail with `error`, unless the workers finish its copies first.

        A merged copy is stopped only when all its calls have been. Until then it is finished soon.
        """
        for copy in operation.copies:
            if copy.merged:
                copy.merged.cancelled.add(operation.stamp)
            if copy.merged and len(copy.merged.cancelled) < copy.calls:
                self.scheduler.finish_soon(copy)
            else:
                self.scheduler.stop(copy, error)

    def hand_over(self, offer: Operation, take: Operation, now: float) -> None:
        """Replace an offer's held copy by the take's copy, for which both then wait."""
        (held,), (taker,) = offer.copies, take.copies
        offer.copies = take.copies
        self._operations_of[held], self._operations_of[taker] = (), (take, offer)
        self.scheduler.hand_over(held, taker, now)

    def on_report(self, worker: WorkerSession, report: Report) -> list[DamagedBlocks]:
        """Record that a worker's part of a copy has ended. Return any damage that it found."""
        worker.copies_reported += 1
        worker.copy_seconds += report.seconds
        stamp, damage = report.stamp, []
        # A stuck copy that this leader started is there twice: itself, and as a guard.
        for copy in (self.scheduler.copies.get(stamp), self.fencing.pop_guard(worker, stamp)):
            is_awaited = copy and copy.busy_workers.get(worker.rank) is worker
            if copy and is_awaited and (damaged := self.scheduler.on_report(copy, worker, report)):
                damage.append(damaged)
        return damage

    def tick(self, now: float) -> None:
        self.scheduler.expire_deadlines(now)
        self.scheduler.resume_deferred()
        self.requests.expire(now)

    def advance(self, now: float) -> Iterator[Completion]:
        """Run the scheduler, and yield the completions of all that has a `context`.

        Whoever handles a completion may start or stop operations, and those are advanced too.
        """
        scheduler, completions = self.scheduler, self._completions
        steps = scheduler.run(now, 0)
        while scheduler.changed or completions:
            changed, scheduler.changed = scheduler.changed, {}
            for copy in changed:
                self._on_copy_changed(copy, now)
            while completions:
                yield completions.popleft()
            steps = scheduler.run(now, steps)

    def is_idle(self, group: Group) -> bool:
        """Whether all of the group's copies have ended, though some may not have settled."""
        return all(copy.state >= ENDED for copy in self.scheduler.copies_of(group))

    def describe(self, group: Group, state: GroupState) -> None:
        """Count the group's transfers that have not settled."""
        calls: Counter[int] = Counter()
        for copy in self.scheduler.copies_of(group):
            calls[copy.state] += copy.calls
        state.waiting = calls[HELD] + calls[WAITING]
        state.running = calls[RUNNING] + calls[STOPPING]
        state.unsettled = calls[ENDED]

    def _on_copy_changed(self, copy: Copy, now: float) -> None:
        for operation in self._operations_of.get(copy, ()):
            if not operation.settled:
                self._update(operation, now)
        if copy.state == RELEASED:
            self._operations_of.pop(copy, None)
            if copy.context is not None:
                self._completions.append(CopyReleased(copy, copy.context))
                copy.context = None  # The context may refer to the copy.

    def _update(self, operation: Operation, now: float) -> None:
        """End or settle an operation, if its slowest copy has got that far."""
        slowest = RELEASED
        for copy in operation.copies:
            if copy.state < slowest:
                slowest = copy.state
        if slowest < ENDED:
            return
        operation.settled = slowest >= SETTLED
        if not operation.ended:
            self._end(operation, now)
        elif operation.settled and operation.request_id:
            self._effects.append(NotifySettled(operation.stamp))
        if operation.settled and operation.request_id:
            self.requests.on_settled(operation, now)

    def _end(self, operation: Operation, now: float) -> None:
        operation.ended, operation.seconds = True, now - operation.accepted_at
        for copy in operation.copies:
            operation.error = operation.error or copy.error
        if operation.context is not None:
            self._completions.append(OperationEnded(operation, operation.context))
            operation.context = None  # The context may refer to the operation.
        if operation.request_id:
            self._effects.append(NotifyEnded(operation.stamp))
