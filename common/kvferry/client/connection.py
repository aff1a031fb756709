"""One gRPC channel to the leader, and what the client has learned over it."""

import os
import queue
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import grpc

from kvferry.client.os_resources import out_of_descriptors, start_thread
from kvferry.errors import KvferryError, LeaderLost, LimitExceeded, clone_error
from kvferry.protocol.channels import Endpoint
from kvferry.protocol.retry import Retry
from kvferry.protocol.status import from_status, leader_error
from kvferry.protocol.streams import HeartbeatTimer
from kvferry.results import WorkerProcess
from kvferry.v1.transfer_pb2 import GetStateRequest, GetStateResponse, GroupState, SessionResponse
from kvferry.v1.transfer_pb2_grpc import TransferServiceStub
from kvferry.validation import limits

_SESSION_METHOD = "/kvferry.v1.TransferService/Session"
# The leader may need a heartbeat timeout to notice a lost worker, and gets this long to report it.
_ANSWER_MARGIN_S = 1.0
_DESCRIPTORS_TO_START_GRPC = 8


def keep_grpc_running(address: str) -> grpc.Channel:
    """Start gRPC, and keep it running until the returned channel, which never connects, is closed.

    gRPC shuts down with its last channel, and aborts the process if it finds no free descriptor
    when it starts. So this checks for free descriptors first, and the channel prevents a shutdown
    between two connection attempts.
    """
    with ExitStack() as probes:
        try:
            for _ in range(_DESCRIPTORS_TO_START_GRPC):
                probes.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            raise out_of_descriptors(error) from None
    return grpc.insecure_channel(address)


class Connection:
    """One attempt at connecting to the leader, and the connection that results.

    It owns the channel, which carries the session's stream and all other RPCs. It is never
    reconnected: `Session` replaces it. The session's lock guards changes to `epoch`, `heartbeat`
    and `error`.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.channel = endpoint.connect()
        self.metadata = endpoint.metadata
        self._stub = TransferServiceStub(self.channel)
        # Putting an item here wakes the thread that sends the session's calls.
        self.sender_wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        # The leader's epoch, which is zero until its welcome message has arrived.
        self.epoch = 0
        self.opened_at = time.monotonic()
        self.heartbeat = HeartbeatTimer(limits.DEFAULT_HEARTBEAT_TIMEOUT_S, self.opened_at)
        # Why the connection was lost, once it has been.
        self.error: KvferryError | None = None
        # The worker processes of each group that had all its ranks when it was last seen.
        # `settlement` compares them with a later leader's, to find workers that were replaced.
        self._workers_by_group: dict[str, frozenset[WorkerProcess]] = {}
        self._groups_to_refresh: set[str] = set()

    @property
    def answer_grace_s(self) -> float:
        """How long after a call's deadline the leader's answer may still arrive."""
        return self.heartbeat.timeout_s + _ANSWER_MARGIN_S

    def open_stream(self, requests: Iterator[bytes]) -> Iterator[SessionResponse]:
        """Start the Session RPC with requests that are already encoded. Return its responses."""
        session = self.channel.stream_stream(_SESSION_METHOD, bytes, SessionResponse.FromString)
        return session(requests, metadata=self.metadata)

    def close_in_background(self) -> None:
        """Close a channel on which gRPC could not start a thread, once threads can be started.

        Closing such a channel may wait forever for the missing thread, and so may dropping it.
        """
        for _ in Retry():
            with suppress(LimitExceeded):
                start_thread(self.channel.close, "kvferry-close")
                return

    @contextmanager
    def rpc(self, touches_blocks: bool = False) -> Iterator[TransferServiceStub]:
        """Yield the stub for making an RPC, and turn gRPC's errors into kvferry errors.

        The RPC shares the session's channel, so a heartbeat timeout ends it too. With
        `touches_blocks`, losing the connection gives an unsettled error.
        """
        try:
            yield self._stub
        except grpc.RpcError as error:
            # A failed call raises itself, so its traceback would form a cycle that keeps the frame
            # of every caller alive.
            error.__traceback__ = None
            raise self._convert_error(error, touches_blocks) from None
        except ValueError:  # gRPC raises this for an RPC on a closed channel.
            if self.error is None:
                raise
            raise clone_error(self.error) from None

    def get_state(self, group: str, timeout_s: float) -> GetStateResponse:
        """Ask the leader for the state of `group`, or of all groups if it is empty."""
        with self.rpc() as stub:
            request = GetStateRequest(group=group)
            state = stub.GetState(request, timeout=timeout_s, metadata=self.metadata)
        self._record_workers(state)
        return state

    def workers_of(self, group: str) -> frozenset[WorkerProcess]:
        """Return a group's workers as last seen. If none are known, schedule a refresh."""
        workers = self._workers_by_group.get(group, frozenset())
        if not workers and len(self._groups_to_refresh) < limits.GROUPS.maximum:
            self._groups_to_refresh.add(group)
        return workers

    def forget_workers(self, group: str) -> None:
        self._workers_by_group.pop(group, None)

    def refresh_workers(self) -> None:
        """Ask for the workers of one group that needs a refresh, without waiting for the answer."""

        def on_done(call: Any) -> None:
            if call.code() is grpc.StatusCode.OK:
                self._record_workers(call.result())

        if self._groups_to_refresh:
            request = GetStateRequest(group=self._groups_to_refresh.pop())
            options: dict[str, Any] = {"timeout": self.answer_grace_s, "metadata": self.metadata}
            with self.rpc() as stub:
                stub.GetState.future(request, **options).add_done_callback(on_done)

    def _record_workers(self, state: GetStateResponse) -> None:
        for group in state.groups:
            if len(group.workers) == group.ranks:
                self._workers_by_group[group.name] = worker_processes(group)
            else:
                self.forget_workers(group.name)

    def _convert_error(self, call: grpc.RpcError, touches_blocks: bool) -> KvferryError:
        """Return the leader's own error if it sent one, even if the connection has since broken."""
        if error_from_leader := leader_error(call):
            return error_from_leader
        error = clone_error(self.error) if self.error else from_status(call)
        connection_lost = self.error is not None or isinstance(error, LeaderLost)
        error.settled = not (touches_blocks and connection_lost)
        return error


def worker_processes(group: GroupState) -> frozenset[WorkerProcess]:
    """Return the identities of the processes that are a group's workers."""
    return frozenset(
        WorkerProcess(worker.rank, worker.hostname, worker.pid, worker.socket_path)
        for worker in group.workers
    )
