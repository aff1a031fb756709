"""Plays a trace against a cluster's cache, and checks the bytes of every hit."""

import secrets
import struct
from collections.abc import Iterator

from kvferry import Blocks, Cache, Client, GroupState, UnknownPool
from kvferry_bench.replay.trace import Trace
from kvferry_bench.workloads.ledger import BrokenPromise, Ledger


def play(trace: Trace, client: Client, cache: Cache, group: GroupState) -> Iterator[int]:
    """Each request's hit, in blocks. The group's device pool stands in for an engine's."""
    longest, device = max(map(len, trace)), group.pools.get("device")
    if device is None or device.capacity < longest:
        raise UnknownPool(f"group {group.name} needs a device pool of {longest} blocks or more")
    run = secrets.randbits(64)  # so that no key is another run's, or an engine's
    content = Ledger(client, group).content
    for number, request in enumerate(trace, 1):
        ids, table = request.tolist(), range(len(request))
        keys = [struct.pack("<QQ", block, run) for block in ids]
        with cache.lookup(keys).result() as lease:
            # Backwards, so that what the last request left there cannot pass for a load.
            table = table[::-1] if number % 2 else table
            lease.load(table).result()
        hit = lease.blocks
        if hit and client.read(Blocks("device", table[:hit], group.name)) != content(ids[:hit]):
            raise BrokenPromise(f"request {number} was served wrong bytes")
        if hit < len(ids):
            client.write(Blocks("device", table[hit:], group.name), content(ids[hit:]))
        cache.store(keys, table).result()
        yield hit
