"""Carries accepted transfers through their lives.

    waiting ──its claims are granted──▶ running ──every rank in reach has stopped──▶ ended
       └──────────────────────── a reason to stop ─────────────────────────────────────┘

An ended transfer keeps its claims while any worker may touch its blocks. One that failed also keeps
its place in line for its targets, and empties them when its turn comes.
"""

import heapq
from collections import deque
from collections.abc import Callable
from hashlib import blake2b

import numpy as np

from kvferry.errors import (
    Cancelled,
    DeadlineExceeded,
    DependencyFailed,
    KvferryError,
    WorkerLost,
    clone_error,
    decode_error,
    reason_number,
)
from kvferry.v1.types_pb2 import REASON_UNSPECIFIED
from kvferry.v1.worker_pb2 import Hurry, Order, Report, Stop, Ticket
from kvferry.validation import limits
from kvferry.validation.ids import ID, STAMP, Index
from kvferry_leader.core.effects import Effect, Ended, Send, Settled, Warned, forget
from kvferry_leader.core.groups import Group
from kvferry_leader.core.members import Member
from kvferry_leader.core.pools import Pool
from kvferry_leader.core.transfer import DONE, FAILED, RUNNING, WAITING, Outcome, Side, Transfer

# One step is one look at one transfer. So many take some tens of milliseconds.
STEPS_PER_EVENT = 1024


class Scheduler:
    """Methods note what happened; `advance` then draws the consequences, without recursion.

    It takes a bounded number of steps, and defers the rest to later ticks. A step acts on the
    transfer's state as it finds it, so steps may be taken late and in any order.
    """

    def __init__(
        self,
        epoch: int,
        secret: bytes,
        effects: list[Effect],
        stop_limit_s: float,
        on_settled: Callable[[Transfer, float], None],
    ) -> None:
        self.transfers: dict[int, Transfer] = {}
        self.ids_in_flight = 0
        self.epoch = self._last_stamp = epoch
        self._secret = secret
        self._effects = effects
        self._stop_limit_s = stop_limit_s
        self._on_settled = on_settled
        self._due: deque[Transfer] = deque()
        self._deferred: deque[Transfer] = deque()
        self._alarms: list[tuple[float, int]] = []
        self._alarms_are_overdue = False
        self._stand_ins: dict[Member, dict[int, Transfer]] = {}

    def new_stamp(self) -> int:
        self._last_stamp += 1
        return self._last_stamp

    def check_room(self, transfers: int, ids: int) -> None:
        limits.TRANSFERS_IN_FLIGHT.check(len(self.transfers) + transfers)
        limits.IDS_IN_FLIGHT.check(self.ids_in_flight + ids)

    def accept(self, transfer: Transfer, now: float) -> None:
        transfer.stamp, transfer.accepted_at = transfer.stamp or self.new_stamp(), now
        if transfer.parts:
            transfer.state = RUNNING
            for part in transfer.parts:
                part.whole = transfer
                self.accept(part, now)
            return
        if transfer.group is None:
            self._end(transfer, now)
            return
        self.transfers[transfer.stamp] = transfer.group.transfers[transfer.stamp] = transfer
        self._set_alarm(transfer, transfer.deadline)
        if target := transfer.target:
            target.pool.promise(target.ids, transfer.stamp, target.notes)
            target.claim = target.pool.order.write(target.ids, transfer)
            self.ids_in_flight += len(target.ids)
        self._claim_source(transfer, now)

    def hand_over(self, hold: Transfer, take: Transfer, now: float) -> None:
        """`take` has been given a source, which inherits the claim of `hold`, and its deadline."""
        assert hold.source is not None
        self.ids_in_flight -= len(hold.source.ids)
        hold.source, take.held = None, False
        take.timeout_s = min(take.deadline, hold.deadline) - take.accepted_at
        self._set_alarm(take, take.deadline)
        self._claim_source(take, now)
        self.finish(hold, now)

    def finish(self, held: Transfer, now: float) -> None:
        """End it as done, without its ever running."""
        self._end(held, now)
        self._due.append(held)

    def stop(self, transfer: Transfer, error: KvferryError) -> None:
        for part in transfer.parts:
            self.stop(part, error)
        if transfer.parts or transfer.ended or transfer.error is not None:
            return
        # An error that was raised would keep its frames alive, and they refer to the transfer.
        transfer.error = clone_error(error) if error.__traceback__ else error
        self._tell_busy(transfer, Order(stop=Stop(stamp=transfer.stamp)))
        self._due.append(transfer)
        if transfer.partner:
            self.stop(transfer.partner, error)

    def unhold(self, transfer: Transfer) -> None:
        transfer.held = False
        self._due.append(transfer)

    def forget(self, group: Group, pool: Pool, ids: Index) -> None:
        """Empty blocks at once, out of turn."""
        if len(ids := ids[pool.stamps[ids] != 0]):
            pool.mark_empty(ids)
            self._effects += forget(group.members.values(), pool.name, ids)

    def warn_if_weights_may_differ(self, receiver: Group, sender: Group) -> None:
        """Warn, once for each pair, of groups that share blocks though nobody said they may."""
        vouched_for = receiver.format.model_id or receiver.sharing_domain
        if (
            vouched_for
            or sender.name in receiver.senders_warned_about
            or receiver.name in sender.senders_warned_about
        ):
            return
        receiver.senders_warned_about.add(sender.name)
        message = (
            f"groups {receiver.name} and {sender.name} share blocks, and neither has a model id. If"
            " they serve different weights, such as fine-tunes of one model, they get wrong KV."
            " Start their workers with --model-id, or say which may share with --sharing-domain"
        )
        self._effects.append(Warned(message, {"group": receiver.name, "sender": sender.name}))

    def stand_in_for(self, stand_in: Transfer, member: Member, stamp: int, now: float) -> None:
        """Keep the blocks of a member's stuck copy out of use, until it reports on `stamp`."""
        stand_in.state, stand_in.ended = FAILED, True
        stand_in.entrust({member.rank: member})
        self._stand_ins.setdefault(member, {})[stamp] = stand_in
        self.accept(stand_in, now)
        self._spread_failure(stand_in)

    def report(self, member: Member, report: Report) -> None:
        member.copies += 1
        member.copy_seconds += report.seconds
        stand_in = self._stand_ins.get(member, {}).pop(report.stamp, None)
        for transfer in (self.transfers.get(report.stamp), stand_in):
            if transfer and transfer.busy.get(member.rank) is member:
                self._take_report(transfer, member, report)

    def lost(self, group: Group, member: Member, why: str, now: float) -> None:
        """A member is gone, perhaps with its copies still going."""
        self._stand_ins.pop(member, None)
        error = WorkerLost(f"{member} {why}", rank=member.rank)
        outcome = Outcome(reason_number(error))
        for transfer in group.transfers.values():
            if not transfer.ended:  # even if it has done its part, which may be lost with it
                transfer.outcomes[member.rank] = outcome
            elif transfer.busy.get(member.rank) is member:
                self._set_alarm(transfer, now + limits.ABSENCE_LIMIT_S)
            self.stop(transfer, error)
            self._due.append(transfer)

    def replaced(self, group: Group, rank: int, successor: Member | None) -> None:
        """A lost rank is back, and has stopped all but its stuck copies; or another process, or
        none, is in its place.

        Another has memory of its own. That leaves an engine's memory, which the lost one may be
        writing if it was only frozen.
        """
        for transfer in group.transfers.values():
            if (former := transfer.busy.get(rank)) is None or former.present:
                continue
            del transfer.busy[rank]
            if successor is None or successor.incarnation != former.incarnation:
                if transfer.target and transfer.target.memory_ids:
                    transfer.doubts += (transfer.target.memory_ids[rank],)
            elif transfer.stamp in successor.stuck:
                transfer.busy[rank] = successor
            self._due.append(transfer)

    def attached(self, memory_id: int) -> None:
        """An engine attaches memory again only when its former worker has let go of it."""
        for transfer in self.transfers.values():
            if memory_id in transfer.doubts:
                transfer.doubts = tuple(doubt for doubt in transfer.doubts if doubt != memory_id)
                self._due.append(transfer)

    def ring_alarms(self, now: float) -> None:
        for _ in range(STEPS_PER_EVENT):
            self._alarms_are_overdue = bool(self._alarms) and self._alarms[0][0] <= now
            if not self._alarms_are_overdue:
                return
            at, stamp = heapq.heappop(self._alarms)
            transfer = self.transfers.get(stamp)
            if transfer is None or transfer.alarm_at != at:
                continue
            if transfer.ended:  # whoever has been lost for so long is taken for dead
                transfer.busy = {member.rank: member for member in _within_reach(transfer)}
                transfer.doubts = ()
            elif transfer.stopping:  # a worker that is alive has not stopped: its I/O is stuck
                self._end(transfer, now)
            else:
                self.stop(transfer, _deadline_exceeded(transfer))
            self._due.append(transfer)

    @property
    def has_deferred_work(self) -> bool:
        return bool(self._deferred) or self._alarms_are_overdue

    def resume_deferred(self) -> None:
        """Give the next `advance` the oldest of the steps that were deferred."""
        for _ in range(min(len(self._deferred), STEPS_PER_EVENT)):
            self._due.append(self._deferred.popleft())

    def advance(self, now: float) -> None:
        for _ in range(STEPS_PER_EVENT):
            if not self._due:
                return
            transfer = self._due.popleft()
            if transfer.state == WAITING:
                if transfer.error is not None:
                    self._end(transfer, now)
                elif not transfer.blocked:
                    self._start(transfer, now)
            elif transfer.state == RUNNING:
                if not _within_reach(transfer):
                    self._end(transfer, now)
                elif transfer.error is not None and not transfer.stopping:
                    transfer.stopping = True
                    self._set_alarm(transfer, now + self._stop_limit_s)
            if transfer.ended and not transfer.busy and transfer.stamp in self.transfers:
                self._let_go(transfer, now)
        # They are set aside, so that other callers' transfers do not queue behind them.
        self._deferred += self._due
        self._due.clear()

    def _claim_source(self, transfer: Transfer, now: float) -> None:
        if (reader := transfer.reader) is not transfer:
            self.accept(reader, now)
        elif source := transfer.source:
            source.claim = source.inherited or source.pool.order.read(source.ids, transfer)
            source.claim.owner = transfer
            self.ids_in_flight += len(source.ids)
            for blocker in source.claim.blockers:
                if blocker.owner and blocker.owner.state == FAILED:
                    self.stop(transfer, _dependency_failed(blocker.owner))
        if transfer.blocked:
            self._lend_priority(transfer)
        self._due.append(transfer)

    def _take_report(self, transfer: Transfer, member: Member, report: Report) -> None:
        if report.lost_ids:
            self._lose_sources(transfer, report.lost_ids)
        del transfer.busy[member.rank]
        error = _blame(member, report) if report.HasField("error") else None
        if not transfer.ended:
            reason = reason_number(error) if error else REASON_UNSPECIFIED
            # A rank that was lost in between has failed, whatever it says now.
            transfer.outcomes.setdefault(member.rank, Outcome(reason, report.bytes, report.seconds))
            transfer.bytes += report.bytes
        if error:
            self.stop(transfer, error)
        self._due.append(transfer)

    def _lose_sources(self, transfer: Transfer, lost_ids: bytes) -> None:
        """What one rank has lost is of no use on the others."""
        source = transfer.source
        if (
            not (source and transfer.group)
            or len(source.stamps) != len(source.ids) * STAMP.itemsize
            or len(lost_ids) % ID.itemsize
        ):
            return
        lost = np.isin(source.ids, np.frombuffer(lost_ids, ID))
        source.pool.lose(source.ids[lost], np.frombuffer(source.stamps, STAMP)[lost])
        self._effects += forget(transfer.group.members.values(), source.pool.name, source.ids[lost])

    def _start(self, transfer: Transfer, now: float) -> None:
        if now >= transfer.deadline:
            self.stop(transfer, _deadline_exceeded(transfer))
            return
        for half in transfer.reader.halves:  # the ticket had best be there before it is shown
            assert half.group is not None
            half.state = RUNNING
            half.entrust(half.group.members)
            order = half.order(now)
            if half.partner:
                self._write_ticket(order.copy.ticket, half, half.partner)
            self._tell_busy(half, order)

    def _write_ticket(self, ticket: Ticket, half: Transfer, partner: Transfer) -> None:
        ticket.stamp = half.stamp if half.target else partner.stamp
        ticket.code = blake2b(ticket.stamp.to_bytes(8), key=self._secret, digest_size=16).digest()
        if partner.source and (sender := partner.group) and half.group:
            self.warn_if_weights_may_differ(half.group, sender)
            ticket.source_kind = partner.source.pool.kind
            ticket.senders.extend(sender.members[rank].data_port for rank in range(sender.ranks))

    def _end(self, transfer: Transfer, now: float) -> None:
        ranks = transfer.group.ranks if transfer.group else 0
        outcomes = transfer.outcomes
        transfer.ended = True
        if transfer.error is None or ranks == sum(not o.reason for o in outcomes.values()) > 0:
            transfer.state, transfer.error = DONE, None
        else:
            transfer.state = FAILED
            for rank in range(ranks):
                outcomes.setdefault(rank, Outcome(reason_number(transfer.error)))
            self._spread_failure(transfer)
        transfer.seconds = now - transfer.accepted_at
        if partner := transfer.partner:
            transfer.partner = partner.partner = None
            self.stop(partner, Cancelled("the other group's half has ended"))
        if transfer.on_ended:
            transfer.on_ended(transfer, now)
            transfer.on_ended = None
        if transfer.busy or transfer.doubts:
            self._set_alarm(transfer, now + limits.ABSENCE_LIMIT_S)
        elif all(part.settled for part in transfer.parts):
            self._settle(transfer, now)
        self._effects.append(Ended(transfer))
        self._update_whole(transfer, now)

    def _update_whole(self, part: Transfer, now: float) -> None:
        if (whole := part.whole) is None or whole.settled:
            return
        if not whole.ended and all(part.ended for part in whole.parts):
            whole.sum_up_parts()
            self._end(whole, now)
        elif whole.ended and all(part.settled for part in whole.parts):
            self._settle(whole, now)
            self._effects.append(Settled(whole))

    def _spread_failure(self, transfer: Transfer) -> None:
        if target := transfer.target:
            target.pool.retract(target.ids, transfer.stamp)
            for follower in target.claim.followers:
                if follower.owner and not follower.writes:
                    self.stop(follower.owner, _dependency_failed(transfer))

    def _settle(self, transfer: Transfer, now: float) -> None:
        transfer.settled, transfer.parts = True, ()
        self._on_settled(transfer, now)

    def _let_go(self, transfer: Transfer, now: float) -> None:
        assert transfer.group is not None
        if source := transfer.source:
            self._release(source)
            transfer.source = None
        if (target := transfer.target) and not target.claim.blockers:
            if transfer.state == FAILED and not target.pool.attached:
                members = transfer.group.members.values()
                self._effects += forget(members, target.pool.name, target.ids)
            self._release(target)
            transfer.target = None
        if not transfer.settled and not transfer.doubts:
            self._settle(transfer, now)
            self._effects.append(Settled(transfer))
            self._update_whole(transfer, now)
        if transfer.settled and transfer.target is None:
            del self.transfers[transfer.stamp], transfer.group.transfers[transfer.stamp]
            if transfer.on_gone:
                transfer.on_gone(now)

    def _release(self, side: Side) -> None:
        self.ids_in_flight -= len(side.ids)
        self._due += side.claim.release()

    def _lend_priority(self, lender: Transfer) -> None:
        for ahead in lender.ahead(lambda other: other.priority < lender.priority):
            for half in ahead.halves:
                half.priority = lender.priority
                self._tell_busy(half, Order(hurry=Hurry(stamp=half.stamp, priority=half.priority)))

    def _tell_busy(self, transfer: Transfer, order: Order) -> None:
        if members := _within_reach(transfer):
            self._effects.append(Send(members, order))

    def _set_alarm(self, transfer: Transfer, at: float) -> None:
        transfer.alarm_at = at
        # Most alarms never ring. Dropping them in bulk is cheaper than finding each in the heap.
        if len(self._alarms) > 2 * len(self.transfers) + 1024:
            self._alarms = [alarm for alarm in self._alarms if alarm[1] in self.transfers]
            heapq.heapify(self._alarms)
        heapq.heappush(self._alarms, (at, transfer.stamp))


def _within_reach(transfer: Transfer) -> list[Member]:
    """Those who have not stopped, and can still be told to."""
    return [member for member in transfer.busy.values() if member.present]


def _blame(member: Member, report: Report) -> KvferryError:
    error = decode_error(report.error)
    return clone_error(error, f"{member}: {error}", rank=member.rank)


def _deadline_exceeded(transfer: Transfer) -> KvferryError:
    if transfer.timeout_s < 1e-6:  # Clients send what is left of their time, and never zero.
        return DeadlineExceeded("the transfer's time had run out when it reached the leader")
    return DeadlineExceeded(f"the transfer did not end within {transfer.timeout_s:.3g} s")


def _dependency_failed(cause: Transfer) -> KvferryError:
    return DependencyFailed(f"transfer {cause.id}, which was to fill a source, failed", on=cause.id)
