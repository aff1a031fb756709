"""A cache's counters, and the reasons for which it counts misses, removals and declined stores."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from kvferry.v1.cache_pb2 import CacheState
from kvferry.validation.ids import Index
from kvferry_leader.core.cache.index.history import Fate, History
from kvferry_leader.core.cache.index.key_table import Keys, KeyTable
from kvferry_leader.core.cache.index.tree import Tree, in_any_tier
from kvferry_leader.core.cache.sources import source_names

# docs/operating.md explains each reason. A fate is the index of its own name in this list.
MISS_REASONS = ["not_stored", *(fate.name.lower() for fate in Fate)]
MISS_REASONS += ["restoring", "incomplete", "disk_stalled", "being_stored", "after_gap"]
_RESTORING, _INCOMPLETE, _DISK_STALLED, _BEING_STORED, AFTER_GAP = range(len(MISS_REASONS))[-5:]

_REMOVALS = Fate.EVICTED, Fate.DAMAGED, Fate.RESET, Fate.WORKER_LOST, Fate.REPLACED
_DECLINE_REASONS = "all_pinned", "disk_stalled", "restoring"


class Totals:
    """Owns one group's counters and its history of keys, which outlast resets and restarts."""

    def __init__(self, slot_count: int) -> None:
        self.blocks: Counter[str] = Counter()  # by the field of `CacheState`
        self.evicted_blocks: Counter[str] = Counter()  # by pool
        self.hit_blocks: Counter[str] = Counter()  # by source
        self.loaded_bytes: Counter[str] = Counter()  # by source
        self._history = History(slot_count)
        self.arrays_to_prefault = self._history.arrays_to_prefault
        self._missed = np.zeros(len(MISS_REASONS), np.int64)
        self._removed: Counter[Fate] = Counter()
        self._declined: Counter[str] = Counter()

    def tick(self) -> None:
        self._history.record_backlog()

    def on_removed(self, tree: Tree, slots: Index, fate: Fate) -> None:
        """Count slots that are about to lose their blocks, and remember their keys."""
        self._removed[fate] += len(slots)
        self._history.record(tree.key_table.keys_of(tree.nodes_of(slots)), fate)

    def on_discarded(self, key_table: KeyTable, nodes: NDArray[np.int32], fate: Fate) -> None:
        """Count blocks that are lost together with their whole cache, given the node of each.

        The old cache's key table gets no new keys, so it can be read later, in short steps.
        """
        self._removed[fate] += len(nodes)
        self._history.record_lazily(
            len(nodes), lambda page: key_table.keys_of(nodes[page].astype(np.intp)), fate
        )

    def on_declined(self, tree: Tree, keys: Keys, count: int, is_restoring: bool) -> None:
        """Count blocks for which a store found no room. `keys` are theirs."""
        without_stall = "restoring" if is_restoring else "all_pinned"
        self._declined["disk_stalled" if 0 in tree.stalled_tiers else without_stall] += count
        self._history.record(keys, Fate.DECLINED)

    def on_missed(self, tree: Tree, keys: Keys, is_restoring: bool) -> None:
        """Count the keys that follow a lookup's hit."""
        reasons = self.miss_reasons(tree, keys, is_restoring)
        self._missed += np.bincount(reasons, minlength=len(MISS_REASONS))

    def miss_reasons(self, tree: Tree, keys: Keys, is_restoring: bool) -> Index:
        """Return, for each key after a hit, the index in `MISS_REASONS` of why it is no hit."""
        reasons = self._history.find(keys).astype(np.intp)
        if is_restoring:
            reasons[reasons == 0] = _RESTORING
        nodes = tree.find_nodes(keys)
        if np.count_nonzero(nodes):
            # Each assignment overrules those before it.
            anywhere = in_any_tier(tree.all_slots_of(nodes))
            reasons[anywhere.any(axis=1) & (reasons == 0)] = _INCOMPLETE
            reasons[anywhere.all(axis=1)] = _DISK_STALLED
            reasons[in_any_tier(tree.slots_of(nodes)).all(axis=1)] = _BEING_STORED
            reasons[in_any_tier(tree.filled_full_blocks(nodes)).all(axis=1)] = AFTER_GAP
        return reasons

    def describe(self, state: CacheState) -> None:
        for name, count in self.blocks.items():
            setattr(state, name, count)
        for name in source_names():
            hit_blocks, loaded_bytes = self.hit_blocks[name], self.loaded_bytes[name]
            state.sources.add(name=name, hit_blocks=hit_blocks, loaded_bytes=loaded_bytes)
        # A lookup never asks for a partial block that was replaced, so that reason is left out.
        missed = dict(zip(MISS_REASONS, self._missed.tolist(), strict=True))
        state.missed_blocks.update({name: n for name, n in missed.items() if name != "replaced"})
        state.removed_blocks.update({fate.name.lower(): self._removed[fate] for fate in _REMOVALS})
        state.declined_blocks_by_reason.update(
            {reason: self._declined[reason] for reason in _DECLINE_REASONS}
        )
