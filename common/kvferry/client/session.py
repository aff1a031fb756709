"""The client's long-lived stream to the leader, and the threads that keep it connected."""

import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import grpc

from kvferry.client import fork_safety
from kvferry.client.call_queue import CallQueue
from kvferry.client.connection import Connection, keep_grpc_running
from kvferry.client.os_resources import out_of_threads, start_thread
from kvferry.client.pending_call import PendingCall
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
from kvferry.protocol.results import decode_result
from kvferry.protocol.retry import Retry
from kvferry.v1.transfer_pb2 import Call, SessionResponse
from kvferry.validation import limits

log = logging.getLogger("kvferry")

_TIMER_INTERVAL_S = 0.05
# A call that is overdue by less than this is still sent. The leader then fails it in order with
# the other calls, which empties its targets.
_LATE_SEND_GRACE_S = 1.0
_NEVER_SENT = (
    "the call's timeout passed while it waited behind this client's reads and writes, so it was"
    " never sent"
)


class Session:
    """Sends calls to the leader in order, and completes their futures. It is thread-safe.

    Every call gets exactly one outcome: the leader's answer, LeaderLost, or DeadlineExceeded if it
    timed out before it could be sent. When the session gives up one call as lost it gives up all
    of them, so that no call runs without those that were submitted before it.

    Three threads do the work:

    - The connection thread connects, receives answers, and reconnects (`_stay_connected`).
    - gRPC's sender thread takes batches of calls from `_request_batches`.
    - The timer thread detects heartbeat timeouts and overdue calls (`_run_timer`).

    An exception in any of them counts as a lost connection: the unanswered calls fail, and the
    session reconnects. Nothing is started before the first use, so a process may fork until then.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        # Whether this process is a child of the one that used the session.
        self.inherited = False
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._connection_changed = threading.Condition(self._lock)
        self._tags = itertools.count(1)
        self._calls = CallQueue()
        self._connection: Connection | None = None
        self._idle_channel: grpc.Channel | None = None
        self._last_failure: KvferryError = LeaderLost("no answer yet")
        # How long calls have been waiting with no connection to send them on.
        self._unreachable_s = 0.0
        self._used = False
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        fork_safety.reset_after_fork(self)

    def send(self, pending: PendingCall) -> None:
        """Give a call its tag, and queue it."""
        with self._lock:
            self._start()
            in_flight = len(self._calls.unanswered) + 1
            if in_flight > limits.TRANSFERS_IN_FLIGHT.maximum and not pending.frees_resources:
                limits.TRANSFERS_IN_FLIGHT.check(in_flight)
            pending.tag = pending.call.tag = next(self._tags)
            self._wake_idle_sender()
            self._calls.add(pending)

    def send_control(self, call: Call) -> None:
        """Queue a cancel or a proceed. Its answer is ignored, and no limit applies to it."""
        # If the session is closed, the call that this one refers to is failing anyway.
        with contextlib.suppress(InvalidRequest):
            self.send(PendingCall(call, Future(), math.inf, decode_result))

    def add_barrier(self, reached: Future[Any], timeout_s: float) -> PendingCall:
        """Reserve a place in the order of calls for a read or a write, and return the barrier.

        `reached` completes when the leader has accepted or refused all earlier calls. Later calls
        are blocked until `lift_barrier`, which the caller must call whatever happens.
        """
        deadline = time.monotonic() + timeout_s
        barrier = PendingCall(Call(), reached, deadline, decode_result, is_barrier=True)
        self.send(barrier)
        return barrier

    def lift_barrier(self, barrier: PendingCall) -> None:
        """Unblock later calls. This may be repeated, and may come before the barrier is reached."""
        with self._lock:
            if self._calls.barrier is barrier:
                self._wake_idle_sender()
            self._calls.lift_barrier(barrier)

    def pending_futures(self) -> list[Future[Any]]:
        """Return the futures of all unanswered calls."""
        with self._lock:
            unanswered = self._calls.unanswered.all()
        return [pending.future for pending in unanswered]

    def connection(self, timeout_s: float) -> Connection:
        """Return the live connection, or raise LeaderLost or Unauthenticated.

        It waits for one for `timeout_s`, but no longer than the default heartbeat timeout.
        """
        with self._lock:
            self._start()
            self._connection_changed.wait_for(
                lambda: self._live_connection() or self._token_rejected() or self._closed.is_set(),
                min(timeout_s, limits.DEFAULT_HEARTBEAT_TIMEOUT_S),
            )
            connection = self._live_connection()
            if connection is None:
                raise self._unreachable_error()
            return connection

    def close(self) -> None:
        """Disconnect, fail the unanswered calls with LeaderLost, and stop the threads."""
        with self._lock:
            self._closed.set()
            self._connection_changed.notify_all()
            connection, self._connection = self._connection, None
        cause = LeaderLost("the client was closed")
        self._disconnect(connection, cause)
        self._fail_unsent_calls(cause)
        for thread in self._threads:
            # The wait is bounded because a thread may be stuck reading a TLS file.
            thread.join(limits.DEFAULT_HEARTBEAT_TIMEOUT_S)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._connection_changed = threading.Condition(self._lock)
        was_closed = self._closed.is_set()
        self._closed = threading.Event()
        if was_closed:
            self._closed.set()
        self.inherited = self._used
        if self._used and not was_closed:
            fork_safety.record_parent_was_connected()

    def _start(self) -> None:
        """Check that the session is usable, and start any thread that is not running yet."""
        if self._closed.is_set():
            raise InvalidRequest("the client is closed; create a new one")
        if self.inherited:
            raise fork_safety.inherited_client_error()
        if len(self._threads) < 2:
            fork_safety.check_grpc_is_usable()
            self._used = True
            # An earlier call may have started the first thread and failed to start the second.
            targets = self._run_timer, self._stay_connected
            for target in targets[len(self._threads) :]:
                self._threads.append(start_thread(target, "kvferry-session"))

    def _wake_idle_sender(self) -> None:
        """Wake the sender, which sleeps while no call is ready. Call it before making one ready.

        The sender takes the lock before it looks, so it sees what the caller adds under the lock.
        """
        if self._connection and not self._calls.ready:
            self._connection.sender_wakeups.put(None)

    def _live_connection(self) -> Connection | None:
        """Return the connection if the leader has welcomed it and it has not been lost."""
        connection = self._connection
        return connection if connection and connection.epoch and not connection.error else None

    def _token_rejected(self) -> bool:
        return isinstance(self._last_failure, Unauthenticated)

    def _unreachable_error(self) -> KvferryError:
        error_type = Unauthenticated if self._token_rejected() else LeaderLost
        address = self._endpoint.address
        return error_type(f"cannot call the leader at {address}: {self._last_failure}")

    def _stay_connected(self) -> None:
        """Run the connection thread: reconnect until the session is closed."""
        retry = Retry(wait=self._closed.wait)
        while not self._closed.is_set():
            if self._connect_and_receive():
                retry.reset()
            elif self._token_rejected():
                self._fail_unsent_calls(self._unreachable_error())
            retry.pause()
        if self._idle_channel is not None:
            self._idle_channel.close()

    def _connect_and_receive(self) -> bool:
        """Connect, and receive answers until the stream ends. Return whether a welcome came."""
        connection = None
        with self._disconnect_on_error(None):
            self._idle_channel = self._idle_channel or keep_grpc_running(self._endpoint.address)
            connection = Connection(self._endpoint)  # This reads TLS files, so no lock is held.
        if connection is None:
            return False
        with self._disconnect_on_error(connection):
            try:
                responses = connection.open_stream(self._request_batches(connection))
            except RuntimeError as error:
                self._disconnect(None, out_of_threads(error))
                connection.close_in_background()
                return False
            with self._lock:
                if self._closed.is_set():
                    raise LeaderLost("the client was closed")
                self._connection = connection
            with connection.rpc():
                for response in responses:
                    self._on_response(connection, response)
            raise LeaderLost("the leader ended the stream")
        return bool(connection.epoch)

    def _request_batches(self, connection: Connection) -> Iterator[bytes]:
        """Yield batches of ready calls to gRPC's sender thread, until the connection is lost."""

        def encode(pending: PendingCall) -> bytes:
            pending.sent_on = connection
            if pending.pools:
                pending.workers = connection.workers_of(pending.group)
            if request := pending.request:
                # The leader would take a timeout of zero to mean the default.
                request.timeout_s = max(pending.deadline - time.monotonic(), 1e-9)
            return encode_item(pending.call)

        while not connection.error:
            batch = b""
            with self._disconnect_on_error(connection), self._lock:
                if connection is self._live_connection():
                    batch = take_batch(self._calls.ready, encode)
            if batch:
                yield batch
            else:
                connection.sender_wakeups.get()

    def _on_response(self, connection: Connection, response: SessionResponse) -> None:
        """Handle a message from the leader: the welcome, a heartbeat, or a batch of answers."""
        with self._lock:
            if connection.error:
                return
            connection.heartbeat.reset(time.monotonic())
            if not connection.epoch:
                connection.epoch = response.welcome.epoch
                # `silence_limit_s` is the protocol's name for the heartbeat timeout.
                connection.heartbeat.timeout_s = response.welcome.silence_limit_s
                connection.sender_wakeups.put(None)
                self._connection_changed.notify_all()
            unanswered = self._calls.unanswered
            answered = [(unanswered.pop(answer.tag), answer) for answer in response.answers[:]]
        # Completing a future may send another call, so the lock must not be held.
        for pending, answer in answered:
            if pending is not None:
                pending.complete(answer)

    def _run_timer(self) -> None:
        """Run the timer thread, which makes sure that futures end whatever the leader does."""
        while not self._closed.wait(_TIMER_INTERVAL_S):
            try:
                self._expire_blocked_calls()
                self._check_leader()
            except Exception as error:
                cause = _internal_error(error)
                self._disconnect(self._connection, cause)
                self._fail_unsent_calls(cause)
                log.exception("the client's timer failed")

    def _expire_blocked_calls(self) -> None:
        """Fail the calls whose deadlines have passed behind a barrier."""
        with self._lock:
            expired = self._calls.expire_blocked(time.monotonic() - _LATE_SEND_GRACE_S)
        for pending in expired:
            pending.abandon(DeadlineExceeded(_NEVER_SENT))

    def _check_leader(self) -> None:
        """Fail all calls if the leader is silent, is late with an answer, or cannot be reached."""
        with self._lock:
            now = time.monotonic()
            connection, live = self._connection, self._live_connection()
            timed_out = connection and not connection.error and connection.heartbeat.expired(now)
            earliest_deadline = self._calls.unanswered.earliest_deadline()
        if earliest_deadline is not None and not live:
            self._unreachable_s += _TIMER_INTERVAL_S
        else:
            self._unreachable_s = 0.0
        overdue_s = 0.0 if earliest_deadline is None else now - earliest_deadline

        if timed_out:
            cause = LeaderLost("the leader sent nothing within the heartbeat timeout")
            self._disconnect(connection, cause)
        elif live and overdue_s > live.answer_grace_s:
            self._disconnect(live, LeaderLost("the leader did not answer a call by its deadline"))
        elif live:
            with contextlib.suppress(KvferryError):  # The connection may have just been lost.
                live.refresh_workers()
        elif overdue_s > 0 or self._unreachable_s > limits.DEFAULT_HEARTBEAT_TIMEOUT_S:
            self._fail_unsent_calls(self._unreachable_error())

    @contextlib.contextmanager
    def _disconnect_on_error(self, connection: Connection | None) -> Iterator[None]:
        """Treat any exception as the loss of `connection`, so that the thread survives it."""
        try:
            yield
        except KvferryError as error:
            self._disconnect(connection, clone_error(error))
        except Exception as error:
            self._disconnect(connection, _internal_error(error))
            log.exception("the client's connection to the leader failed")

    def _disconnect(self, connection: Connection | None, cause: KvferryError) -> None:
        """Close a connection, and fail every unanswered call if the leader had welcomed it.

        Only the first cause for a connection counts. None stands for an attempt that failed before
        it had a stream, in which case the cause is only recorded.
        """
        with self._lock:
            if connection and connection.error:
                return
            self._last_failure = cause
            self._connection_changed.notify_all()
            if connection is None:
                return
            connection.error = cause
            abandoned = self._calls.remove_all() if connection.epoch else []
        connection.sender_wakeups.put(None)
        for pending in abandoned:
            pending.abandon(cause)
        connection.channel.close()

    def _fail_unsent_calls(self, cause: KvferryError) -> None:
        """Fail the calls that wait for a connection, unless one has just been made."""
        with self._lock:
            abandoned = [] if self._live_connection() else self._calls.remove_all()
        for pending in abandoned:
            pending.abandon(cause)


def _internal_error(error: Exception) -> LeaderLost:
    return LeaderLost(f"a thread of the client failed with {error!r}")
