"""Blocks that one engine offers and another takes, whichever of them calls first.

An offer is the sum of its parts. The first is a hold: a read that never runs, and keeps its place
in line. The second, if any, is the take, which inherits that place and the offer's deadline. So the
offer ends, and settles, only when nothing reads its blocks.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from kvferry.errors import (
    BlockOutOfRange,
    DeadlineExceeded,
    InvalidRequest,
    KvferryError,
    OverlappingBlocks,
    RequestIdReused,
    UnknownHandoff,
)
from kvferry.v1.handoff_pb2 import HandoffRequest, HandoffResult
from kvferry.v1.types_pb2 import Blocks
from kvferry.validation import limits
from kvferry.validation.ids import STAMP, Index, highest
from kvferry.validation.requests import check_id, has_work
from kvferry_leader.core.admission import (
    answered,
    check_attached,
    check_writable,
    find_group,
    give_source,
    read_side,
    terms,
)
from kvferry_leader.core.groups import Group
from kvferry_leader.core.scheduler import Scheduler
from kvferry_leader.core.transfer import Side, Transfer

OUTCOMES = "taken", "declined", "expired", "dropped"


@dataclass(slots=True)
class _Handoff:
    offer: Transfer | None = None
    hold: Transfer | None = None  # while the offer waits for a receiver
    take: Transfer | None = None  # while it waits for the offer
    places: Index | None = None
    receiver_said: str = ""  # "taken" or "declined", once that can no longer change
    forget_at: float = 0.0  # zero while either side waits


class Handoffs:
    def __init__(self, scheduler: Scheduler, groups: Mapping[str, Group], wait_s: float) -> None:
        """`wait_s` is how long a take waits for its offer."""
        self._scheduler, self._groups, self._wait_s = scheduler, groups, wait_s
        self._entries: dict[str, _Handoff] = {}
        self._early: deque[tuple[float, str, Transfer]] = deque()
        self._over: deque[tuple[float, str]] = deque()

    def __len__(self) -> int:
        return len(self._entries)

    def call(self, request: HandoffRequest, now: float) -> Transfer:
        """A transfer for the scheduler to accept. Then call `pair`."""
        name = check_id(request.handoff_id, "handoff")
        if (entry := self._entries.get(name)) is None:
            limits.HANDOFF_IDS.check(len(self._entries) + 1)
            entry = _Handoff()
        match request.WhichOneof("call"):
            case "offer":
                transfer = self._offer(request, entry, now)
            case "take" if request.take.target.ids or request.take.places:
                transfer = self._take(request, entry, now)
            case "take" | "decline" as kind:
                transfer = answered(terms(request), HandoffResult())
                entry.receiver_said = entry.receiver_said or (
                    "taken" if kind == "take" else "declined"
                )
            case _:
                raise InvalidRequest("the request names no call: offer, take or decline")
        self._entries[name] = entry
        return transfer

    def pair(self, name: str, now: float) -> None:
        entry = self._entries[name]
        hold, take = entry.hold, entry.take
        if hold and hold.error is None:
            if entry.receiver_said:
                self._scheduler.finish(hold, now)
            elif take and take.error is None:
                self._hand_over(entry, hold, take, now)
        elif take and (entry.offer or entry.receiver_said):
            self._scheduler.stop(take, _not_on_offer(name, entry))
        self._forget_later(name, entry, now)

    def drop(self, error: KvferryError, group: Group | None = None) -> None:
        """End what waits for another side, all or a group's: that side could only be refused."""
        for entry in self._entries.values():
            for waiting in (entry.hold, entry.take):
                if waiting and group in (None, waiting.group):
                    self._scheduler.stop(waiting, error)

    def tick(self, now: float) -> None:
        while self._early and self._early[0][0] <= now:
            _, name, take = self._early.popleft()
            if take.held:
                error = UnknownHandoff(f"no offer {name!r} came within {self._wait_s:g} s")
                self._scheduler.stop(take, error)
        while self._over and self._over[0][0] <= now:
            at, name = self._over.popleft()
            if name in self._entries and self._entries[name].forget_at == at:
                del self._entries[name]

    def _offer(self, request: HandoffRequest, entry: _Handoff, now: float) -> Transfer:
        if entry.offer:
            raise RequestIdReused(f"handoff id {request.handoff_id!r} has been used")
        offer = answered(given := terms(request), HandoffResult())
        if request.offer.ids:
            group, source = self._read(request.offer, request)
            source.stamps = source.pool.check_source(source.ids)
            entry.hold = hold = Transfer(group, source, None, *given, route="", held=True)
            hold.on_ended = partial(self._hold_ended, request.handoff_id, entry)
            offer.parts, offer.on_ended = [hold], partial(_conclude, entry, group)
            group.offers += 1
        entry.offer = offer
        return offer

    def _take(self, request: HandoffRequest, entry: _Handoff, now: float) -> Transfer:
        name, call, given = request.handoff_id, request.take, terms(request)
        if call.places:
            has_work(len(call.places), len(call.target.ids))
        if entry.take or entry.receiver_said or (entry.offer and not entry.hold):
            raise _not_on_offer(name, entry)
        group, target = self._read(call.target, request)
        check_writable(target)
        take = Transfer(group, None, target, *given, held=True)
        places = np.array(call.places, np.intp) if call.places else None
        if entry.hold:
            _check_fit(entry.hold, take, places)
        else:
            self._early.append((now + self._wait_s, name, take))
        take.answer = HandoffResult(prefilled=True)  # shown only if it succeeds
        take.on_ended = partial(self._take_ended, name, entry)
        entry.take, entry.places = take, places
        return take

    def _read(self, blocks: Blocks, request: HandoffRequest) -> tuple[Group, Side]:
        limits.IDS_PER_TRANSFER.check(len(blocks.ids))
        group = find_group(blocks.group, self._groups)
        check_attached(request.attachments, group)
        self._scheduler.check_room(2, len(blocks.ids))
        return group, read_side(blocks, group)

    def _hand_over(self, entry: _Handoff, hold: Transfer, take: Transfer, now: float) -> None:
        try:
            sender, offered = _check_fit(hold, take, entry.places)
            if hold in take.ahead() or take in hold.ahead():
                raise OverlappingBlocks(
                    "the take and its offer wait for each other, through a transfer"
                )
        except KvferryError as error:  # it has been accepted, so it cannot be refused
            self._scheduler.stop(take, error)
            return
        waiting = (claim.owner.priority for claim in offered.claim.followers if claim.owner)
        take.priority = max([take.priority, *waiting])
        places = slice(None) if entry.places is None else entry.places
        stamps = offered.stamps and np.frombuffer(offered.stamps, STAMP)[places].tobytes()
        give_source(
            take, Side(offered.pool, offered.ids[places], stamps, inherited=offered.claim), sender
        )
        assert entry.offer is not None
        entry.offer.parts, take.whole = [hold, take], entry.offer
        entry.take, entry.places, entry.receiver_said = None, None, "taken"
        self._scheduler.hand_over(hold, take, now)

    def _hold_ended(self, name: str, entry: _Handoff, hold: Transfer, now: float) -> None:
        assert hold.group is not None
        hold.group.offers -= 1
        entry.hold = None
        if isinstance(hold.error, DeadlineExceeded):
            hold.error = DeadlineExceeded(f"nobody took the offer within {hold.timeout_s:.3g} s")
        self._forget_later(name, entry, now)

    def _take_ended(self, name: str, entry: _Handoff, take: Transfer, now: float) -> None:
        if entry.take is take:
            entry.take = entry.places = None
            if entry.offer is None:  # so that one which comes after all is not kept waiting
                entry.receiver_said = entry.receiver_said or "declined"
            self._forget_later(name, entry, now)

    def _forget_later(self, name: str, entry: _Handoff, now: float) -> None:
        """The id is kept for a while, so that a side that comes late is told at once."""
        if entry.hold or entry.take:
            entry.forget_at = 0.0
        elif not entry.forget_at:
            entry.forget_at = now + limits.REQUEST_ID_RETENTION_S
            self._over.append((entry.forget_at, name))


def _check_fit(hold: Transfer, take: Transfer, places: Index | None) -> tuple[Group, Side]:
    sender, offered, receiver, target = hold.group, hold.source, take.group, take.target
    assert sender and offered and receiver and target  # noqa: PT018
    if places is None:
        has_work(len(offered.ids), len(target.ids))
    elif (place := highest(places)) >= len(offered.ids):
        raise BlockOutOfRange(f"an offer of {len(offered.ids)} blocks has no place {place}")
    if sender is receiver:
        check_writable(target, offered)
    else:
        receiver.check_can_pull_from(sender)
    return sender, offered


def _conclude(entry: _Handoff, group: Group, offer: Transfer, now: float) -> None:
    if offer.error is None:
        offer.answer = HandoffResult(taken=entry.receiver_said == "taken")
        group.handoffs[entry.receiver_said] += 1
    else:
        ran_out = isinstance(offer.error, DeadlineExceeded) and now >= offer.deadline
        group.handoffs["expired" if ran_out else "dropped"] += 1


def _not_on_offer(name: str, entry: _Handoff) -> UnknownHandoff:
    if entry.take and not (entry.offer or entry.receiver_said):
        why = "another take waits for it"
    elif entry.offer and entry.offer.error:
        why = str(entry.offer.error)
    else:
        why = f"it has been {entry.receiver_said}" if entry.receiver_said else "it holds nothing"
    return UnknownHandoff(f"handoff {name!r} is not on offer: {why}")
