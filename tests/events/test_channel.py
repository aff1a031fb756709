"""One group's sockets, stepped by hand, with subscribers that fall behind."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from kvferry.validation import limits
from kvferry_leader.core.cache.events import token_table
from kvferry_leader.monitoring.events.channel import Channel
from kvferry_leader.monitoring.events.ports import ANY_PORTS
from tests.events.followed import Followed, prompt
from tests.events.subscriber import Subscriber
from tests.support import wait_until


class Stepped:
    def __init__(self, context, **options):
        self.cache, self.channel = (
            Followed(**options),
            Channel(context, "127.0.0.1", ANY_PORTS, "g"),
        )
        self.channel.follow(self.cache.feed)
        self.counts = self.channel.counts
        urls = (f"tcp://127.0.0.1:{port}" for port in self.channel.ports)
        self.endpoints = dict(zip(("endpoint", "replay_endpoint"), urls, strict=True))

    def work(self):
        while self.channel.step():
            pass

    def work_until(self, condition):
        wait_until(lambda: self.work() or condition())

    def replay(self, subscriber):
        """Serve a replay that is small enough for the sockets' queues."""
        before = self.counts.snapshots + self.counts.missed_batches
        subscriber.ask_for_replay()
        self.work_until(lambda: self.counts.snapshots + self.counts.missed_batches > before)
        self.work_until(lambda: not self.channel._replays._replays)
        subscriber.read_replay()


@pytest.fixture
def context():
    context = zmq.Context()
    yield context
    context.destroy(linger=0)


def test_a_short_gap_is_filled_from_recent_batches_and_a_long_one_by_a_snapshot(
    context, monkeypatch
):
    monkeypatch.setattr(limits, "REPLAY_BUFFER_BYTES", 1000)
    monkeypatch.setattr(token_table, "_MAX_PAGE_BLOCKS", 1)
    group = Stepped(context)
    with Subscriber(group.endpoints) as subscriber:
        group.replay(subscriber)
        group.cache.put(prompt(0, 2))
        group.work()
        group.replay(subscriber)
        assert (group.counts.snapshots, subscriber.router.overlap(range(32), 16)) == (1, 32)

        # This snapshot has more batches than the subscriber has missed, so the numbers must jump.
        for start, blocks in ((1000, 50), (2000, 10)):
            group.cache.put(prompt(start, blocks))
            group.work()
            group.replay(subscriber)
        assert group.counts.snapshots == 3
        assert len(subscriber.router.blocks["CPU", 0]) == 62
        assert sum(len(batch.payload) for batch in group.channel._recent) <= 1000


@pytest.mark.slow
def test_a_subscriber_that_does_not_read_its_snapshot_holds_up_no_other(context, monkeypatch):
    monkeypatch.setattr(limits, "REPLAYS_PER_GROUP", 2)
    group, deaf = Stepped(context, host=1 << 17), {"rcvhwm": 1, "rcvbuf": 4096}
    for start in (1 << 20, 1 << 22):  # Their events are far more than the sockets can hold.
        group.cache.put(prompt(start, 1 << 16))
    group.work()
    with (
        Subscriber(group.endpoints, **deaf) as first,
        Subscriber(group.endpoints, **deaf) as second,
        Subscriber(group.endpoints) as third,
    ):
        for count, subscriber in enumerate((first, second), 1):
            subscriber.ask_for_replay()
            group.work_until(lambda count=count: group.counts.snapshots == count)
        assert (len(group.channel._replays._replays), group.counts.dropped_replays) == (2, 0)

        third.ask_for_replay()
        with ThreadPoolExecutor() as threads:
            reading = threads.submit(third.read_replay)
            group.work_until(reading.done)
            reading.result()
        assert len(third.router.blocks["CPU", 0]) == 1 << 17
        assert group.counts.dropped_replays == 1
    group.work_until(lambda: group.counts.dropped_replays == 2)


def test_a_malformed_request_for_a_replay_is_ignored(context):
    group = Stepped(context)
    group.cache.put(prompt(0, 2))
    with Subscriber(group.endpoints) as subscriber:
        for request in ([b""], [b"", b"short"], [b"", bytes(8), b"more"]):
            subscriber.replay.send_multipart(request)
        group.replay(subscriber)
        assert (group.counts.snapshots, subscriber.router.overlap(range(32), 16)) == (1, 32)


def test_a_group_that_is_removed_is_cleared(context):
    group = Stepped(context)
    group.cache.put(prompt(0, 2))
    with Subscriber(group.endpoints) as subscriber:
        group.replay(subscriber)
        assert subscriber.router.blocks
        group.channel.follow(None)
        group.replay(subscriber)
        assert not subscriber.router.blocks
