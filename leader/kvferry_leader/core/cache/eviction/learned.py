"""An eviction policy that learns, as it runs, which blocks are asked for again and how soon.

It remembers the last use of far more keys than the cache holds, so what it learns does not depend
on what it evicted. A block's rate of reuse is modelled as a curve over age, times a factor for each
trait of its last use. Its worth is the most hits for each tick held that keeping it can yield.
With nothing learnt, or nothing to tell blocks apart, that is least recently used.
"""

import numpy as np
from numpy.typing import NDArray

from kvferry.validation.ids import Index
from kvferry_leader.core.cache.eviction.policy import Ages, Levels, Policy
from kvferry_leader.core.cache.index.key_table import Keys, hash_keys

_USE = np.dtype([("tag", "u4"), ("at", "u4"), ("kind", "u2"), ("uses", "u1"), ("turn", "u1")])
_USES_PER_BLOCK, _MIN_USES = 4, 1 << 20  # memory, against how far back it sees
_SAMPLE = 1 << 16  # of the remembered uses, for counting those that wait

# The traits, each counted in powers of two: a key's uses so far, the turn of its conversation,
# the new blocks in its prompt, and whether it ends the prompt.
_KINDS = 8, 6, 9, 2
_KIND_OF_USES = np.ravel_multi_index(
    ([n.bit_length() for n in range(256)], 0, 0, 0), _KINDS, "clip"
)

_AGE_EDGES = np.array([0, *np.exp2(np.arange(4, 32.5, 0.5))])
_AGE_WIDTHS = np.diff(_AGE_EDGES)
_LEVELS, _LEVELS_PER_DOUBLING = 32, 4
_LEVEL_FACTORS = np.exp2((np.arange(_LEVELS) - _LEVELS // 2) / _LEVELS_PER_DOUBLING)
_PROMPTS_OF_DOUBT = 2
_TIE_BREAK = 1e-18  # of blocks that are worth the same, the older goes first
_MIN_TICKS_PER_FIT = 2048


class LearnedPolicy(Policy):
    usual_level = _LEVELS // 2

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self._uses = np.zeros(max(_USES_PER_BLOCK * blocks, _MIN_USES), _USE)
        self.scattered = [self._uses]
        # By kind and age: the reuses seen, and the ticks that blocks spent waiting for one.
        self._hits = np.zeros((np.prod(_KINDS), len(_AGE_WIDTHS)))
        self._waited = np.zeros_like(self._hits)
        self._prompts = self._ticks = self._ticks_unfitted = 0
        self._level_of_kind = np.full(np.prod(_KINDS), self.usual_level, np.uint8)
        self._worth = np.zeros((_LEVELS, len(_AGE_EDGES) - 1))

    def asked_for(self, keys: Keys) -> Levels:
        places, tags = self._places(keys)
        last = self._uses.take(places)
        known = (last["tag"] == tags).nonzero()[0]
        last = last.take(known)
        np.add.at(self._hits.reshape(-1), self._cells(last), 1.0)
        uses = np.ones(len(keys), np.intp)
        uses[known] += np.minimum(last["uses"], 254)
        # A prompt goes on from the deepest block that has been seen, unless many others did too.
        turn = min(int(last["turn"][-1]) + 1, 255) if len(last) and last["uses"][-1] < 3 else 0
        kinds = self._remember(places, tags, uses, turn, len(keys) - len(known))
        self.clock += len(keys)
        self._prompts += 1
        self._ticks += len(keys)
        self._ticks_unfitted += len(keys)
        memory = min(self._ticks, 2 * len(self._uses))
        if self._ticks_unfitted >= max(memory // 64, _MIN_TICKS_PER_FIT):
            self._fit()
        return self._levels(kinds)

    def levels(self, keys: Keys) -> Levels:
        places, tags = self._places(keys)
        last = self._uses.take(places)
        if count := len(new := (last["tag"] != tags).nonzero()[0]):  # as decoding makes them
            uses = np.zeros(count, np.intp)
            last["kind"][new] = self._remember(places[new], tags[new], uses, 0, count)
        return self._levels(last["kind"])

    def worth(self, level: int, ages: Ages) -> NDArray[np.float64]:
        return np.asarray(np.interp(ages, _AGE_EDGES[:-1], self._worth[level]) - ages * _TIE_BREAK)

    def _levels(self, kinds: NDArray[np.integer]) -> Levels:
        """A block is of little use without those before it, so none is above them."""
        return np.maximum.accumulate(self._level_of_kind.take(kinds[::-1]))[::-1]

    def _places(self, keys: Keys) -> tuple[Index, NDArray[np.uint32]]:
        hashes = hash_keys(keys).view(np.uint32)
        return hashes[1::2].astype(np.intp) * len(self._uses) >> 32, hashes[::2] | np.uint32(1)

    def _remember(
        self, places: Index, tags: NDArray[np.uint32], uses: Index, turn: int, new: int
    ) -> Index:
        """Returns their kinds."""
        shared = np.ravel_multi_index((0, turn.bit_length(), new.bit_length(), 0), _KINDS, "clip")
        kinds: Index = _KIND_OF_USES.take(uses) + shared
        kinds[-1:] += 1
        record = np.empty(len(places), _USE)
        record["tag"], record["kind"], record["uses"], record["turn"] = tags, kinds, uses, turn
        record["at"] = self.clock & 0xFFFFFFFF
        self._uses.put(places, record)
        return kinds

    def _cells(self, uses: NDArray[np.void]) -> Index:
        ages = np.uint32(self.clock & 0xFFFFFFFF) - uses["at"]
        steps = _AGE_EDGES.searchsorted(ages, "right") - 1
        cells: Index = uses["kind"].astype(np.intp) * len(_AGE_WIDTHS) + steps
        return cells

    def _fit(self) -> None:
        ticks, self._ticks_unfitted = self._ticks_unfitted, 0
        sample = self._uses[:_SAMPLE]
        waiting = np.bincount(self._cells(sample[sample["tag"] != 0]), minlength=self._hits.size)
        self._waited += waiting.reshape(self._hits.shape) * (ticks * len(self._uses) / _SAMPLE)
        # A prompt's blocks come back together, so evidence is weighed in prompts.
        prior = _PROMPTS_OF_DOUBT * self._ticks / self._prompts
        curve, factors = _fit_rates(self._hits, self._waited, prior)
        levels = np.round(np.log2(factors) * _LEVELS_PER_DOUBLING) + self.usual_level
        self._level_of_kind = levels.clip(0, _LEVELS - 1).astype(np.uint8)
        self._worth = _best_yields(np.outer(_LEVEL_FACTORS, curve))
        kept = 0.5 ** (ticks / len(self._uses))
        self._hits *= kept
        self._waited *= kept


def _fit_rates(
    hits: NDArray[np.float64], waited: NDArray[np.float64], prior: float
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """A curve by age and a factor by kind, by iterative scaling. `prior` hits of doubt draw each
    trait's factor towards one."""
    traits = [np.ones(size) for size in _KINDS]
    factors, seen = np.ones(_KINDS), hits.sum(axis=1).reshape(_KINDS)
    for _ in range(4):
        curve = hits.sum(axis=0) / (factors.ravel() @ waited + 1e-9 + _AGE_WIDTHS * prior)
        base = (waited @ curve).reshape(_KINDS)
        for axis, trait in enumerate(traits):
            others = tuple(other for other in range(len(_KINDS)) if other != axis)
            expected = (base * factors).sum(axis=others) / trait
            traits[axis] = (seen.sum(axis=others) + prior) / (expected + prior)
            factors = factors * np.expand_dims(traits[axis] / trait, others)
    return curve, factors.ravel()


def _best_yields(rates: NDArray[np.float64]) -> NDArray[np.float64]:
    """From each age, the hits for each tick held, if it is held for as long as is best."""
    risks = np.minimum(rates * _AGE_WIDTHS, 0.999)
    reach = np.cumprod(1 - risks, axis=1) / (1 - risks)
    hits, held = reach * risks, reach * (1 - risks / 2) * _AGE_WIDTHS
    later = np.triu(np.ones((len(_AGE_WIDTHS),) * 2))
    yields = (hits[:, None] * later).cumsum(axis=2) / (
        (held[:, None] * later).cumsum(axis=2) + 1e-300
    )
    return np.maximum.accumulate(yields.max(axis=2)[:, ::-1], axis=1)[:, ::-1]
