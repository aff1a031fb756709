"""The core's one door: every event comes in here, with the time.

A method either raises a KvferryError and changes nothing, or leaves its consequences in `effects`.
An event that concerns thousands of transfers, such as a lost worker, is finished in later ticks.
"""

from collections.abc import Iterable

import numpy as np

from kvferry.errors import (
    Cancelled,
    FormatMismatch,
    InvalidRequest,
    KvferryError,
    LeaderLost,
    PoolDetached,
    RankTaken,
    WorkerLost,
    encode_error,
)
from kvferry.protocol.streams import HeartbeatTimer
from kvferry.types.format import check_same_format, decode_format, merge_formats
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.handoff_pb2 import HandoffRequest
from kvferry.v1.transfer_pb2 import GetStateResponse, TransferRequest
from kvferry.v1.types_pb2 import Welcome
from kvferry.v1.worker_pb2 import Hello, Holdings, Notice, Order, PoolSpec, Verdict
from kvferry.validation import limits
from kvferry_leader.cache.caches import Caches
from kvferry_leader.core.admission import AnyRequest, admit, admit_stuck, find_group
from kvferry_leader.core.effects import Dismissed, Effect, Send, Warned, forget
from kvferry_leader.core.groups import Group
from kvferry_leader.core.handoffs import Handoffs
from kvferry_leader.core.members import Member
from kvferry_leader.core.requests import RequestTable
from kvferry_leader.core.scheduler import Scheduler
from kvferry_leader.core.transfer import Transfer


class Leader:
    """The leader's state machine. Each public method handles one event at a given time."""

    def __init__(self, epoch: int, silence_limit_s: float, secret: bytes) -> None:
        """`epoch` is random, from 1 to 2**63: stamps count up from it. `secret` makes tickets."""
        self.epoch = epoch
        self.welcome = Welcome(epoch=epoch, silence_limit_s=silence_limit_s)
        self.effects: list[Effect] = []
        self.groups: dict[str, Group] = {}
        self.requests = RequestTable()
        self.scheduler = Scheduler(
            epoch, secret, self.effects, silence_limit_s, self.requests.settled
        )
        self.caches = Caches(self.scheduler)
        self.handoffs = Handoffs(self.scheduler, self.groups, silence_limit_s)
        self.draining = False
        self._groups_to_flush: list[Group] = []  # one in each tick
        self._members: dict[Member, None] = {}  # joined or joining

    # Callers

    def submit(self, request: AnyRequest, now: float, held: bool = False) -> Transfer:
        """One that is `held` takes its place in the order, and runs only after `proceed`."""
        if held and not _can_be_held(request):
            raise InvalidRequest("only a transfer, a load or a store can be held")
        if isinstance(request, TransferRequest):
            self._check_epoch(request.epoch)
        if original := self.requests.original_of(request):
            return original
        if self.draining:
            raise LeaderLost("the leader is shutting down")
        try:
            if isinstance(request, CacheRequest):
                transfer = self.caches.call(request, find_group(request.group, self.groups), now)
            elif isinstance(request, HandoffRequest):
                transfer = self.handoffs.call(request, now)
            else:
                transfer = admit(request, self.groups, self.scheduler.check_room)
            for part in (transfer.parts or [transfer]) if held else ():
                part.held = True
            transfer.stamp = self.scheduler.new_stamp()
            self.requests.add(request, transfer)
            self.scheduler.accept(transfer, now)
            if isinstance(request, HandoffRequest):
                self.handoffs.pair(request.handoff_id, now)
            return transfer
        finally:
            self.scheduler.advance(now)

    def proceed(self, transfer: Transfer, now: float) -> None:
        for part in transfer.parts or [transfer]:
            self.scheduler.unhold(part)
        self.scheduler.advance(now)

    def drain(self, now: float) -> None:
        """Accept nothing new."""
        self.draining = True
        self.handoffs.drop(LeaderLost("the leader is shutting down"))
        self._groups_to_flush = list(self.groups.values())  # Their workers may shut down too.
        self.scheduler.advance(now)

    def find(self, request_id: str, epoch: int) -> Transfer:
        self._check_epoch(epoch)
        return self.requests.find(request_id)

    def cancel(self, request_id: str, epoch: int, now: float) -> Transfer | None:
        self._check_epoch(epoch)
        if transfer := self.requests.find_or_bar(request_id, now):
            self.stop(transfer, Cancelled("the caller asked"), now)
        return transfer

    def stop(self, transfer: Transfer, error: KvferryError, now: float) -> None:
        self.scheduler.stop(transfer, error)
        self.scheduler.advance(now)

    def describe(self, name: str = "") -> GetStateResponse:
        names = [other for other in sorted(self.groups) if name in ("", other)]
        state = GetStateResponse(
            epoch=self.epoch, groups=[self.groups[n].describe() for n in names]
        )
        for group in state.groups:
            self.caches.describe(group)
        return state

    # Workers

    def greet(self, hello: Hello, now: float) -> Member:
        limits.WORKERS.check(len(self._members) + 1)
        member = Member(hello, HeartbeatTimer(self.welcome.silence_limit_s, now))
        self._members[member] = None
        return member

    def hear(self, member: Member, notices: Iterable[Notice], now: float) -> None:
        """Take one message from a member. If this raises, end its link and call `lose`."""
        if member not in self._members:
            return
        member.silence.reset(now)
        try:
            for notice in notices:
                self._take_notice(member, notice, now)
        finally:
            self.scheduler.advance(now)

    def lose(self, member: Member, why: str, now: float) -> None:
        self._members.pop(member, None)
        if member.present:
            member.present = False
            group = self.groups[member.group_name]
            del group.members[member.rank]
            group.last_present_at = now
            group.refresh()
            if member.leaving or self.draining:
                self._warn_of_unwritten_blocks(group, member)
            self.caches.pause(group)
            self.scheduler.lost(group, member, why, now)
            self.scheduler.advance(now)

    # Time

    def tick(self, now: float) -> None:
        """Call it at least ten times within the silence limit."""
        for member in list(self._members):
            if member.silence.expired(now):
                self._dismiss(member, f"was silent for {member.silence.timeout_s:g} s", now)
            elif member.leaving and self._is_idle(self.groups[member.group_name]):
                self.lose(member, "has left", now)
                self.effects.append(Dismissed(member, None))
        for group in list(self.groups.values()):
            if not group.members and now - group.last_present_at >= limits.ABSENCE_LIMIT_S:
                self._forget_group(group)
        if self._groups_to_flush:
            self.caches.flush(self._groups_to_flush.pop(), now)
        self.caches.tick(now)
        self.handoffs.tick(now)
        self.scheduler.ring_alarms(now)
        self.scheduler.resume_deferred()
        self.scheduler.advance(now)
        self.requests.expire(now)

    @property
    def has_deferred_work(self) -> bool:
        """Whether long work is under way that each tick does a part of."""
        return (
            self.caches.restoring or self.scheduler.has_deferred_work or any(self._groups_to_flush)
        )

    @property
    def idle(self) -> bool:
        return not self._groups_to_flush and all(map(self._is_idle, self.groups.values()))

    def _is_idle(self, group: Group) -> bool:
        all_ended = all(transfer.ended for transfer in group.transfers.values())
        return all_ended and not self.caches.is_writing_to_disk(group)

    def _warn_of_unwritten_blocks(self, group: Group, member: Member) -> None:
        """Say what a drain has left in host memory, when the first of the group's links ends."""
        if not (count := self.caches.count_unwritten(group)):
            return
        if not member.leaving:
            why = "The next leader writes them, if the workers are still running"
        elif self.caches.is_writing_to_disk(group):
            why = "The time ran out, so give the workers and the leader a longer --drain-timeout"
        else:
            why = "Their writes failed, the disk had no room for them, or their prefix was gone"
        message = f"{count:,} cached blocks of group {group.name} were left unwritten at shutdown"
        facts = {"group": group.name, "unwritten_blocks": count}
        self.effects.append(Warned(f"{message}. {why}", facts))

    def _warn_of_empty_disks(self, group: Group) -> None:
        disk = group.pools.get("disk")
        if not (group.ready and disk and disk.unconfirmed and disk.unconfirmed.lacking_ranks):
            return
        if not disk.stamps.any():
            count, ranks = np.count_nonzero(disk.unconfirmed.stamps), disk.unconfirmed.lacking_ranks
            message = (
                f"group {group.name} had {count:,} blocks on disk, and ranks {ranks} have none of"
                " them. If a --disk-dir is not mounted, mount it and restart that worker: the"
                " blocks come back, unless they have been overwritten by then"
            )
            self.effects.append(Warned(message, {"group": group.name}))

    def _check_epoch(self, epoch: int) -> None:
        if epoch not in (0, self.epoch):
            raise LeaderLost("the leader that was asked before is gone, and the outcome with it")

    def _take_notice(self, member: Member, notice: Notice, now: float) -> None:
        match member.present, notice.WhichOneof("kind"):
            case True, "report":
                self.scheduler.report(member, notice.report)
            case True, "add_pools":
                self._add_pools(member, notice.add_pools, now)
            case True, "drop_pool":
                self._drop_pool(member, notice.drop_pool)
            case True, "leave":
                member.leaving = True
                (group := self.groups[member.group_name]).refresh()
                self.handoffs.drop(WorkerLost(f"{member} is leaving", rank=member.rank), group)
                self.caches.flush(group, now)
            case True, "disk_stalled":
                member.disk_stalled = notice.disk_stalled
                self.caches.check_disk(self.groups[member.group_name])
            case False, "labels":
                member.take_labels(notice.labels)
            case False, "stuck":
                member.take_stuck(notice.stuck)
            case False, "join":
                self._join(member, now)
            case _, kind:
                raise InvalidRequest(f"a worker's notice {kind} is out of turn")

    def _join(self, member: Member, now: float) -> None:
        group = self.groups.get(member.group_name)
        if group and (former := group.members.get(member.rank)):
            if former.incarnation != member.incarnation:
                holder = former.describe()
                raise RankTaken(f"{member} is held by process {holder.pid} on {holder.hostname}")
            self._dismiss(former, "lost its link", now)
        try:
            if group:
                group.check_same_model(member)
        except FormatMismatch:
            if not group or group.members:
                raise
            self._forget_group(group)  # the name has passed to another model
            group = None
        if group is None:
            limits.GROUPS.check(len(self.groups) + 1)
            group = Group(member.group_name, member.ranks, member.sharing_domain)
            self.groups[group.name] = group
        group.check_fit(member.format, member.pools.values())
        member.present = True
        self.effects.append(Send([member], Order(welcome=self.welcome)))
        self.scheduler.replaced(group, member.rank, member)
        self._take_in(group, member, list(member.pools.values()))
        while member.stuck:
            stamp, copy = member.stuck.popitem()
            self.scheduler.stand_in_for(admit_stuck(copy, member, group), member, stamp, now)
        self.caches.restore(group, now)
        self._warn_of_empty_disks(group)

    def _add_pools(self, member: Member, holdings: Holdings, now: float) -> None:
        group, verdict = self.groups[member.group_name], Verdict()
        try:
            member.check(holdings)
            group.check_fit(format := decode_format(holdings.format), holdings.pools)
            if any(pool.describe().used for pool in group.pools.values()):
                # The worker cannot know of blocks that are only on their way.
                check_same_format(group.format, merge_formats(group.format, format))
        except KvferryError as error:
            verdict.error.CopyFrom(encode_error(error))
        self.effects.append(Send([member], Order(verdict=verdict)))
        if not verdict.HasField("error"):
            member.add(holdings)
            self._take_in(group, member, list(holdings.pools))
            if not all(spec.memory_id for spec in holdings.pools):
                self.caches.restore(group, now)
                self._warn_of_empty_disks(group)

    def _take_in(self, group: Group, member: Member, specs: list[PoolSpec]) -> None:
        for pool, stale in group.take_in(member, specs).items():
            self.effects += forget(group.members.values(), pool, stale)
        for spec in specs:
            if spec.memory_id:
                self.scheduler.attached(spec.memory_id)

    def _drop_pool(self, member: Member, name: str) -> None:
        if name not in member.pools or not member.pools[name].memory_id:
            raise InvalidRequest(f"the worker has no attached pool {name!r:.60} to drop")
        group = self.groups[member.group_name]
        del member.pools[name]
        group.refresh()
        for transfer in group.transfers.values():
            if any(side.pool.name == name for side in transfer.sides):
                error = PoolDetached(f"pool {name} was detached from {member}", rank=member.rank)
                self.scheduler.stop(transfer, error)

    def _dismiss(self, member: Member, why: str, now: float) -> None:
        self.effects.append(Dismissed(member, WorkerLost(f"{member} {why}")))
        self.lose(member, why, now)

    def _forget_group(self, group: Group) -> None:
        for rank in range(group.ranks):
            self.scheduler.replaced(group, rank, None)
        self.caches.forget(group)
        for other in self.groups.values():
            other.senders_warned_about.discard(group.name)
        del self.groups[group.name]


def _can_be_held(request: AnyRequest) -> bool:
    if isinstance(request, CacheRequest):
        return request.WhichOneof("call") in ("load", "store")
    return isinstance(request, TransferRequest)
