"""What the long-lived streams have in common: batches, heartbeats and the measure of silence.

A sender puts whatever has queued into one message and never waits for more, so an idle stream
is quick and a busy one is cheap.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from kvferry.protocol.encoding import take_batch

HEARTBEATS_PER_TIMEOUT = 5


class Outbox:
    """The sending end of a stream on an event loop. Items come from `wire.encode_item`."""

    def __init__(self) -> None:
        self._queue: deque[bytes] = deque()
        self._due: asyncio.Future[None] | None = None
        self._taken = asyncio.Event()
        self._closed = False

    def put(self, item: bytes) -> None:
        self._queue.append(item)
        if self._due is not None and not self._due.done():
            self._due.set_result(None)

    def send_heartbeat(self) -> None:
        """Send a message even if there is nothing to put in it."""
        if not self._queue:
            self.put(b"")

    def close(self) -> None:
        """End `send_all` once all that is queued has gone."""
        self._closed = True
        self.send_heartbeat()

    async def wait_until_shorter_than(self, length: int) -> None:
        while len(self._queue) >= length:
            self._taken.clear()
            await self._taken.wait()

    async def send_all(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        loop = asyncio.get_running_loop()
        while self._queue or not self._closed:
            if not self._queue:
                self._due = loop.create_future()
                await self._due
            self._taken.set()
            await write(take_batch(self._queue, bytes))


class HeartbeatTimer:
    """How long a peer has said nothing while we were there to hear it.

    A long gap between two checks means that this process was paused, with the peer's messages
    unread. Such a gap counts for little, so that a slow listener does not blame a healthy peer.
    """

    def __init__(self, timeout_s: float, now: float) -> None:
        self.timeout_s = timeout_s
        self._checked_at = now
        self.silent_s = 0.0

    def reset(self, now: float) -> None:
        self._checked_at = now
        self.silent_s = 0.0

    def expired(self, now: float) -> bool:
        """Call it at least twice between heartbeats."""
        self.silent_s += min(now - self._checked_at, self.timeout_s / HEARTBEATS_PER_TIMEOUT)
        self._checked_at = now
        return self.silent_s >= self.timeout_s
