"""Turns one load into copies, and works out how many tokens arrived if some of those fail.

Each block is read from the fastest tier that has it. There are separate copies for each tier of
each group that contributes to the hit, so that one can fail alone. A failed copy is never retried,
because a retry could overtake the caller's later transfers.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import BlockEmpty, InvalidRequest, clone_error
from kvferry.v1.cache_pb2 import CacheResult
from kvferry.validation.ids import Index
from kvferry_leader.core.cache.eviction.slots import Slots
from kvferry_leader.core.cache.leases import Lease
from kvferry_leader.core.cache.remote import CacheSource, HitPart
from kvferry_leader.core.cache.requests import EngineBlocks
from kvferry_leader.core.cache.task import CacheTask
from kvferry_leader.core.cluster.pool import Pool
from kvferry_leader.core.transfers.admission import make_copy
from kvferry_leader.core.transfers.copy import Copy, PoolBlocks
from kvferry_leader.core.transfers.operation import Operation, Options


class Load(CacheTask):
    """One load of a lease's blocks into an engine's pool. Constructing it changes nothing."""

    def __init__(
        self,
        local: CacheSource,
        lease: Lease,
        targets: EngineBlocks,
        first_position: int,
        *,
        by_identity: bool,
    ) -> None:
        """The engine has the blocks before `first_position` already."""
        self._by_identity = by_identity
        parts = [HitPart(local, lease.hit.grid), *lease.remote_parts]
        # Each of these has a row for each target block, with that block's slot in each tier.
        leased = [part.grid[targets.positions, targets.layer_groups] for part in parts]
        _check_all_leased(leased, targets)
        self._local, self._targets, self._first_position = local, targets, first_position
        self._hit_blocks, self._partial_tokens = lease.hit.blocks, lease.hit.tail_tokens
        # For each cache, this has the slot to read for each target block, or zero if it has none.
        self._slots_by_source = {
            part.source: self._fastest_slots(part.source, slots)
            for part, slots in zip(parts, leased, strict=True)
        }
        self._target_rows: dict[Copy, Index] = {}  # These are the target blocks of each copy.

    @property
    def local_slots(self) -> Index:
        """The slot that each target block is read from in the group's own cache, or zero."""
        return self._slots_by_source[self._local]

    @property
    def max_copies(self) -> int:
        """The most copies that the load can need. A copy that is pulled counts twice."""
        copies = 1  # This one is for the blocks that are no longer available.
        for source in self._slots_by_source:
            of_source = sum(tier.kind.copies_per_load for tier in source.tiers)
            is_pulled = source is not self._local or source.group.split.is_striped
            copies += 2 * of_source if is_pulled else of_source
        return copies

    def make_operation(self, pool: Pool, options: Options) -> Operation:
        """Pin the slots to be read, and return the operation that copies them into `pool`."""
        for source, slots in self._slots_by_source.items():
            self._target_rows.update(self._copies_from(source, slots, pool))
        # A leased block is gone if it was found damaged, or if its remote group has failed.
        gone = np.flatnonzero(np.bitwise_or.reduce(list(self._slots_by_source.values())) == 0)
        if len(gone):
            # This copy fails without running. Like any failed copy, it empties its targets.
            copy = Copy(self._local.group, None, PoolBlocks(pool, self._targets.ids[gone]))
            position = self._targets.positions[gone[0]]
            copy.error = BlockEmpty(f"the block at position {position} is no longer available")
            self._target_rows[copy] = gone
        return Operation(list(self._target_rows), options, context=self)

    def on_operation_ended(self, operation: Operation, now: float) -> None:
        """Tell the caller how long a prefix it can use, in the result or else in the error."""
        rules, targets = self._local.tree.rules, self._targets
        blocks, partial_tokens = self._hit_blocks, self._partial_tokens
        arrived = np.zeros((blocks + 1, rules.layer_group_count), bool)  # The last row is partial.
        arrived[: self._first_position] = True
        for copy, rows in self._target_rows.items():
            arrived[targets.positions[rows], targets.layer_groups[rows]] = not copy.failed
        if not (arrived[-1].all() and rules.accepts(arrived[:-1], partial_tokens)[-1]):
            blocks, partial_tokens = rules.longest_hit(arrived[:-1]), 0
        operation.result = CacheResult(blocks=blocks, tail_tokens=partial_tokens)
        if operation.error:
            good_tokens = blocks * rules.block_tokens + partial_tokens
            operation.error = clone_error(operation.error, good_tokens=good_tokens)

    def _fastest_slots(self, source: CacheSource, leased: NDArray[np.int32]) -> Index:
        """Return, for each row of `leased`, the slot in the fastest tier that still has bytes."""
        fastest = np.zeros(len(leased), np.intp)
        if source is not self._local and not source.can_serve(self._local, self._by_identity):
            return fastest
        # The pool is asked, and not the tree. A block that was dropped from the tree after the
        # lookup is no hit any more, but its pinned slot still has the right bytes.
        for tier in reversed(source.tiers):
            rows = np.flatnonzero(leased[:, tier.number])
            slots = leased[rows, tier.number].astype(np.intp)
            intact = tier.pool.stamps[tier.ids(slots)] != 0
            fastest[rows[intact]] = slots[intact]
        return fastest

    def _copies_from(
        self, source: CacheSource, slots: Index, pool: Pool
    ) -> Iterator[tuple[Copy, Index]]:
        """Yield the copies from one cache, each with the rows of the targets that it fills."""
        for tier in source.tiers:
            all_rows = np.flatnonzero(tier.contains(slots))
            count = min(len(all_rows), tier.kind.copies_per_load)
            for rows in np.array_split(all_rows, count) if count else ():
                read, target = slots[rows], PoolBlocks(pool, self._targets.ids[rows])
                copy = make_copy(self._local.group, tier.blocks(read), target, source.group)
                source.tree.slots.pin(read)
                copy.source_side.context = _PinnedSlots(source.tree.slots, read)
                yield copy, rows


@dataclass(eq=False)
class _PinnedSlots(CacheTask):
    """Keeps a copy's source slots pinned, even if the lease ends before the copy does."""

    owner: Slots
    slots: Index

    def on_copy_released(self, copy: Copy, now: float) -> None:
        self.owner.unpin(self.slots)


def _check_all_leased(leased: list[NDArray[np.int32]], targets: EngineBlocks) -> None:
    not_leased = np.flatnonzero(~np.concatenate(leased, axis=1).any(axis=1))
    if len(not_leased):
        position, group = targets.positions[not_leased[0]], targets.layer_groups[not_leased[0]]
        raise InvalidRequest(
            f"layer group {group} needs no block at position {position}, and the lease has"
            " none: give a placeholder there"
        )
