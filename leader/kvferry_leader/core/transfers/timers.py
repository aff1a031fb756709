"""The time at which each copy next times out."""

import heapq
from collections.abc import Iterator, Mapping

from kvferry_leader.core.transfers.copy import Copy


class Timers:
    """Owns a heap of timeouts. A copy has one timer at most, and setting another replaces it."""

    def __init__(self, copies: Mapping[int, Copy]) -> None:
        """`copies` is the scheduler's live table of copies, by stamp."""
        self.overdue = False  # Whether `pop_expired` has had to leave some for its next call.
        self._copies = copies
        self._heap: list[tuple[float, int]] = []  # Each entry is a time and a stamp.

    def set(self, copy: Copy, at: float) -> None:
        copy.timer_at = at
        # Most timers never fire. Dropping them in bulk is cheaper than finding each in the heap.
        if len(self._heap) > 2 * len(self._copies) + 1024:
            self._heap = [entry for entry in self._heap if entry[1] in self._copies]
            heapq.heapify(self._heap)
        heapq.heappush(self._heap, (at, copy.stamp))

    def pop_expired(self, now: float, max_entries: int) -> Iterator[Copy]:
        """Yield the copies whose timers have fired, looking at no more than `max_entries`."""
        for _ in range(max_entries):
            self.overdue = bool(self._heap) and self._heap[0][0] <= now
            if not self.overdue:
                return
            at, stamp = heapq.heappop(self._heap)
            copy = self._copies.get(stamp)
            if copy is not None and copy.timer_at == at:
                yield copy
