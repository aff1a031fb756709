"""Drains a group: copies its most valuable blocks to where they outlast it.

A drain ranks the cache's blocks once, with those first that would be evicted last. It skips the
blocks that the object store or a group that stays has already. The rest go to the object store if
that works, and otherwise to the slowest tier of other groups' caches. It removes nothing, and the
group goes on serving.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from kvferry.v1.cache_pb2 import DrainState
from kvferry.validation import limits
from kvferry.validation.ids import Index, first_indices
from kvferry_leader.core.cache.block_metadata import Metadata
from kvferry_leader.core.cache.block_queue import BlockQueue
from kvferry_leader.core.cache.cache import Cache
from kvferry_leader.core.cache.remote import SharedCaches
from kvferry_leader.core.cache.sources import CacheSource
from kvferry_leader.core.cache.tiers import blocks_per_batch

# A larger cache is ranked in parts, beginning with host memory, so as not to block the leader.
_MAX_BLOCKS_RANKED = 1 << 20
_STEPS_PER_CALL = 8
_MAX_BATCH_BYTES = 64 << 20
_MAX_BATCHES_PER_RECEIVER = 2
# A group whose cache is full gives up this share of it at most.
_MAX_SHARE_EVICTED = 0.25


class Drain:
    """Owns one drain's queue of blocks, and its progress. It reads the cache and pins nothing.

    Each block is in one of the queues, being copied, or finished with: moved, skipped, or
    refused by a receiver that has been reset.
    """

    def __init__(
        self, cache: Cache, shared: SharedCaches, all_caches: Callable[[], Iterable[Cache]]
    ) -> None:
        self.state = DrainState(running=True)
        self.deadline = 0.0
        self.waits_for_receiver = False  # Having nowhere to copy to does not end the drain.
        self._cache, self._shared, self._all_caches = cache, shared, all_caches
        self._unranked: Index | None = None  # These slots are listed once the cache is restored.
        self._ranked = BlockQueue()
        self._wanted = BlockQueue()  # These come from the front of `_ranked`, and are nowhere else.
        self._blocks_in_flight = 0
        self._budgets: dict[Cache, int] = {}  # Each receiver takes this many more blocks.
        self._failed_receivers: set[str] = set()
        # These are the peers' slots that hold the drained blocks, roughly with the best first.
        self._slots_in_peers: list[tuple[CacheSource, Index]] = []

    def advance(self, now: float) -> None:
        """Start the next copies, or end the drain."""
        cache = self._cache
        if not self.state.running:
            return
        if cache.source.closed or not cache.source.group.ready:
            self.end("the group lost a worker, or its cache was reset", now)
        elif now >= self.deadline:
            uploader = cache.object_tier.uploader
            waited = " while waiting for the object store" if uploader and uploader.backlog else ""
            if self.waits_for_receiver and not (uploader or self._budgets):
                waited = f", and {self._why_no_receiver()}"
            self.end(f"the time ran out{waited}", now)
        elif cache.restorer.done and not cache.tree.stalled_tiers:
            if uploader := cache.object_tier.uploader:
                uploader.yields_to_drain = True
            for _ in range(_STEPS_PER_CALL):
                if not self._step(now):
                    return

    def end(self, why_blocks_are_left: str, now: float) -> None:
        """Start no more copies. The reason is reported only if blocks are left."""
        state, object_tier = self.state, self._cache.object_tier
        state.running = False
        if self._unranked is None or state.moved_blocks + state.skipped_blocks < state.total_blocks:
            state.problem = why_blocks_are_left
            if object_tier.problem:
                state.problem += f". The object store is out of use: {object_tier.problem}"
        if object_tier.uploader:
            object_tier.uploader.yields_to_drain = False
        # The best blocks arrived first, so the peers would otherwise evict them first.
        while self._slots_in_peers:
            peer, slots = self._slots_in_peers.pop()
            peer.tree.slots.touch(slots[peer.tree.nodes_of(slots) != 0], now)

    def _step(self, now: float) -> bool:
        """Do the next piece of work, and return whether there may be more to do right away."""
        if self._unranked is None:
            # When several groups leave at once, another may have begun to drain into this one.
            if self._cache.importer.blocks_in_flight:
                return False
            self._unranked = self._list_slots()
            self.state.total_blocks = len(self._unranked)
        elif self._ranked and len(self._wanted) < limits.BLOCKS_PER_BATCH:
            self._skip_blocks_kept_elsewhere(self._ranked.take(limits.BLOCKS_PER_BATCH), now)
        elif self._wanted:
            return self._copy_next_batch(now)
        elif len(self._unranked):
            self._rank(self._unranked[:_MAX_BLOCKS_RANKED])
            self._unranked = self._unranked[_MAX_BLOCKS_RANKED:]
        else:
            if not self._blocks_in_flight:
                # Every queue is empty, so a block can be left only if a receiver has refused it.
                self.end("a group that had been reset refused blocks from before then", now)
            return False
        return True

    def _list_slots(self) -> Index:
        """Return the fastest slot of each block."""
        tree, by_tier = self._cache.tree, []
        for tier in self._cache.tiers:
            slots = tree.occupied(tier.number)
            slots = slots[tree.filled[slots]]
            for faster in range(tier.number):
                slots = slots[~tree.filled[tree.slots_in_tier(slots, faster)]]
            by_tier.append(slots)
        return np.concatenate(by_tier)

    def _rank(self, slots: Index) -> None:
        """Queue the full blocks in these slots, beginning with the one to be evicted last."""
        best_first = slots[self._cache.tree.slots.eviction_positions(slots).argsort()[::-1]]
        blocks = self._cache.source.metadata(best_first)
        is_full = blocks["tail_tokens"] == 0  # Other groups cannot hit a partial block.
        self.state.total_blocks -= int(np.count_nonzero(~is_full))
        self._ranked.append(blocks[is_full])

    def _skip_blocks_kept_elsewhere(self, blocks: Metadata, now: float) -> None:
        """Count as skipped the blocks that outlast the group already, and queue the others."""
        local, store = self._cache.source, self._cache.object_tier.source
        in_peers, parts = self._shared.search_staying(local, blocks["key"])
        cells = np.arange(len(blocks)), blocks["group"]
        is_kept = in_peers[cells]
        for peer, grid in parts:
            assert isinstance(peer, CacheSource)
            # The peer must not evict these to make room for the blocks that it is about to get.
            slots = grid[cells][grid[cells] != 0].astype(np.intp)
            peer.tree.slots.touch(slots, now)
            self._slots_in_peers.append((peer, slots))
        if store:
            is_kept |= store.has(local, blocks, include_uploading=False)
        self.state.skipped_blocks += int(np.count_nonzero(is_kept))
        self._wanted.append(blocks[~is_kept])

    def _copy_next_batch(self, now: float) -> bool:
        """Start to copy the best blocks that are left. Return False if none can be taken now."""
        uploader = self._cache.object_tier.uploader
        if uploader and uploader.is_working:
            if room := uploader.room():
                _, slots = self._take(room)
                self._blocks_in_flight += len(slots)
                uploader.start(slots, now, partial(self._on_copy_ended, None))
            return bool(room)
        receivers = self._receivers()
        is_waiting = self.waits_for_receiver and not self._budgets
        if not (receivers or uploader or self._blocks_in_flight or is_waiting):
            self.end(self._why_no_receiver(), now)
        return any(self._import_into(receiver, now) for receiver in receivers)

    def _receivers(self) -> list[Cache]:
        """Return the caches that may take more blocks, beginning with the most free slots."""
        receivers = {}
        for cache in self._all_caches():
            group, tier = cache.source.group, cache.tiers[-1]
            stays = group.ready and not group.is_expected_to_leave and cache.restorer.done
            if stays and self._can_receive(cache.source):
                free = len(cache.tree.slots.free[tier.number])
                at_first = max(free, int(tier.capacity * _MAX_SHARE_EVICTED))
                if budget := self._budgets.setdefault(cache, at_first):
                    receivers[cache] = free, budget
        return sorted(receivers, key=receivers.__getitem__, reverse=True)

    def _can_receive(self, peer: CacheSource) -> bool:
        """Whether `peer` may pull from the drained cache."""
        # Nothing shows that a block's key has an identity, so the model ids must be equal.
        local = self._cache.source
        return peer is not local and bool(peer.bit) and local.can_serve(peer, by_identity=False)

    def _import_into(self, receiver: Cache, now: float) -> bool:
        """Have a cache pull the next batch. Return False if it cannot take one now."""
        local, importer, tier = self._cache.source, receiver.importer, receiver.tiers[-1]
        batch = blocks_per_batch(local.group, local.tiers, _MAX_BATCH_BYTES)
        room = min(batch, importer.room(tier), self._budgets[receiver])
        if not room or importer.blocks_in_flight >= _MAX_BATCHES_PER_RECEIVER * batch:
            return False
        blocks, slots = self._take(room)
        is_lacking = receiver.tree.lacks(blocks)
        self.state.skipped_blocks += int(np.count_nonzero(~is_lacking))
        is_wanted = is_lacking & receiver.source.accepts(blocks)
        on_ended = partial(self._on_copy_ended, receiver)
        new_slots = importer.start(local, slots[is_wanted], tier, now, on_ended)
        self._wanted.put_back(blocks[is_wanted][len(new_slots) :])
        self._blocks_in_flight += len(new_slots)
        self._budgets[receiver] -= len(new_slots)
        self._slots_in_peers.append((receiver.source, new_slots))
        return len(new_slots) > 0 or not is_wanted.any()

    def _take(self, count: int) -> tuple[Metadata, Index]:
        """Take the next blocks from the queue, and return those still cached, with their slots."""
        blocks = self._wanted.take(count)
        slots = self._cache.source.find_slots(blocks)
        rows = first_indices(slots)
        rows = rows[slots[rows] != 0]
        self.state.skipped_blocks += len(blocks) - len(rows)
        return blocks[rows], slots[rows]

    def _on_copy_ended(
        self, receiver: Cache | None, blocks: Metadata, succeeded: bool, now: float
    ) -> None:
        """Count a batch as moved, or queue it again. `receiver` is None for an upload."""
        self._blocks_in_flight -= len(blocks)
        if succeeded:
            self.state.moved_blocks += len(blocks)
        else:
            self._wanted.put_back(blocks)
            if receiver:  # A receiver that keeps failing soon gets no more blocks.
                self._budgets[receiver] //= 2
                self._failed_receivers.add(receiver.source.group.name)
        self.advance(now)

    def _why_no_receiver(self) -> str:
        if self._failed_receivers:
            return f"copies to these groups failed: {', '.join(sorted(self._failed_receivers))}"
        if self._budgets:
            return "the other groups have no more room"
        peers = (cache.source for cache in self._all_caches() if self._can_receive(cache.source))
        if drained := sorted(peer.group.name for peer in peers if peer.group.is_expected_to_leave):
            return (
                f"the other groups are drained too: {', '.join(drained)}. If one of them will stay,"
                " run `kvferry group drain --cancel` for it"
            )
        return (
            "the blocks have nowhere to go. That needs an object store, or else another group of"
            " the same model id with an open cache, and --peer-listen on both"
        )
