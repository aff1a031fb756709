"""The future that the client returns for a transfer, a cache call or a handoff."""

import asyncio
import logging
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol, TypeVar

from kvferry.client.base_future import BaseFuture
from kvferry.client.callbacks import CallbackThread
from kvferry.client.session import Session
from kvferry.errors import Cancelled, KvferryError
from kvferry.v1.transfer_pb2 import Call
from kvferry.validation.arguments import check_wait

log = logging.getLogger("kvferry")

T = TypeVar("T")


class _Core(Protocol):
    """The part of `ClientCore` that a future uses."""

    session: Session
    callbacks: CallbackThread

    def wait_settled(self, error: KvferryError, timeout_s: float) -> bool: ...


class TransferFuture(BaseFuture[T], Future[T]):
    """Made by `Client` and `Cache`: the future result of a transfer, a cache call or a handoff.

    It is a `concurrent.futures.Future` that can also be awaited. It always ends, exactly once, by
    the call's deadline plus the time that it takes to detect a heartbeat timeout. A timeout given
    to `result` limits only that wait and raises TimeoutError, while the transfer goes on.

    Attributes:
        request_id: The name by which the leader knows the call.
    """

    def __init__(self, core: _Core, request_id: str) -> None:
        super().__init__()
        self._core = core
        self.request_id = request_id
        self._tag = 0  # The tag of the latest call that the session sent for this future.

    def cancel(self) -> bool:
        """Ask the transfer to stop. Return False if it has already ended.

        The future ends only when the workers have stopped. It then raises Cancelled, or has its
        normal result if the request came too late.
        """
        if self.done():
            return False
        self._core.session.send_control(Call(cancel=self._tag))
        return True

    def cancelled(self) -> bool:
        """Return whether the future has ended with Cancelled."""
        return self.done() and isinstance(self.exception(), Cancelled)

    def wait_settled(self, timeout: float) -> bool:
        """Wait until the transfer has ended and no worker can touch its blocks any more.

        Return False if that takes more than `timeout` seconds. See `Client.wait_settled`.
        """
        timeout = check_wait(timeout)
        deadline = time.monotonic() + timeout
        try:
            error = self.exception(timeout)
        except TimeoutError:
            return False
        if not isinstance(error, KvferryError):
            return True
        return self._core.wait_settled(error, deadline - time.monotonic())

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Call `fn(future)` when the future ends, or right now if it has ended.

        A client runs its callbacks one at a time on a separate thread, so a callback may block or
        use the client. An exception in a callback is logged.
        """

        def run_callback() -> None:
            try:
                fn(self)
            except Exception:
                log.exception("a transfer's callback raised an exception")

        if self.done():
            run_callback()
        else:
            self._core.callbacks.start()
            self._when_done(partial(self._core.callbacks.submit, run_callback))

    def __await__(self) -> Generator[Any, None, T]:
        """Wait for the result. Cancelling the awaiting task also asks the transfer to stop."""
        try:
            return (yield from super().__await__())
        except asyncio.CancelledError:
            self.cancel()
            raise
