"""Engines that hand blocks to each other, and call in any order, twice or never."""

import itertools
from dataclasses import dataclass

from kvferry import KvferryError
from kvferry.v1.handoff_pb2 import Decline, HandoffRequest, Take
from kvferry.v1.types_pb2 import Blocks
from tests.simulator.model_worker import RESERVED_BLOCKS
from tests.simulator.oracle import only_copy


@dataclass
class Handoff:
    name: str
    epoch: int
    source: Blocks
    target: Blocks
    places: list | None
    offer: object = None
    histories: list | None = None  # of the offered blocks, when they were offered
    take: object = None  # the oracle's record

    @property
    def is_paired(self):
        """Whether the take has been given the offered blocks, so that both wait for one copy."""
        return bool(self.offer and self.take and self.take.copy in self.offer.copies)


def named(blocks):
    return [(blocks.group, blocks.pool, block) for block in blocks.ids]


class HandoffUser:
    def __init__(self, world):
        self._world, self._rng, self._oracle = world, world.rng, world.oracle
        self._names = map(str, itertools.count())
        self._handoffs = []
        self._by_offer = {}

    def act(self):
        self._handoffs = [
            handoff for handoff in self._handoffs[-2:] if handoff.epoch == self._world.core.epoch
        ]
        if not self._handoffs or self._rng.random() < 0.3:
            self._handoffs.append(self._new_handoff())
        handoff = self._rng.choice(self._handoffs)
        self._rng.choices([self._offer, self._take, self._decline], [6, 5, 1])[0](handoff)
        if handoff.offer and handoff.take and not handoff.take.ended and not handoff.take.checked:
            places = handoff.places or range(len(handoff.target.ids))
            handoff.take.sources = [named(handoff.source)[place] for place in places]
            handoff.take.histories, handoff.take.checked = (
                [handoff.histories[place] for place in places],
                True,
            )

    def ended(self, operation):
        self._world.seen["prefilled"] += (
            getattr(operation.result, "prefilled", False) and not operation.error
        )
        if (handoff := self._by_offer.pop(operation, None)) and handoff.take:
            take, paired = handoff.take.operation, handoff.is_paired
            assert take.ended or not paired, "an offer ended while it was being taken"
            assert operation.settled <= (take.settled or not paired), "it was freed too early"

    def _new_handoff(self):
        rng, (sender, receiver) = self._rng, self._world.two_groups()
        pools = rng.choices(["host", "disk", "engine"], k=2)
        offered = rng.sample(range(RESERVED_BLOCKS), rng.randint(0, 3))
        places = rng.choice([None, rng.sample(range(len(offered)), rng.randint(0, len(offered)))])
        wanted = rng.sample(range(RESERVED_BLOCKS), len(offered if places is None else places))
        source = Blocks(group=sender, pool=pools[0], ids=offered)
        target = Blocks(group=receiver, pool=pools[1], ids=wanted)
        return Handoff(next(self._names), self._world.core.epoch, source, target, places)

    def _offer(self, handoff):
        if offer := self._call(handoff, offer=handoff.source):
            assert handoff.offer is None, "an id served twice"
            handoff.offer, handoff.histories = offer, self._oracle.histories(named(handoff.source))
            self._oracle.accepted(offer, None, handoff.epoch, [], [], checked=False)
            self._by_offer[offer] = handoff

    def _take(self, handoff):
        take = self._call(handoff, take=Take(target=handoff.target, places=handoff.places))
        if take and handoff.target.ids:
            assert not handoff.is_paired, "an offer was taken twice"
            targets = named(handoff.target)
            handoff.take = self._oracle.accepted(
                take, only_copy(take), handoff.epoch, [], targets, checked=False
            )

    def _decline(self, handoff):
        self._call(handoff, decline=Decline())

    def _call(self, handoff, **call):
        world, timeout_s = self._world, self._rng.choice([0.5, 3, 6])
        request = HandoffRequest(handoff_id=handoff.name, timeout_s=timeout_s, **call)
        try:
            return world.submit_request(request)
        except KvferryError as error:
            world.seen[f"refused {error.reason}"] += 1
            return None
