"""The blocks of all tiers: which are free, which are pinned, and which goes next.

Slots are numbered through the tiers, from 1. One that is in use stands in exactly one line, in the
order of last use. Using it again does not search the line: the old entry is left to go stale.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvferry.validation.ids import Index
from kvferry.validation.limits import DEFAULT_RETENTION
from kvferry_leader.core.cache.eviction.policy import Policy
from kvferry_leader.core.cache.index.key_table import FreeRows

_SLOTS_PER_SWEEP = 1 << 16
_SLOTS_PER_SHORTLISTED, _MAX_SHORTLISTED = 64, 4096


class Line:
    """Entries are a slot and the ticket that it held on joining. Only its latest counts."""

    def __init__(
        self, tickets: NDArray[np.int64], are_ready: Callable[[Index], NDArray[np.bool_]]
    ) -> None:
        self._latest, self._are_ready = tickets, are_ready
        self._slots, self._tickets = np.zeros(0, np.int32), np.zeros(0, np.int64)
        self._start = self._end = 0

    def __len__(self) -> int:
        return self._end - self._start

    def join(self, slots: Index) -> None:
        if self._end + len(slots) > len(self._slots):
            self._tidy(len(slots))
        at = slice(self._end, self._end + len(slots))
        self._slots[at], self._tickets[at], self._end = slots, self._latest[slots], at.stop

    def front(self, count: int) -> Index:
        """Return the first slots that are ready. The others keep their places."""
        reach = 2 * count + 64
        while True:
            part = slice(self._start, min(self._start + reach, self._end))
            slots: Index = self._slots[part].astype(np.intp)
            current = np.flatnonzero(self._latest.take(slots) == self._tickets[part])
            self._start += int(current[0]) if len(current) else len(slots)
            slots = slots.take(current)
            slots = slots.compress(self._are_ready(slots))
            if len(slots) >= count or part.stop == self._end:
                return slots[:count]
            reach *= 4

    def _tidy(self, room: int) -> None:
        slots, tickets = (a[self._start : self._end] for a in (self._slots, self._tickets))
        current = self._latest.take(slots) == tickets
        self._start, self._end = 0, int(np.count_nonzero(current))
        size = (self._end + room) * 3 // 2 + 256
        self._slots, self._tickets = np.zeros(size, np.int32), np.zeros(size, np.int64)
        self._slots[: self._end], self._tickets[: self._end] = slots[current], tickets[current]


class LineName(NamedTuple):
    tier: int
    retention: int
    level: int


class Slots:
    """All start out pinned once, and join the free ones when they are unpinned."""

    def __init__(self, capacities: list[int], policy: Policy) -> None:
        self._policy = policy
        self.on_freed: Callable[[Index], None] = lambda _: None  # but not by eviction
        self.evicted = [0] * len(capacities)
        self.starts = np.cumsum([1, *capacities])
        self.free = [FreeRows(capacity) for capacity in capacities]
        rows = int(self.starts[-1])
        self.pins = np.ones(rows, np.int32)
        self.level = np.zeros(rows, np.uint8)
        self.retention = np.zeros(rows, np.uint8)
        self.duration_s = np.zeros(rows, np.float32)  # zero for a retention that lasts
        self._used_at = np.zeros(rows)
        self._used_at_tick = np.zeros(rows, np.int64)
        self._tickets = np.zeros(rows, np.int64)  # zero for a slot in no line
        self._last_ticket = 0
        self._lines: dict[LineName, Line] = {}
        self._shortlists: dict[int, tuple[int, Line]] = {}  # by tier, with its retention
        self._sweep_from = 0

    @property
    def policy(self) -> Policy:
        return self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        policy.clock = self._policy.clock  # so that blocks keep their ages
        self._policy = policy

    def tier_of(self, slots: Index) -> Index:
        return self.starts.searchsorted(slots, "right") - 1

    def take(self, tier: int, count: int, evict: Callable[[Index], None]) -> Index:
        """Up to `count` slots, pinned: free ones, and then those least worth keeping."""
        slots = self.free[tier].take(min(count, len(self.free[tier])))
        if len(slots) < count:
            evict(victims := self._victims(tier, count - len(slots)))
            self._tickets[victims] = 0
            self.evicted[tier] += len(victims)
            slots = np.concatenate([slots, victims])
        self.pins[slots] = 1
        self.retention[slots], self.duration_s[slots] = DEFAULT_RETENTION, 0
        return slots

    def use(self, slots: Index, now: float) -> None:
        """Send them to the back of their lines; the first ends up last."""
        slots = slots[::-1]
        self._tickets[slots] = np.arange(1, len(slots) + 1) + self._last_ticket
        self._last_ticket += len(slots)
        self._used_at[slots], self._used_at_tick[slots] = now, self.policy.clock
        codes = self.tier_of(slots) << 16 | self.retention[slots].astype(np.intp) << 8
        codes |= self.level[slots]
        while len(slots):
            same = codes == (code := int(codes[0]))
            name = LineName(code >> 16, code >> 8 & 0xFF, code & 0xFF)
            if name not in self._lines:
                self._lines[name] = self._new_line()
            self._lines[name].join(slots[same])
            slots, codes = slots[~same], codes[~same]

    def retire(self, slots: Index) -> None:
        """They hold nothing any more, and are free once nothing pins them."""
        self._tickets[slots] = 0
        self._free(slots[self.pins[slots] == 0])

    def pin(self, slots: Index) -> None:
        self.pins[slots] += 1

    def unpin(self, slots: Index) -> None:
        self.pins[slots] -= 1
        self._free(slots[(self.pins[slots] == 0) & (self._tickets[slots] == 0)])

    def sweep(self, now: float) -> None:
        """Give the next part of the slots their default retention, where its time has run out."""
        first = self._sweep_from if self._sweep_from < len(self.pins) else 0
        self._sweep_from = first + _SLOTS_PER_SWEEP
        timed = first + np.flatnonzero(self.duration_s[first : self._sweep_from] != 0)
        over = timed[self._used_at[timed] + self.duration_s[timed] <= now]
        if len(over):
            self.retention[over], self.duration_s[over] = DEFAULT_RETENTION, 0
            over = over[self._tickets[over] != 0]
            self.use(over[self._tickets[over].argsort()[::-1]], now)

    def rank(self, slots: Index) -> Index:
        """Number these slots from zero, in the order in which they would be evicted."""
        worths, levels = np.zeros(len(slots)), self.level[slots]
        ages = self.policy.clock - self._used_at_tick[slots]
        for level in np.unique(levels).tolist():
            worths[levels == level] = self.policy.worth(level, ages[levels == level])
        ranks = np.zeros(len(slots), np.intp)
        order = np.lexsort((self._tickets[slots], worths, self.retention[slots]))
        ranks[order] = np.arange(len(slots))
        return ranks

    def _new_line(self) -> Line:
        pins = self.pins  # A line that referred to `self` would make a reference cycle.
        return Line(self._tickets, lambda slots: pins.take(slots) == 0)

    def _victims(self, tier: int, count: int) -> Index:
        levels: dict[int, list[LineName]] = {}
        for name in sorted(self._lines):
            if name.tier == tier:
                levels.setdefault(name.retention, []).append(name)
        chosen = np.zeros(0, np.intp)
        for names in levels.values():
            chosen = np.concatenate([chosen, self._least_worthy(names, count - len(chosen))])
            if len(chosen) == count:
                break
        return chosen

    def _least_worthy(self, names: list[LineName], count: int) -> Index:
        """Comparing lines is slow, so its outcome is kept for the next few calls."""
        if len(names) == 1:
            return self._front(names[0], count)
        tier, retention, _ = names[0]
        kept = self._shortlists.get(tier)
        if kept and kept[0] == retention and len(slots := kept[1].front(count)) == count:
            return slots
        reach = count + min(int(self.starts[-1]) // _SLOTS_PER_SHORTLISTED, _MAX_SHORTLISTED)
        fronts = [self._front(name, reach) for name in names]
        worths = [
            self.policy.worth(name.level, self.policy.clock - self._used_at_tick[slots])
            for name, slots in zip(names, fronts, strict=True)
        ]
        slots = np.concatenate(fronts)[np.concatenate(worths).argsort(kind="stable")[:reach]]
        self._shortlists[tier] = retention, self._new_line()
        self._shortlists[tier][1].join(slots)
        return slots[:count]

    def _front(self, name: LineName, count: int) -> Index:
        slots = self._lines[name].front(count)
        if not self._lines[name]:
            del self._lines[name]
        return slots

    def _free(self, slots: Index) -> None:
        if len(slots):
            self.on_freed(slots)
            tiers = self.tier_of(slots)
            for tier, free in enumerate(self.free):
                free.give(slots[tiers == tier])
