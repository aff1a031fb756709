"""A cache on the leader's core alone, whose events a router follows."""

from kvferry import Prompt
from kvferry.types.prompt import encode_block_tokens
from kvferry_leader.monitoring.events.wire import encode_batch
from tests.cache.scripted import BLOCK_TOKENS, ScriptedCache
from tests.events.router import Router
from tests.leader.script import Script


def tokens(start, blocks):
    return range(start, start + blocks * BLOCK_TOKENS)


def prompt(start, blocks, **names):
    return Prompt(tokens(start, blocks), BLOCK_TOKENS, **names)


class Followed(ScriptedCache):
    """A cache whose stores have tokens, with a router that follows it."""

    def __init__(self, **options):
        script = Script()
        script.core.caches.enable_feeds()
        super().__init__(script, **options)
        self.reset()
        self.router, self.feed = Router(), script.core.caches.feeds[self.name]
        self.publish()

    def request(self, prompt, first=0, **fields):
        sent = encode_block_tokens(prompt, first, len(prompt.keys))
        return self.store_request(prompt.keys, first, tokens=sent, **fields)

    def put(self, prompt, first=0, **fields):
        self.script.finish(self.call(store=self.request(prompt, first, **fields)))

    def batches(self):
        while self.feed.has_events:
            yield self.router.apply(encode_batch(0, self.feed.take_events()).payload)

    def publish(self):
        return [event for batch in self.batches() for event in batch]

    def blocks_known(self, start, blocks, **query):
        self.publish()
        return self.router.overlap(tokens(start, blocks), BLOCK_TOKENS, **query) // BLOCK_TOKENS

    def snapshot(self):
        late, scan = Router(), self.feed.start_scan()
        while (events := self.feed.next_announced(scan)) is not None:
            late.apply(encode_batch(0, events).payload)
        return late
