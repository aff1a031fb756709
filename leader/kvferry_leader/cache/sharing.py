"""Like caches of several groups as one. A block is borrowed only where the group lacks its own."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvferry.v1 import cache_pb2 as pb
from kvferry.validation import limits
from kvferry_leader.cache.tiers import Tier
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.index.hit_rules import Presence
from kvferry_leader.core.cache.index.key_table import Keys
from kvferry_leader.core.cache.index.tree import Grid, Hit, Tree, any_tier
from kvferry_leader.core.groups import Group

_KEYS_IN_FIRST_PAGE = 256


@dataclass(eq=False)
class Holder:
    """Where a cache's blocks lie. Once it is closed, its slots may hold anything."""

    group: Group
    tiers: list[Tier]
    tree: Tree
    # If the cache has been reset: for each leader's epoch, the first stamp that came after that.
    stored_since: dict[int, int]
    closed: bool = False

    def lends_to(self, other: "Holder") -> bool:
        same_rules = self.tree.rules.signature == other.tree.rules.signature
        return same_rules and not self.closed and other.group.can_pull_from(self.group)

    def held_for(self, borrower: "Holder", keys: Keys) -> Grid:
        """Return the slots of these full blocks, but for those stored before `borrower`'s reset."""
        grid = self.tree.held(keys)
        for index, tier in enumerate(self.tiers if borrower.stored_since and grid.any() else ()):
            slots = grid[:, :, index]
            found = slots != 0
            epochs, stamps = block_metadata.store_times(tier.notes(slots[found].astype(np.intp))).T
            after_reset = np.zeros(len(stamps), bool)
            for epoch, first_stamp in borrower.stored_since.items():
                after_reset |= (epochs == np.uint64(epoch)) & (stamps >= np.uint64(first_stamp))
            slots[found] *= after_reset
        return grid


class Share(NamedTuple):
    """The slots that one cache gives to a hit."""

    holder: Holder
    grid: Grid


def borrow(
    holder: Holder, hit: Hit, keys: Keys, lenders: Sequence[Holder]
) -> tuple[Hit, list[Share]]:
    """A longer hit, with the loans that it needs; or else the same. Changes nothing.

    Whatever a longer hit needs from before the end of this one, this one needs too, and so has.
    """
    tree, start = holder.tree, hit.blocks
    if not (offered := _search_lenders(holder, keys[start:], lenders)):
        return hit, []
    own = tree.held(keys[: start + len(offered[0].grid)])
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


def held_by_any(lenders: Iterable[Holder], borrower: Holder, keys: Keys) -> Presence:
    """Tell which of these blocks some lender has for `borrower`."""
    present = np.zeros((len(keys), borrower.tree.rules.groups), bool)
    for lender in lenders:
        present |= any_tier(lender.held_for(borrower, keys))
    return present


def locate(keys: Keys, holders: Sequence[Holder]) -> pb.CacheResult:
    """Tell how many tokens of a prompt each of these caches can serve by itself."""
    found: dict[Holder, list[Presence]] = {holder: [] for holder in holders}
    searching = list(holders)
    for page in _pages(keys, searching):
        for holder in searching:
            found[holder].append(any_tier(holder.tree.held(page)))
        searching[:] = [h for h in searching if h.tree.rules.continues(found[h][-1]).all()]
    answer = pb.CacheResult()
    for holder, pages in found.items():
        blocks = holder.tree.rules.longest(np.concatenate(pages)) if pages else 0
        answer.tokens_by_group[holder.group.name] = blocks * holder.tree.rules.block_tokens
    return answer


def _search_lenders(borrower: Holder, keys: Keys, lenders: Sequence[Holder]) -> list[Share]:
    """Return what lenders have of these blocks, up to a gap that no hit can go past.

    The grids all have one length. Lenders that have nothing are left out.
    """
    found: list[list[Grid]] = [[] for _ in lenders]
    searched = 0
    for page in _pages(keys, lenders):
        for lender, grids in zip(lenders, found, strict=True):
            grids.append(lender.held_for(borrower, page))
        if (searched := searched + len(page)) == len(keys):
            break
        present = any_tier(borrower.tree.held(page))
        for grids in found:
            present |= any_tier(grids[-1])
        if not borrower.tree.rules.continues(present).all():
            break
    return [
        Share(lender, np.concatenate(grids))
        for lender, grids in zip(lenders, found, strict=True)
        if any(grid.any() for grid in grids)
    ]


def _pages(keys: Keys, searching: Sequence[Holder]) -> Iterator[Keys]:
    """Yield ever longer runs of `keys`, until one call has done as much work as it may.

    Each run is charged once for every cache in `searching`, which the caller may shorten.
    """
    start, length, budget = 0, _KEYS_IN_FIRST_PAGE, limits.BLOCKS_SEARCHED_PER_CALL
    while start < len(keys) and searching:
        blocks_per_key = sum(holder.tree.rules.groups for holder in searching)
        if not (length := min(length, budget // blocks_per_key)):
            return
        yield keys[start : start + length]
        start, budget, length = start + length, budget - length * blocks_per_key, 4 * length
