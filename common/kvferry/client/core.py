"""The state that a client shares with its caches, leases and futures."""

import concurrent.futures
import itertools
import secrets
import threading
import time
from functools import partial
from typing import Any, TypeVar

from kvferry.client.attachment import Attachment
from kvferry.client.attachment_history import AttachmentHistory
from kvferry.client.callbacks import CallbackThread
from kvferry.client.cuda_gate import CudaGate, Synchronizes
from kvferry.client.fork_safety import reset_after_fork
from kvferry.client.future import TransferFuture
from kvferry.client.pending_call import PendingCall, Request, ResultDecoder
from kvferry.client.session import Session
from kvferry.client.settlement import wait_settled
from kvferry.errors import KvferryError
from kvferry.protocol.channels import Endpoint
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.handoff_pb2 import HandoffRequest
from kvferry.v1.transfer_pb2 import Call, ReadRequest, TransferRequest, WriteRequest
from kvferry.validation.requests import check_priority, check_timeout

T = TypeVar("T")


class ClientCore:
    """Turns requests into calls on the session, each with a request id and a future.

    It owns one client's session, CUDA gate, callback thread and attachments, and is thread-safe.
    In every method, `pools` are those of `group` whose blocks the call may touch.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.session = Session(endpoint)
        self.attachment_history = AttachmentHistory()
        self._request_numbers = itertools.count()
        # The tuple is replaced and never changed, so readers need no lock.
        self._attachments: tuple[Attachment, ...] = ()
        self._create_process_state()
        reset_after_fork(self)

    def new_request_id(self) -> str:
        return f"{self._request_id_prefix}-{next(self._request_numbers)}"

    def new_future(self, request_id: str | None = None) -> TransferFuture[Any]:
        return TransferFuture(self, request_id or self.new_request_id())

    def completed_future(self, result: T, request_id: str | None = None) -> TransferFuture[T]:
        """Return a future that already has `result`, for a call that needs nothing sent."""
        future = self.new_future(request_id)
        future.set_result(result)
        return future

    def send_request(
        self,
        request: CacheRequest | HandoffRequest,
        decode: ResultDecoder[T],
        timeout_s: float,
        priority: int = 0,
        group: str = "",
        pools: tuple[str, ...] = (),
        future: TransferFuture[T] | None = None,
        after: Synchronizes | None = None,
    ) -> TransferFuture[T]:
        """Fill in the common fields of a cache or handoff request, send it, and return its future.

        A follow-up request passes the `future` of the request that it continues.
        """
        future = future or self.new_future()
        request.request_id, request.priority = future.request_id, check_priority(priority)
        self.bind_attachments(request, group, *pools)
        call = Call()
        in_call: Any = call.cache if isinstance(request, CacheRequest) else call.handoff
        in_call.CopyFrom(request)
        return self.send_call(call, in_call, future, timeout_s, group, pools, decode, after)

    def send_call(
        self,
        call: Call,
        request: Request,
        future: TransferFuture[T],
        timeout_s: float,
        group: str,
        pools: tuple[str, ...],
        decode: ResultDecoder[T],
        after: Synchronizes | None,
    ) -> TransferFuture[T]:
        """Send a complete call, through the CUDA gate if `after` is given. Return `future`.

        `request` is the message inside the call.
        """
        deadline = time.monotonic() + check_timeout(timeout_s)
        pending = PendingCall(call, future, deadline, decode, request, group, pools)
        if after is None:
            self._send(pending, future)
        else:
            call.held = True
            self._gate.send_held(after, partial(self._send, pending, future), future)
        return future

    def wait_settled(self, error: KvferryError, timeout_s: float) -> bool:
        return wait_settled(self.session, self.attachment_history, error, timeout_s)

    def add_attachment(self, attachment: Attachment) -> None:
        """Track a new attachment, and forget those that have been closed."""
        with self._attachments_lock:
            still_open = [other for other in self._attachments if not other.closed]
            self._attachments = (*still_open, attachment)

    def bind_attachments(
        self,
        request: TransferRequest | WriteRequest | ReadRequest | CacheRequest | HandoffRequest,
        group: str,
        *pools: str,
    ) -> None:
        """Add to a request the current ids of this client's attachments of `pools`.

        The leader refuses the request if one of them has been detached by the time that it arrives.
        A request that was submitted before a fence therefore cannot touch the memory after it.
        """
        for attachment in self._attachments:
            if not attachment.closed and attachment.group == group and attachment.pool in pools:
                request.attachments.append(attachment._id)

    def close(self, cancel: bool) -> None:
        """Wait for pending calls, after cancelling them if asked; then detach and disconnect."""
        if self.session.inherited:  # The transfers and attachments belong to the parent process.
            return
        futures = self.session.pending_futures()
        for future in futures:
            if cancel and isinstance(future, TransferFuture):
                future.cancel()
        concurrent.futures.wait(futures)
        for attachment in self._attachments:
            attachment.close()
        self._attachments = ()  # Each attachment refers to the client, so this breaks a cycle.
        self.session.close()
        self.callbacks.close()

    def _send(self, pending: PendingCall, future: TransferFuture[Any]) -> int:
        """Queue a call on the session, and return its tag."""
        self.session.send(pending)
        # The call may already have been answered, and a follow-up sent with a later tag.
        if pending.tag > future._tag:
            future._tag = pending.tag
        return pending.tag

    def _create_process_state(self) -> None:
        """Create what a forked child must not share with its parent."""
        self._request_id_prefix = secrets.token_hex(8)
        self._attachments_lock = threading.Lock()
        self._gate = CudaGate(self.session.send_control)
        self.callbacks = CallbackThread()

    def _after_fork(self) -> None:
        self._create_process_state()
