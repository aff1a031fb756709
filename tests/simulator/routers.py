"""Routers that follow each group's KV events, at any pace, among all else that happens."""

import random
import struct
from collections import defaultdict
from itertools import takewhile

import numpy as np

from kvferry.v1 import cache_pb2 as pb
from kvferry_leader.core.cache.events.requests import read_tokens
from kvferry_leader.monitoring.events.wire import encode_batch
from tests.events.router import DISK, HOST, Router

ACTIONS = {"publish": 10, "save": 3, "reload": 3, "join": 3, "supply_tokens": 1, "check": 2}
BLOCK_TOKENS = 2
# A cache user's keys are the nodes of a binary tree, in which the parent of n is n // 2.
PATHS = range(2, 16)
LEAVES = range(8, 16)


def key_of(path):
    return struct.pack("<QQ", path, 0)


def ancestry(path):
    return [path >> up for up in reversed(range(path.bit_length() - 1))]


def tokens_of(paths):
    return [token for path in paths for token in (path % 2, 7)]


def salt_of(path):
    return "tenant" if ancestry(path)[0] == 3 else None


def payload(events):
    return encode_batch(0, events).payload


class Routers:
    """It has randomness of its own, so that a seed's other steps do not depend on it."""

    def __init__(self, world, seed):
        self._world, self._rng = world, random.Random(f"routers {seed}")
        self._enabled = self._rng.random() < 0.8
        self.page_blocks = self._rng.choice([1, 3, 512])  # Small pages leave more room for races.
        self._routers = defaultdict(Router)  # By group, as is the rest. They outlive leaders.
        self._files = defaultdict(list)

    def on_new_leader(self):
        if self._enabled:
            self._world.core.caches.enable_feeds()
        self._to_reload = {group: list(pages) for group, pages in self._files.items()}
        self._joining = {}  # A late router, its snapshot, and the live batches that it must apply.

    def tokens_to_send(self, keys, first):
        """Return the tokens of a prompt's blocks from `first` on. Some callers send none."""
        paths = [struct.unpack("<QQ", key)[0] for key in keys]
        if paths[0] not in PATHS or self._rng.random() < 0.15:
            return None
        ids = np.array(tokens_of(paths[first:]), "<u4").tobytes()
        return pb.BlockTokens(first_block=first, ids=ids, cache_salt=salt_of(paths[0]))

    def act(self):
        if (feeds := self._world.core.caches.feeds) and self._rng.random() < 0.2:
            action = self._rng.choices(list(ACTIONS), list(ACTIONS.values()))[0]
            getattr(self, action)(*self._rng.choice(list(feeds.items())))

    def check_all(self):
        for group, feed in self._world.core.caches.feeds.items():
            self.check(group, feed)

    def publish(self, group, feed):
        if feed.has_events and (events := feed.take_events()):
            self._routers[group].apply(batch := payload(events))
            if group in self._joining:
                self._joining[group][2].append(batch)

    def save(self, group, feed):
        if page := feed.take_unsaved():
            self._files[group].append(page)

    def reload(self, group, feed):
        """Give a new leader a page that an earlier one saved, whatever has happened since."""
        if feed.is_restored and self._to_reload.get(group):
            before = feed.blocks_with_tokens
            feed.learn(self._to_reload[group].pop())
            self._world.seen["tokens reloaded"] += feed.blocks_with_tokens - before

    def join(self, group, feed):
        """Take a late router's snapshot one step further. At its end, it must know as much."""
        if group not in self._joining:
            if scan := feed.start_scan():
                self._joining[group] = Router(), scan, []
            return
        late, scan, _ = self._joining[group]
        if (events := feed.next_announced(scan)) is not None:
            late.apply(payload(events))
            return
        self._drain(group, feed)
        for batch in self._joining.pop(group)[2]:
            late.apply(batch)
        assert late.blocks == self._routers[group].blocks, "a late router has another picture"
        self._world.seen["snapshot"] += bool(late.blocks)

    def supply_tokens(self, group, feed):
        """Ask the core directly, since a lookup would change what the cache evicts next."""
        keys = [key_of(path) for path in ancestry(self._rng.choice(LEAVES))]
        hit = pb.CacheResult(blocks=len(keys))
        feed.on_lookup(as_keys(keys), None, hit)
        if hit.HasField("tokens_wanted_from"):
            tokens = self.tokens_to_send(keys, hit.tokens_wanted_from)
            lookup = pb.Lookup(keys=b"".join(keys), tokens=tokens)
            rules = self._world.core.caches.states[group].cache.tree.rules
            feed.on_lookup(as_keys(keys), read_tokens([lookup], rules), hit)
            self._world.seen["tokens supplied"] += bool(tokens)

    def check(self, group, feed):
        """A router that is up to date knows just the blocks that have tokens, and their tiers."""
        self._drain(group, feed)
        router, core = self._routers[group], self._world.core
        cache = core.caches.states[group].cache
        if not core.cluster.groups[group].ready:
            assert not router.blocks, "a router has blocks of a group that is not ready"
            return
        expected = defaultdict(dict)
        keys = as_keys([key_of(path) for path in PATHS])
        has_tokens = feed._current[1].table.has_tokens[cache.tree.find_nodes(keys)]
        for row, layer, tier in np.argwhere(cache.tree.find_full_blocks(keys)).tolist():
            if has_tokens[row]:
                path = PATHS[row]
                content = path // 2 if path > 3 else None, tuple(tokens_of([path])), salt_of(path)
                expected[(HOST, DISK)[tier], layer][path] = *content, None
        assert router.blocks == expected, "a router is wrong about a block"
        if cache.tree.rules.layer_group_count == 1:
            self._compare_with_locate(group, dict(zip(PATHS, has_tokens, strict=True)))

    def _compare_with_locate(self, group, has_tokens):
        paths = ancestry(self._rng.choice(LEAVES))
        locate = pb.Locate(keys=b"".join(map(key_of, paths)))
        core, request = self._world.core, pb.CacheRequest(group=group, locate=locate)
        result = core.caches.admit(request, core.cluster.groups[group], self._world.now).result
        hit = paths[: result.tokens_by_group[group] // BLOCK_TOKENS]
        expected = BLOCK_TOKENS * len(list(takewhile(has_tokens.get, hit)))
        anywhere, on_host = (
            self._routers[group].overlap(tokens_of(paths), BLOCK_TOKENS, media, salt_of(paths[0]))
            for media in ([HOST, DISK], [HOST])
        )
        assert anywhere == expected, "a router disagrees with locate"
        self._world.seen.update({"router hit": anywhere, "router hit on disk": anywhere - on_host})

    def _drain(self, group, feed):
        for _ in range(100):
            if not feed.has_events:
                return
            self.publish(group, feed)
        raise AssertionError("a feed of events never drained")


def as_keys(keys):
    return np.frombuffer(b"".join(keys), "<u8").reshape(-1, 2)
