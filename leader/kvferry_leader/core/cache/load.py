"""Turns one load into copies, and works out how many tokens arrived if some of those fail.

Each block is read from the fastest tier that has it. There are separate copies for each tier of
each source that contributes to the hit, so that one can fail alone. A failed copy is never retried,
because a retry could overtake the caller's later transfers.
"""

from collections import Counter

import numpy as np

from kvferry.errors import BlockEmpty, InvalidRequest, clone_error
from kvferry.v1.cache_pb2 import CacheResult
from kvferry.validation.ids import Index
from kvferry_leader.core.cache.leases import Lease
from kvferry_leader.core.cache.requests import EngineBlocks
from kvferry_leader.core.cache.sources import (
    BlockSource,
    CacheSource,
    HitPart,
    Locations,
    SourceCopy,
)
from kvferry_leader.core.cache.task import CacheTask
from kvferry_leader.core.cluster.pool import Pool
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
        loaded_bytes: Counter[str],
        *,
        by_identity: bool,
    ) -> None:
        """The engine has the blocks before `first_position` already.

        The bytes that arrive are added to `loaded_bytes`, by the name of their source.
        """
        parts = [HitPart(local, lease.hit.grid), *lease.remote_parts]
        # Each of these has a row for each target block, with that block's location in each tier.
        leased = [part.grid[targets.positions, targets.layer_groups] for part in parts]
        _check_all_leased(leased, targets)
        self._local, self._targets, self._first_position = local, targets, first_position
        self._hit_blocks, self._partial_tokens = lease.hit.blocks, lease.hit.tail_tokens
        # For each source, this has where to read each target block, or zero if it is not there.
        self.locations: dict[BlockSource, Index] = {
            part.source: part.source.still_readable(local, locations, by_identity)
            for part, locations in zip(parts, leased, strict=True)
        }
        self._copies: list[SourceCopy] = []
        self._loaded_bytes = loaded_bytes

    @property
    def max_copies(self) -> int:
        """The most copies that the load can need. A copy that is pulled counts twice."""
        # One more is for the blocks that are no longer available.
        return 1 + sum(source.max_copies(self._local) for source in self.locations)

    def make_operation(self, pool: Pool, options: Options) -> Operation:
        """Pin the slots to be read, and return the operation that copies them into `pool`."""
        targets = PoolBlocks(pool, self._targets.ids)
        for source, locations in self.locations.items():
            self._copies += source.make_copies(self._local, locations, targets)
        # A leased block is gone if it was found damaged, or if its source has failed.
        gone = np.flatnonzero(np.bitwise_or.reduce(list(self.locations.values())) == 0)
        if len(gone):
            # This copy fails without running. Like any failed copy, it empties its targets.
            copy = Copy(self._local.group, None, targets.part(gone))
            position = self._targets.positions[gone[0]]
            copy.error = BlockEmpty(f"the block at position {position} is no longer available")
            self._copies.append(SourceCopy(copy, gone, self._local, source_name=""))
        return Operation([each.copy for each in self._copies], options, context=self)

    def on_operation_ended(self, operation: Operation, now: float) -> None:
        """Tell the caller how long a prefix it can use, in the result or else in the error."""
        rules, targets = self._local.tree.rules, self._targets
        blocks, partial_tokens = self._hit_blocks, self._partial_tokens
        arrived = np.zeros((blocks + 1, rules.layer_group_count), bool)  # The last row is partial.
        arrived[: self._first_position] = True
        for source in self.locations:
            if copies := [each.copy for each in self._copies if each.source is source]:
                source.on_copies_ended(copies, now)
        for copy, rows, _, source_name in self._copies:
            arrived[targets.positions[rows], targets.layer_groups[rows]] = not copy.failed
            if not copy.failed:
                self._loaded_bytes[source_name] += len(rows) * sum(copy.group.block_bytes)
        if not (arrived[-1].all() and rules.accepts(arrived[:-1], partial_tokens)[-1]):
            blocks, partial_tokens = rules.longest_hit(arrived[:-1]), 0
        operation.result = CacheResult(blocks=blocks, tail_tokens=partial_tokens)
        if operation.error:
            good_tokens = blocks * rules.block_tokens + partial_tokens
            operation.error = clone_error(operation.error, good_tokens=good_tokens)


def _check_all_leased(leased: list[Locations], targets: EngineBlocks) -> None:
    not_leased = np.flatnonzero(~np.concatenate(leased, axis=1).any(axis=1))
    if len(not_leased):
        position, group = targets.positions[not_leased[0]], targets.layer_groups[not_leased[0]]
        raise InvalidRequest(
            f"layer group {group} needs no block at position {position}, and the lease has"
            " none: give a placeholder there"
        )
