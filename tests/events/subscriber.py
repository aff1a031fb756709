"""What tests of a real leader's KV events share."""

import contextlib
import json

import zmq

from kvferry import Client
from kvferry_engine.local_cluster import ANY_LOCAL_PORT, LocalCluster
from tests.events.router import Router
from tests.support import BLOCKS, Group, disk, http_get, metric, wait_until

BLOCK_BYTES = 4096


def pools(folder=None, host=16, on_disk=BLOCKS):
    """A worker's settings for tiers of so many blocks. It has a disk only if given a folder."""
    sizes = {"device_size": BLOCKS * BLOCK_BYTES, "host_size": host * BLOCK_BYTES}
    return {"block_bytes": BLOCK_BYTES, **sizes, **(disk(folder, on_disk, 4096) if folder else {})}


@contextlib.contextmanager
def publishing(folder, **settings):
    """Yields a cluster with no workers yet, whose leader publishes events, and a client of it."""
    settings = {"kv_events": ANY_LOCAL_PORT, "kv_events_dir": folder / "events"} | settings
    with LocalCluster(**settings) as cluster, Client(cluster.address) as client:
        yield cluster, client


def add_group(cluster, client, name="default", ranks=1, **settings):
    return Group(client, cluster.add_group(ranks, group=name, **settings), name)


def endpoints(leader, group="default"):
    return wait_until(lambda: json.loads(http_get(leader.metrics, "/kv-events")[1]).get(group))


def wait_until_saved(leader):
    wait_until(lambda: not metric(leader, "kvferry_kv_events_unsaved_blocks"))


def wait_until_offloaded(group):
    wait_until(lambda: not group.state().cache.backlog)


class Subscriber:
    """Follows one group by vLLM's rules, and is strict about the order of sequence numbers."""

    def __init__(self, endpoints, topic=b"", **socket_options):
        self.router, self.events = Router(), []
        self.last_number = -1
        self._context = zmq.Context()
        self.live, self.replay = self._context.socket(zmq.SUB), self._context.socket(zmq.DEALER)
        self.live.subscribe(topic)
        for socket, name in ((self.live, "endpoint"), (self.replay, "replay_endpoint")):
            for option, value in ({"rcvtimeo": 30_000} | socket_options).items():
                setattr(socket, option, value)
            socket.connect(endpoints[name])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._context.destroy(linger=0)

    def wait_for(self, condition):
        """Apply batches until the router meets a condition."""
        wait_until(lambda: self._catch_up() or condition(self.router))

    def ask_for_replay(self):
        self.replay.send_multipart([b"", (self.last_number + 1).to_bytes(8)])

    def read_replay(self):
        while (frames := self.replay.recv_multipart())[3]:
            self._apply(int.from_bytes(frames[2]), frames[3])
        assert frames == [b"", b"", b"\xff" * 8, b""]

    def _catch_up(self):
        while self.live.poll(0):
            _, number, payload = self.live.recv_multipart()
            number = int.from_bytes(number)
            if number > self.last_number + 1:
                self.ask_for_replay()
                self.read_replay()
            if number > self.last_number:
                self._apply(number, payload)

    def _apply(self, number, payload):
        assert number > self.last_number
        self.last_number = number
        self.events += self.router.apply(payload)
