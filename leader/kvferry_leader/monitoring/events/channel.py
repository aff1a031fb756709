"""One group's stream of KV events: its two sockets, and the numbering of its batches.

A subscriber applies a batch only if its number is above the last one that it has applied, and asks
for a replay when it sees a gap. Numbers start from the clock's nanoseconds, so that a restarted
leader's are higher than its predecessor's. That jump is a gap too, and so is a subscriber's first
batch, since it expects 0.

A gap that the recent batches cannot fill is answered with a *snapshot*. That clears what the
subscriber knows, repeats every block, and ends with the number of the last live batch before it
began. The subscriber then goes on with the live batches after that one.
"""

import itertools
import time
from collections import deque
from contextlib import ExitStack

import zmq

from kvferry.types.addresses import HostPort
from kvferry.validation import limits
from kvferry_leader.core.cache.events.feed import EventFeed, Scan
from kvferry_leader.core.cache.events.values import AllBlocksCleared, Event
from kvferry_leader.monitoring.events.ports import PortPair
from kvferry_leader.monitoring.events.replay import Batches, Replays
from kvferry_leader.monitoring.events.wire import Batch, encode_batch
from kvferry_leader.monitoring.metrics import EventCounts

# An idle stream has an empty batch this often, so that a subscriber notices what it has missed.
_HEARTBEAT_S = 0.5
_MAX_REQUEST_BYTES = 1024  # A subscriber sends only topics and sequence numbers.
_REQUESTS_QUEUED_PER_SUBSCRIBER = 16
_BATCHES_QUEUED_PER_REPLAY = 16


class Channel:
    """Owns one group's sockets and recent batches. No method waits for a subscriber."""

    def __init__(
        self, context: "zmq.Context[zmq.Socket[bytes]]", ip: str, ports: PortPair, group: str
    ) -> None:
        """Bind the sockets, or raise ZMQError. A port of 0 means any that is free."""
        # Subscribers filter by prefix, so the name needs an end that no name can contain.
        self.topic = f"kv@{group}@"
        self.counts = EventCounts()
        self.feed: EventFeed | None = None
        with ExitStack() as sockets:
            self._live = sockets.enter_context(context.socket(zmq.PUB))
            router = sockets.enter_context(context.socket(zmq.ROUTER))
            router.router_mandatory = True  # A full queue is then an error, and not a silent loss.
            self.ports = PortPair(
                _bind(self._live, ip, ports.events, limits.BATCHES_QUEUED_PER_SUBSCRIBER),
                _bind(router, ip, ports.replay, _BATCHES_QUEUED_PER_REPLAY),
            )
            self._sockets = sockets.pop_all()
        self._replays = Replays(router, self.topic.encode(), self.counts)
        self._recent: deque[Batch] = deque()
        self._recent_bytes = 0
        self._last_number = time.time_ns()
        self._last_forgotten = self._last_number  # Every batch after this one is in `_recent`.
        self._publish([AllBlocksCleared()])

    def close(self) -> None:
        self._sockets.close()

    def follow(self, feed: EventFeed | None) -> None:
        """Publish this feed's events from now on. None means that the group has no cache."""
        if self.feed and not feed:
            self._publish([AllBlocksCleared()])
        self.feed = feed

    def step(self) -> bool:
        """Publish at most one batch and replay at most one. Return whether more may be due."""
        if self.feed and self.feed.has_events and (events := self.feed.take_events()):
            self._publish(events)
        elif time.monotonic() >= self._heartbeat_at:
            self._publish([])
        is_replaying = self._replays.step(self._batches_from)
        return is_replaying or bool(self.feed and self.feed.has_events)

    def _publish(self, events: list[Event]) -> None:
        self._last_number += 1
        batch = encode_batch(self._last_number, events)
        # A PUB socket never blocks. It drops the batch for each subscriber whose queue is full.
        self._live.send_multipart(batch.frames(self.topic.encode()))
        self._heartbeat_at = time.monotonic() + _HEARTBEAT_S
        self.counts.batches += 1
        self._recent.append(batch)
        self._recent_bytes += len(batch.payload)
        while (
            len(self._recent) > limits.REPLAY_BUFFER_BATCHES
            or self._recent_bytes > limits.REPLAY_BUFFER_BYTES
        ):
            self._last_forgotten, payload = self._recent.popleft()
            self._recent_bytes -= len(payload)

    def _batches_from(self, first_number: int) -> Batches:
        """Return the answer to a subscriber that lacks the batches from this number on."""
        if first_number > self._last_forgotten:
            missed = [batch for batch in self._recent if batch.number >= first_number]
            self.counts.missed_batches += len(missed)
            return iter(missed)
        self.counts.snapshots += 1
        scan = self.feed.start_scan() if self.feed else None
        # The snapshot's own batches need rising numbers between `first_number` and its last.
        room_until = first_number + (scan.walk.max_pages if scan else 0)
        if self._last_number <= room_until:
            self._last_number = room_until
            self._publish([])
        return _snapshot(self.feed, scan, first_number, self._last_number)


def _snapshot(
    feed: EventFeed | None, scan: Scan | None, first_number: int, last_number: int
) -> Batches:
    """Yield batches that clear what a subscriber knows, and then repeat every announced block."""
    numbers = itertools.count(first_number)
    yield encode_batch(next(numbers), [AllBlocksCleared()])
    while feed and scan and (events := feed.next_announced(scan)) is not None:
        yield encode_batch(next(numbers), events) if events else None
    yield encode_batch(last_number, [])


def _bind(socket: "zmq.Socket[bytes]", ip: str, port: int, queued_batches: int) -> int:
    """Bound what a subscriber can make the socket hold, bind it, and return its port."""
    socket.sndhwm, socket.rcvhwm = queued_batches, _REQUESTS_QUEUED_PER_SUBSCRIBER
    socket.maxmsgsize = _MAX_REQUEST_BYTES
    socket.tcp_keepalive = 1  # This frees the queue of a subscriber whose machine has vanished.
    socket.linger = 0
    socket.ipv6 = ":" in ip
    socket.bind(f"tcp://{HostPort(ip, port)}")
    return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
