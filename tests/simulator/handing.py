"""Engines that hand blocks to each other, and call in any order, twice or never."""

import itertools
from dataclasses import dataclass

from kvferry import KvferryError
from kvferry.v1.handoff_pb2 import Decline, HandoffRequest, Take
from kvferry.v1.types_pb2 import Blocks
from tests.simulator.model import BY_ID


@dataclass
class Deal:
    name: str
    epoch: int
    source: Blocks
    target: Blocks
    places: list | None
    offer: object = None
    pasts: list | None = None  # of the offered blocks, when they were offered
    take: object = None  # the oracle's record


def named(blocks):
    return [(blocks.group, blocks.pool, block) for block in blocks.ids]


class HandoffUser:
    def __init__(self, world):
        self._world, self._rng, self._oracle = world, world.rng, world.oracle
        self._names = map(str, itertools.count())
        self._deals = []
        self._by_offer = {}

    def act(self):
        self._deals = [deal for deal in self._deals[-2:] if deal.epoch == self._world.core.epoch]
        if not self._deals or self._rng.random() < 0.3:
            self._deals.append(self._new_deal())
        deal = self._rng.choice(self._deals)
        self._rng.choices([self._offer, self._take, self._decline], [6, 5, 1])[0](deal)
        if deal.offer and deal.take and not deal.take.ended and not deal.take.checked:
            places = deal.places or range(len(deal.target.ids))
            deal.take.sources = [named(deal.source)[place] for place in places]
            deal.take.pasts, deal.take.checked = [deal.pasts[place] for place in places], True

    def ended(self, transfer):
        self._world.seen["prefilled"] += (
            getattr(transfer.answer, "prefilled", False) and not transfer.error
        )
        if (deal := self._by_offer.pop(transfer, None)) and deal.take:
            take = deal.take.transfer
            assert take.ended or not take.whole, "an offer ended while it was being taken"
            assert transfer.settled <= (take.settled or not take.whole), "it was freed too early"

    def _new_deal(self):
        rng, (sender, receiver) = self._rng, self._world.two_groups()
        pools = rng.choices(["host", "disk", "engine"], k=2)
        offered = rng.sample(range(BY_ID), rng.randint(0, 3))
        places = rng.choice([None, rng.sample(range(len(offered)), rng.randint(0, len(offered)))])
        wanted = rng.sample(range(BY_ID), len(offered if places is None else places))
        source = Blocks(group=sender, pool=pools[0], ids=offered)
        target = Blocks(group=receiver, pool=pools[1], ids=wanted)
        return Deal(next(self._names), self._world.core.epoch, source, target, places)

    def _offer(self, deal):
        if offer := self._call(deal, offer=deal.source):
            assert deal.offer is None, "an id served twice"
            deal.offer, deal.pasts = offer, self._oracle.pasts(named(deal.source))
            self._oracle.accepted(offer, deal.epoch, [], [], checked=False)
            self._by_offer[offer] = deal

    def _take(self, deal):
        take = self._call(deal, take=Take(target=deal.target, places=deal.places))
        if take and deal.target.ids:
            assert not (deal.take and deal.take.transfer.whole), "an offer was taken twice"
            targets = named(deal.target)
            deal.take = self._oracle.accepted(take, deal.epoch, [], targets, checked=False)

    def _decline(self, deal):
        self._call(deal, decline=Decline())

    def _call(self, deal, **call):
        world, timeout_s = self._world, self._rng.choice([0.5, 3, 6])
        request = HandoffRequest(handoff_id=deal.name, timeout_s=timeout_s, **call)
        try:
            return world.core.submit(request, world.now)
        except KvferryError as error:
            world.seen[f"refused {error.reason}"] += 1
            return None
