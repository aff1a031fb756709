"""Plays a trace against a running cluster's cache, and verifies the bytes of every hit."""

import secrets
import struct
from collections.abc import Iterator

from kvferry import Blocks, Cache, Client, GroupState, UnknownPool
from kvferry_bench.errors import CheckFailed
from kvferry_bench.replay.trace import Trace
from kvferry_bench.workloads.checker import Checker


def play(trace: Trace, client: Client, cache: Cache, group: GroupState) -> Iterator[int]:
    """Look up, load and store each request, and yield the number of its blocks that were hits.

    The group's device pool stands in for an engine's memory, and is overwritten.
    """
    longest_request = max(map(len, trace))
    device = group.pools.get("device")
    if device is None or device.capacity < longest_request:
        raise UnknownPool(
            f"group {group.name} needs a device pool of {longest_request} blocks or more, for the"
            " trace's longest request. Start its workers with a larger --device-size"
        )
    run_id = secrets.randbits(64)  # This keeps the keys apart from other runs' and from engines'.
    block_data = Checker(client, group).block_data
    for number, request in enumerate(trace, 1):
        ids = request.tolist()
        keys = [struct.pack("<QQ", block_id, run_id) for block_id in ids]
        block_table = range(len(ids))
        if number % 2:
            # Every other table is reversed, so that the bytes which the previous request left in
            # the device pool cannot be mistaken for a successful load.
            block_table = block_table[::-1]
        with cache.lookup(keys).result() as lease:
            lease.load(block_table).result()
        hit = lease.blocks
        if hit:
            loaded = client.read(Blocks("device", block_table[:hit], group.name))
            if loaded != block_data(ids[:hit]):
                raise CheckFailed(f"the cache served wrong bytes to request {number} of the trace")
        if hit < len(ids):
            client.write(Blocks("device", block_table[hit:], group.name), block_data(ids[hit:]))
        cache.store(keys, block_table).result()
        yield hit
