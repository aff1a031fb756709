"""Makes calls on a session for a client and its caches, each with a future."""

import concurrent.futures
import contextlib
import itertools
import os
import secrets
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from kvferry.channels import Endpoint
from kvferry.checks import check_priority, check_timeout
from kvferry.client.attachment import Attachment
from kvferry.client.future import TransferFuture
from kvferry.client.holding import Holder, Synchronizes, as_event
from kvferry.client.session import Reader, Session
from kvferry.errors import InvalidRequest
from kvferry.limits import DEFAULT_TIMEOUT_S
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.handoff_pb2 import HandoffRequest
from kvferry.v1.transfer_pb2 import Call, ReadRequest, TransferRequest, WriteRequest

T = TypeVar("T")


class Caller:
    """Thread-safe. `pools` are always those of `group` that a call may touch."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.session = Session(endpoint)
        self._name = secrets.token_hex(8)
        self._serials = itertools.count()
        self._attachments: tuple[Attachment, ...] = ()  # replaced whole, so read with no lock
        self._attaching = threading.Lock()
        self._holder = Holder(self.tell)
        self._callbacks = concurrent.futures.ThreadPoolExecutor(1, "kvferry-callbacks")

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
        event = as_event(after)
        call.held = event is not None
        self.session.send(call, future, check_timeout(timeout_s), group, pools, read)
        future._tag = max(future._tag, call.tag)
        if event is not None:
            self._holder.release_after(event, call.tag, future)
        return future

    def tell(self, call: Call) -> None:
        """Send a call whose answer nobody needs."""
        with contextlib.suppress(InvalidRequest):  # closed, so the future is ending anyway
            self.session.send(call, concurrent.futures.Future(), DEFAULT_TIMEOUT_S)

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

    def run_callback(self, callback: Callable[[], None]) -> None:
        try:
            self._callbacks.submit(callback)
        except RuntimeError:  # the client or the interpreter is shutting down
            callback()

    def close(self, cancel: bool) -> None:
        futures = self.session.open_futures()
        for future in futures:
            if cancel and isinstance(future, TransferFuture):
                future.cancel()
        concurrent.futures.wait(futures)
        for attachment in self._attachments:
            attachment.close()
        self.session.close()
        self._callbacks.shutdown(wait=False)
