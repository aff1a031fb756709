"""Remote hits: extends a hit with blocks from the caches of other groups that serve the same model.

A block is taken from another group only where the group's own cache lacks it. The protocol and the
metrics call such blocks "borrowed".
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from kvferry.v1 import cache_pb2 as pb
from kvferry.validation import limits
from kvferry_leader.core.cache.directory import KeyDirectory
from kvferry_leader.core.cache.index.hit_rules import Presence
from kvferry_leader.core.cache.index.key_table import Keys
from kvferry_leader.core.cache.index.tree import Hit, in_any_tier
from kvferry_leader.core.cache.sources import CacheSource, HitPart

_KEYS_IN_FIRST_PAGE = 256
_KEYS_IN_FIRST_DIRECTORY_PAGE = 8  # Most searches end at their first key.
_MAX_CACHES_ASKED = 64


class SharedCaches:
    """Owns the directory of the caches whose groups have data ports, and searches them."""

    def __init__(self) -> None:
        self.directory = KeyDirectory()
        self._sources: dict[int, CacheSource] = {}  # by bit

    def add(self, source: CacheSource) -> None:
        """Keep the directory up to date with a new cache's keys, of which it has none yet."""
        source.bit = self.directory.new_bit()
        self._sources[source.bit] = source
        source.tree.key_table.on_added = partial(self.directory.add, source.bit)
        source.tree.key_table.on_removed = partial(self.directory.remove, source.bit)

    def remove(self, source: CacheSource) -> None:
        if self._sources.pop(source.bit, None):
            key_table = source.tree.key_table
            key_table.on_added = key_table.on_removed = None
            self.directory.retire(source.bit, key_table.all_keys())
            source.bit = 0

    def search(self, receiver: CacheSource, keys: Keys, by_identity: bool) -> list[HitPart]:
        """Return what other groups have of these blocks, up to a hole that no hit can go past.

        The groups that have most come first, so that a load pulls from few. Groups that have
        nothing are left out.
        """
        if not receiver.bit:
            return []
        holders: list[int] = []
        while len(holders) < len(keys):
            start = len(holders)
            page = self.directory.holders(keys[start : 8 * start or _KEYS_IN_FIRST_DIRECTORY_PAGE])
            if receiver.tree.rules.has_full_attention and 0 in page:
                holders += page[: page.index(0)]
                break
            holders += page
        if not holders:
            return []
        keys, parts = keys[: len(holders)], []
        present = in_any_tier(receiver.tree.find_full_blocks(keys))
        for part in self._ask_holders(receiver, keys, holders, present, by_identity):
            parts.append(part)
            if receiver.tree.rules.longest_hit(present) == len(keys):
                break
        return sorted(parts, key=lambda part: -in_any_tier(part.grid).sum())

    def add_present(
        self, receiver: CacheSource, keys: Keys, present: Presence, by_identity: bool
    ) -> None:
        """Mark in `present` those of these blocks that another group could serve `receiver`."""
        if receiver.bit:
            holders = self.directory.holders(keys)
            list(self._ask_holders(receiver, keys, holders, present, by_identity))

    def search_staying(self, receiver: CacheSource, keys: Keys) -> tuple[Presence, list[HitPart]]:
        """Return which of these blocks the groups that stay could serve `receiver`, and where."""
        present = np.zeros((len(keys), receiver.tree.rules.layer_group_count), bool)
        if not receiver.bit:
            return present, []
        leaving = sum(s.bit for s in self._sources.values() if s.group.is_expected_to_leave)
        holders = [bits & ~leaving for bits in self.directory.holders(keys)]
        by_identity = bool(receiver.group.identities)
        return present, list(self._ask_holders(receiver, keys, holders, present, by_identity))

    def cached_elsewhere(self, receiver: CacheSource, keys: Keys) -> Presence:
        """Tell which of these blocks a group that stays could serve `receiver`."""
        return self.search_staying(receiver, keys)[0]

    def may_have_hit(self, sources: Iterable[CacheSource], keys: Keys) -> list[CacheSource]:
        """Leave out the caches that are known to lack a first block which they would need."""
        holders = self.directory.holders(keys[:1])[0] if len(keys) else 0
        return [
            source
            for source in sources
            if source.bit & holders or not (source.bit and source.tree.rules.has_full_attention)
        ]

    def _ask_holders(
        self,
        receiver: CacheSource,
        keys: Keys,
        holders: list[int],
        present: Presence,
        by_identity: bool,
    ) -> Iterator[HitPart]:
        """Ask the holders of the keys that are not wholly `present`, and add their blocks to it.

        The keys are covered from the first one on, so a search that is cut short has a prefix. The
        holders that are left over are then asked in the same way, for what is still missing.
        """
        max_asked = limits.BLOCKS_SEARCHED_PER_CALL // max(present.size, 1)
        untried, covered = ~receiver.bit, 0
        for _ in range(min(max_asked, _MAX_CACHES_ASKED)):
            missing = np.flatnonzero(~present.all(axis=1))
            rows = np.roll(missing, -missing.searchsorted(covered)).tolist()
            start = next((row for row in rows if holders[row] & untried), None)
            if start is None:
                return
            candidates, end = _holders_of_longest_run(holders, start, untried)
            bit = _next_bit_after(receiver.bit, candidates)
            untried &= ~bit
            source = self._sources.get(bit)
            if source and source.can_serve(receiver, by_identity):
                covered, grid = end, source.find_for(receiver, keys)
                present |= in_any_tier(grid)
                if grid.any():
                    yield HitPart(source, grid)


def _holders_of_longest_run(holders: list[int], start: int, among: int) -> tuple[int, int]:
    """Return the caches that have the most consecutive keys from `start`, and where those end."""
    end = start
    while end < len(holders) and among & holders[end]:
        among &= holders[end]
        end += 1
    return among, end


def _next_bit_after(own_bit: int, bits: int) -> int:
    """Return the lowest of `bits` above `own_bit`, or else the lowest of all.

    Each group thus prefers a different holder, which spreads the pulls of a popular prefix.
    """
    choices = bits & ~(own_bit - 1) or bits
    return choices & -choices


def extend_hit(
    local: CacheSource, hit: Hit, keys: Keys, candidates: Sequence[HitPart]
) -> tuple[Hit, list[HitPart]]:
    """Return the longest hit that other sources make possible, and the parts that they contribute.

    This changes nothing. `candidates` is what they have of the blocks after the local hit, with the
    preferred source first. Whatever a longer hit needs from before that point, the local hit needs
    too and so has.
    """
    tree, start = local.tree, hit.blocks
    if not candidates:
        return hit, []
    own = tree.find_full_blocks(keys[: start + max(len(part.grid) for part in candidates)])
    present = in_any_tier(own)
    for candidate in candidates:
        present[start:][: len(candidate.grid)] |= in_any_tier(candidate.grid)
    blocks = tree.rules.longest_hit(present)
    if blocks <= start:
        return hit, []

    needed = np.arange(blocks)[:, None] >= blocks - tree.rules.blocks_needed()
    missing = needed & ~in_any_tier(own[:blocks])
    parts = []
    for source, found in candidates:
        grid = np.zeros((blocks, *found.shape[1:]), found.dtype)
        grid[start:][: len(found)] = found[: blocks - start]
        grid *= missing[:, :, None]
        if grid.any():
            parts.append(HitPart(source, grid))
            missing &= ~in_any_tier(grid)
    hints = [(position, tokens) for position, tokens in hit.hints if position >= blocks]
    return Hit(blocks, 0, own[:blocks] * needed[:, :, None], hints), parts


def locate(keys: Keys, sources: Sequence[CacheSource], shared: SharedCaches) -> pb.CacheResult:
    """Tell a router how many tokens of a prompt each of these caches can serve by itself."""
    found: dict[CacheSource, list[Presence]] = {source: [] for source in sources}
    searching = shared.may_have_hit(sources, keys)
    for page in _pages(keys, searching):
        for source in searching:
            found[source].append(in_any_tier(source.tree.find_full_blocks(page)))
        searching[:] = [s for s in searching if s.tree.rules.can_continue_past(found[s][-1]).all()]
    result = pb.CacheResult()
    for source, pages in found.items():
        rules = source.tree.rules
        blocks = rules.longest_hit(np.concatenate(pages)) if pages else 0
        result.tokens_by_group[source.group.name] = blocks * rules.block_tokens
    return result


def _pages(keys: Keys, searching: Sequence[CacheSource]) -> Iterator[Keys]:
    """Yield ever longer runs of `keys`, until one request has done as much work as it may.

    Each run is charged once for every cache in `searching`, which the caller may shorten.
    """
    start, length, budget = 0, _KEYS_IN_FIRST_PAGE, limits.BLOCKS_SEARCHED_PER_CALL
    while start < len(keys) and searching:
        blocks_per_key = sum(source.tree.rules.layer_group_count for source in searching)
        length = min(length, budget // blocks_per_key)
        if not length:
            return
        yield keys[start : start + length]
        start, budget, length = start + length, budget - length * blocks_per_key, 4 * length
