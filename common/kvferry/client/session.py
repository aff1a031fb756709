"""The client's stream to the leader, kept open by threads of its own.

Every call put in gets exactly one answer: the leader's, or LeaderLost. When one call is given up,
all are, so that none runs without those that were submitted before it.
"""

import itertools
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from kvferry import limits
from kvferry.channels import Endpoint, retry_delays
from kvferry.errors import InvalidRequest, KvferryError, LeaderLost, Unauthenticated, restate
from kvferry.results import Handle, decode_result, failure
from kvferry.status import from_status
from kvferry.streams import Silence
from kvferry.v1 import transfer_pb2
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.handoff_pb2 import HandoffRequest
from kvferry.v1.transfer_pb2 import Answer, Call, SessionResponse, TransferRequest
from kvferry.v1.transfer_pb2_grpc import TransferServiceStub
from kvferry.wire import encode_item, take_batch

_PATH = "/kvferry.v1.TransferService/Session"
_WATCH_INTERVAL_S = 0.05
# What a leader gets, beyond the time it may take to notice a lost worker, to say so.
_ANSWER_MARGIN_S = 1.0


class Connection:
    """One try at reaching the leader. Its epoch is zero until the leader has welcomed it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.channel = endpoint.dial()
        self.metadata = endpoint.metadata
        self._stub = TransferServiceStub(self.channel)
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()  # wakes the sending thread
        self.epoch = 0
        self.silence = Silence(limits.DEFAULT_SILENCE_LIMIT_S, time.monotonic())
        self.lost: KvferryError | None = None

    @property
    def patience_s(self) -> float:
        """How long after a deadline the leader's answer may still come."""
        return self.silence.limit_s + _ANSWER_MARGIN_S

    def open(self, requests: Iterator[bytes]) -> Iterator[SessionResponse]:
        session = self.channel.stream_stream(_PATH, bytes, SessionResponse.FromString)
        return session(requests, metadata=self.metadata)

    @contextmanager
    def calling(self) -> Iterator[TransferServiceStub]:
        """For calls beside the stream. They end with it, so silence is noticed for them too."""
        try:
            yield self._stub
        except (grpc.RpcError, ValueError) as error:
            if self.lost is not None:  # a closed channel raises ValueError
                raise restate(self.lost) from None
            if isinstance(error, ValueError):
                raise
            raise from_status(error) from None


T = TypeVar("T")
Reader = Callable[[transfer_pb2.TransferResult], T | None]


@dataclass(slots=True)
class _Pending:
    call: Call
    future: Future[Any]
    deadline: float
    read: Reader[Any]
    group: str
    pools: tuple[str, ...]
    sent_in_epoch: int = 0

    @property
    def request(self) -> TransferRequest | CacheRequest | HandoffRequest | None:
        kind = self.call.WhichOneof("request")
        return getattr(self.call, kind) if kind in ("transfer", "cache", "handoff") else None

    def deliver(self, answer: Answer) -> None:
        if answer.HasField("error"):
            self.fail(failure(answer.error, answer.result if answer.HasField("result") else None))
            return
        try:
            if (result := self.read(answer.result)) is not None:
                self.future.set_result(result)
        except KvferryError as error:
            self.fail(error)

    def fail(self, error: KvferryError) -> None:
        if not error.settled and (request := self.request):
            error._handle = Handle(request.request_id, self.sent_in_epoch, self.group, self.pools)
        self.future.set_exception(error)


class Session:
    """Thread-safe. Nothing is opened before first use, so a process may fork until then."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._tags = itertools.count(1)
        self._pending: dict[int, _Pending] = {}
        self._unsent: deque[_Pending] = deque()
        self._held: deque[_Pending] = deque()
        self._turn: Call | None = None
        self._connection: Connection | None = None
        self._last_failure: KvferryError = LeaderLost("no answer yet")
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        self._pid = 0

    def send(
        self,
        call: Call,
        future: Future[Any],
        timeout_s: float,
        group: str = "",
        pools: tuple[str, ...] = (),
        read: Reader[Any] = decode_result,
    ) -> None:
        """Gives the call its tag. One with no request is a turn: see `end_turn`.

        `pools` are those that it may touch. `read` makes the future's result, or else returns None
        and has sent another call for the same future.
        """
        pending = _Pending(call, future, time.monotonic() + timeout_s, read, group, pools)
        with self._lock:
            self._start()
            if pools:
                limits.TRANSFERS_IN_FLIGHT.check(len(self._pending) + 1)
            call.tag = next(self._tags)
            self._pending[call.tag] = pending
            self._held.append(pending)
            self._release_held()

    def end_turn(self, turn: Call) -> None:
        """A turn is answered when all before it have been accepted or refused, and holds back all
        after it until now. That is how a call on another stream keeps its place in the order."""
        with self._lock:
            if self._turn is turn:
                self._turn = None
                self._release_held()

    def open_futures(self) -> list[Future[Any]]:
        with self._lock:
            return [pending.future for pending in self._pending.values()]

    def connection(self, timeout_s: float) -> Connection:
        """The live connection, for which it waits no longer than it would bear silence."""
        with self._lock:
            self._start()
            self._changed.wait_for(
                lambda: self._live() or self._turned_away() or self._closed.is_set(),
                min(timeout_s, limits.DEFAULT_SILENCE_LIMIT_S),
            )
            if (connection := self._live()) is None:
                raise self._unreachable()
            return connection

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._changed.notify_all()
        self._give_up(self._connection, LeaderLost("the client was closed"))
        for thread in self._threads:
            thread.join()

    def _start(self) -> None:
        if self._closed.is_set():
            raise InvalidRequest("the client is closed")
        if not self._threads:
            self._pid = os.getpid()
            self._threads = [_start_thread(self._stay_connected), _start_thread(self._watch)]
        elif self._pid != os.getpid():
            raise InvalidRequest("this client was in use before the process forked; make a new one")

    def _release_held(self) -> None:
        if self._connection and not self._unsent:
            self._connection.bell.put(None)
        while self._held and self._turn is None:
            self._unsent.append(pending := self._held.popleft())
            if pending.call.WhichOneof("request") is None:
                self._turn = pending.call

    def _live(self) -> Connection | None:
        connection = self._connection
        return connection if connection and connection.epoch and not connection.lost else None

    def _turned_away(self) -> bool:
        return isinstance(self._last_failure, Unauthenticated)

    def _unreachable(self) -> KvferryError:
        kind = Unauthenticated if self._turned_away() else LeaderLost
        return kind(f"cannot call the leader at {self._endpoint.address}: {self._last_failure}")

    def _stay_connected(self) -> None:
        delays = retry_delays()
        while True:
            connection = None
            error: KvferryError = LeaderLost("the leader ended the stream")
            try:
                with self._lock:
                    if self._closed.is_set():
                        return
                    connection = self._connection = Connection(self._endpoint)
                with connection.calling():
                    for response in connection.open(self._requests(connection)):
                        self._take(connection, response)
            except KvferryError as broken:
                error = broken
            with self._lock:
                self._last_failure = error
                self._changed.notify_all()
            if connection and connection.epoch:
                self._give_up(connection, error)
                delays = retry_delays()
            elif self._turned_away():
                self._give_up(connection, self._unreachable())
            elif connection:
                self._hang_up(connection, error)
            self._closed.wait(next(delays))

    def _requests(self, connection: Connection) -> Iterator[bytes]:
        def encode(pending: _Pending) -> bytes:
            pending.sent_in_epoch = connection.epoch
            if request := pending.request:
                request.timeout_s = max(pending.deadline - time.monotonic(), 1e-9)
            return encode_item(pending.call)

        while True:
            with self._lock:
                if connection.lost:
                    return
                batch = take_batch(self._unsent, encode) if connection.epoch else b""
            if batch:
                yield batch
            else:
                connection.bell.get()

    def _take(self, connection: Connection, response: SessionResponse) -> None:
        with self._lock:
            connection.silence.heard(time.monotonic())
            if not connection.epoch:
                connection.epoch = response.welcome.epoch
                connection.silence.limit_s = response.welcome.silence_limit_s
                connection.bell.put(None)
                self._changed.notify_all()
            answered = [(self._pending.pop(a.tag, None), a) for a in response.answers]
        for pending, answer in answered:
            if pending is not None:
                pending.deliver(answer)

    def _watch(self) -> None:
        """The client's own timer, which ends futures whatever the leader does."""
        unreachable_s = 0.0
        while not self._closed.wait(_WATCH_INTERVAL_S):
            with self._lock:
                now, connection, live = time.monotonic(), self._connection, self._live()
                silent = connection is not None and connection.silence.too_long(now)
                earliest = min((p.deadline for p in self._pending.values()), default=None)
            waiting = earliest is not None and not live
            unreachable_s = unreachable_s + _WATCH_INTERVAL_S if waiting else 0.0
            if connection and silent:
                self._hang_up(connection, LeaderLost("the leader has fallen silent"))
            elif earliest is None:
                continue
            elif live and now > earliest + live.patience_s:
                self._hang_up(live, LeaderLost("the leader did not answer by the deadline"))
            elif not live and (now > earliest or unreachable_s > limits.DEFAULT_SILENCE_LIMIT_S):
                self._give_up(connection, self._unreachable())

    def _hang_up(self, connection: Connection, error: KvferryError) -> None:
        with self._lock:
            connection.lost = connection.lost or error
        connection.bell.put(None)
        connection.channel.close()

    def _give_up(self, connection: Connection | None, cause: KvferryError) -> None:
        if connection is not None:
            self._hang_up(connection, cause)
        with self._lock:
            abandoned, self._pending = self._pending, {}
            self._unsent.clear()
            self._held.clear()
            self._turn = None
        for pending in abandoned.values():
            error = restate(cause)
            error.settled = not (pending.sent_in_epoch and pending.pools)
            pending.fail(error)


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="kvferry-session", daemon=True)
    thread.start()
    return thread
