"""Plays a trace against the leader's own index and eviction policy, without workers or bytes."""

import itertools
from collections.abc import Iterator

import numpy as np

from kvferry.types.layers import POLICIES, FullAttention, encode_layer_group
from kvferry_bench.replay.trace import Trace
from kvferry_leader.core.cache.eviction.registry import new_policy
from kvferry_leader.core.cache.index.hit_rules import HitRules
from kvferry_leader.core.cache.index.tree import Tree


def play(trace: Trace, blocks: int, policy: str) -> Iterator[int]:
    """Simulate a cache of `blocks` blocks, and yield how many blocks of each request were hits.

    All blocks of a request are stored after its lookup.
    """
    rules, root = HitRules([encode_layer_group(FullAttention())], 1), np.zeros((1, 2), np.uint64)
    blocks = min(blocks, sum(map(len, trace)))  # The trace could never fill more than this.
    tree = Tree(rules, [blocks], new_policy(POLICIES[policy], blocks))
    tree.slots.unpin(np.arange(blocks) + 1)
    for ids in trace:
        keys = np.stack([ids, np.ones_like(ids)], axis=1)
        yield tree.match(keys, root).blocks
        tree.slots.policy.on_lookup(keys)  # The store that follows assigns the blocks' levels.
        stored = tree.allocate(keys, 0, np.ones((len(keys), 1), bool), 0).slots
        tree.mark_filled(stored)
        tree.slots.unpin(stored)


def max_hit_blocks(trace: Trace) -> int:
    """Return how many blocks of the trace would be hits in a cache of unlimited capacity."""
    seen: set[int] = set()
    hits = 0
    for ids in trace:
        hits += sum(1 for _ in itertools.takewhile(seen.__contains__, ids.tolist()))
        seen.update(ids.tolist())
    return hits
