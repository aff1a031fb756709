"""Batching and heartbeats for the long-lived gRPC streams from clients and workers to the leader.

A sender puts whatever has queued into one message and never waits for more. An idle stream
therefore has low latency, and a busy one has a low cost for each item. Any message counts as a
heartbeat, and an empty one is sent when there is nothing else.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from kvferry.protocol.encoding import take_batch

HEARTBEATS_PER_TIMEOUT = 5
_MAX_IDLE_TICK_S = 0.25


def idle_tick_s(heartbeat_timeout_s: float) -> float:
    """Return how long a daemon may sleep if it has only heartbeats to send and to check.

    Each wake-up takes a core from an engine on the same machine, so they are kept rare.
    """
    return min(heartbeat_timeout_s / (4 * HEARTBEATS_PER_TIMEOUT), _MAX_IDLE_TICK_S)


class Outbox:
    """The queue of items that wait to be sent on one stream.

    It belongs to one event loop, where a task runs `send_all`. Items are sent in order.
    """

    def __init__(self) -> None:
        self._queue: deque[bytes] = deque()
        self._item_queued: asyncio.Future[None] | None = None
        self._batch_taken = asyncio.Event()
        self._closed = False

    def put(self, item: bytes) -> None:
        """Queue an item that `encoding.encode_item` has encoded."""
        self._queue.append(item)
        if self._item_queued is not None and not self._item_queued.done():
            self._item_queued.set_result(None)

    def send_heartbeat(self) -> None:
        """Queue an empty message, unless another message is about to be sent anyway."""
        if not self._queue:
            self.put(b"")

    def close(self) -> None:
        """Make `send_all` return once everything that is queued has been sent."""
        self._closed = True
        self.send_heartbeat()

    async def wait_until_shorter_than(self, length: int) -> None:
        """Wait until fewer than `length` items are queued. Producers use it for backpressure."""
        while len(self._queue) >= length:
            self._batch_taken.clear()
            await self._batch_taken.wait()

    async def send_all(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Pass batches of queued items to `write`, until the outbox is closed and empty."""
        loop = asyncio.get_running_loop()
        while self._queue or not self._closed:
            if not self._queue:
                self._item_queued = loop.create_future()
                await self._item_queued
            self._batch_taken.set()
            await write(take_batch(self._queue, bytes))


class HeartbeatTimer:
    """Detects a heartbeat timeout, counting only the time during which this process was running.

    A long gap between two checks means that this process was paused, with the other side's messages
    unread. Such a gap counts as one heartbeat interval at most, so that a paused process does not
    declare a healthy one lost. `silent_s` is the time counted since the last message.
    """

    def __init__(self, timeout_s: float, now: float) -> None:
        self.timeout_s = timeout_s
        self._checked_at = now
        self.silent_s = 0.0

    def reset(self, now: float) -> None:
        """Record that a message has arrived."""
        self._checked_at = now
        self.silent_s = 0.0

    def expired(self, now: float) -> bool:
        """Count the time since the last call, and return whether the timeout has been reached.

        Call it at least twice in each heartbeat interval, or it will count too little.
        """
        self.silent_s += min(now - self._checked_at, self.timeout_s / HEARTBEATS_PER_TIMEOUT)
        self._checked_at = now
        return self.silent_s >= self.timeout_s
