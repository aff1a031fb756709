"""The base class of all the client's futures."""

import asyncio
import contextlib
import copy
import threading
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future
from concurrent.futures._base import FINISHED
from typing import Any, TypeVar

from kvferry.client.fork_safety import inherited_client_error, reset_after_fork
from kvferry.errors import KvferryError

T = TypeVar("T")


class BaseFuture(Future[T]):
    """A future that can be awaited, fails in a forked child, and forms no reference cycle.

    A raised error's traceback refers to the caller's frames, which hold the caller's buffers and
    usually this future. To avoid that cycle, the future keeps an error that is never raised and
    hands out a copy. The copy stays the same object for as long as anyone refers to it.
    """

    _result: T
    _error_copy: "weakref.ref[KvferryError] | None" = None

    def __init__(self) -> None:
        super().__init__()
        reset_after_fork(self)

    def result(self, timeout: float | None = None) -> T:
        """Wait for the call to end, and return its result or raise its error.

        TimeoutError means only that this wait took more than `timeout` seconds. The call goes on.
        """
        # A future that has succeeded never changes, so its result can be read without the lock.
        has_succeeded = self._state == FINISHED and self._exception is None
        if has_succeeded or super().exception(timeout) is None:
            return self._result
        # A local variable would form a cycle: the error, its traceback, this frame, the error.
        raise self.exception()  # type: ignore[misc]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the call to end, and return its error, or None if it succeeded.

        TimeoutError is raised if this wait takes more than `timeout` seconds. The call goes on.
        """
        error = super().exception(timeout)
        if not isinstance(error, KvferryError):
            return error
        with self._condition:
            error_copy = self._error_copy() if self._error_copy else None
            if error_copy is None:
                error_copy = copy.copy(error)
                self._error_copy = weakref.ref(error_copy)
            return error_copy

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            loop, ended = asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # The event loop may have closed.
                    loop.call_soon_threadsafe(ended.set)

            self._when_done(wake)
            yield from ended.wait().__await__()
        return self.result()

    def _when_done(self, callback: Callable[[], object]) -> None:
        """Call `callback` on the thread that completes the future. It must not block."""
        # A Future keeps its callbacks forever, and they often refer to it. Popping the callback
        # from a list drops that reference once it has run.
        holder = [callback]
        super().add_done_callback(lambda _: holder.pop()())

    def _complete_with(self, function: Callable[[], T]) -> None:
        """Call `function`, and complete the future with what it returns or raises."""
        try:
            self.set_result(function())
        except KvferryError as error:
            self.set_exception(copy.copy(error))  # A copy has no traceback.
        except BaseException as error:  # noqa: BLE001 - whoever waits for the future gets it
            self.set_exception(error)

    def _after_fork(self) -> None:
        self._condition = threading.Condition()
        if not self.done():
            super().__init__()  # This drops the callbacks, which only the parent should run.
            error = inherited_client_error()
            error.settled = False
            self.set_exception(error)
