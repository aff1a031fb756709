"""Runs blocking calls on threads of their own, so that a call that hangs delays no other."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from kvferry.errors import IoError

T = TypeVar("T")


class ThreadStartError(IoError):
    """The operating system refused to give the process another thread."""


def start_thread(name: str, function: Callable[..., object], *arguments: object) -> None:
    """Start a daemon thread, or raise ThreadStartError."""
    try:
        threading.Thread(target=function, args=arguments, name=name, daemon=True).start()
    except RuntimeError as error:
        raise ThreadStartError(
            f"the worker cannot start a thread ({error}): raise its limit on processes or memory"
        ) from None


def run_in_new_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Call `function` on a new thread, and return a future for its result.

    The future fails with ThreadStartError if no thread can be started. The caller must bound the
    number of calls in progress. `asyncio.to_thread` does not suit calls that may hang: it shares a
    few threads among all callers, and the process cannot exit while one of them is blocked.
    """
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()
    try:
        start_thread("blocking-call", _call, function, outcome)
    except ThreadStartError as error:
        outcome.set_exception(ThreadStartError(str(error)))
    return asyncio.wrap_future(outcome)


def _call(function: Callable[[], T], outcome: Future[T]) -> None:
    try:
        outcome.set_result(function())
    except Exception as error:  # noqa: BLE001 - the future passes it to the caller
        outcome.set_exception(error)
        del outcome  # The traceback holds this frame, so this local would close a reference cycle.
