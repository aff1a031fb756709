"""A small disk pool, with blocks written by id and a cached prompt, and how to read it back.

The pool of format 1 belongs to one rank. That of format 2 belongs to two, which hold stripes. The
objects are those that the second uploads, which are the prompt's full blocks.
"""

import contextlib
import json
from tempfile import NamedTemporaryFile

from kvferry import Client, FullAttention, SlidingWindow
from kvferry_bench.workloads.known_bytes import known_bytes
from kvferry_engine.local_cluster import LocalCluster
from tests.support import Group, disk

_MODEL = {"n_layer": 1, "n_head": 1, "n_embd": 520, "dtype": "float16"}
# A block does not fill its slot, and the first slot does not follow the header at once.
_BLOCK_BYTES, _SLOT_BYTES, _STRIPE_SLOT_BYTES = 8320, 12288, 8192
_RESERVED, _TOKENS = 2, range(10)
_TABLES = [[0, 1, 2], [3, 4, 5]]
_CACHED, _BY_ID = (known_bytes(ids, 0, _BLOCK_BYTES) for ids in (range(1, 7), [7, 8]))


@contextlib.contextmanager
def serving(folder, version=1, **settings):
    pools = dict.fromkeys(["device_size", "host_size"], 16 * _BLOCK_BYTES)
    pools |= disk(folder, 8, _SLOT_BYTES)
    pools |= settings
    if version > 1:
        pools |= disk(folder, 8, _STRIPE_SLOT_BYTES) | {"ranks": 2, "stripe_width": 2}
    with (
        NamedTemporaryFile("w") as model,
        LocalCluster() as cluster,
        Client(cluster.address) as client,
    ):
        print(json.dumps(_MODEL), file=model, flush=True)
        workers = cluster.add_group(model=model.name, block_tokens=4, model_id="m", **pools)
        group = Group(client, workers)
        layers = [FullAttention(), SlidingWindow(16)]
        yield cluster, group, group.open_cache(layer_groups=layers, reserved_disk_blocks=_RESERVED)


def fill(group, cache):
    group.client.write(group.blocks("device", range(8)), [_CACHED + _BY_ID] * len(group.workers))
    group.copy("device", [6, 7], "disk", range(_RESERVED)).result()
    if len(group.workers) == 1:  # Stripes cannot be written directly.
        group.client.write(group.blocks("disk", range(_RESERVED)), [_BY_ID])
    cache.store(cache.prompt(_TOKENS, salt="s"), _TABLES, partial_block=True).result()
    group.assert_drained()


def check(group, cache):
    group.copy("disk", range(_RESERVED), "device", [6, 7]).result()
    with cache.lookup(cache.prompt(_TOKENS, salt="s")).result() as lease:
        assert lease.load(_TABLES).result().good_tokens == len(_TOKENS)
    assert group.read("device", range(8)) == [_CACHED + _BY_ID] * len(group.workers)


def check_objects(group, cache):
    with cache.lookup(cache.prompt(_TOKENS, salt="s")).result() as lease:
        assert lease.load([table[:2] for table in _TABLES]).result().good_tokens == 8
    full_blocks = known_bytes([1, 2, 4, 5], 0, _BLOCK_BYTES)
    assert group.read("device", [0, 1, 3, 4]) == [full_blocks] * len(group.workers)
