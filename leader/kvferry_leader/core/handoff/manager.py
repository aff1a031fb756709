"""Pairs each offer with its take, whichever of the two calls arrives first.

An offer starts as a held copy that has only a source. It never runs, and only claims the blocks
for reading, so that later writes wait. A take starts as a held copy that has only a target, and no
source yet. When both are there, the take's copy gets the offered blocks as its source and inherits
the offer's claim and deadline. From then on both operations wait for that one copy, so an offer
ends, and settles, only when nothing reads its blocks any more.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from kvferry.errors import (
    BlockOutOfRange,
    DeadlineExceeded,
    FormatMismatch,
    InvalidRequest,
    KvferryError,
    OverlappingBlocks,
    RequestIdReused,
    UnknownHandoff,
)
from kvferry.v1.handoff_pb2 import HandoffRequest, HandoffResult
from kvferry.v1.transfer_pb2 import GroupState
from kvferry.v1.types_pb2 import Blocks
from kvferry.validation import limits
from kvferry.validation.ids import STAMP, Index, highest
from kvferry.validation.requests import check_counts, check_id
from kvferry_leader.core.cluster.cluster import Cluster
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.sharing import check_can_pull
from kvferry_leader.core.transfers.admission import (
    check_attached,
    check_writable,
    find_blocks,
    read_options,
)
from kvferry_leader.core.transfers.copy import HELD, NO_ROUTE, Copy, PoolBlocks
from kvferry_leader.core.transfers.manager import TransferManager
from kvferry_leader.core.transfers.operation import Operation

# These are the ways in which an offer can end, as the metrics name them.
OUTCOMES = "taken", "declined", "expired", "dropped"


@dataclass(slots=True)
class Handoff:
    """The state of one handoff id."""

    id: str
    offer: Operation | None = None
    sender: Group | None = None  # This is the offer's group, unless the offer is empty.
    offer_is_waiting: bool = False  # The offer holds blocks, and no receiver has answered.
    waiting_take: Operation | None = None  # This take has not been paired with the offer yet.
    # The take wants the offered blocks at these indexes, or all if None. In the protocol: `places`.
    indexes: Index | None = None
    receiver_answer: str = ""  # This is "taken" or "declined", once it can no longer change.
    forget_at: float = 0.0  # This is zero while either side is waiting.


@dataclass
class _GroupCounts:
    waiting_offers: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)


class HandoffManager:
    """Owns every handoff by its id. An id can be offered once and taken once."""

    def __init__(self, transfers: TransferManager, cluster: Cluster, take_wait_s: float) -> None:
        """A take that arrives first waits for `take_wait_s` for its offer."""
        self._transfers, self._cluster, self._take_wait_s = transfers, cluster, take_wait_s
        self._handoffs: dict[str, Handoff] = {}
        self._counts: WeakKeyDictionary[Group, _GroupCounts] = WeakKeyDictionary()
        # Each of these two queues is in the order of its times.
        self._early_takes: deque[tuple[float, str, Operation]] = deque()
        self._finished_ids: deque[tuple[float, str]] = deque()

    def __len__(self) -> int:
        return len(self._handoffs)

    def submit(self, request: HandoffRequest, now: float) -> Operation:
        """Start the operation of an offer, a take or a decline, and pair it if possible."""
        handoff_id = check_id(request.handoff_id, "handoff")
        handoff = self._handoffs.get(handoff_id)
        if handoff is None:
            limits.HANDOFF_IDS.check(len(self._handoffs) + 1)
            handoff = Handoff(handoff_id)
        match request.WhichOneof("call"):
            case "offer":
                operation = self._admit_offer(request, handoff)
            case "take" if request.take.target.ids or request.take.places:
                operation = self._admit_take(request, handoff, now)
            case "take" | "decline" as call:  # Neither a decline nor an empty take copies anything.
                operation = Operation((), read_options(request), HandoffResult())
                answer = "taken" if call == "take" else "declined"
                handoff.receiver_answer = handoff.receiver_answer or answer
            case _:
                raise InvalidRequest("the request names no call: offer, take or decline")
        self._handoffs[handoff_id] = handoff
        self._transfers.start(operation, now, request)
        self._pair(handoff, now)
        return operation

    def on_operation_ended(self, handoff: Handoff, operation: Operation, now: float) -> None:
        """Update a handoff whose offer or take has ended."""
        if operation is handoff.offer:
            self._on_offer_ended(handoff, operation, now)
        elif operation is handoff.waiting_take:
            handoff.waiting_take = handoff.indexes = None
            if handoff.offer is None:  # An offer that arrives after all must not be kept waiting.
                handoff.receiver_answer = handoff.receiver_answer or "declined"
        self._schedule_forgetting(handoff, now)

    def stop_waiting(self, error: KvferryError, group: Group | None = None) -> None:
        """Fail the unpaired offers and takes of one group, or of all, because it is shutting down.

        The calls that they wait for could only be refused.
        """
        for handoff in self._handoffs.values():
            waiting_offer = handoff.offer if handoff.offer_is_waiting else None
            for operation in (waiting_offer, handoff.waiting_take):
                if operation and group in (None, operation.copies[0].group):
                    self._transfers.stop(operation, error)

    def tick(self, now: float) -> None:
        """Fail the takes whose offers have not come in time, and forget old ids."""
        while self._early_takes and self._early_takes[0][0] <= now:
            _, handoff_id, take = self._early_takes.popleft()
            if take.copies[0].state == HELD:
                message = f"no offer {handoff_id!r} came within {self._take_wait_s:g} s"
                self._transfers.stop(take, UnknownHandoff(message))
        while self._finished_ids and self._finished_ids[0][0] <= now:
            at, handoff_id = self._finished_ids.popleft()
            if handoff_id in self._handoffs and self._handoffs[handoff_id].forget_at == at:
                del self._handoffs[handoff_id]

    def describe(self, group: Group, state: GroupState) -> None:
        """Add the group's handoffs to a state that has its copies counted already."""
        if counts := self._counts.get(group):
            state.offers = counts.waiting_offers
            state.waiting -= counts.waiting_offers  # An offer's held copy is no waiting transfer.
            state.handoffs.update(counts.outcomes)

    def _admit_offer(self, request: HandoffRequest, handoff: Handoff) -> Operation:
        if handoff.offer:
            raise RequestIdReused(f"handoff id {handoff.id!r} has been used")
        offer = Operation((), read_options(request), HandoffResult(), is_offer=True)
        if request.offer.ids:
            group, source = self._find_blocks(request.offer, request)
            source.stamps = source.pool.check_readable(source.ids)
            offer.copies, offer.context = (Copy(group, source, None, state=HELD),), handoff
            handoff.sender, handoff.offer_is_waiting = group, True
            self._counts.setdefault(group, _GroupCounts()).waiting_offers += 1
        handoff.offer = offer
        return offer

    def _admit_take(self, request: HandoffRequest, handoff: Handoff, now: float) -> Operation:
        call, options = request.take, read_options(request)
        if call.places:
            check_counts(len(call.places), len(call.target.ids))
        offer_is_over = handoff.offer and not handoff.offer_is_waiting
        if handoff.waiting_take or handoff.receiver_answer or offer_is_over:
            raise _not_on_offer(handoff)
        group, target = self._find_blocks(call.target, request)
        check_writable(target)
        copy = Copy(group, None, target, NO_ROUTE, state=HELD)
        take = Operation((copy,), options, HandoffResult(prefilled=True), context=handoff)
        indexes = np.array(call.places, np.intp) if call.places else None
        if handoff.offer:
            _check_take_fits(handoff.offer.copies[0], copy, indexes)
        else:
            self._early_takes.append((now + self._take_wait_s, handoff.id, take))
        handoff.waiting_take, handoff.indexes = take, indexes
        return take

    def _find_blocks(self, blocks: Blocks, request: HandoffRequest) -> tuple[Group, PoolBlocks]:
        limits.IDS_PER_TRANSFER.check(len(blocks.ids))
        group = self._cluster.find_group(blocks.group)
        check_attached(request.attachments, group)
        self._transfers.check_room(2, len(blocks.ids))
        return group, find_blocks(blocks, group)

    def _pair(self, handoff: Handoff, now: float) -> None:
        """Act on a handoff's two sides, as far as both are there and neither is being stopped."""
        offer, take = handoff.offer, handoff.waiting_take
        if offer and handoff.offer_is_waiting and offer.copies[0].error is None:
            if handoff.receiver_answer:
                self._stop_counting_as_waiting(handoff)
                self._transfers.scheduler.finish_held(offer.copies[0], now)
            elif take and take.copies[0].error is None:
                self._hand_over(handoff, offer, take, now)
        elif take and (offer or handoff.receiver_answer):
            self._transfers.stop(take, _not_on_offer(handoff))
        self._schedule_forgetting(handoff, now)

    def _hand_over(self, handoff: Handoff, offer: Operation, take: Operation, now: float) -> None:
        """Give the take's copy the offered blocks as its source, and let it run."""
        (held,), (taker,) = offer.copies, take.copies
        try:
            offered = _check_take_fits(held, taker, handoff.indexes)
            if held in taker.dependencies() or taker in held.dependencies():
                raise OverlappingBlocks(
                    "the take and its offer wait for each other, through a transfer"
                )
        except KvferryError as error:  # The take has been accepted, so it cannot be refused.
            self._transfers.stop(take, error)
            return
        # The copies that waited for the offer will now wait for the take.
        waiters = (claim.owner.priority for claim in offered.claim.dependents if claim.owner)
        taker.priority = max([taker.priority, *waiters])
        wanted = slice(None) if handoff.indexes is None else handoff.indexes
        stamps = offered.stamps and np.frombuffer(offered.stamps, STAMP)[wanted].tobytes()
        taker.set_source(PoolBlocks(offered.pool, offered.ids[wanted], stamps), held.group)
        handoff.waiting_take, handoff.indexes, handoff.receiver_answer = None, None, "taken"
        self._stop_counting_as_waiting(handoff)
        self._transfers.hand_over(offer, take, now)

    def _on_offer_ended(self, handoff: Handoff, offer: Operation, now: float) -> None:
        timed_out = isinstance(offer.error, DeadlineExceeded)
        if handoff.offer_is_waiting:
            self._stop_counting_as_waiting(handoff)
            if timed_out:
                timeout_s = offer.options.timeout_s
                offer.error = DeadlineExceeded(f"nobody took the offer within {timeout_s:.3g} s")
        if offer.error is None:
            offer.result = HandoffResult(taken=handoff.receiver_answer == "taken")
            outcome = handoff.receiver_answer
        else:
            outcome = "expired" if timed_out and now >= offer.deadline else "dropped"
        self._counts_of_sender(handoff).outcomes[outcome] += 1

    def _stop_counting_as_waiting(self, handoff: Handoff) -> None:
        handoff.offer_is_waiting = False
        self._counts_of_sender(handoff).waiting_offers -= 1

    def _counts_of_sender(self, handoff: Handoff) -> _GroupCounts:
        assert handoff.sender is not None
        return self._counts[handoff.sender]

    def _schedule_forgetting(self, handoff: Handoff, now: float) -> None:
        """Keep a finished handoff's id for a while, so that a late call is answered at once."""
        if handoff.offer_is_waiting or handoff.waiting_take:
            handoff.forget_at = 0.0
        elif not handoff.forget_at:
            handoff.forget_at = now + limits.REQUEST_ID_TTL_S
            self._finished_ids.append((handoff.forget_at, handoff.id))


def _check_take_fits(held: Copy, taker: Copy, indexes: Index | None) -> PoolBlocks:
    """Raise unless the take can copy the offered blocks. Return those blocks."""
    offered, target = held.source, taker.target
    assert offered is not None
    assert target is not None
    if indexes is None:
        check_counts(len(offered.ids), len(target.ids))
    elif (index := highest(indexes)) >= len(offered.ids):
        raise BlockOutOfRange(f"an offer of {len(offered.ids)} blocks has no place {index}")
    ours, theirs = target.pool.identity, offered.pool.identity
    by_identity = bool(ours and theirs)
    if by_identity and ours != theirs:
        raise FormatMismatch(
            f"the offer is from an engine of identity {theirs!r}, and this one has {ours!r}. Hand"
            " off between engines that have the same weights, version and settings",
            field="identity",
        )
    if held.group is taker.group:
        check_writable(target, offered)
    else:
        check_can_pull(taker.group, held.group, by_identity)
    return offered


def _not_on_offer(handoff: Handoff) -> UnknownHandoff:
    if handoff.waiting_take and not (handoff.offer or handoff.receiver_answer):
        why = "another take waits for it"
    elif handoff.offer and handoff.offer.error:
        why = str(handoff.offer.error)
    elif handoff.receiver_answer:
        why = f"it has been {handoff.receiver_answer}"
    else:
        why = "it holds nothing"
    return UnknownHandoff(f"handoff {handoff.id!r} is not on offer: {why}")
