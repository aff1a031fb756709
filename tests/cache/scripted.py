"""A group with a cache on the leader's core alone. Its workers finish a copy when told to."""

import hashlib
from typing import NamedTuple

from kvferry import FullAttention
from kvferry.types.layers import encode_layer_group
from kvferry.v1 import cache_pb2 as pb
from kvferry.v1.worker_pb2 import LabelPage
from kvferry_leader.core.effects import LogWarning
from kvferry_leader.core.transfers.copy import RUNNING

BLOCK_TOKENS = 16


def keys_of(name, blocks, first=0):
    return [hashlib.md5(f"{name} {n}".encode()).digest() for n in range(first, first + blocks)]


class Saved(NamedTuple):
    """What a rank would report if it joined now."""

    group_metadata: bytes = b""
    pages: tuple = ()


class ScriptedCache:
    def __init__(self, script, name="default", ranks=1, host=64, disk=0, saved=None, **options):
        """`options` may give `layers`, `policy`, `more_pools`, `port`, `domain` and `model_id`."""
        self.script, self.name, self.ranks = script, name, ranks
        layers = options.pop("layers", [FullAttention()])
        self.spec = pb.CacheSpec(
            block_tokens=BLOCK_TOKENS,
            layer_groups=map(encode_layer_group, layers),
            policy=options.pop("policy", pb.EVICTION_POLICY_LRU),
        )
        sizes = {"device": 8, "host": host, "disk": disk} | options.pop("more_pools", {})
        self._options = options | {"pools": {pool: size for pool, size in sizes.items() if size}}
        for rank in range(ranks):
            self.join(rank, saved[rank] if saved else None)

    @property
    def group(self):
        return self.script.core.cluster.groups[self.name]

    @property
    def state(self):
        return self.script.core.describe(self.name).groups[0].cache

    def join(self, rank, saved=None):
        reported = (saved or Saved())._asdict()
        self.script.join(rank, self.ranks, self.name, **reported, **self._options)
        self.script.finish_deferred_work()
        if self.group.ready:
            self.script.fill("device", [0], self.name)
            self.finish(route="")

    def restart(self, rank, saved=None):
        self.script.lose(rank, self.name)
        self.join(rank, saved)

    def save(self, *pools):
        """Return what a rank would report of these pools. A restart keeps only the disk's."""
        pages = tuple(
            LabelPage(
                pool=pool.name, stamps=pool.stamps.tobytes(), notes=pool.metadata.rows.tobytes()
            )
            for pool in map(self.group.pools.get, pools or ["disk"])
        )
        return Saved(self.script.core.caches.states[self.name].config.SerializeToString(), pages)

    def call(self, **call):
        request = pb.CacheRequest(group=self.name, spec=self.spec, **call)
        return self.script.core.submit(request, self.script.now)

    def reset(self):
        self.call(reset=pb.Reset())
        self.script.finish_deferred_work()
        self.finish(route="")

    def store_request(self, keys, first=0, window=None, **fields):
        """Return a store of the blocks from position `first` on, as the Python client makes it.

        With `window`, the last layer group has only that many of the last blocks.
        """
        start = max(first - 1, 0)
        table = pb.BlockTable(positions=range(first, len(keys)), ids=[0] * (len(keys) - first))
        tables = [table] * len(self.spec.layer_groups)
        if window:
            tables[-1] = pb.BlockTable(positions=table.positions[-window:], ids=[0] * window)
        joined = b"".join(keys[start:])
        return pb.Store(first_block=start, keys=joined, pool="device", tables=tables, **fields)

    def store_together(self, prompts):
        """Submit a store of each prompt in one run, and return whether the run was merged."""
        stores = map(self.store_request, prompts)
        requests = [pb.CacheRequest(group=self.name, spec=self.spec, store=s) for s in stores]
        if operations := self.script.core.submit_merged(requests, self.script.now):
            self.finish(route="device_to_host")
        return bool(operations)

    def store(self, keys, first=0, **fields):
        operation = self.call(store=self.store_request(keys, first, **fields))
        self.script.finish(operation)
        self.finish(route="")  # The store may have opened the cache.
        return operation.result

    def lookup(self, keys):
        """Return the blocks that are hit, and release them."""
        result = self.call(lookup=pb.Lookup(keys=b"".join(keys))).result
        self.call(release=pb.Release(lease=result.lease))
        return result.blocks

    def reuse(self, keys):
        """Look a prompt up and load its hit. Return the blocks hit."""
        hit = self.call(lookup=pb.Lookup(keys=b"".join(keys))).result
        if hit.blocks:
            table = pb.BlockTable(positions=range(hit.blocks), ids=range(hit.blocks))
            load = self.call(load=pb.Load(lease=hit.lease, pool="device", tables=[table]))
            senders = [copy.counterpart for copy in load.copies if copy.counterpart]
            for work in (load, *senders):
                self.script.finish(work)
            assert load.error is None
            self.call(release=pb.Release(lease=hit.lease))
        return hit.blocks

    def finish(self, route="host_to_disk", most=None):
        """Finish the running copies on a route, and those that follow, up to a count."""
        finished = 0
        while finished != most and (running := self.running(route)):
            self.script.finish(running[0])
            finished += 1

    def running(self, route):
        copies = self.script.core.transfers.scheduler.copies_of(self.group)
        return [copy for copy in copies if (copy.state, copy.route) == (RUNNING, route)]

    def warnings(self):
        return [effect for effect in self.script.core.effects if isinstance(effect, LogWarning)]
