"""The cache's slots: which are free, which are pinned, and which is evicted next.

A *slot* is room for one block in one tier. Slots are numbered from 1 through all the tiers, so with
capacities [3, 2], slots 1 to 3 are in host memory and slots 4 and 5 are on disk. 0 means "no slot".
A *pinned* slot is neither evicted nor reused, because a lease or a copy depends on it.

Every slot that has a block is in exactly one *eviction queue*, least recently used first. There is
one queue for each combination of tier, retention priority and policy level. A tier evicts from its
lowest retention priority first. If that priority has several levels, the policy's scores decide
between the fronts of their queues.

Using a slot again does not search its queue. The slot gets a new *sequence number* and a new entry
at the back, and its old entry is ignored because its number is out of date. For example, with
entries written as slot:number, and stale entries in brackets:

    touch slots 1, 2, 3      3:1   2:2    1:3           a prompt's last block is evicted first
    touch slot 2             3:1  (2:2)   1:3   2:4
    pin slot 3               3:1  (2:2)   1:3   2:4     a pinned slot keeps its place

The next victim is slot 1, since slot 3 is pinned and the first entry of slot 2 is stale.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kvferry.validation.ids import Index
from kvferry.validation.limits import DEFAULT_RETENTION
from kvferry_leader.core.cache.eviction.policy import Policy
from kvferry_leader.core.cache.eviction.slot_queue import SlotQueue
from kvferry_leader.core.free_list import FreeList

# One call of `expire_retention` checks this many slots, so that it never pauses the leader.
_SLOTS_PER_EXPIRY_SCAN = 1 << 16
# A shortlist has one spare victim for every 64 of the cache's slots, up to a maximum.
_SLOTS_PER_SPARE_VICTIM = 64
_MAX_SPARE_VICTIMS = 4096


class _QueueId(NamedTuple):
    """What the slots of one eviction queue have in common."""

    tier: int
    retention: int
    level: int


class _Shortlist(NamedTuple):
    """A tier's next victims of one retention priority, merged from the queues of its levels."""

    retention: int
    victims: SlotQueue


class Slots:
    """Owns the free lists, pin counts and eviction queues of all the tiers of one cache.

    A slot is always in one of three states: free; in an eviction queue, because it has a block; or
    empty but still pinned. Every slot starts in the third state with one pin, so that none is
    reused before the cache has found out what it held before a restart.

    This class does not know which block a slot has. `Tree` keeps that.
    """

    def __init__(self, capacities: list[int], policy: Policy) -> None:
        self._policy = policy
        # This is called with slots that return to a free list. Evicted slots never do, because
        # they are reused at once.
        self.on_freed: Callable[[Index], None] = lambda _: None

        # These are indexed by tier. `tier_starts` has each tier's first slot, and then the end.
        self.tier_starts = np.cumsum([1, *capacities])
        self.free = [FreeList(capacity) for capacity in capacities]
        self.evicted = [0] * len(capacities)  # The number of blocks evicted so far.
        self._shortlists: dict[int, _Shortlist] = {}

        # These are indexed by slot. After changing a slot's level or retention, call `touch`,
        # which moves the slot to the right queue.
        slot_count = int(self.tier_starts[-1])
        self.pins = np.ones(slot_count, np.int32)
        self.level = np.zeros(slot_count, np.uint8)
        self.retention = np.zeros(slot_count, np.uint8)
        # The retention priority expires this long after the last use. 0 means that it never does.
        self.duration_s = np.zeros(slot_count, np.float32)
        self._last_used_s = np.zeros(slot_count)
        self._last_used_clock = np.zeros(slot_count, np.int64)
        self._sequence_numbers = np.zeros(slot_count, np.int64)  # A slot in no queue has 0.

        self._last_sequence_number = 0
        self._queues: dict[_QueueId, SlotQueue] = {}
        self._retention_can_expire = False  # Most caches never get a retention with a duration.
        self._next_expiry_scan = 0  # The slot at which `expire_retention` continues.

    @property
    def policy(self) -> Policy:
        """The eviction policy. It may be replaced while the cache has blocks."""
        return self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        policy.clock = self._policy.clock  # Ages are measured on this clock, so it must carry on.
        self._policy = policy

    def tier_of(self, slots: Index) -> Index:
        """Return the index of each slot's tier."""
        return self.tier_starts.searchsorted(slots, "right") - 1

    def can_acquire(self, tier: int, count: int) -> bool:
        """Whether a tier has this many slots that are free or could be evicted."""
        lacking = count - len(self.free[tier])
        return lacking <= 0 or len(self._choose_victims(tier, lacking)) == lacking

    def acquire(self, tier: int, count: int, on_evict: Callable[[Index], None]) -> Index:
        """Return up to `count` empty slots of a tier, each pinned once and with default retention.

        Free slots are used first. For the rest, blocks are evicted, and `on_evict` is called with
        their slots. The result is short only if all the tier's other slots are pinned.
        """
        slots = self.free[tier].pop(min(count, len(self.free[tier])))
        if len(slots) < count:
            victims = self._choose_victims(tier, count - len(slots))
            on_evict(victims)
            self._sequence_numbers[victims] = 0
            self.evicted[tier] += len(victims)
            slots = np.concatenate([slots, victims])
        self.pins[slots] = 1
        self.retention[slots], self.duration_s[slots] = DEFAULT_RETENTION, 0
        return slots

    def touch(self, slots: Index, now: float) -> None:
        """Mark slots as just used, by moving each to the back of its eviction queue.

        The first slot ends up furthest back, so a prompt's first block is the last to be evicted.
        """
        slots = slots[::-1]
        self._sequence_numbers[slots] = np.arange(1, len(slots) + 1) + self._last_sequence_number
        self._last_sequence_number += len(slots)
        self._last_used_s[slots], self._last_used_clock[slots] = now, self.policy.clock
        # Each slot's queue id is packed into one integer, so that one comparison finds all the
        # slots of a queue. The loop runs once for each queue.
        packed_ids = self.tier_of(slots) << 16 | self.retention[slots].astype(np.intp) << 8
        packed_ids |= self.level[slots]
        while len(slots):
            packed = int(packed_ids[0])
            in_this_queue = packed_ids == packed
            queue_id = _QueueId(packed >> 16, packed >> 8 & 0xFF, packed & 0xFF)
            if queue_id not in self._queues:
                self._queues[queue_id] = self._new_queue()
            self._queues[queue_id].extend(slots[in_this_queue])
            slots, packed_ids = slots[~in_this_queue], packed_ids[~in_this_queue]

    def set_retention(self, slots: Index, priority: ArrayLike, duration_s: ArrayLike) -> None:
        """Set these slots' retention. Call `touch` afterwards."""
        self.retention[slots], self.duration_s[slots] = priority, duration_s
        self._retention_can_expire |= bool(np.any(duration_s))

    def mark_empty(self, slots: Index) -> None:
        """Record that these slots have lost their blocks. Each is freed once it has no pins."""
        self._sequence_numbers[slots] = 0
        self._free(slots[self.pins[slots] == 0])

    def pin(self, slots: Index) -> None:
        """Add one pin to each slot. A slot that is named twice still gets only one."""
        self.pins[slots] += 1

    def unpin(self, slots: Index) -> None:
        """Remove one pin from each slot, and free the empty slots that have no pin left."""
        self.pins[slots] -= 1
        self._free(slots[(self.pins[slots] == 0) & (self._sequence_numbers[slots] == 0)])

    def expire_retention(self, now: float) -> None:
        """Give the default retention back to slots that have been unused for their `duration_s`.

        Those slots then count as just used. Each call checks only the next range of slots, and
        starts over after the last, so call it regularly.
        """
        if not self._retention_can_expire:
            return
        start = self._next_expiry_scan if self._next_expiry_scan < len(self.pins) else 0
        end = self._next_expiry_scan = start + _SLOTS_PER_EXPIRY_SCAN
        timed = start + np.flatnonzero(self.duration_s[start:end] != 0)
        expired = timed[self._last_used_s[timed] + self.duration_s[timed] <= now]
        if len(expired):
            self.retention[expired], self.duration_s[expired] = DEFAULT_RETENTION, 0
            queued = expired[self._sequence_numbers[expired] != 0]
            # Passing the most recently used slot first keeps their order among themselves.
            self.touch(queued[self._sequence_numbers[queued].argsort()[::-1]], now)

    def eviction_positions(self, slots: Index) -> Index:
        """Return each slot's position in the order in which these slots would be evicted.

        The first victim has position 0. Pins are ignored.
        """
        scores, levels = np.zeros(len(slots)), self.level[slots]
        ages = self.policy.clock - self._last_used_clock[slots]
        for level in np.unique(levels).tolist():
            scores[levels == level] = self.policy.score(level, ages[levels == level])
        # `lexsort` sorts by its last key first.
        order = np.lexsort((self._sequence_numbers[slots], scores, self.retention[slots]))
        positions = np.zeros(len(slots), np.intp)
        positions[order] = np.arange(len(slots))
        return positions

    def _new_queue(self) -> SlotQueue:
        pins = self.pins  # A queue that referred to `self` would make a reference cycle.
        return SlotQueue(self._sequence_numbers, lambda slots: pins.take(slots) == 0)

    def _choose_victims(self, tier: int, count: int) -> Index:
        """Return up to `count` unpinned slots of a tier to evict, lowest retention first."""
        queues_by_retention: dict[int, list[_QueueId]] = {}
        for queue_id in sorted(self._queues):
            if queue_id.tier == tier:
                queues_by_retention.setdefault(queue_id.retention, []).append(queue_id)
        victims = np.zeros(0, np.intp)
        for queue_ids in queues_by_retention.values():
            more = self._lowest_scoring(queue_ids, count - len(victims))
            victims = np.concatenate([victims, more])
            if len(victims) == count:
                break
        return victims

    def _lowest_scoring(self, queue_ids: list[_QueueId], count: int) -> Index:
        """Return up to `count` victims from queues that differ only in their level.

        Scoring and merging the queues is slow, so this picks spare victims too, and keeps them as a
        shortlist for the next calls. A slot that is used meanwhile drops off the shortlist.
        """
        if len(queue_ids) == 1:
            return self._front(queue_ids[0], count)
        tier, retention, _ = queue_ids[0]
        shortlist = self._shortlists.get(tier)
        if shortlist and shortlist.retention == retention:
            slots = shortlist.victims.front(count)
            if len(slots) == count:
                return slots

        spare = min(int(self.tier_starts[-1]) // _SLOTS_PER_SPARE_VICTIM, _MAX_SPARE_VICTIMS)
        fronts = [self._front(queue_id, count + spare) for queue_id in queue_ids]
        scores = [
            self.policy.score(queue_id.level, self.policy.clock - self._last_used_clock[front])
            for queue_id, front in zip(queue_ids, fronts, strict=True)
        ]
        lowest = np.concatenate(scores).argsort(kind="stable")[: count + spare]
        slots = np.concatenate(fronts)[lowest]
        shortlist = self._shortlists[tier] = _Shortlist(retention, self._new_queue())
        shortlist.victims.extend(slots)
        return slots[:count]

    def _front(self, queue_id: _QueueId, count: int) -> Index:
        """Return a queue's first unpinned slots, and delete the queue if it has no entries left."""
        slots = self._queues[queue_id].front(count)
        if not self._queues[queue_id]:
            del self._queues[queue_id]
        return slots

    def _free(self, slots: Index) -> None:
        """Put empty, unpinned slots on their tiers' free lists."""
        if len(slots):
            self.on_freed(slots)
            tiers = self.tier_of(slots)
            for tier, free_list in enumerate(self.free):
                free_list.push(slots[tiers == tier])
