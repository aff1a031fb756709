"""What all of the client's futures add to `concurrent.futures.Future`."""

import asyncio
import contextlib
import copy
import threading
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from kvferry.client.forking import inherited, reset_after_fork
from kvferry.errors import KvferryError

T = TypeVar("T")


class BaseFuture(Future[T]):
    """A future that can be awaited, ends in a forked child, and is in no reference cycle.

    A raised error's traceback holds the caller's frames, with their buffers and usually with the
    future. So the future keeps an error that is never raised, and hands out a copy of it. The copy
    is the same object for as long as anyone holds it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._error_copy: weakref.ref[KvferryError] | None = None
        reset_after_fork(self)

    def result(self, timeout: float | None = None) -> T:
        if super().exception(timeout) is None:
            return super().result()
        # A variable would tie the error to this frame, and so to its own traceback.
        raise self.exception()  # type: ignore[misc]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not isinstance(error := super().exception(timeout), KvferryError):
            return error
        with self._condition:
            if (given := self._error_copy() if self._error_copy else None) is None:
                self._error_copy = weakref.ref(given := copy.copy(error))
            return given

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            loop, ended = asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(ended.set)

            self._when_done(wake)
            yield from ended.wait().__await__()
        return self.result()

    def _when_done(self, callback: Callable[[], object]) -> None:
        """Call `callback` on the thread that ends the future. It must not block."""
        once = [callback]  # A future keeps its callbacks for ever, and they often refer to it.
        super().add_done_callback(lambda _: once.pop()())

    def _end_with(self, function: Callable[[], T]) -> None:
        """Call `function`, and end with what it returns or raises."""
        try:
            self.set_result(function())
        except KvferryError as error:
            self.set_exception(copy.copy(error))  # A copy has no traceback.
        except BaseException as error:  # noqa: BLE001 - whoever waits for the future gets it
            self.set_exception(error)

    def _after_fork(self) -> None:
        self._condition = threading.Condition()
        if not self.done():
            super().__init__()  # This drops the callbacks, which are the parent's to run.
            error = inherited()
            error.settled = False
            self.set_exception(error)
