"""A small disk pool, with blocks written by id and a cached prompt, and how to read it back."""

import contextlib

from kvferry import Client, FullAttention, SlidingWindow
from kvferry_cli.processes import LocalCluster
from kvferry_cli.workloads.known_bytes import known_bytes
from tests.support import Group, disk

_BLOCK_BYTES, _RESERVED, _TOKENS = 100, 2, range(10)
_TABLES = [[0, 1, 2], [3, 4, 5]]
_CACHED, _BY_ID = (known_bytes(ids, 0, _BLOCK_BYTES) for ids in (range(1, 7), [7, 8]))


@contextlib.contextmanager
def serving(folder):
    pools = {"block_bytes": _BLOCK_BYTES, "device_size": 1600, "host_size": 1600}
    with LocalCluster() as cluster, Client(cluster.address) as client:
        group = Group(client, cluster.add_group(model_id="m", **pools, **disk(folder, 10, 4096)))
        layers = [FullAttention(), SlidingWindow(16)]
        yield cluster, group, group.open_cache(layer_groups=layers, reserved_disk=_RESERVED)


def fill(group, cache):
    group.client.write(group.blocks("disk", range(_RESERVED)), [_BY_ID])
    group.client.write(group.blocks("device", range(6)), [_CACHED])
    cache.store(cache.prompt(_TOKENS, salt="s"), _TABLES, partial_block=True).result()
    group.assert_drained()


def check(group, cache):
    assert group.read("disk", range(_RESERVED)) == [_BY_ID]
    with cache.lookup(cache.prompt(_TOKENS, salt="s")).result() as lease:
        assert lease.load(_TABLES).result().good_tokens == len(_TOKENS)
    assert group.read("device", range(6)) == [_CACHED]
