"""Runs blocking calls off the event loop, where one that hangs holds up no other."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from kvferry.errors import IoError

T = TypeVar("T")


class NoThread(IoError):
    """The system would not give the process another thread."""


def start_thread(name: str, function: Callable[..., object], *arguments: object) -> None:
    """Start a daemon thread, or raise NoThread."""
    try:
        threading.Thread(target=function, args=arguments, name=name, daemon=True).start()
    except RuntimeError as error:
        raise NoThread(
            f"the worker cannot start a thread ({error}): raise its limit on processes or memory"
        ) from None


def in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Call `function` on a new thread. The future fails with NoThread if none can be started.

    `asyncio.to_thread` has a few threads for all callers, and the process cannot exit while one of
    them hangs. Here the caller must bound the number of calls that are under way.
    """
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()
    try:
        start_thread("blocking-call", _call, function, outcome)
    except NoThread as error:
        outcome.set_exception(NoThread(str(error)))
    return asyncio.wrap_future(outcome)


def _call(function: Callable[[], T], outcome: Future[T]) -> None:
    try:
        outcome.set_result(function())
    except Exception as error:  # noqa: BLE001 - whoever awaits the future gets it
        outcome.set_exception(error)
        del outcome  # The traceback holds this frame, so this would close a reference cycle.
