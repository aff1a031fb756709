"""Holds transfers back until an engine's stream has caught up, while the engine goes on."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from kvferry.client.base_future import BaseFuture
from kvferry.client.resources import start_thread
from kvferry.errors import InvalidRequest
from kvferry.v1.transfer_pb2 import Call
from kvferry.validation import limits

log = logging.getLogger("kvferry")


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
    """Waits for each event on a thread of its own, so one that hangs holds up no other."""

    def __init__(self, tell: Callable[[Call], None]) -> None:
        self._tell = tell
        self._lock = threading.Lock()
        # By the id of an event: the tags of the calls for which no wait has begun yet.
        self._waiting: dict[int, dict[int, None]] = {}

    def send_held(
        self, event: Synchronizes, send: Callable[[], int], future: BaseFuture[Any]
    ) -> None:
        """Send a held call with `send`, which returns its tag, and release it after `event`.

        If there is no room to wait for the event, it raises and sends nothing.
        """
        with self._lock:
            if (tags := self._waiting.get(id(event))) is None:
                limits.EVENTS_IN_FLIGHT.check(len(self._waiting) + 1)
                start_thread(partial(self._run, event), "kvferry-hold")
                tags = self._waiting[id(event)] = {}
            tags[tag := send()] = None
        future._when_done(partial(self._forget, tags, tag))

    def _forget(self, tags: dict[int, None], tag: int) -> None:
        with self._lock:
            tags.pop(tag, None)

    def _run(self, event: Synchronizes) -> None:
        # An event can be recorded again, so a call that comes during a wait needs the next one.
        while tags := self._take_waiting(event):
            try:
                event.synchronize()
            except BaseException:
                log.exception("cancelling a transfer, as the stream that it waited for has failed")
                for tag in tags:
                    self._tell(Call(cancel=tag))
            else:
                for tag in tags:
                    self._tell(Call(proceed=tag))

    def _take_waiting(self, event: Synchronizes) -> list[int]:
        with self._lock:
            tags = list(waiting := self._waiting[id(event)])
            waiting.clear()
            if not tags:
                del self._waiting[id(event)]
            return tags
