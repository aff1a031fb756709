"""The KV events of one group, through resets of its cache and the loss of its workers.

A cache's index is replaced whenever the cache is reset or a worker joins. The feed then clears what
routers know, carries the tokens over to the new index once that has been restored, and announces
the blocks that are still there. A new leader is the same case, except that its tokens come from a
file. So a router is never left with a block that has been lost, whatever it had been told.
"""

from collections import deque
from typing import NamedTuple

from kvferry.v1.cache_pb2 import CacheResult
from kvferry_leader.core.cache.cache import Cache
from kvferry_leader.core.cache.events.announcer import Announcer
from kvferry_leader.core.cache.events.node_queue import NodeQueue
from kvferry_leader.core.cache.events.token_table import TokenTable
from kvferry_leader.core.cache.events.values import AllBlocksCleared, Event, TokenPage
from kvferry_leader.core.cache.events.walk import Walk
from kvferry_leader.core.cache.index.key_table import Keys
from kvferry_leader.core.cluster.group import Group

# An index may be replaced again before its predecessor's tokens have been carried over.
_MAX_EARLIER_TABLES = 4


class Scan(NamedTuple):
    """A walk over a feed's blocks, which is void once the feed has another `version`."""

    version: int
    walk: Walk


class EventFeed:
    """Produces one group's KV events. Each method does a bounded amount of work.

    It owns the announcer of the group's index, and the tokens of the indexes before that one.

    Whenever `has_events` is false, a router that has applied every event knows exactly the blocks
    that the group can serve and whose tokens have been sent. A group that is not ready serves none.
    """

    def __init__(self, group: Group) -> None:
        self.version = 0  # This rises whenever routers must forget what they have been told.
        self._group = group
        self._current: tuple[Cache, Announcer] | None = None
        self._earlier: deque[tuple[TokenTable, Walk]] = deque(maxlen=_MAX_EARLIER_TABLES)
        self._must_clear = True
        # These are the states of the group that the events so far are based on.
        self._was_ready = True
        self._stalled_tiers: list[int] = []

    # Calls from the cache

    def follow(self, cache: Cache | None) -> None:
        """Report on this new cache from now on. None means that the group has no cache."""
        if self._current:
            _, announcer = self._current
            announcer.close()
            if (table := announcer.table).count:
                self._earlier.append((table, Walk(table, table.page_blocks)))
        self._current = None
        if cache:
            pools = [tier.pool.name for tier in cache.tiers]
            self._current = cache, Announcer(cache.tree, pools, cache.layer_groups)
        self._clear()

    def learn(self, page: TokenPage) -> None:
        """Keep the tokens of those of these blocks that are cached or being stored."""
        if self._current:
            self._current[1].learn(page)

    def on_lookup(self, keys: Keys, tokens: TokenPage | None, hit: CacheResult) -> None:
        """Keep a lookup's tokens, and say in its result which block of the hit first lacks any."""
        if tokens:
            self.learn(tokens)
        if self._current and hit.blocks:
            cache, announcer = self._current
            lacking = announcer.table.lacking(cache.tree.find_nodes(keys[: hit.blocks]))
            if len(lacking):
                hit.tokens_wanted_from = int(lacking[0])

    # Live events

    @property
    def has_events(self) -> bool:
        """Whether `take_events` has work to do, though one call of it may yet return nothing."""
        if self._must_clear or self._was_ready != self._group.ready:
            return True
        if not (self._current and self._group.ready):
            return False
        cache, announcer = self._current
        return (
            announcer.has_events
            or cache.tree.stalled_tiers != self._stalled_tiers
            or (bool(self._earlier) and cache.restorer.done)
        )

    def take_events(self) -> list[Event]:
        """Return the next batch of events, which the caller must publish."""
        if self._was_ready and not self._group.ready:
            self._clear()
            if self._current:
                self._current[1].start_over()
        self._was_ready = self._group.ready
        if self._must_clear:
            self._must_clear = False
            return [AllBlocksCleared()]
        if not (self._current and self._group.ready):
            return []
        cache, announcer = self._current
        if cache.tree.stalled_tiers != self._stalled_tiers:
            self._stalled_tiers = cache.tree.stalled_tiers
            announcer.sweep()
        if self._earlier and cache.restorer.done:
            table, walk = self._earlier[0]
            announcer.learn(table.page(walk.step(table)))
            if walk.done:
                self._earlier.popleft()
        return announcer.take_events()

    # Snapshots, for a subscriber that has missed events

    def start_scan(self) -> Scan | None:
        """Begin a walk over all the blocks, or return None if the group has no cache."""
        if not self._current:
            return None
        _, announcer = self._current
        return Scan(self.version, Walk(announcer.table, announcer.page_blocks))

    def next_announced(self, scan: Scan) -> list[Event] | None:
        """Return events that repeat the scan's next page of blocks, or None if it is over.

        Blocks change during a scan. A subscriber is right about all of them once it has also
        applied the live events that were taken after the scan began.
        """
        if not self._current or scan.version != self.version or scan.walk.done:
            return None
        _, announcer = self._current
        return announcer.repeat(scan.walk.step(announcer.table))

    # Saving the tokens for a later leader

    @property
    def is_restored(self) -> bool:
        """Whether the index has all the group's blocks, and the tokens of the earlier indexes."""
        if not (self._current and self._group.ready):
            return False
        return self._current[0].restorer.done and not self._earlier

    def next_tokens(self, scan: Scan) -> TokenPage | None:
        """Return the tokens of the scan's next page of blocks, or None if it is over."""
        if not self._current or scan.version != self.version or scan.walk.done:
            return None
        table = self._current[1].table
        return table.page(scan.walk.step(table))

    def take_unsaved(self) -> TokenPage | None:
        """Return the next page of tokens that have not been saved, and count them as saved."""
        if not (self._current and self.unsaved_blocks):
            return None
        _, announcer = self._current
        table = announcer.table
        return table.page(table.with_tokens(announcer.unsaved.take(table.page_blocks)))

    def mark_all_saved(self) -> None:
        """Count all the tokens so far as saved, because the caller is about to scan them."""
        if self._current:
            _, announcer = self._current
            announcer.unsaved = NodeQueue(announcer.table.rows)

    # Counts, for the metrics

    @property
    def unsaved_blocks(self) -> int:
        return len(self._current[1].unsaved) if self._current else 0

    @property
    def blocks_with_tokens(self) -> int:
        return self._current[1].table.count if self._current else 0

    @property
    def blocks_without_tokens(self) -> int:
        """The keys in the index that cannot be published, those of partial blocks among them."""
        return len(self._current[0].tree) - self.blocks_with_tokens if self._current else 0

    def _clear(self) -> None:
        self.version += 1
        self._must_clear = True
