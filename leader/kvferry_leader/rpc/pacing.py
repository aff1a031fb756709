"""Shares the leader's event loop among callers, so that a burst from one holds up nobody else."""

import asyncio
import time
from collections import deque

_SLICE_S = 0.02
# Passing one message on takes several iterations of the loop, so it needs more than a bare yield.
_PAUSE_S = 0.001


class Pacer:
    """Bounds the work that callers' requests get in one iteration of the event loop.

    A request runs at once while the time slice lasts. After that, requests queue, and their
    connections are served in turn. Each connection's requests keep their order. Heartbeats and
    workers' reports never queue here, so they get through between any two slices.
    """

    def __init__(self) -> None:
        self._slice_ends_at: float | None = None
        self._queues: dict[str, deque[asyncio.Future[None]]] = {}  # by connection
        self._serving: asyncio.Task[None] | None = None

    def has_time(self) -> bool:
        """Whether this iteration's slice has time left. The first call starts the slice."""
        now = time.monotonic()
        if self._slice_ends_at is None:
            self._slice_ends_at = now + _SLICE_S
            asyncio.get_running_loop().call_soon(self._end_slice)
        return now < self._slice_ends_at

    async def wait(self, grpc_peer: str) -> None:
        """Return when a request that came over the connection `grpc_peer` may run."""
        if not self._queues and self.has_time():
            return
        self._queues.setdefault(grpc_peer, deque()).append(may_run := asyncio.Future[None]())
        if self._serving is None:
            self._serving = asyncio.create_task(self._serve_queues())
        await may_run

    def _end_slice(self) -> None:
        self._slice_ends_at = None

    async def _serve_queues(self) -> None:
        while self._queues:
            await asyncio.sleep(_PAUSE_S)
            pause_at = time.monotonic() + _SLICE_S
            while self._queues and time.monotonic() < pause_at:
                self._wake_next()
                await asyncio.sleep(0)  # The request that was woken runs now.
        self._serving = None

    def _wake_next(self) -> None:
        grpc_peer = next(iter(self._queues))
        queue = self._queues.pop(grpc_peer)
        if not (may_run := queue.popleft()).cancelled():
            may_run.set_result(None)
        if queue:
            self._queues[grpc_peer] = queue
