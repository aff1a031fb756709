"""Like caches of several groups as one. A block is borrowed only where the group lacks its own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvferry.v1 import cache_pb2 as pb
from kvferry_leader.cache.index import Keys
from kvferry_leader.cache.reading import read_keys
from kvferry_leader.cache.tiers import Tier
from kvferry_leader.cache.tree import Grid, Hit, Tree, any_tier
from kvferry_leader.core.groups import Group


@dataclass(eq=False)
class Holder:
    """Where a cache's blocks lie. Once it is closed, its slots may hold anything."""

    group: Group
    tiers: list[Tier]
    tree: Tree
    closed: bool = False

    def lends_to(self, other: "Holder") -> bool:
        same_rules = self.tree.rules.signature == other.tree.rules.signature
        return same_rules and not self.closed and other.group.can_pull_from(self.group)


class Share(NamedTuple):
    """The slots that one cache gives to a hit."""

    holder: Holder
    grid: Grid


def borrow(tree: Tree, hit: Hit, keys: Keys, lenders: Sequence[Holder]) -> tuple[Hit, list[Share]]:
    """A longer hit, with the loans that it needs; or else the same. Changes nothing.

    Whatever a longer hit needs from before the end of this one, this one needs too, and so has.
    """
    start, rest = hit.blocks, keys[hit.blocks :]
    offered = [Share(lender, lender.tree.held(rest)) for lender in lenders if len(rest)]
    if not (offered := [share for share in offered if share.grid.any()]):
        return hit, []
    own = tree.held(keys)
    present = any_tier(own)
    for _, grid in offered:
        present[start:] |= any_tier(grid)
    if (blocks := tree.rules.longest(present)) <= start:
        return hit, []

    needed = np.arange(blocks)[:, None] >= blocks - tree.rules.needed()
    lacking = (needed & ~any_tier(own[:blocks]))[start:]
    loans = []
    for lender, grid in sorted(offered, key=lambda share: -any_tier(share.grid).sum()):
        if (taken := lacking & any_tier(grid[: len(lacking)])).any():
            lent = grid[: len(lacking)] * taken[:, :, None]
            loans.append(Share(lender, np.pad(lent, [(start, 0), (0, 0), (0, 0)])))
            lacking &= ~taken
    hints = [hint for hint in hit.hints if hint[0] >= blocks]
    return Hit(blocks, 0, own[:blocks] * needed[:, :, None], hints), loans


def locate(call: pb.Locate, holders: Iterable[Holder]) -> pb.CacheResult:
    answer = pb.CacheResult()
    for holder in holders:
        tree, rules = holder.tree, holder.tree.rules
        blocks = rules.longest(any_tier(tree.held(read_keys(call.keys, rules))))
        answer.tokens_by_group[holder.group.name] = blocks * rules.block_tokens
    return answer
