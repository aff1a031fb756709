"""A first-in, first-out queue of slots, from which any slot can be removed without a search."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from kvferry.validation.ids import Index


class SlotQueue:
    """A queue of slots with lazy deletion.

    The queue's owner keeps `sequence_numbers`, an array with a number for each slot. An *entry* of
    the queue is a slot, with the sequence number that it had when it was appended. The owner
    removes a slot, from every queue at once, by changing its number. The entry is then *stale*,
    and is discarded when it reaches the front or when the queue is compacted.

    `are_ready` says which of some slots `front` may return. The others keep their places.
    """

    def __init__(
        self, sequence_numbers: NDArray[np.int64], are_ready: Callable[[Index], NDArray[np.bool_]]
    ) -> None:
        self._current_numbers = sequence_numbers
        self._are_ready = are_ready
        # The entries are the elements of these two arrays from `_start` to just before `_end`.
        self._slots = np.zeros(0, np.int32)
        self._entry_numbers = np.zeros(0, np.int64)
        self._start = self._end = 0

    def __len__(self) -> int:
        """Return the number of entries, including stale ones that have not been discarded yet."""
        return self._end - self._start

    def extend(self, slots: Index) -> None:
        """Append these slots in order. Their sequence numbers must have been set already."""
        if self._end + len(slots) > len(self._slots):
            self._compact(len(slots))
        added = slice(self._end, self._end + len(slots))
        self._slots[added] = slots
        self._entry_numbers[added] = self._current_numbers[slots]
        self._end = added.stop

    def front(self, count: int) -> Index:
        """Return up to `count` of the first slots that are ready, and leave them in the queue."""
        # Some entries are stale or not ready, so scan more than `count`, and widen if necessary.
        scan_length = 2 * count + 64
        while True:
            scanned = slice(self._start, min(self._start + scan_length, self._end))
            slots: Index = self._slots[scanned].astype(np.intp)
            live = np.flatnonzero(self._current_numbers.take(slots) == self._entry_numbers[scanned])
            self._start += int(live[0]) if len(live) else len(slots)  # Skip leading stale entries.
            slots = slots.take(live)
            slots = slots.compress(self._are_ready(slots))
            if len(slots) >= count or scanned.stop == self._end:
                return slots[:count]
            scan_length *= 4

    def _compact(self, room: int) -> None:
        """Move the live entries to new arrays that have space for at least `room` more."""
        slots = self._slots[self._start : self._end]
        numbers = self._entry_numbers[self._start : self._end]
        is_live = self._current_numbers.take(slots) == numbers
        self._start, self._end = 0, int(np.count_nonzero(is_live))
        size = (self._end + room) * 3 // 2 + 256
        self._slots, self._entry_numbers = np.zeros(size, np.int32), np.zeros(size, np.int64)
        self._slots[: self._end] = slots[is_live]
        self._entry_numbers[: self._end] = numbers[is_live]
