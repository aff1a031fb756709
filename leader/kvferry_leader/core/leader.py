"""The leader's state machine, which routes each event to the part of the core that it concerns."""

from collections.abc import Iterable, Sequence
from typing import cast

from kvferry.errors import Cancelled, InvalidRequest, KvferryError, LeaderLost
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.handoff_pb2 import HandoffRequest
from kvferry.v1.transfer_pb2 import GetStateResponse, TransferRequest
from kvferry.v1.types_pb2 import Welcome
from kvferry.v1.worker_pb2 import Hello, Notice, Report
from kvferry_leader.core.cache.manager import CacheManager
from kvferry_leader.core.cache.task import CacheTask
from kvferry_leader.core.cluster.cluster import Cluster
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.worker_session import WorkerSession
from kvferry_leader.core.effects import Effect, RecordTransfer
from kvferry_leader.core.handoff.manager import Handoff, HandoffManager
from kvferry_leader.core.membership import Membership
from kvferry_leader.core.transfers.admission import AnyRequest, admit, admit_merged
from kvferry_leader.core.transfers.copy import NO_ROUTE
from kvferry_leader.core.transfers.manager import CopyReleased, TransferManager
from kvferry_leader.core.transfers.merging import CannotMerge, MergeableRequest
from kvferry_leader.core.transfers.operation import Operation


class Leader:
    """The leader's state machine. Each public method handles one event at a given time.

    It owns all of the leader's state: the cluster, the transfers, the caches and the handoffs. A
    method appends what must be done to `effects`, which the driver performs and clears. A request
    that is refused with a KvferryError has changed nothing. The work for one event is bounded. An
    event that concerns thousands of copies, such as a lost worker, is finished in later ticks.
    """

    def __init__(
        self, epoch: int, heartbeat_timeout_s: float, secret: bytes, term: int = 0
    ) -> None:
        """`epoch` is a random number from 1 to 2**63 that identifies this leader process.

        Stamps count up from the epoch, so two leaders never give out the same one. `secret` is the
        key from which tickets are made. `term` is zero unless this leader was elected.
        """
        self.epoch = epoch
        self.heartbeat_timeout_s = heartbeat_timeout_s
        # Workers and clients get this as the first message on their streams.
        self.welcome = Welcome(
            epoch=epoch, silence_limit_s=heartbeat_timeout_s, accepts_identity=True, term=term
        )
        self.effects: list[Effect] = []
        self.cluster = Cluster()
        self.transfers = TransferManager(epoch, secret, self.effects, heartbeat_timeout_s)
        self.caches = CacheManager(self.transfers, self.effects)
        self.handoffs = HandoffManager(self.transfers, self.cluster, heartbeat_timeout_s)
        self._membership = Membership(
            self.cluster, self.transfers, self.caches, self.handoffs, self.welcome, self.effects
        )
        self._groups_to_flush: list[Group] = []  # A draining leader flushes one in each tick.

    # Requests from callers

    def submit(self, request: AnyRequest, now: float, held: bool = False) -> Operation:
        """Validate a request, and start its operation. A retry returns the first try's.

        With `held=True` the operation keeps its place among the others, but does not run until
        `proceed` is called. A client uses that while it waits for an engine's CUDA stream.
        """
        if held and not _can_be_held(request):
            raise InvalidRequest("only a transfer, a load or a store can be held")
        if isinstance(request, TransferRequest):
            self._check_epoch(request.epoch)
        if original := self.transfers.requests.find_original(request):
            return original
        if self._membership.leader_is_draining:
            raise LeaderLost("the leader is shutting down")
        try:
            if isinstance(request, HandoffRequest):
                return self.handoffs.submit(request, now)
            if isinstance(request, CacheRequest):
                operation = self.caches.admit(request, self.cluster.find_group(request.group), now)
            else:
                operation = admit(request, self.cluster, self.transfers.check_room)
            if held:
                operation.hold()
            self.transfers.start(operation, now, request)
            if not operation.copies and not isinstance(request, CacheRequest):  # It was empty.
                self.effects.append(RecordTransfer(operation.stamp, NO_ROUTE, None, 0, 0.0))
            return operation
        finally:
            self._advance(now)

    def submit_merged(
        self, requests: Sequence[MergeableRequest], now: float
    ) -> list[Operation] | None:
        """Accept requests that have one `merge_key` all at once, and return their operations.

        If they cannot all be accepted as one copy, this changes nothing and returns None. They must
        then be submitted in smaller runs, or one by one, which gives each refusal its own error.
        """
        transfers, first = self.transfers, requests[0]
        if self.draining or not transfers.requests.are_all_new(requests):
            return None
        try:
            if isinstance(first, TransferRequest):
                self._check_epoch(first.epoch)
                operations = admit_merged(
                    cast(Sequence[TransferRequest], requests),
                    self.cluster,
                    transfers.check_room,
                    transfers.scheduler.can_start_now,
                )
            else:
                stores = cast(Sequence[CacheRequest], requests)
                group = self.cluster.find_group(first.group)
                operations = self.caches.admit_merged(stores, group, now)
        except (CannotMerge, KvferryError):
            return None
        transfers.start_merged(operations, requests, now)
        self._advance(now)
        return operations

    def proceed(self, operation: Operation, now: float) -> None:
        """Let an operation run that was submitted with `held=True`."""
        self.transfers.proceed(operation)
        self._advance(now)

    def stop(self, operation: Operation, error: KvferryError, now: float) -> None:
        """Make an operation fail with `error`, unless the workers finish it first."""
        self.transfers.stop(operation, error)
        self._advance(now)

    def cancel(self, request_id: str, epoch: int, now: float) -> Operation | None:
        """Stop the operation with this request id, or refuse it if it has yet to arrive."""
        self._check_epoch(epoch)
        if operation := self.transfers.requests.find_or_tombstone(request_id, now):
            self.stop(operation, Cancelled("the caller asked"), now)
        return operation

    def find(self, request_id: str, epoch: int) -> Operation:
        self._check_epoch(epoch)
        return self.transfers.requests.find(request_id)

    def forget_group(self, name: str, now: float) -> None:
        """Remove a group that has no workers."""
        self._membership.forget(self.cluster.find_group(name))
        self._advance(now)

    def describe(self, group_name: str = "") -> GetStateResponse:
        """Return the state of one group, or of all if no name is given."""
        response = GetStateResponse(epoch=self.epoch, term=self.welcome.term)
        for name, group in sorted(self.cluster.groups.items()):
            if group_name in ("", name):
                state = group.describe()
                self.transfers.describe(group, state)
                self.handoffs.describe(group, state)
                self.caches.describe(group, state)
                response.groups.append(state)
        return response

    # Messages from workers

    def on_connect(self, hello: Hello, now: float) -> WorkerSession:
        """Open a session for the worker that has sent `hello` on a new stream."""
        return self._membership.connect(hello, now)

    def on_message(self, worker: WorkerSession, notices: Iterable[Notice], now: float) -> None:
        """Handle one message from a worker. A message with no notices is a heartbeat.

        If this raises, the driver must close the worker's stream and call `on_disconnect`.
        """
        if worker not in self.cluster.workers:
            return
        worker.heartbeat.reset(now)
        try:
            for notice in notices:
                self._on_notice(worker, notice, now)
        finally:
            self._advance(now)

    def on_disconnect(self, worker: WorkerSession, why: str, now: float) -> None:
        """End a worker's session. `why` completes its copies' errors, as in "was killed"."""
        self._membership.remove(worker, why, now)
        self._advance(now)

    # Time and shutdown

    def tick(self, now: float) -> None:
        """Handle timeouts and deferred work. Call this ten times or more per heartbeat timeout."""
        self._membership.tick(now)
        if self._groups_to_flush:
            self.caches.flush(self._groups_to_flush.pop(), now)
        self.caches.tick(now)
        self.handoffs.tick(now)
        self.transfers.tick(now)
        self._advance(now)

    def drain(self, now: float) -> None:
        """Begin to shut down: accept nothing new, and offload the caches to disk."""
        self._membership.leader_is_draining = True
        self.handoffs.stop_waiting(LeaderLost("the leader is shutting down"))
        self._groups_to_flush = list(self.cluster.groups.values())  # Workers may shut down too.
        self._advance(now)

    def stop_all(self, error: KvferryError, now: float) -> None:
        """Stop every copy, at the end of a drain that has run out of time."""
        for copy in list(self.transfers.scheduler.copies.values()):
            self.transfers.scheduler.stop(copy, error)
            self._advance(now)

    @property
    def draining(self) -> bool:
        return self._membership.leader_is_draining

    @property
    def idle(self) -> bool:
        """Whether the leader could exit without losing accepted work."""
        groups = self.cluster.groups.values()
        return not self._groups_to_flush and all(map(self._membership.is_idle, groups))

    @property
    def is_busy(self) -> bool:
        """Whether a copy's deadline, a drain or a shutdown needs frequent ticks."""
        return bool(self.transfers.scheduler.copies) or self.caches.is_draining or self.draining

    @property
    def has_deferred_work(self) -> bool:
        """Whether long work is under way, of which each tick does a part."""
        return (
            self.caches.has_deferred_work
            or self.transfers.scheduler.has_deferred_work
            or bool(self._groups_to_flush)
        )

    def _advance(self, now: float) -> None:
        """Run the transfers, and give each completion to the part that started that work."""
        for completion in self.transfers.advance(now):
            context = completion.context
            if isinstance(completion, CopyReleased):
                assert isinstance(context, CacheTask)
                context.on_copy_released(completion.copy, now)
            elif isinstance(context, CacheTask):
                context.on_operation_ended(completion.operation, now)
            else:
                assert isinstance(context, Handoff)
                self.handoffs.on_operation_ended(context, completion.operation, now)

    def _on_notice(self, worker: WorkerSession, notice: Notice, now: float) -> None:
        """Handle one item of a worker's message. Some come before it joins, and the rest after."""
        match worker.joined, notice.WhichOneof("kind"):
            case True, "report":
                self._on_report(worker, notice.report, now)
            case True, "add_pools":
                self._membership.add_pools(worker, notice.add_pools, now)
            case True, "request_format":
                self._membership.request_format(worker, notice.request_format, now)
            case True, "request_stripes":
                self._membership.request_stripes(worker, notice.request_stripes)
            case True, "drop_pool":
                self._membership.detach_pool(worker, notice.drop_pool, now)
            case True, "leave":
                self._membership.begin_leaving(worker, now)
            case True, "disk_stalled":
                worker.disk_stalled = notice.disk_stalled
                self.caches.update_stalled_tiers(self.cluster.group_of(worker))
            case True, "listing":
                self.caches.namespaces.on_listing(worker, notice.listing, now)
            case False, "labels":
                worker.add_labels(notice.labels)
            case False, "stuck":
                worker.add_stuck_copy(notice.stuck)
            case False, "join":
                self._membership.vacate_rank(worker, now)
                self._advance(now)  # The earlier session's copies fail before the labels count.
                self._membership.join(worker, now)
            case joined, kind:
                when = "after" if joined else "before"
                raise InvalidRequest(f"a worker may not send the notice {kind} {when} it joins")

    def _on_report(self, worker: WorkerSession, report: Report, now: float) -> None:
        for pool, ids in self.transfers.on_report(worker, report):
            self.caches.on_blocks_damaged(self.cluster.group_of(worker), pool, ids)
        if report.HasField("error") and (address := report.error.metadata.get("unreachable")):
            self.cluster.on_data_port_unreachable(self.cluster.group_of(worker), address, now)

    def _check_epoch(self, epoch: int) -> None:
        """Refuse a request that was meant for an earlier leader. Zero means any leader."""
        if epoch not in (0, self.epoch):
            raise LeaderLost(
                "the leader has restarted since this request was first made, so its outcome is"
                " not known"
            )


def _can_be_held(request: AnyRequest) -> bool:
    if isinstance(request, CacheRequest):
        return request.WhichOneof("call") in ("load", "store")
    return isinstance(request, TransferRequest)
