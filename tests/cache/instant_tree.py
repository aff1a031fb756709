"""A tree whose stores finish at once, with plain values for keys."""

import numpy as np

from kvferry import FullAttention
from kvferry.types.layers import encode_layer_group, encode_retention
from kvferry_leader.core.cache.eviction.policy import Policy
from kvferry_leader.core.cache.index.hit_rules import HitRules
from kvferry_leader.core.cache.index.tree import PartialBlock, Tree, slots_in
from tests.cache.invariants import check_tree

ROOT = 0


def as_keys(names):
    return np.array([[name, 1] for name in names], np.uint64).reshape(-1, 2)


class InstantTree:
    """Wraps a `Tree` for tests of hits and eviction. A key is given as an integer."""

    def __init__(self, capacity, layers=()):
        rules = HitRules(
            [encode_layer_group(layer) for layer in layers or [FullAttention()]], block_tokens=4
        )
        self.tree, self.now = Tree(rules, [capacity], Policy(capacity)), 0.0
        self.tree.slots.unpin(np.arange(capacity) + 1)

    def admit(self, names, wanted=None, retention=(), first=0, tail=None):
        """`wanted` has a string of ones and zeros for each layer group."""
        wanted = wanted or ["1" * len(names)] * self.tree.rules.layer_group_count
        wanted = np.array([[bit == "1" for bit in bits] for bits in wanted], bool).T
        tail = tail and PartialBlock(len(names) - 1, tail[0], as_keys([tail[1]]))
        ranges = encode_retention(retention)
        return self.tree.allocate(as_keys(names), first, wanted, self.now, ranges, tail)

    def store(self, *arguments, **options):
        allocation = self.admit(*arguments, **options)
        self.tree.mark_filled(allocation.slots)
        self.tree.slots.unpin(allocation.slots)
        check_tree(self.tree)
        return allocation

    def match(self, names, tails=()):
        tails = [
            PartialBlock(position, tokens, as_keys([name])) for position, tokens, name in tails
        ]
        return self.tree.match(as_keys(names), as_keys([ROOT]), tails)

    def lookup(self, names, retention=(), tails=()):
        hit = self.match(names, tails)
        self.tree.touch(
            hit.grid,
            self.tree.slots.policy.on_lookup(as_keys(names)),
            0,
            encode_retention(retention),
            self.now,
        )
        return hit

    def slots(self, name):
        return slots_in(self.tree._grid[self.tree.key_table.find(as_keys([name]))])

    def holds(self, *names):
        return [name for name in names if len(self.slots(name))]

    def wait(self, seconds):
        self.now += seconds
        self.tree.slots.expire_retention(self.now)
