"""One gRPC channel to the leader, and what the client has learned over it."""

import os
import queue
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import grpc

from kvferry.client.resources import out_of_descriptors, start_thread
from kvferry.errors import KvferryError, LeaderLost, LimitExceeded, clone_error
from kvferry.protocol.channels import Endpoint
from kvferry.protocol.retry import Retry
from kvferry.protocol.status import from_status, leader_error
from kvferry.protocol.streams import HeartbeatTimer
from kvferry.types.results import WorkerProcess
from kvferry.v1.transfer_pb2 import GetStateRequest, GetStateResponse, GroupState, SessionResponse
from kvferry.v1.transfer_pb2_grpc import TransferServiceStub
from kvferry.validation import limits

_PATH = "/kvferry.v1.TransferService/Session"
# What a leader gets, beyond the time it may take to notice a lost worker, to say so.
_ANSWER_MARGIN_S = 1.0
_DESCRIPTORS_TO_START_GRPC = 8


def keep_grpc_running(address: str) -> grpc.Channel:
    """Start gRPC, and keep it running until the returned channel, which never connects, is closed.

    gRPC shuts down with its last channel, and aborts the process if it finds no free descriptor
    when it starts again. So it must not shut down between two tries at reaching the leader.
    """
    with ExitStack() as spare:
        try:
            for _ in range(_DESCRIPTORS_TO_START_GRPC):
                spare.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            raise out_of_descriptors(error) from None
    return grpc.insecure_channel(address)


class Connection:
    """One try at reaching the leader. Its epoch is zero until the leader has welcomed it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.channel = endpoint.dial()
        self.metadata = endpoint.metadata
        self._stub = TransferServiceStub(self.channel)
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()  # wakes the sending thread
        self.epoch = 0
        self.dialled_at = time.monotonic()
        self.silence = HeartbeatTimer(limits.DEFAULT_HEARTBEAT_TIMEOUT_S, self.dialled_at)
        self.lost: KvferryError | None = None
        self._workers: dict[str, frozenset[WorkerProcess]] = {}  # by group, as last seen whole
        self._groups_to_ask_about: set[str] = set()

    @property
    def patience_s(self) -> float:
        """How long after a deadline the leader's answer may still come."""
        return self.silence.timeout_s + _ANSWER_MARGIN_S

    def open(self, requests: Iterator[bytes]) -> Iterator[SessionResponse]:
        session = self.channel.stream_stream(_PATH, bytes, SessionResponse.FromString)
        return session(requests, metadata=self.metadata)

    def close_in_background(self) -> None:
        """Close a channel on which gRPC could not start a thread, once threads can be started.

        Closing such a channel may wait for ever for that thread, and so may dropping it.
        """
        for _ in Retry():
            with suppress(LimitExceeded):
                start_thread(self.channel.close, "kvferry-close")
                return

    @contextmanager
    def calling(self, touches_blocks: bool = False) -> Iterator[TransferServiceStub]:
        """For calls beside the stream. They end with it, so silence is noticed for them too."""
        try:
            yield self._stub
        except grpc.RpcError as error:
            # A failed call raises itself, so its traceback would keep it and every caller's frame.
            error.__traceback__ = None
            raise self._explain(error, touches_blocks) from None
        except ValueError:  # from a closed channel
            if self.lost is None:
                raise
            raise clone_error(self.lost) from None

    def get_state(self, group: str, timeout_s: float) -> GetStateResponse:
        with self.calling() as stub:
            request = GetStateRequest(group=group)
            state = stub.GetState(request, timeout=timeout_s, metadata=self.metadata)
        self._note_workers(state)
        return state

    def workers_of(self, group: str) -> frozenset[WorkerProcess]:
        """The group's workers as last seen. If none are known, `ask_about_workers` finds out."""
        workers = self._workers.get(group, frozenset())
        if not workers and len(self._groups_to_ask_about) < limits.GROUPS.maximum:
            self._groups_to_ask_about.add(group)
        return workers

    def forget_workers(self, group: str) -> None:
        self._workers.pop(group, None)

    def ask_about_workers(self) -> None:
        """Ask for the workers of one group that is in use, without waiting for the answer."""

        def take(call: Any) -> None:
            if call.code() is grpc.StatusCode.OK:
                self._note_workers(call.result())

        if self._groups_to_ask_about:
            request = GetStateRequest(group=self._groups_to_ask_about.pop())
            with self.calling() as stub:
                options: dict[str, Any] = {"timeout": self.patience_s, "metadata": self.metadata}
                stub.GetState.future(request, **options).add_done_callback(take)

    def _note_workers(self, state: GetStateResponse) -> None:
        for group in state.groups:
            if len(group.workers) == group.ranks:
                self._workers[group.name] = worker_processes(group)
            else:
                self.forget_workers(group.name)

    def _explain(self, call: grpc.RpcError, touches_blocks: bool) -> KvferryError:
        """The leader's own reason if it gave one, even if the connection has broken since."""
        if stated := leader_error(call):
            return stated
        error = clone_error(self.lost) if self.lost else from_status(call)
        error.settled = not (touches_blocks and (self.lost or isinstance(error, LeaderLost)))
        return error


def worker_processes(group: GroupState) -> frozenset[WorkerProcess]:
    return frozenset(WorkerProcess(w.rank, w.hostname, w.pid, w.socket_path) for w in group.workers)
