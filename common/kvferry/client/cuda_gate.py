"""Holds a transfer until a CUDA event has fired, without blocking the engine.

The call is sent at once with `held` set. The leader gives it its place among the other transfers,
but does not start it. A thread here waits for the event and then sends `proceed`. Ordering,
cancellation and the deadline therefore work as they do for any other transfer.
"""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from kvferry.client.base_future import BaseFuture
from kvferry.client.os_resources import start_thread
from kvferry.errors import InvalidRequest
from kvferry.v1.transfer_pb2 import Call
from kvferry.validation import limits

log = logging.getLogger("kvferry")


class Synchronizes(Protocol):
    """A CUDA event or stream, such as torch's or CuPy's."""

    def synchronize(self) -> object: ...


def as_event(after: Any) -> Synchronizes | None:
    """Return the event to wait for, given a caller's `after`: an event, a stream or None.

    For a stream, an event is recorded now. Later the stream may hold more work, be destroyed, or
    be capturing a CUDA graph.
    """
    is_stream = hasattr(after, "wait_event")
    if is_stream:
        # The method is `record_event` in torch and `record` in CuPy.
        after = after.record_event() if hasattr(after, "record_event") else after.record()
    if after is not None and not callable(getattr(after, "synchronize", None)):
        raise InvalidRequest(f"`after` must be a CUDA event or stream, not {after!r:.40}")
    event: Synchronizes | None = after
    return event


class CudaGate:
    """Releases held calls when their CUDA events fire. It is thread-safe.

    Each event is waited for on its own thread, so an event that hangs delays no other. Calls that
    share an event share its thread.
    """

    def __init__(self, send_control: Callable[[Call], None]) -> None:
        self._send_control = send_control
        self._lock = threading.Lock()
        # For the id() of each event that has a thread, the tags of the calls that its next wait
        # will release. The inner dict serves as an ordered set.
        self._tags_by_event: dict[int, dict[int, None]] = {}

    def send_held(
        self, after: Synchronizes, send: Callable[[], int], future: BaseFuture[Any]
    ) -> None:
        """Send a held call with `send`, which returns its tag, and release it after `after`.

        Raise LimitExceeded, and send nothing, if no thread can be started for the event.
        """
        event = as_event(after)
        assert event is not None
        with self._lock:
            tags = self._tags_by_event.get(id(event))
            if tags is None:
                limits.EVENTS_IN_FLIGHT.check(len(self._tags_by_event) + 1)
                start_thread(partial(self._release_after, event), "kvferry-gate")
                tags = self._tags_by_event[id(event)] = {}
            tag = send()
            tags[tag] = None
        future._when_done(partial(self._discard_tag, tags, tag))

    def _discard_tag(self, tags: dict[int, None], tag: int) -> None:
        with self._lock:
            tags.pop(tag, None)

    def _release_after(self, event: Synchronizes) -> None:
        # An event can be recorded again, so a call that arrives during a wait needs another wait.
        while tags := self._take_tags(event):
            try:
                event.synchronize()
            except BaseException:
                log.exception("cancelling a transfer, because waiting for its CUDA event failed")
                for tag in tags:
                    self._send_control(Call(cancel=tag))
            else:
                for tag in tags:
                    self._send_control(Call(proceed=tag))

    def _take_tags(self, event: Synchronizes) -> list[int]:
        """Remove and return the tags that wait for `event`. If there are none, forget the event."""
        with self._lock:
            waiting = self._tags_by_event[id(event)]
            tags = list(waiting)
            waiting.clear()
            if not tags:
                del self._tags_by_event[id(event)]
            return tags
