"""A copy, which is what one group's workers run, and the table of its states.

A copy that succeeds goes WAITING, RUNNING, ENDED, SETTLED, RELEASED, and takes the last three steps
at once. They come apart only after a failure. If a worker is lost in mid-copy, for example, the
caller gets its error at ENDED, but may reuse the blocks only at SETTLED.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from kvferry.errors import KvferryError
from kvferry.types.block_metadata import BLOCK_METADATA
from kvferry.types.state import CALLER, OBJECT_STORE, PEER, route_name
from kvferry.v1 import types_pb2
from kvferry.v1.worker_pb2 import Download, Removal, Slice, Upload
from kvferry.validation.ids import Index
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.pool import Pool
from kvferry_leader.core.cluster.sharing import plan_slices
from kvferry_leader.core.cluster.worker_session import WorkerSession
from kvferry_leader.core.transfers.dependencies import Claim


class CopyState(IntEnum):
    """How far a copy has got. A copy only ever moves to a greater state."""

    HELD = 0  # It has its claims, but waits for its caller or for the other half of a handoff.
    WAITING = 1  # It starts as soon as the copies that it depends on have finished.
    RUNNING = 2  # Every rank has been sent the copy command.
    STOPPING = 3  # The workers have been told to stop, and have a limited time to do so.
    ENDED = 4  # It has succeeded or failed, but a lost or stuck worker may still touch its blocks.
    SETTLED = 5  # No worker can touch its blocks any more.
    RELEASED = 6  # It holds no claim on any block, and the scheduler has forgotten it.


HELD, WAITING, RUNNING, STOPPING, ENDED, SETTLED, RELEASED = CopyState

# These are all the transitions, each with its cause. `Copy.move_to` refuses any other.
TRANSITIONS = {
    (HELD, WAITING): "its caller lets it proceed",
    (HELD, ENDED): "it is stopped, or it is an offer that is taken or declined",
    (WAITING, RUNNING): "its claims have been granted",
    (WAITING, ENDED): "it is stopped: by a cancel, its deadline, a lost worker or a failed source",
    (RUNNING, STOPPING): "it is stopped for such a reason, or because one rank has failed",
    (RUNNING, ENDED): "every rank has reported or is lost",
    (STOPPING, ENDED): "every rank has reported or is lost, or their time to stop has run out",
    (ENDED, SETTLED): "every rank has reported or has been fenced",
    (SETTLED, RELEASED): "the copies before it have finished with its target blocks",
}

# The metrics use this route for an empty transfer, and for a take that never got its offer.
NO_ROUTE = "none"


@dataclass(slots=True)
class PoolBlocks:
    """The source or the target of a copy: some blocks of one pool."""

    pool: Pool
    ids: Index
    stamps: bytes = b""  # A source's blocks must have these stamps when they are read.
    metadata: bytes = b""  # A target's blocks are labelled with this.
    # For an attached target, this names the engine's memory on each rank. It is saved here
    # because a worker reports a pool as detached before it has stopped writing to it.
    memory_ids: dict[int, int] | None = None
    claim: Claim[Copy] = field(init=False)  # The scheduler sets this when it adds the copy.

    def part(self, rows: Index) -> PoolBlocks:
        """Return some of a target's blocks, with their metadata."""
        if not self.metadata:
            return PoolBlocks(self.pool, self.ids[rows])
        metadata = np.frombuffer(self.metadata, BLOCK_METADATA)[rows]
        return PoolBlocks(self.pool, self.ids[rows], metadata=metadata.tobytes())


class RankResult(NamedTuple):
    """What one rank did. `reason` is zero if it succeeded."""

    reason: types_pb2.Reason.ValueType
    bytes: int = 0
    seconds: float = 0.0


@dataclass(eq=False, slots=True)
class MergedCalls:
    """The calls that share one copy. Call i has the copy's stamp plus i as its own stamp."""

    sizes: list[int]  # Each call's number of blocks, in the order of the copy's ids.
    blocks: int  # This is their sum.
    cancelled: set[int] = field(default_factory=set)  # The stamps of those that were told to stop.


@dataclass(eq=False, slots=True)
class Copy:
    """A copy of blocks that every rank of one group runs on its own part of them.

    `source` is None for a write, whose bytes come from the caller, and `target` is None for a read.
    The same holds for a download and an upload, which have `objects` in their place. Each also
    becomes None when the copy releases its claim on those blocks.

    A transfer between two groups is a pair of copies, each the other's `counterpart`. The
    receiver's has the target, and is the one that the caller waits for. The sender's has the
    source, and only lets the receiver pull. The two start together, and are stopped together. A
    copy that makes whole blocks of stripes is such a pair too, within one group.
    """

    group: Group
    source: PoolBlocks | None
    target: PoolBlocks | None
    route: str = ""  # This labels the copy in the metrics. With no route it is not counted.
    context: object = None  # Whoever made the copy gets this back when the copy is released.
    counterpart: Copy | None = None  # The two are unlinked when either of them ends.
    slices: Sequence[Slice] = ()  # This says what each rank pulls, unless it is whole blocks.
    objects: Upload | Download | None = None  # This stands for a side in the object store.
    removal: Removal | None = None  # This is set if the copy empties its targets instead.
    merged: MergedCalls | None = None  # This is set if several calls share the copy.

    # These come from the copy's operation.
    stamp: int = 0
    priority: int = 0
    accepted_at: float = 0.0
    timeout_s: float = 0.0

    state: CopyState = WAITING
    # This is the first reason to stop the copy. It is cleared if every rank finishes regardless.
    error: KvferryError | None = None
    rank_results: dict[int, RankResult] = field(default_factory=dict)
    bytes: int = 0
    # These workers have received the copy command and have not yet reported, by rank.
    busy_workers: dict[int, WorkerSession] = field(default_factory=dict)
    # A worker that was lost, and has since been replaced, may still write this engine memory.
    unfenced_memory_ids: tuple[int, ...] = ()
    timer_at: float = 0.0

    def move_to(self, state: CopyState) -> None:
        assert (self.state, state) in TRANSITIONS, f"{self.state.name} to {state.name}"
        self.state = state

    @property
    def deadline(self) -> float:
        return self.accepted_at + self.timeout_s

    @property
    def calls(self) -> int:
        """The number of transfers that the copy counts as, in limits, metrics and states."""
        return len(self.merged.sizes) if self.merged else 1

    @property
    def failed(self) -> bool:
        return self.state >= ENDED and self.error is not None

    @property
    def claimed_blocks(self) -> list[PoolBlocks]:
        """The source and the target, as far as the copy has them and has not released them."""
        return [blocks for blocks in (self.source, self.target) if blocks]

    @property
    def with_counterpart(self) -> tuple[Copy, ...]:
        return (self, self.counterpart) if self.counterpart else (self,)

    @property
    def source_side(self) -> Copy:
        """The copy that has the source blocks: the sender's between groups, and else this one."""
        return self.counterpart if self.counterpart and self.target else self

    @property
    def can_start(self) -> bool:
        """Whether the copy and its counterpart are not held, and have all their claims."""
        if self.counterpart and self.target is None:
            return self.counterpart.can_start
        source, target = self.source_side.source, self.target
        return self.state != HELD and not (
            (source and source.claim.waits_for) or (target and target.claim.waits_for)
        )

    def stamp_of_call_writing(self, ids: Index) -> int:
        """Return the stamp of the call that writes some of these blocks, for an error message."""
        if self.merged is None or self.target is None:
            return self.stamp
        row = np.isin(self.target.ids, ids).argmax()
        return self.stamp + int(np.cumsum(self.merged.sizes).searchsorted(row, "right"))

    def set_source(self, source: PoolBlocks | None, sender: Group) -> None:
        """Set the source and the route. A source that must be pulled gets a counterpart copy."""
        target, is_remote = self.target, sender is not self.group
        outside = PEER if is_remote else OBJECT_STORE if self.objects else CALLER
        source_kind = source.pool.kind_name if source and not is_remote else outside
        self.route = route_name(source_kind, target.pool.kind_name if target else outside)
        if source and target and (is_remote or source.pool.is_striped > target.pool.is_striped):
            self.slices = plan_slices(self.group, target.pool, sender, source.pool)
            self.counterpart = Copy(sender, source, None, counterpart=self)
        else:
            self.source = source

    def mark_dispatched(self, workers: dict[int, WorkerSession]) -> None:
        """Record that these workers, by rank, may touch the blocks until they report."""
        self.busy_workers.update(workers)
        if (target := self.target) and target.pool.attached:
            name = target.pool.name
            target.memory_ids = {rank: w.pools[name].memory_id for rank, w in workers.items()}

    def connected_busy_workers(self) -> list[WorkerSession]:
        """Return the workers that have not reported, and can still be told to stop."""
        return [worker for worker in self.busy_workers.values() if worker.joined]

    def dependencies(self, follow: Callable[[Copy], bool] = lambda _: True) -> Iterator[Copy]:
        """Yield the copies that this one waits for, directly or through others.

        The search neither yields nor goes past a copy for which `follow` returns False.
        """
        stack, seen = [self], {self}
        while stack:
            claimed = [
                blocks for copy in stack.pop().with_counterpart for blocks in copy.claimed_blocks
            ]
            for claim in (earlier for blocks in claimed for earlier in blocks.claim.waits_for):
                if (owner := claim.owner) and owner not in seen and follow(owner):
                    seen.add(owner)
                    stack.append(owner)
                    yield owner


class GroupMetadataWrite(Copy):
    """A copy that moves no blocks, and has every worker save its group's metadata."""

    __slots__ = ()

    def __init__(self, group: Group) -> None:
        super().__init__(group, None, None)
