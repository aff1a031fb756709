"""Holds transfers back until an engine's stream has caught up, while the engine goes on."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Protocol

from kvferry.errors import InvalidRequest
from kvferry.v1.transfer_pb2 import Call

log = logging.getLogger("kvferry")


class Synchronizes(Protocol):
    """A CUDA event or stream, such as torch's or CuPy's."""

    def synchronize(self) -> object: ...


def check_after(after: Synchronizes | None) -> bool:
    if after is not None and not callable(getattr(after, "synchronize", None)):
        raise InvalidRequest(f"`after` is a CUDA event or stream, not {after!r:.40}")
    return after is not None


class Holder:
    """Waits on a thread of its own, for one after another."""

    def __init__(self, tell: Callable[[Call], None]) -> None:
        self._tell = tell
        self._waiting: queue.SimpleQueue[tuple[Synchronizes, int] | None] = queue.SimpleQueue()
        self._unstarted = threading.Lock()

    def release_after(self, after: Synchronizes, tag: int) -> None:
        self._waiting.put((after, tag))
        if self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._run, name="kvferry-hold", daemon=True).start()

    def close(self) -> None:
        self._waiting.put(None)

    def _run(self) -> None:
        for after, tag in iter(self._waiting.get, None):
            try:
                after.synchronize()
            except Exception:
                log.exception("cancelling a transfer, as the stream that it waited for has failed")
                self._tell(Call(cancel=tag))
            else:
                self._tell(Call(proceed=tag))
