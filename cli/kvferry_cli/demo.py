"""`kvferry demo`: a narrated tour of transfers, handoffs and the prefix cache.

The demo uses the lower half of each pool, and leaves the upper half to `kvferry load`.
"""

import contextlib
import itertools
import json
import logging
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from kvferry import Blocks, ChecksumMismatch, Client, CountMismatch, GroupState
from kvferry.daemon.access import ConnectionSettings
from kvferry.daemon.settings import Address, format_size
from kvferry.validation.requests import DEFAULT_GROUP
from kvferry_bench.errors import CheckFailed
from kvferry_bench.workloads.block_ranges import half_capacity
from kvferry_bench.workloads.cache import open_cache_in_spare_blocks
from kvferry_bench.workloads.checker import Checker
from kvferry_bench.workloads.peers import can_pull
from kvferry_cli.connection import connect
from kvferry_cli.sources import ONLY_A_FLAG
from kvferry_engine.local_cluster import LocalCluster

_LLAMA_3_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "torch_dtype": "bfloat16",
}
_MAX_ROUND_TRIP_BLOCKS = 128
_MAX_BLOCKS_BETWEEN_GROUPS = 16
_PROMPT_TOKENS = 1024


class DemoSettings(ConnectionSettings):
    """The flags of `kvferry demo`."""

    leader: Annotated[Address | None, ONLY_A_FLAG] = Field(
        None,
        description="Use this running cluster instead of starting one. This overwrites the lower"
        " half of its pools. KVFERRY_LEADER and --config do not set this.",
    )
    cache: bool = Field(
        False,
        description="With --leader: also open prefix caches in the last part of the pools, and"
        " show a hit in another group's cache.",
    )


def run(settings: DemoSettings) -> None:
    """Start a leader and two workers, move Llama-3-8B-shaped blocks, and verify every byte."""
    logging.basicConfig(stream=sys.stdout, format="  %(levelname)s %(message)s")
    if settings.leader:
        with connect(settings.endpoint(settings.leader)) as client:
            _show_transfers(client, settings.leader, show_remote_hit=settings.cache)
        return
    with tempfile.TemporaryDirectory() as folder, LocalCluster(log_level="error") as cluster:
        model = Path(folder, "config.json")
        model.write_text(json.dumps(_LLAMA_3_8B))
        cluster.add_group(
            2,
            model=model,
            socket_dir=folder,
            log_level="error",
            device_size="512MiB",
            host_size="256MiB",
            disk_size="260MiB",
            disk_dir=folder,
        )
        print("Started a leader and two workers, with a cache shaped like Llama-3-8B's.")
        with Client(cluster.address) as client:
            _show_transfers(client, cluster.address, show_remote_hit=False)
            _show_hit_after_restart(client, cluster)
    print("\nEverything has been stopped.")


def _show_transfers(client: Client, address: str, show_remote_hit: bool) -> None:
    """Show transfers within each group, and between the first two groups that are compatible."""
    groups = [client.wait_ready(name) for name in client.state().groups or [DEFAULT_GROUP]]
    for group in groups:
        block = format_size(group.workers[0].block_bytes)
        print(f"\nGroup {group.name} at {address} has {group.ranks} ranks, with blocks of {block}.")
        _show_round_trip(client, group)
    for sender, receiver in itertools.permutations(groups, 2):
        if can_pull(receiver, sender):
            _show_between_groups(client, sender, receiver, show_remote_hit)
            break
    _show_edge_cases(client, groups[0])


def _show_round_trip(client: Client, group: GroupState) -> None:
    """Offload random blocks from the device to the slowest tier, and bring them back."""
    usable_blocks = {
        pool: half_capacity(group, pool) for pool in ("host", "disk") if pool in group.pools
    }
    usable_device_blocks = half_capacity(group, "device")
    count = min(_MAX_ROUND_TRIP_BLOCKS, usable_device_blocks // 2, *usable_blocks.values())
    random = np.random.default_rng()
    device_ids = random.permutation(usable_device_blocks)
    start = Blocks("device", device_ids[:count], group.name)
    end = Blocks("device", device_ids[count : 2 * count], group.name)
    way_down = [
        Blocks(pool, random.permutation(usable)[:count], group.name)
        for pool, usable in usable_blocks.items()
    ]
    way_up = reversed(way_down[:-1])
    data = _random_block_data(client, group, count)
    size = format_size(sum(map(len, data)))

    print(f"Writing {count} blocks ({size}) to scattered places in the device pool.")
    client.write(start, data)
    for source, target in itertools.pairwise([start, *way_down, *way_up, end]):
        started = time.perf_counter()
        result = client.transfer(source, target).result()
        seconds = time.perf_counter() - started
        route = f"{source.pool} to {target.pool}:"
        print(f"  {route:16}{seconds * 1e3:6.1f} ms, {result.bytes / seconds / 1e9:.1f} GB/s")
    if client.read(end) != data:
        raise ChecksumMismatch("the blocks that came back differ from those written")
    print(f"Read back from other blocks: all {size} are the same, byte for byte.")


def _show_between_groups(
    client: Client, sender: GroupState, receiver: GroupState, show_remote_hit: bool
) -> None:
    """Move blocks to another group by a transfer, by a handoff, and optionally by a remote hit."""
    usable_blocks = (half_capacity(group, "device") for group in (sender, receiver))
    ids = range(min(_MAX_BLOCKS_BETWEEN_GROUPS, *usable_blocks))
    source, target = Blocks("device", ids, sender.name), Blocks("device", ids, receiver.name)

    @contextlib.contextmanager
    def verified() -> Iterator[None]:
        """Write new bytes to the source, and check that the body copies them to the target."""
        data = _random_block_data(client, sender, len(ids))
        client.write(source, data)
        yield
        if client.read(target) != data:
            raise ChecksumMismatch(
                f"the blocks that reached group {receiver.name} differ from those written"
            )

    print(f"\nFrom group {sender.name} to group {receiver.name}, with every byte verified:")
    with verified():
        print(f"  transfer: {format_size(client.transfer(source, target).result().bytes)}")
    handoff_id = secrets.token_hex(8)
    with verified():
        offer = client.offer(handoff_id, source)
        taken = client.take(handoff_id, target).result()
        freed = offer.result()
        print(
            f"  handoff: prefilled {taken.prefilled}; taken {freed.taken},"
            " so the sender may reuse its blocks"
        )
    if show_remote_hit:
        sender_cache = open_cache_in_spare_blocks(client, sender)
        receiver_cache = open_cache_in_spare_blocks(client, receiver)
        tokens = range(len(ids) * receiver_cache.block_tokens)
        prompt = receiver_cache.prompt(tokens, salt=handoff_id)  # No earlier run has this salt.
        with verified():
            sender_cache.store(prompt, ids).result()
            print(f"  cached tokens by group: {client.locate(prompt, group=sender.name).result()}")
            with receiver_cache.lookup(prompt).result() as lease:
                print(f"  remote hit: {lease.load(ids).result().good_tokens} tokens loaded")


def _show_edge_cases(client: Client, group: GroupState) -> None:
    print("\nAn empty transfer is done at once:")
    future = client.transfer(Blocks("device", [], group.name), Blocks("host", [], group.name))
    print(f"  done: {future.done()}, bytes moved: {future.result().bytes}")
    print("Unequal counts are refused:")
    try:
        client.transfer(Blocks("device", [0, 1, 2], group.name), Blocks("host", [0, 1], group.name))
    except CountMismatch as error:
        print(f"  CountMismatch: {error}")
    else:
        raise CheckFailed("a transfer with unequal counts was accepted")


def _show_hit_after_restart(client: Client, cluster: LocalCluster) -> None:
    """Store a prompt, kill and restart every daemon, and load the prompt from disk."""
    cache = client.open_cache().result()
    group = client.wait_ready()
    prompt = cache.prompt(range(_PROMPT_TOKENS))
    block_table = range(_PROMPT_TOKENS // cache.block_tokens)
    data = Checker(client, group).block_data(list(block_table))
    print(f"\nA prompt of {len(prompt)} tokens, in a new prefix cache:")
    print(f"  lookup: {cache.lookup(prompt).result().tokens} tokens")
    client.write(Blocks("device", block_table), data)
    print(f"  store: {cache.store(prompt, block_table).result().stored} blocks")
    # Only blocks that have been offloaded to disk survive their worker.
    while (state := client.wait_ready().cache) and state.backlog:
        time.sleep(0.01)

    print("Killing the leader and both workers, and starting them again:")
    for daemon in cluster.daemons:
        daemon.kill()
    for daemon in cluster.daemons:
        daemon.start()
    for daemon in cluster.daemons:
        daemon.wait_ready()
    client.wait_ready()
    with cache.lookup(prompt).result() as lease:
        print(f"  lookup: {lease.tokens} tokens")
        lease.load(block_table).result()
    if client.read(Blocks("device", block_table)) != data:
        raise ChecksumMismatch("the blocks that were loaded differ from those stored")
    print("  load: from disk, and the same, byte for byte")


def _random_block_data(client: Client, group: GroupState, count: int) -> list[bytes]:
    content_ids = np.random.default_rng().integers(1 << 40, size=count).tolist()
    return Checker(client, group).block_data(content_ids)
