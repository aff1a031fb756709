"""Makes calls on a session for a client and its caches, each with a future."""

import concurrent.futures
import itertools
import os
import secrets
import threading
from typing import Any, TypeVar

from kvferry.client.attachment import Attachment
from kvferry.client.callbacks import Callbacks
from kvferry.client.forking import reset_after_fork
from kvferry.client.future import TransferFuture
from kvferry.client.holding import Holder, Synchronizes, as_event
from kvferry.client.pending import Reader
from kvferry.client.session import Session
from kvferry.client.settling import ReleasedAttachments, wait_settled
from kvferry.errors import KvferryError
from kvferry.protocol.channels import Endpoint
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.handoff_pb2 import HandoffRequest
from kvferry.v1.transfer_pb2 import Call, ReadRequest, TransferRequest, WriteRequest
from kvferry.validation.requests import check_priority, check_timeout

T = TypeVar("T")


class Caller:
    """Thread-safe. `pools` are always those of `group` that a call may touch."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.session = Session(endpoint)
        self._name = secrets.token_hex(8)
        self._serials = itertools.count()
        self._attachments: tuple[Attachment, ...] = ()  # replaced whole, so read with no lock
        self.released = ReleasedAttachments()
        self._make_locks_and_threads()
        reset_after_fork(self)

    def new_request_id(self) -> str:
        # With the process id, children forked from one unused client do not repeat each other.
        return f"{self._name}-{os.getpid()}-{next(self._serials)}"

    def new_future(self, request_id: str | None = None) -> TransferFuture[Any]:
        return TransferFuture(self, request_id or self.new_request_id())

    def ended_future(self, result: T, request_id: str | None = None) -> TransferFuture[T]:
        future = self.new_future(request_id)
        future.set_result(result)
        return future

    def call(
        self,
        request: CacheRequest | HandoffRequest,
        read: Reader[T],
        timeout_s: float,
        priority: int = 0,
        group: str = "",
        pools: tuple[str, ...] = (),
        future: TransferFuture[T] | None = None,
        after: Synchronizes | None = None,
    ) -> TransferFuture[T]:
        future = future or self.new_future()
        request.request_id, request.priority = future.request_id, check_priority(priority)
        self.bind(request, group, *pools)
        call = Call(cache=request) if isinstance(request, CacheRequest) else Call(handoff=request)
        return self.send(call, future, timeout_s, group, pools, read, after)

    def send(
        self,
        call: Call,
        future: TransferFuture[T],
        timeout_s: float,
        group: str,
        pools: tuple[str, ...],
        read: Reader[T],
        after: Synchronizes | None,
    ) -> TransferFuture[T]:
        event, timeout_s = as_event(after), check_timeout(timeout_s)
        call.held = event is not None

        def send() -> int:
            self.session.send(call, future, timeout_s, group, pools, read)
            future._tag = max(future._tag, call.tag)
            return call.tag

        if event is None:
            send()
        else:
            self._holder.send_held(event, send, future)
        return future

    def wait_settled(self, error: KvferryError, timeout_s: float) -> bool:
        return wait_settled(self.session, self.released, error, timeout_s)

    def keep(self, attachment: Attachment) -> None:
        with self._attaching:
            self._attachments = (*(a for a in self._attachments if not a.closed), attachment)

    def bind(
        self,
        request: TransferRequest | WriteRequest | ReadRequest | CacheRequest | HandoffRequest,
        group: str,
        *pools: str,
    ) -> None:
        """Tie a request to this client's attachments as they are now, not as it will find them."""
        for attachment in self._attachments:
            if not attachment.closed and attachment.group == group and attachment.pool in pools:
                request.attachments.append(attachment._id)

    def close(self, cancel: bool) -> None:
        if self.session.inherited:  # Its transfers and attachments are the parent's.
            return
        futures = self.session.open_futures()
        for future in futures:
            if cancel and isinstance(future, TransferFuture):
                future.cancel()
        concurrent.futures.wait(futures)
        for attachment in self._attachments:
            attachment.close()
        self._attachments = ()  # Each refers to the client.
        self.session.close()
        self.callbacks.close()

    def _make_locks_and_threads(self) -> None:
        self._attaching = threading.Lock()
        self._holder = Holder(self.session.tell)
        self.callbacks = Callbacks()

    def _after_fork(self) -> None:
        self._make_locks_and_threads()
