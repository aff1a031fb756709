"""Turns one store into a copy, and updates the index when that copy ends."""

from collections.abc import Callable

import numpy as np

from kvferry.v1.cache_pb2 import CacheResult
from kvferry.validation.ids import Index
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.index.tree import Tree, in_any_tier
from kvferry_leader.core.cache.requests import StoreRequest
from kvferry_leader.core.cache.task import CacheTask, finish_write
from kvferry_leader.core.cache.tiers import Tier
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.transfers.admission import make_copy
from kvferry_leader.core.transfers.copy import Copy, PoolBlocks
from kvferry_leader.core.transfers.operation import Operation


class Store(CacheTask):
    """One store, or several merged. It owns the new slots until its copy is released."""

    def __init__(
        self,
        tree: Tree,
        request: StoreRequest,
        now: float,
        on_ended: Callable[[Operation, Index, float], None],
    ) -> None:
        """Allocate slots for the blocks that the cache lacks, evicting others if need be.

        `on_ended` is called with the operation, the new slots and the time.
        """
        self._tree, self._request, self._on_ended = tree, request, on_ended
        keys, wanted = request.keys, request.engine_ids >= 0
        first = int(request.positions[0]) if len(keys) else 0
        self.allocation = tree.allocate(
            keys, first, wanted, now, request.retention, request.partial_block, request.call_of_key
        )

    def results(self, call_count: int) -> list[CacheResult]:
        """Return each call's counts of blocks. Calls with equal counts share one message."""
        allocation, calls = self.allocation, self._request.call_of_key
        if calls is None:
            skipped, declined = allocation.skipped, allocation.declined
            return [CacheResult(stored=len(allocation.slots), skipped=skipped, declined=declined)]

        def count_by_call(key_indices: Index) -> Index:
            return np.bincount(calls[key_indices], minlength=call_count)

        wanted = count_by_call((self._request.engine_ids >= 0).nonzero()[0])
        cached = count_by_call(in_any_tier(allocation.grid).nonzero()[0])
        stored = count_by_call(allocation.key_indices)
        rows = list(map(tuple, np.stack([stored, cached - stored, wanted - cached], 1).tolist()))
        messages = {r: CacheResult(stored=r[0], skipped=r[1], declined=r[2]) for r in set(rows)}
        return [messages[row] for row in rows]

    def make_copy(self, group: Group, tier: Tier, generation: int, time: tuple[int, int]) -> Copy:
        """Return the copy into the new slots. `time` is the leader's epoch and a new stamp."""
        allocation = self.allocation
        ids = self._request.engine_ids[allocation.key_indices, allocation.layer_groups]
        target = tier.blocks(allocation.slots, self._encode_metadata(generation, time))
        copy = make_copy(group, PoolBlocks(self._request.pool, ids), target)
        copy.context = self
        return copy

    def on_operation_ended(self, operation: Operation, now: float) -> None:
        finish_write(self._tree, self.allocation.slots, operation)
        # A sequence's new last block makes its earlier, shorter partial block useless.
        replaced, last_key = self._request.replaces, self._request.keys[-1:]
        stored_all = operation.error is None and not self.allocation.declined
        if stored_all and replaced is not None and not np.array_equal(replaced, last_key):
            self._tree.drop_partial_block(replaced)
        self._on_ended(operation, self.allocation.slots, now)

    def on_copy_released(self, copy: Copy, now: float) -> None:
        self._tree.slots.unpin(self.allocation.slots)

    def _encode_metadata(self, generation: int, time: tuple[int, int]) -> bytes:
        """Return what the workers keep with each new block, from which the index is restored."""
        request, slots, rows = self._request, self.allocation.slots, self.allocation.key_indices
        metadata = np.zeros(len(slots), block_metadata.FIELDS)
        metadata["key"], metadata["generation"] = request.keys[rows], generation
        block_metadata.set_origin(metadata, *time, request.tenants[rows])
        metadata["position"] = np.minimum(request.positions[rows], np.iinfo(np.uint16).max)
        metadata["group"] = self.allocation.layer_groups
        block_metadata.set_retention(metadata, self._tree.slots, slots)
        if partial := request.partial_block:
            is_partial = rows == partial.position
            metadata["parent"][is_partial] = partial.key
            metadata["tail_tokens"][is_partial] = partial.tokens
        return block_metadata.encode(metadata)
