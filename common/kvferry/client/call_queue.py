"""Keeps a session's calls in submission order, and tracks their deadlines.

Reads and writes travel on gRPC streams of their own, yet must take effect in order with the calls
on the session. Each of them therefore puts a *barrier* in the queue:

1. The barrier is sent as an empty call. The leader answers it once all earlier calls have been
   accepted or refused.
2. The read or write then opens its stream. Later calls are blocked in this queue meanwhile.
3. When the leader has accepted the read or write, the barrier is lifted and later calls are sent.
"""

import heapq
from collections import deque

from kvferry.client.pending_call import PendingCall

# The heap is rebuilt when its stale entries outnumber its live ones by more than this.
_STALE_DEADLINE_SLACK = 1024


class CallsByTag:
    """A set of calls that finds one by its tag, and the earliest deadline, without a scan."""

    def __init__(self) -> None:
        self._calls: dict[int, PendingCall] = {}
        # A heap of (deadline, tag). The entries of removed calls stay until they reach the top.
        self._deadlines: list[tuple[float, int]] = []

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, pending: PendingCall) -> None:
        if len(self._deadlines) > 2 * len(self._calls) + _STALE_DEADLINE_SLACK:
            self._deadlines = [(call.deadline, tag) for tag, call in self._calls.items()]
            heapq.heapify(self._deadlines)
        self._calls[pending.tag] = pending
        heapq.heappush(self._deadlines, (pending.deadline, pending.tag))

    def pop(self, tag: int) -> PendingCall | None:
        return self._calls.pop(tag, None)

    def all(self) -> list[PendingCall]:
        return list(self._calls.values())

    def earliest_deadline(self) -> float | None:
        while self._deadlines and self._deadlines[0][1] not in self._calls:
            heapq.heappop(self._deadlines)
        return self._deadlines[0][0] if self._deadlines else None

    def pop_due_before(self, cutoff: float) -> list[PendingCall]:
        """Remove and return the calls whose deadlines come before `cutoff`."""
        due = []
        while (deadline := self.earliest_deadline()) is not None and deadline < cutoff:
            _, tag = self._deadlines[0]
            due.append(self._calls.pop(tag))
        return due


class CallQueue:
    """Owns the unanswered calls of one session. The session's lock guards it.

    Calls reach `ready` in the order in which they were added, and none passes a barrier.
    """

    def __init__(self) -> None:
        # Every call that has no answer yet, whether it is blocked, ready or sent.
        self.unanswered = CallsByTag()
        # The calls that may be sent now. The sender removes them from the front.
        self.ready: deque[PendingCall] = deque()
        # The barrier that blocks later calls at present.
        self.barrier: PendingCall | None = None
        self._blocked: deque[PendingCall] = deque()
        self._blocked_by_tag = CallsByTag()

    def add(self, pending: PendingCall) -> None:
        """Append a call that has been given its tag."""
        self.unanswered.add(pending)
        if self.barrier is None:
            self._make_ready(pending)
        else:
            self._blocked.append(pending)
            self._blocked_by_tag.add(pending)

    def lift_barrier(self, barrier: PendingCall) -> None:
        """Stop `barrier` from blocking later calls, even if it is still blocked itself."""
        barrier.is_barrier = False
        if self.barrier is not barrier:
            return
        self.barrier = None
        while self._blocked and self.barrier is None:
            pending = self._blocked.popleft()
            self._blocked_by_tag.pop(pending.tag)
            if not pending.expired:
                self._make_ready(pending)

    def expire_blocked(self, cutoff: float) -> list[PendingCall]:
        """Remove and return the blocked calls whose deadlines come before `cutoff`."""
        expired = self._blocked_by_tag.pop_due_before(cutoff)
        for pending in expired:
            pending.expired = True  # It stays in `_blocked`, and is skipped at the front.
            self.unanswered.pop(pending.tag)
        return expired

    def remove_all(self) -> list[PendingCall]:
        """Empty the queue, and return every unanswered call."""
        removed = self.unanswered.all()
        self.unanswered = CallsByTag()
        self.ready.clear()
        self.barrier = None
        self._blocked.clear()
        self._blocked_by_tag = CallsByTag()
        return removed

    def _make_ready(self, pending: PendingCall) -> None:
        self.ready.append(pending)
        if pending.is_barrier:
            self.barrier = pending
