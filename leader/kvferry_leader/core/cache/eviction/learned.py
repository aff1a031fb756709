"""An eviction policy that learns, as it runs, which blocks are looked up again and how soon.

`Policy` defines ticks, levels and scores. This policy derives them in five steps:

1. A *history* table records the last use of far more keys than the cache holds, so that what the
   policy learns does not depend on what it has evicted.
2. Each use has four *features*: how often the key has been looked up, the turn of its conversation,
   how many of the prompt's blocks were new, and whether the block ends the prompt. A combination of
   their values is a *category*.
3. For each category and age, the policy counts the reuses that it saw, and the *exposure*: the
   ticks that keys spent waiting to be reused. Reuses divided by exposure is a rate of reuse.
4. From time to time it fits `rate = curve[age] * factor[category]` to those counts. This is a
   proportional hazards model, and a category's factor is the product of one for each feature.
5. A block's level is its category's factor on a logarithmic scale. Its score is the most hits for
   each tick of storage that keeping it can be expected to yield.

For example, suppose that the curve halves every 1,000 ticks, that blocks from a conversation's
third turn have the factor 2, and that blocks from a first turn have the factor 1/2. Their levels
are 20 and 12, and in units of the curve's starting value they score about:

    a third-turn block, 1,000 ticks old    2 * 1/2 = 1       evicted last
    a first-turn block, just used          1/2 * 1 = 1/2
    a third-turn block, 3,000 ticks old    2 * 1/8 = 1/4     evicted first

Until the first fit, and whenever the features tell no blocks apart, this policy behaves as LRU.
"""

import numpy as np
from numpy.typing import NDArray

from kvferry.validation.ids import Index
from kvferry_leader.core.cache.eviction.keys import Keys, hash_keys
from kvferry_leader.core.cache.eviction.policy import Ages, Levels, Policy

Floats = NDArray[np.float64]

# A key's last use. The history is a hash table in which a new key overwrites its row's record.
_HISTORY_RECORD = np.dtype(
    [
        ("tag", "u4"),  # Part of the key's hash, to recognise the key. An empty row has 0.
        ("tick", "u4"),  # The low 32 bits of the clock.
        ("category", "u2"),
        ("lookups", "u1"),  # How often the key has been looked up, up to 255.
        ("turn", "u1"),
    ]
)
_TICK_MASK = 0xFFFFFFFF
# A longer history sees reuse at greater ages, and takes more memory.
_HISTORY_ROWS_PER_BLOCK = 4
_MIN_HISTORY_ROWS = 1 << 20
# Exposure is estimated from this many rows. Keys are hashed, so any rows are a fair sample.
_SAMPLED_ROWS = 1 << 16

# The number of values of each feature: lookups, turn, new blocks, and whether the block is last.
# The first three are bucketed by bit length (0, 1, 2-3, 4-7, ...), and the top bucket has no limit.
# A category is a flat index into an array of this shape.
_FEATURE_SIZES = 8, 6, 9, 2
# For each count of lookups, this has the category in which the other three features are 0.
_CATEGORY_BY_LOOKUPS = np.ravel_multi_index(
    ([lookups.bit_length() for lookups in range(256)], 0, 0, 0), _FEATURE_SIZES, "clip"
)
# A block that has been looked up this often is taken for a shared prefix, such as a system prompt.
_LOOKUPS_OF_SHARED_PREFIX = 3

# Ages are bucketed too: one bucket below 16 ticks, and then two for each doubling.
_AGE_EDGES = np.array([0, *np.exp2(np.arange(4, 32.5, 0.5))])
_AGE_WIDTHS = np.diff(_AGE_EDGES)

_LEVEL_COUNT = 32
_LEVELS_PER_DOUBLING = 4
# The factor that each level stands for. The middle level has the factor 1.
_LEVEL_FACTORS = np.exp2((np.arange(_LEVEL_COUNT) - _LEVEL_COUNT // 2) / _LEVELS_PER_DOUBLING)

# The fit's prior, that every factor is 1, weighs as much as the reuse of this many average prompts.
_PRIOR_PROMPTS = 2
_FIT_ITERATIONS = 4
_MIN_TICKS_PER_FIT = 2048
# Each tick of age lowers a score by this much, so that of two equal blocks the older is evicted.
_AGE_TIE_BREAK = 1e-18


class LearnedPolicy(Policy):
    """Evicts the block that is expected to yield the fewest hits for the time that it is kept.

    It owns the history, the counts and the fitted model, whose sizes are fixed by `blocks`, the
    cache's capacity. None of them is saved, so a new leader learns afresh.
    """

    default_level = _LEVEL_COUNT // 2

    def __init__(self, blocks: int) -> None:
        super().__init__(blocks)
        rows = max(_HISTORY_ROWS_PER_BLOCK * blocks, _MIN_HISTORY_ROWS)
        self._history = np.zeros(rows, _HISTORY_RECORD)
        # The smallest history is quick to fault in, and should cost nothing until it is used.
        self.arrays_to_prefault = [self._history] if rows > _MIN_HISTORY_ROWS else []

        # These counts are indexed by [category, age bucket].
        self._reuses = np.zeros((np.prod(_FEATURE_SIZES), len(_AGE_WIDTHS)))
        self._exposure = np.zeros_like(self._reuses)
        self._prompts_seen = 0
        self._ticks_seen = 0  # Unlike `clock`, this is not inherited from an earlier policy.
        self._ticks_since_fit = 0

        # These are the results of the last fit. Scores are indexed by [level, age bucket].
        self._level_by_category = np.full(np.prod(_FEATURE_SIZES), self.default_level, np.uint8)
        self._scores = np.zeros((_LEVEL_COUNT, len(_AGE_WIDTHS)))

    def on_lookup(self, keys: Keys) -> Levels:
        """Count a reuse of each key in the history, record this use, and refit if it is time."""
        rows, tags = self._rows_and_tags(keys)
        records = self._history.take(rows)
        known = (records["tag"] == tags).nonzero()[0]
        last_uses = records.take(known)
        np.add.at(self._reuses.reshape(-1), self._count_indices(last_uses), 1.0)

        lookups = np.ones(len(keys), np.intp)
        lookups[known] += np.minimum(last_uses["lookups"], 254)
        # A prompt is the next turn of the conversation that last used its deepest known block. If
        # that block is a shared prefix, or there is none, the prompt starts a new conversation.
        turn = 0
        if len(last_uses) and last_uses["lookups"][-1] < _LOOKUPS_OF_SHARED_PREFIX:
            turn = min(int(last_uses["turn"][-1]) + 1, 255)
        categories = _categories(lookups, turn, len(keys) - len(known))
        self._record_uses(rows, tags, lookups, turn, categories)

        self.clock += len(keys)
        self._prompts_seen += 1
        self._ticks_seen += len(keys)
        self._ticks_since_fit += len(keys)
        # Fits become rarer as evidence builds up, since each new tick then changes the model less.
        ticks_of_evidence = min(self._ticks_seen, 2 * len(self._history))
        if self._ticks_since_fit >= max(ticks_of_evidence // 64, _MIN_TICKS_PER_FIT):
            self._fit()
        return self._levels_along_prompt(categories)

    def levels(self, keys: Keys, call_of_key: Index | None = None) -> Levels:
        """Return the blocks' levels according to their last recorded use.

        Keys that are not in the history are added with no lookups. That is usual for the blocks
        that an engine fills while decoding, which are stored without ever having been looked up.
        """
        rows, tags = self._rows_and_tags(keys)
        records = self._history.take(rows)
        new = (records["tag"] != tags).nonzero()[0]
        if len(new):
            lookups = np.zeros(len(new), np.intp)
            if call_of_key is None:
                categories = _categories(lookups, 0, len(new))
            else:
                categories = _categories_of_new_blocks(call_of_key[new])
            self._record_uses(rows[new], tags[new], lookups, 0, categories)
            records["category"][new] = categories
        return self._levels_along_prompt(records["category"], call_of_key)

    def score(self, level: int, ages: Ages) -> Floats:
        """Return the expected hits for each tick of storage, interpolated between age buckets."""
        scores = np.interp(ages, _AGE_EDGES[:-1], self._scores[min(level, _LEVEL_COUNT - 1)])
        return np.asarray(scores - ages * _AGE_TIE_BREAK)

    def _levels_along_prompt(
        self, categories: NDArray[np.integer], call_of_key: Index | None = None
    ) -> Levels:
        """Return the levels of consecutive blocks, each raised to the highest level after it.

        A block is of little use without the blocks before it, so those must not be evicted sooner.
        """
        levels = self._level_by_category.take(categories[::-1])
        if call_of_key is None:
            return np.maximum.accumulate(levels)[::-1]
        # The higher bits rise from each prompt to the one before it, which restarts the maximum.
        return np.maximum.accumulate(-call_of_key[::-1] << 8 | levels).astype(np.uint8)[::-1]

    def _rows_and_tags(self, keys: Keys) -> tuple[Index, NDArray[np.uint32]]:
        """Return each key's row in the history, and its tag, from the two halves of its hash."""
        halves = hash_keys(keys).view(np.uint32)
        rows = halves[1::2].astype(np.intp) * len(self._history) >> 32
        tags = halves[::2] | np.uint32(1)  # A tag is never 0, which marks an empty row.
        return rows, tags

    def _record_uses(
        self, rows: Index, tags: NDArray[np.uint32], lookups: Index, turn: int, categories: Index
    ) -> None:
        """Write a use of these blocks to the history."""
        records = np.empty(len(rows), _HISTORY_RECORD)
        records["tag"] = tags
        records["tick"] = self.clock & _TICK_MASK
        records["category"] = categories
        records["lookups"] = lookups
        records["turn"] = turn
        self._history.put(rows, records)

    def _count_indices(self, records: NDArray[np.void]) -> Index:
        """Return each record's [category, current age bucket], as a flat index into the counts."""
        ages = np.uint32(self.clock & _TICK_MASK) - records["tick"]
        age_buckets = _AGE_EDGES.searchsorted(ages, "right") - 1
        indices: Index = records["category"].astype(np.intp) * len(_AGE_WIDTHS) + age_buckets
        return indices

    def _fit(self) -> None:
        """Add the exposure since the last fit, refit the model, and let old evidence fade."""
        ticks, self._ticks_since_fit = self._ticks_since_fit, 0
        # Each key in the sample is taken to have waited all those ticks in its present age bucket.
        sample = self._history[:_SAMPLED_ROWS]
        indices = self._count_indices(sample[sample["tag"] != 0])
        waiting = np.bincount(indices, minlength=self._reuses.size).reshape(self._reuses.shape)
        self._exposure += waiting * (ticks * len(self._history) / _SAMPLED_ROWS)

        # A prompt's blocks are reused together, so they count as one observation, not as many.
        prior_reuses = _PRIOR_PROMPTS * self._ticks_seen / self._prompts_seen
        curve, factors = _fit_rates(self._reuses, self._exposure, prior_reuses)
        levels = np.round(np.log2(factors) * _LEVELS_PER_DOUBLING) + self.default_level
        self._level_by_category = levels.clip(0, _LEVEL_COUNT - 1).astype(np.uint8)
        self._scores = _best_hits_per_tick(np.outer(_LEVEL_FACTORS, curve))

        # The counts have a half-life of one tick for each row, so the model follows the workload.
        decay = 0.5 ** (ticks / len(self._history))
        self._reuses *= decay
        self._exposure *= decay


def _categories(lookups: Index, turn: int, new_blocks: int) -> Index:
    """Return the categories of consecutive blocks that end a prompt."""
    # Flat indices add up, so the features that the whole prompt shares are one offset.
    prompt_features = 0, turn.bit_length(), new_blocks.bit_length(), 0
    prompt_offset = np.ravel_multi_index(prompt_features, _FEATURE_SIZES, "clip")
    categories: Index = _CATEGORY_BY_LOOKUPS.take(lookups) + prompt_offset
    categories[-1:] += 1  # This sets the last feature for the block that ends the prompt.
    return categories


def _categories_of_new_blocks(call_of_key: Index) -> Index:
    """Return what `_categories` gives for each prompt's new blocks, for many prompts at once."""
    bit_lengths = np.frexp(np.bincount(call_of_key)[call_of_key])[1]
    ends_prompt = np.append(call_of_key[1:] != call_of_key[:-1], True)
    return np.asarray(
        np.ravel_multi_index((0, 0, bit_lengths, ends_prompt), _FEATURE_SIZES, "clip")
    )


def _fit_rates(reuses: Floats, exposure: Floats, prior_reuses: float) -> tuple[Floats, Floats]:
    """Return a curve by age bucket and a factor by category, whose product is the rate of reuse.

    The method is iterative scaling: each feature's factors in turn are set to the ratio of the
    observed reuses to those that the rest of the model expects. `prior_reuses` is added to both
    sides of that ratio, which keeps a factor near 1 until there is evidence.
    """
    factors_by_feature = [np.ones(size) for size in _FEATURE_SIZES]
    factors = np.ones(_FEATURE_SIZES)
    observed = reuses.sum(axis=1).reshape(_FEATURE_SIZES)
    for _ in range(_FIT_ITERATIONS):
        # The prior adds exposure without reuses, which keeps the curve low at rarely seen ages.
        weighted_exposure = factors.ravel() @ exposure + 1e-9 + _AGE_WIDTHS * prior_reuses
        curve = reuses.sum(axis=0) / weighted_exposure
        expected_from_curve = (exposure @ curve).reshape(_FEATURE_SIZES)
        for feature, old in enumerate(factors_by_feature):
            other_features = tuple(axis for axis in range(len(_FEATURE_SIZES)) if axis != feature)
            expected = (expected_from_curve * factors).sum(axis=other_features) / old
            new = (observed.sum(axis=other_features) + prior_reuses) / (expected + prior_reuses)
            factors_by_feature[feature] = new
            factors = factors * np.expand_dims(new / old, other_features)
    return curve, factors.ravel()


def _best_hits_per_tick(rates: Floats) -> Floats:
    """Turn rates of reuse into scores. Both are indexed by [level, age bucket].

    Suppose that a block is kept from its present age until it is reused or reaches some age limit.
    Its score is the expected hits divided by the expected ticks of storage, under the best limit.
    So a block whose reuse is unlikely now, but likely a little later, still scores well.
    """
    reuse_chance = np.minimum(rates * _AGE_WIDTHS, 0.999)
    # This is the chance that a block reaches the start of each bucket without having been reused.
    survival = np.cumprod(1 - reuse_chance, axis=1) / (1 - reuse_chance)
    hits = survival * reuse_chance
    ticks_kept = survival * (1 - reuse_chance / 2) * _AGE_WIDTHS

    # These sums are indexed by [level, present age bucket, last bucket in which the block is kept].
    from_present_age = np.triu(np.ones((len(_AGE_WIDTHS),) * 2))
    total_hits = (hits[:, None] * from_present_age).cumsum(axis=2)
    total_ticks = (ticks_kept[:, None] * from_present_age).cumsum(axis=2)
    best = (total_hits / (total_ticks + 1e-300)).max(axis=2)
    # A score must not rise with age, so each age gets the best score of any greater age.
    return np.maximum.accumulate(best[:, ::-1], axis=1)[:, ::-1]
