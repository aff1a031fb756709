"""Starts a daemon, announces that it is ready, and turns signals into a graceful shutdown."""

import asyncio
import gc
import json
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import uvloop

from kvferry.daemon import descriptors
from kvferry.daemon.logs import configure_logging
from kvferry.daemon.settings import DaemonSettings

_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT


def run_daemon(
    serve: Callable[[asyncio.Event], Coroutine[Any, Any, None]], settings: DaemonSettings
) -> None:
    """Set up this process as a daemon, and run `serve` on an event loop until it returns.

    SIGTERM or SIGINT sets the event that `serve` is given. It should then drain and return.
    """

    async def main() -> None:
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, stopping.set)
        if settings.supervised:
            stop_with_parent()
        await first_of(serve(stopping), descriptors.watch())

    configure_logging(settings.log_level)
    descriptors.raise_limit()
    # Freezing keeps later collections from walking the imported modules again.
    gc.freeze()
    # Collections can be rare, because transfers create no reference cycles and are short-lived.
    gc.set_threshold(50_000)
    uvloop.run(main())


def announce(address: str, metrics: str, pid: int | None = None) -> None:
    """Print the JSON line that tells the parent process that the daemon is ready to serve."""
    line = {"address": address, "metrics": metrics, "pid": pid or os.getpid()}
    print(json.dumps(line), flush=True)


async def first_of(*awaitables: Awaitable[object]) -> None:
    """Run the awaitables until one ends, cancel the others, and re-raise its error, if any."""
    tasks: list[asyncio.Future[Any]] = [asyncio.ensure_future(each) for each in awaitables]
    try:
        tasks = await _run_until_one_ends(tasks)
        if tasks:
            tasks[0].result()
    finally:
        # A task holds its exception, whose traceback holds this frame. If the frame still held the
        # task, that cycle would keep every buffer that the failed code was using.
        del tasks, awaitables


async def all_of(*awaitables: Awaitable[object]) -> None:
    """Run the awaitables to their end. If one fails, cancel the others and re-raise its error."""
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _run_until_one_ends(tasks: list[asyncio.Future[Any]]) -> list[asyncio.Future[Any]]:
    """Wait for a task to end, and cancel the rest. Return those that had failed by then."""
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return [task for task in tasks if task in done and not task.cancelled() and task.exception()]


def interrupt_on_signals() -> None:
    """Make SIGINT and SIGTERM raise KeyboardInterrupt, even if a shell set them to be ignored."""

    def interrupt(*_: object) -> None:
        # Further signals are ignored, so that they cannot interrupt the clean-up.
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        signal.signal(number, interrupt)


def stop_with_parent() -> None:
    """Send this process SIGTERM when its standard input closes.

    A parent that holds the other end of that pipe closes it by exiting, even if it is killed.
    """

    def watch() -> None:
        while os.read(sys.stdin.fileno(), 4096):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
