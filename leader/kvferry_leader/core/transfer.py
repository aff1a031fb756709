"""One transfer, from its acceptance on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvferry.errors import KvferryError
from kvferry.v1 import transfer_pb2, types_pb2
from kvferry.v1.cache_pb2 import CacheResult
from kvferry.v1.handoff_pb2 import HandoffResult
from kvferry.v1.worker_pb2 import Keep, Order
from kvferry.validation.ids import ID, Index, transfer_id
from kvferry_leader.core.groups import Group
from kvferry_leader.core.members import Member
from kvferry_leader.core.order import Claim
from kvferry_leader.core.pools import Pool

WAITING = transfer_pb2.TRANSFER_STATE_WAITING
RUNNING = transfer_pb2.TRANSFER_STATE_RUNNING
DONE = transfer_pb2.TRANSFER_STATE_DONE
FAILED = transfer_pb2.TRANSFER_STATE_FAILED


@dataclass(slots=True)
class Side:
    """The blocks at one end."""

    pool: Pool
    ids: Index
    stamps: bytes = b""  # what a source must bear
    notes: bytes = b""  # for a target's labels
    # Of an attached target, by rank. A worker says that a pool is gone before it has let go of it.
    memory_ids: dict[int, int] | None = None
    claim: Claim[Transfer] = field(init=False)
    inherited: Claim[Transfer] | None = None  # a source's place in line, if an offer has kept one


class Outcome(NamedTuple):
    """What one rank did."""

    reason: types_pb2.Reason.ValueType
    bytes: int = 0
    seconds: float = 0.0


@dataclass(eq=False, slots=True)
class Transfer:
    """A side is None if it is the caller, and again once its blocks have been let go.

    Between groups there are two, each with one side: they start together and fail together. The
    one that pulls is the caller's. The one that serves only reads, so nobody waits for it to stop.
    """

    group: Group | None  # None if it needs no worker
    source: Side | None
    target: Side | None
    priority: int
    timeout_s: float
    route: str = "none"  # empty for what is not counted as a transfer
    keeps_memo: bool = False  # It has the workers keep the group's memo, and copies nothing.
    held: bool = False  # it waits for `Scheduler.unhold`, or is an offer's hold or an early take
    # One with parts is only their sum: it ends when they all have, and settles likewise.
    parts: Sequence[Transfer] = ()
    whole: Transfer | None = None
    partner: Transfer | None = None  # the other group's half, until one of them has ended
    answer: CacheResult | HandoffResult | None = None
    on_ended: Callable[[Transfer, float], None] | None = None
    on_gone: Callable[[float], None] | None = None  # called when it holds no block any more

    stamp: int = 0
    request_id: str = ""
    accepted_at: float = 0.0
    bytes: int = 0
    seconds: float = 0.0
    state: transfer_pb2.TransferState.ValueType = WAITING
    ended: bool = False
    settled: bool = False
    # The first reason to stop. It becomes the verdict unless every rank finishes all the same.
    error: KvferryError | None = None
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    # Those who got the order and have not said that they stopped, by rank.
    busy: dict[int, Member] = field(default_factory=dict)
    # Attached memory that a worker, lost and since replaced, might still be writing.
    doubts: tuple[int, ...] = ()
    alarm_at: float = 0.0
    stopping: bool = False  # the workers' time to stop has begun to run

    @property
    def id(self) -> str:
        return transfer_id(self.stamp)

    @property
    def deadline(self) -> float:
        return self.accepted_at + self.timeout_s

    @property
    def sides(self) -> list[Side]:
        return list(filter(None, (self.source, self.target)))

    @property
    def halves(self) -> tuple[Transfer, ...]:
        return (self, self.partner) if self.partner else (self,)

    @property
    def reader(self) -> Transfer:
        """The half that has the source."""
        return self.partner if self.partner and self.target else self

    @property
    def blocked(self) -> bool:
        if self.partner and self.target is None:
            return self.partner.blocked
        source, target = self.reader.source, self.target
        return self.held or bool(
            (source and source.claim.blockers) or (target and target.claim.blockers)
        )

    def ahead(self, follow: Callable[[Transfer], bool] = lambda _: True) -> Iterator[Transfer]:
        """Those that it waits for, and that they wait for in turn, as far as it should `follow`."""
        stack, seen = [self], {self}
        while stack:
            sides = [side for half in stack.pop().halves for side in half.sides]
            for claim in (blocker for side in sides for blocker in side.claim.blockers):
                if (owner := claim.owner) and owner not in seen and follow(owner):
                    seen.add(owner)
                    stack.append(owner)
                    yield owner

    def entrust(self, members: dict[int, Member]) -> None:
        self.busy.update(members)
        if (target := self.target) and target.pool.attached:
            name = target.pool.name
            target.memory_ids = {rank: m.pools[name].memory_id for rank, m in members.items()}

    def sum_up_parts(self) -> None:
        self.error = next((part.error for part in self.parts if part.error), None)
        self.bytes = sum(part.bytes for part in self.parts)
        for part in self.parts:
            for rank, (reason, nbytes, seconds) in part.outcomes.items():
                so_far = self.outcomes.get(rank, Outcome(reason))
                self.outcomes[rank] = Outcome(
                    so_far.reason or reason, so_far.bytes + nbytes, max(so_far.seconds, seconds)
                )

    def order(self, now: float) -> Order:
        if self.keeps_memo and self.group:
            # It sends the memo as it is now, so that one which starts late undoes no later reset.
            return Order(keep=Keep(stamp=self.stamp, memo=self.group.memo))
        order = Order()
        copy = order.copy
        copy.stamp, copy.priority, copy.timeout_s = self.stamp, self.priority, self.deadline - now
        if source := self.source:
            copy.source.pool, copy.source.ids = source.pool.name, source.ids.astype(ID).tobytes()
            copy.source_stamps = source.stamps
        if target := self.target:
            copy.target.pool, copy.target.ids = target.pool.name, target.ids.astype(ID).tobytes()
            copy.notes = target.notes
        return order

    def describe(self, epoch: int, result: transfer_pb2.TransferResult) -> None:
        result.transfer_id, result.request_id, result.epoch = self.id, self.request_id, epoch
        result.state, result.settled, result.seconds = self.state, self.settled, self.seconds
        if isinstance(self.answer, CacheResult) and self.state == DONE:
            result.cache.CopyFrom(self.answer)
        elif isinstance(self.answer, HandoffResult) and self.state == DONE:
            result.handoff.CopyFrom(self.answer)
        if self.ended:
            for rank, (reason, nbytes, seconds) in sorted(self.outcomes.items()):
                result.ranks.add(rank=rank, reason=reason, bytes=nbytes, seconds=seconds)
