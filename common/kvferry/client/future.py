"""The caller's hold on a transfer."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from kvferry.arguments import check_wait
from kvferry.client.settling import wait_settled
from kvferry.errors import Cancelled, KvferryError
from kvferry.v1.transfer_pb2 import Call

if TYPE_CHECKING:
    from kvferry.client.caller import Caller

log = logging.getLogger("kvferry")

T = TypeVar("T")


class TransferFuture(Future[T]):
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
        self._caller.tell(Call(cancel=self._tag))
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
        return wait_settled(self._caller.session, error, deadline - time.monotonic())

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
            super().add_done_callback(lambda _: self._caller.run_callback(call))

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the task that awaits also asks the transfer to stop."""
        if not self.done():
            loop, ended = asyncio.get_running_loop(), asyncio.Event()

            def wake(_: object) -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(ended.set)

            super().add_done_callback(wake)
            try:
                yield from ended.wait().__await__()
            except asyncio.CancelledError:
                self.cancel()
                raise
        return self.result()
