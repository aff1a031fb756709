"""Answers the subscribers of one group that have missed batches, without ever waiting for one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import zmq

from kvferry.validation import limits
from kvferry_leader.monitoring.events.wire import END_OF_REPLAY, NUMBER_BYTES, Batch
from kvferry_leader.monitoring.metrics import EventCounts

# The batches of one replay. None means that work was done, and that no batch is ready yet.
Batches = Iterator[Batch | None]
_REQUESTS_PER_STEP = 4


@dataclass(slots=True)
class _Replay:
    batches: Batches
    unsent: list[bytes] | None = None  # These frames wait for room in the subscriber's queue.


class Replays:
    """Owns the replays that are under way on one ROUTER socket.

    A replay's next batch is made only when the one before it has been queued, so a subscriber that
    does not read costs no work and a fixed amount of memory.
    """

    def __init__(self, socket: "zmq.Socket[bytes]", topic: bytes, counts: EventCounts) -> None:
        self._socket, self._topic, self._counts = socket, topic, counts
        # These are by subscriber. The one that has gone longest without progress comes first.
        self._replays: dict[bytes, _Replay] = {}

    def step(self, batches_from: Callable[[int], Batches]) -> bool:
        """Accept new requests, and advance one replay by a batch. Return whether any advanced."""
        for _ in range(_REQUESTS_PER_STEP):
            if not self._socket.poll(0):
                break
            self._accept(self._socket.recv_multipart(), batches_from)
        return any(map(self._advance, list(self._replays)))

    def _accept(self, request: list[bytes], batches_from: Callable[[int], Batches]) -> None:
        if len(request) != 3 or len(request[2]) != NUMBER_BYTES:
            return
        subscriber, _, first_number = request
        if subscriber in self._replays:
            self._drop(subscriber)
        elif len(self._replays) >= limits.REPLAYS_PER_GROUP:
            self._drop(next(iter(self._replays)))
        self._replays[subscriber] = _Replay(batches_from(int.from_bytes(first_number, "big")))

    def _advance(self, subscriber: bytes) -> bool:
        """Make or send one replay's next batch. Return False if its subscriber has no room."""
        replay = self._replays[subscriber]
        if replay.unsent is None:
            try:
                batch = next(replay.batches)
                replay.unsent = batch.frames(self._topic) if batch else None
            except StopIteration:
                replay.unsent = END_OF_REPLAY
        if replay.unsent is not None:
            try:
                self._socket.send_multipart([subscriber, b"", *replay.unsent], zmq.NOBLOCK)
            except zmq.Again:
                return False
            except zmq.ZMQError as error:
                if error.errno != zmq.EHOSTUNREACH:
                    raise
                self._drop(subscriber)
                return True
        del self._replays[subscriber]
        if replay.unsent is not END_OF_REPLAY:
            self._replays[subscriber] = _Replay(replay.batches)
        return True

    def _drop(self, subscriber: bytes) -> None:
        del self._replays[subscriber]
        self._counts.dropped_replays += 1
