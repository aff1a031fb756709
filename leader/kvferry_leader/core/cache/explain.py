"""Answers an operator's question of why a prompt misses. It changes nothing."""

from collections.abc import Iterable, Iterator

import numpy as np

from kvferry.errors import KvferryError
from kvferry.types.state import OBJECT_STORE
from kvferry.v1.cache_pb2 import Explanation, TierMatch
from kvferry_leader.core.cache.cache import Cache
from kvferry_leader.core.cache.index.hit_rules import HitRules, Presence
from kvferry_leader.core.cache.index.key_table import Keys
from kvferry_leader.core.cache.sources import CacheSource
from kvferry_leader.core.cache.totals import AFTER_GAP, MISS_REASONS, Totals
from kvferry_leader.core.cluster.sharing import check_can_pull

_FROM_BEFORE_RESET = "some of its blocks are from before a reset of the asking group"


def explain(
    cache: Cache,
    totals: Totals,
    all_caches: Iterable[Cache],
    keys: Keys,
    by_identity: bool,
    now: float,
) -> Explanation:
    """Say what a lookup of these keys would hit, what ends that hit, and what each tier has."""
    tree = cache.tree
    local_hit = tree.match(keys, root=np.zeros((1, 2), np.uint64))
    hit, _, _ = cache.extend_hit(local_hit, keys, by_identity, now)
    reasons = totals.miss_reasons(tree, keys[hit.blocks :], not cache.restorer.done)
    gaps = reasons[reasons != AFTER_GAP]
    explanation = Explanation(hit_blocks=hit.blocks)
    if len(reasons):
        explanation.reason = MISS_REASONS[gaps[0] if len(gaps) else AFTER_GAP]

    explanation.matches.extend(_match_tiers(cache.source, keys, problem=""))
    for other in all_caches:
        if other is not cache and other.tree.find_nodes(keys).any():
            problem = _why_unusable(cache.source, other.source, keys, by_identity)
            explanation.matches.extend(_match_tiers(other.source, keys, problem))
    if any(cache.source.group.object_stores):
        explanation.matches.append(_match_object_store(cache, keys, by_identity))
    return explanation


def _match_tiers(source: CacheSource, keys: Keys, problem: str) -> Iterator[TierMatch]:
    """Yield what each tier of a cache has of these blocks. `problem` is why they are of no use."""
    tree = source.tree
    grid = tree.all_slots_of(tree.find_nodes(keys))
    for tier in source.tiers:
        match = _match(tree.rules, tree.filled[grid[:, :, tier.number]])
        match.group, match.tier = source.group.name, tier.pool.name
        is_stalled = tier.number in tree.stalled_tiers
        match.problem = "a disk of the group does not answer" if is_stalled else problem
        yield match


def _match_object_store(cache: Cache, keys: Keys, by_identity: bool) -> TierMatch:
    store, match = cache.object_tier.source, TierMatch()
    if store:
        present = store.namespace.index.has(keys)
        match = _match(cache.tree.rules, present)
        usable = store.find_for(cache.source, keys, by_identity)[:, :, 0] != 0
        if (present & ~usable).any():
            match.problem = f"{_FROM_BEFORE_RESET}, or are of another model id"
    match.tier, match.problem = OBJECT_STORE, cache.object_tier.problem or match.problem
    return match


def _match(rules: HitRules, present: Presence) -> TierMatch:
    held_blocks = int(np.count_nonzero(present.any(axis=1)))
    return TierMatch(prefix_blocks=rules.longest_hit(present), held_blocks=held_blocks)


def _why_unusable(asker: CacheSource, other: CacheSource, keys: Keys, by_identity: bool) -> str:
    """Return why a lookup would not take all of these blocks from another group, or ""."""
    try:
        check_can_pull(asker.group, other.group, by_identity)
    except KvferryError as error:
        return str(error)
    if not asker.bit:
        return f"group {asker.group.name} has no data ports; start its workers with --peer-listen"
    if asker.tree.rules.signature != other.tree.rules.signature:
        return "its cache has another block size or other layer groups"
    if not other.can_serve(asker, by_identity):
        return "a pull from it has failed lately"
    if (other.find_for(asker, keys) != other.tree.find_full_blocks(keys)).any():
        return _FROM_BEFORE_RESET
    return ""
