"""The caller's hold on a transfer."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from kvferry.client.base_future import BaseFuture
from kvferry.errors import Cancelled, KvferryError
from kvferry.v1.transfer_pb2 import Call
from kvferry.validation.arguments import check_wait

if TYPE_CHECKING:
    from kvferry.client.caller import Caller

log = logging.getLogger("kvferry")

T = TypeVar("T")


class TransferFuture(BaseFuture[T], Future[T]):
    """Made by `Client`. It ends once, by its deadline plus the time it takes to notice silence.

    It is a `concurrent.futures.Future`, and can be awaited too. A timeout given to `result` limits
    only the wait, and raises TimeoutError; the transfer goes on.
    """

    def __init__(self, caller: Caller, request_id: str) -> None:
        super().__init__()
        self._caller = caller
        self.request_id = request_id
        self._tag = 0  # its name in the client's session

    def cancel(self) -> bool:
        """Ask the transfer to stop; False if it has already ended.

        The future ends when the workers have stopped: with Cancelled or, if too late, as done.
        """
        if self.done():
            return False
        self._caller.session.tell(Call(cancel=self._tag))
        return True

    def cancelled(self) -> bool:
        return self.done() and isinstance(self.exception(), Cancelled)

    def wait_settled(self, timeout: float) -> bool:
        """Wait until no worker can touch the transfer's blocks; False if the time runs out."""
        deadline = time.monotonic() + (timeout := check_wait(timeout))
        try:
            error = self.exception(timeout)
        except TimeoutError:
            return False
        if not isinstance(error, KvferryError):
            return True
        return self._caller.wait_settled(error, deadline - time.monotonic())

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Call `fn(future)` when it has ended, or now if it has.

        Callbacks run in turn on a thread of their own, so one may block or use the client.
        """

        def call() -> None:
            try:
                fn(self)
            except Exception:
                log.exception("a transfer's callback raised")

        if self.done():
            call()
        else:
            self._caller.callbacks.start()
            self._when_done(partial(self._caller.callbacks.run, call))

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the task that awaits also asks the transfer to stop."""
        try:
            return (yield from super().__await__())
        except asyncio.CancelledError:
            self.cancel()
            raise
