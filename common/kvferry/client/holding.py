"""Holds transfers back until an engine's stream has caught up, while the engine goes on."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from kvferry.errors import InvalidRequest
from kvferry.v1.transfer_pb2 import Call

log = logging.getLogger("kvferry")

_MOST_THREADS = 64


class Synchronizes(Protocol):
    """A CUDA event or stream, such as torch's or CuPy's."""

    def synchronize(self) -> object: ...


def as_event(after: Any) -> Synchronizes | None:
    """A stream is marked now: later it may hold more work, be gone, or be capturing a graph."""
    if hasattr(after, "wait_event"):
        after = after.record_event() if hasattr(after, "record_event") else after.record()
    if after is not None and not callable(getattr(after, "synchronize", None)):
        raise InvalidRequest(f"`after` is a CUDA event or stream, not {after!r:.40}")
    event: Synchronizes | None = after
    return event


class Holder:
    """Each wait has a thread, so one that hangs holds up no other. Past a count, they queue."""

    def __init__(self, tell: Callable[[Call], None]) -> None:
        self._tell = tell
        self._lock = threading.Lock()
        self._queued: dict[int, Synchronizes] = {}  # by tag
        self._threads = 0

    def release_after(self, event: Synchronizes, tag: int, future: Future[Any]) -> None:
        with self._lock:
            self._queued[tag] = event
            if self._threads < _MOST_THREADS:
                threading.Thread(target=self._run, name="kvferry-hold", daemon=True).start()
                self._threads += 1
        future.add_done_callback(lambda _: self._forget(tag))

    def _forget(self, tag: int) -> None:
        with self._lock:
            self._queued.pop(tag, None)

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._queued:
                    self._threads -= 1
                    return
                event = self._queued.pop(tag := next(iter(self._queued)))
            try:
                event.synchronize()
            except Exception:
                log.exception("cancelling a transfer, as the stream that it waited for has failed")
                self._tell(Call(cancel=tag))
            else:
                self._tell(Call(proceed=tag))
