"""The client's stream to the leader, kept open by threads of its own.

Every call put in gets exactly one answer: the leader's, LeaderLost, or a refusal if its time ran
out before it could be sent. When one call is given up as lost, all are, so that none runs without
those that were submitted before it. An exception in one of the
threads counts as a lost connection: the open calls end, and the session dials again.
"""

import contextlib
import itertools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import grpc

from kvferry.client import forking
from kvferry.client.connection import Connection, keep_grpc_running
from kvferry.client.pending import Pending, PendingCalls, Reader
from kvferry.client.resources import out_of_threads, start_thread
from kvferry.errors import (
    DeadlineExceeded,
    InvalidRequest,
    KvferryError,
    LeaderLost,
    Unauthenticated,
    clone_error,
)
from kvferry.protocol.channels import Endpoint
from kvferry.protocol.encoding import encode_item, take_batch
from kvferry.protocol.retry import Retry
from kvferry.types.results import decode_result
from kvferry.v1.transfer_pb2 import Call, SessionResponse
from kvferry.validation import limits

log = logging.getLogger("kvferry")

_WATCH_INTERVAL_S = 0.05
# A call that is only so late is still sent, so that it fails in its place in the order.
_SEND_LATE_S = 1.0
_NEVER_SENT = "the time ran out behind this client's reads and writes, and the call was never sent"


class Session:
    """Thread-safe. Nothing is opened before first use, so a process may fork until then."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.inherited = False  # whether it was in use in the process that forked this one
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._tags = itertools.count(1)
        self._pending = PendingCalls()
        self._unsent: deque[Pending] = deque()
        self._held: deque[Pending] = deque()
        self._behind_turn = PendingCalls()  # those in `_held`, by their deadlines
        self._turn: Pending | None = None
        self._connection: Connection | None = None
        self._idle_channel: grpc.Channel | None = None
        self._last_failure: KvferryError = LeaderLost("no answer yet")
        self._unreachable_s = 0.0
        self._used = False
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        forking.reset_after_fork(self)

    def send(
        self,
        call: Call,
        future: Future[Any],
        timeout_s: float,
        group: str = "",
        pools: tuple[str, ...] = (),
        read: Reader[Any] = decode_result,
    ) -> None:
        """Queue a call, and give it its tag.

        `pools` are those that it may touch. `read` makes the future's result, or else returns None
        and has sent another call for the same future.
        """
        pending = Pending(call, future, time.monotonic() + timeout_s, read, group, pools)
        self._queue(pending, limited=not call.cache.HasField("release"))

    def tell(self, call: Call) -> None:
        """Send a cancel or a proceed. Nobody needs its answer, and no limit refuses it."""
        with contextlib.suppress(InvalidRequest):  # closed, so the future is ending anyway
            self._queue(Pending(call, Future(), math.inf, decode_result), limited=False)

    def begin_turn(self, future: Future[Any], timeout_s: float) -> Pending:
        """Keep a place in the order for a call on another stream. `end_turn` must follow.

        `future` ends when all calls before the turn have been accepted or refused. Those after it
        are held back until it is ended.
        """
        turn = Pending(Call(), future, time.monotonic() + timeout_s, decode_result, is_turn=True)
        self._queue(turn, limited=True)
        return turn

    def end_turn(self, turn: Pending) -> None:
        """Let later calls go. It may be repeated, and may come before the turn does."""
        with self._lock:
            turn.is_turn = False
            if self._turn is turn:
                self._turn = None
                self._release_held()

    def open_futures(self) -> list[Future[Any]]:
        with self._lock:
            open_calls = self._pending.all()
        return [pending.future for pending in open_calls]

    def connection(self, timeout_s: float) -> Connection:
        """The live connection, for which it waits no longer than it would bear silence."""
        with self._lock:
            self._start()
            self._changed.wait_for(
                lambda: self._live() or self._turned_away() or self._closed.is_set(),
                min(timeout_s, limits.DEFAULT_HEARTBEAT_TIMEOUT_S),
            )
            if (connection := self._live()) is None:
                raise self._unreachable()
            return connection

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._changed.notify_all()
            connection, self._connection = self._connection, None
        self._lose(connection, cause := LeaderLost("the client was closed"))
        self._give_up_unsent(cause)
        for thread in self._threads:
            thread.join(limits.DEFAULT_HEARTBEAT_TIMEOUT_S)  # It may be stuck reading a TLS file.

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        closed, self._closed = self._closed.is_set(), threading.Event()
        if closed:
            self._closed.set()
        self.inherited = self._used
        if self._used and not closed:
            forking.note_parent_was_connected()

    def _start(self) -> None:
        if self._closed.is_set():
            raise InvalidRequest("the client is closed")
        if self.inherited:
            raise forking.inherited()
        if len(self._threads) < 2:
            forking.check_grpc_works_here()
            self._used = True
            for target in (self._watch, self._stay_connected)[len(self._threads) :]:
                self._threads.append(start_thread(target, "kvferry-session"))

    def _queue(self, pending: Pending, limited: bool) -> None:
        with self._lock:
            self._start()
            if limited:
                limits.TRANSFERS_IN_FLIGHT.check(len(self._pending) + 1)
            pending.call.tag = next(self._tags)
            self._pending.add(pending)
            self._held.append(pending)
            if self._turn is not None:
                self._behind_turn.add(pending)
            self._release_held()

    def _release_held(self) -> None:
        if self._connection and not self._unsent:
            self._connection.bell.put(None)
        while self._held and self._turn is None:
            pending = self._held.popleft()
            self._behind_turn.pop(pending.call.tag)
            if pending.expired:
                continue
            self._unsent.append(pending)
            if pending.is_turn:
                self._turn = pending

    def _live(self) -> Connection | None:
        connection = self._connection
        return connection if connection and connection.epoch and not connection.lost else None

    def _turned_away(self) -> bool:
        return isinstance(self._last_failure, Unauthenticated)

    def _unreachable(self) -> KvferryError:
        kind = Unauthenticated if self._turned_away() else LeaderLost
        return kind(f"cannot call the leader at {self._endpoint.address}: {self._last_failure}")

    def _stay_connected(self) -> None:
        retry = Retry(wait=self._closed.wait)
        while not self._closed.is_set():
            if self._connect_once():
                retry.reset()
            elif self._turned_away():
                self._give_up_unsent(self._unreachable())
            retry.pause()
        if self._idle_channel is not None:
            self._idle_channel.close()

    def _connect_once(self) -> bool:
        """Dial, and take answers until the stream ends. True if the leader had welcomed it."""
        connection = None
        with self._losing_on_error(None):
            self._idle_channel = self._idle_channel or keep_grpc_running(self._endpoint.address)
            connection = Connection(self._endpoint)  # This reads files, so it takes no lock.
        if connection is None:
            return False
        with self._losing_on_error(connection):
            try:
                responses = connection.open(self._requests(connection))
            except RuntimeError as error:
                self._lose(None, out_of_threads(error))
                connection.close_in_background()
                return False
            with self._lock:
                if self._closed.is_set():
                    raise LeaderLost("the client was closed")
                self._connection = connection
            with connection.calling():
                for response in responses:
                    self._take(connection, response)
            raise LeaderLost("the leader ended the stream")
        return bool(connection.epoch)

    def _requests(self, connection: Connection) -> Iterator[bytes]:
        def encode(pending: Pending) -> bytes:
            pending.sent_on = connection
            if pending.pools:
                pending.workers = connection.workers_of(pending.group)
            if request := pending.request:
                request.timeout_s = max(pending.deadline - time.monotonic(), 1e-9)
            return encode_item(pending.call)

        while not connection.lost:
            batch = b""
            with self._losing_on_error(connection), self._lock:
                if connection is self._live():
                    batch = take_batch(self._unsent, encode)
            if batch:
                yield batch
            else:
                connection.bell.get()

    def _take(self, connection: Connection, response: SessionResponse) -> None:
        with self._lock:
            if connection.lost:
                return
            connection.silence.reset(time.monotonic())
            if not connection.epoch:
                connection.epoch = response.welcome.epoch
                connection.silence.timeout_s = response.welcome.silence_limit_s
                connection.bell.put(None)
                self._changed.notify_all()
            answered = [(self._pending.pop(a.tag), a) for a in response.answers]
        for pending, answer in answered:
            if pending is not None:
                pending.deliver(answer)

    def _watch(self) -> None:
        """The client's own timer, which ends futures whatever the leader does."""
        while not self._closed.wait(_WATCH_INTERVAL_S):
            try:
                self._check_time()
            except Exception as error:
                self._lose(self._connection, cause := _own_failure(error))
                self._give_up_unsent(cause)
                log.exception("the client's timer failed")

    def _refuse_expired(self) -> None:
        """End the calls whose time has run out behind reads and writes."""
        with self._lock:
            expired = self._behind_turn.pop_due(time.monotonic() - _SEND_LATE_S)
            for pending in expired:
                pending.expired = True
                self._pending.pop(pending.call.tag)
        for pending in expired:
            pending.abandon(DeadlineExceeded(_NEVER_SENT))

    def _check_time(self) -> None:
        self._refuse_expired()
        with self._lock:
            now, connection, live = time.monotonic(), self._connection, self._live()
            silent = connection and not connection.lost and connection.silence.expired(now)
            earliest = self._pending.earliest_deadline()
        waiting = earliest is not None and not live
        self._unreachable_s = self._unreachable_s + _WATCH_INTERVAL_S if waiting else 0.0
        overdue_s = 0.0 if earliest is None else now - earliest
        if silent:
            self._lose(connection, LeaderLost("the leader has fallen silent"))
        elif live and overdue_s > live.patience_s:
            self._lose(live, LeaderLost("the leader did not answer by the deadline"))
        elif live:
            with contextlib.suppress(KvferryError):  # The connection has just been lost.
                live.ask_about_workers()
        elif overdue_s > 0 or self._unreachable_s > limits.DEFAULT_HEARTBEAT_TIMEOUT_S:
            self._give_up_unsent(self._unreachable())

    @contextlib.contextmanager
    def _losing_on_error(self, connection: Connection | None) -> Iterator[None]:
        """Turn any exception into the loss of `connection`, so that the thread goes on."""
        try:
            yield
        except KvferryError as error:
            self._lose(connection, clone_error(error))
        except Exception as error:
            self._lose(connection, _own_failure(error))
            log.exception("the client's connection to the leader failed")

    def _lose(self, connection: Connection | None, cause: KvferryError) -> None:
        """End a connection, once, and every open call if the leader had welcomed it.

        None stands for a try that failed before it had a stream.
        """
        with self._lock:
            if connection and connection.lost:
                return
            self._last_failure = cause
            self._changed.notify_all()
            if connection is None:
                return
            connection.lost = cause
            abandoned = self._take_all() if connection.epoch else []
        connection.bell.put(None)
        for pending in abandoned:
            pending.abandon(cause)
        connection.channel.close()

    def _give_up_unsent(self, cause: KvferryError) -> None:
        """End the calls that wait for a leader, unless one has just been reached."""
        with self._lock:
            abandoned = [] if self._live() else self._take_all()
        for pending in abandoned:
            pending.abandon(cause)

    def _take_all(self) -> list[Pending]:
        open_calls, self._pending = self._pending.all(), PendingCalls()
        self._unsent.clear()
        self._held.clear()
        self._behind_turn = PendingCalls()
        self._turn = None
        return open_calls


def _own_failure(error: Exception) -> LeaderLost:
    return LeaderLost(f"a thread of the client failed with {error!r}")
