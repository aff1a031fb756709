"""`kvferry demo`."""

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
from kvferry.daemon.access import DialSettings
from kvferry.daemon.settings import Address, format_size
from kvferry.validation.requests import DEFAULT_GROUP
from kvferry_bench.workloads.caching import open_at_the_ends
from kvferry_bench.workloads.crossing import can_pull
from kvferry_bench.workloads.ledger import Ledger
from kvferry_bench.workloads.places import half_of
from kvferry_cli.calling import connect
from kvferry_cli.options import ONLY_A_FLAG
from kvferry_engine.local_cluster import Daemon, LocalCluster

_LLAMA_3_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "torch_dtype": "bfloat16",
}
_BLOCKS, _CROSSING_BLOCKS = 128, 16


class DemoSettings(DialSettings):
    leader: Annotated[Address | None, ONLY_A_FLAG] = Field(
        None, description="Use this cluster, and overwrite the lower half of its pools."
    )
    cache: bool = Field(
        False, description="With --leader: also hand the pools' ends to caches, and share a hit."
    )


def run(settings: DemoSettings) -> None:
    """Start a leader and two workers, move a Llama-3-8B-shaped cache about, and check each byte."""
    logging.basicConfig(stream=sys.stdout, format="  %(levelname)s %(message)s")
    if settings.leader:
        with connect(settings.endpoint(settings.leader)) as client:
            _show(client, settings.leader, settings.cache)
        return
    with tempfile.TemporaryDirectory() as folder, LocalCluster(log_level="error") as cluster:
        model = Path(folder, "config.json")
        model.write_text(json.dumps(_LLAMA_3_8B))
        sizes = {"device_size": "512MiB", "host_size": "256MiB", "disk_size": "260MiB"}
        sizes["disk_dir"] = folder
        cluster.add_group(2, model=model, socket_dir=folder, log_level="error", **sizes)
        print("Started a leader and two workers, with a cache shaped like Llama-3-8B's.")
        with Client(cluster.address) as client:
            _show(client, cluster.address, share=False)
            _hit_after_restart(client, cluster)
    print("\nEverything has been stopped.")


def _show(client: Client, address: str, share: bool) -> None:
    groups = [client.wait_ready(name) for name in client.state().groups or [DEFAULT_GROUP]]
    for group in groups:
        block = format_size(group.workers[0].block_bytes)
        print(f"\nGroup {group.name} at {address} has {group.ranks} ranks, with blocks of {block}.")
        _round_trip(client, group)
    pairs = itertools.permutations(groups, 2)
    if pair := next((pair for pair in pairs if can_pull(pair[1], pair[0])), None):
        _cross(client, *pair, share)
    _classic_checks(client, groups[0])


def _cross(client: Client, sender: GroupState, receiver: GroupState, share: bool) -> None:
    ids = range(min(_CROSSING_BLOCKS, half_of(sender, "device"), half_of(receiver, "device")))
    source, target = (Blocks("device", ids, group.name) for group in (sender, receiver))

    @contextlib.contextmanager
    def checked() -> Iterator[None]:
        identities = np.random.default_rng().integers(1 << 40, size=len(ids)).tolist()
        client.write(source, data := Ledger(client, sender).content(identities))
        yield
        if client.read(target) != data:
            raise ChecksumMismatch("the blocks that crossed differ from those written")

    print(f"\nFrom group {sender.name} to group {receiver.name}, each byte checked:")
    with checked():
        print(f"  transfer: {format_size(client.transfer(source, target).result().bytes)}")
    with checked():
        offer = client.offer(name := secrets.token_hex(8), source)
        taken, freed = client.take(name, target).result(), offer.result()
        print(f"  handoff: prefilled {taken.prefilled}; taken {freed.taken}, so the sender is free")
    if share:
        theirs, ours = (open_at_the_ends(client, group) for group in (sender, receiver))
        prompt = ours.prompt(range(len(ids) * ours.block_tokens), salt=name)
        with checked():
            theirs.store(prompt, ids).result()
            print(f"  tokens by group: {client.locate(prompt, group=sender.name).result()}")
            with ours.lookup(prompt).result() as lease:
                print(f"  shared cache: {lease.load(ids).result().good_tokens} tokens loaded")


def _round_trip(client: Client, group: GroupState) -> None:
    # The upper half is left to `kvferry load`.
    tiers = {pool: half_of(group, pool) for pool in ("host", "disk") if pool in group.pools}
    count = min(_BLOCKS, half_of(group, "device") // 2, *tiers.values())
    random = np.random.default_rng()
    device_ids = random.permutation(half_of(group, "device"))
    first = Blocks("device", device_ids[:count], group.name)
    stops = [Blocks(pool, random.permutation(n)[:count], group.name) for pool, n in tiers.items()]
    second = Blocks("device", device_ids[count : 2 * count], group.name)
    identities = random.integers(1 << 40, size=count).tolist()
    data = Ledger(client, group).content(identities)
    size = format_size(sum(map(len, data)))

    print(f"Writing {count} blocks ({size}) to scattered places in the device pool.")
    client.write(first, data)
    for source, target in itertools.pairwise([first, *stops, *stops[-2::-1], second]):
        started = time.perf_counter()
        result = client.transfer(source, target).result()
        seconds = time.perf_counter() - started
        route = f"{source.pool} to {target.pool}:"
        print(f"  {route:16}{seconds * 1e3:6.1f} ms, {result.bytes / seconds / 1e9:.1f} GB/s")
    if client.read(second) != data:
        raise ChecksumMismatch("the blocks that came back differ from those written")
    print(f"Read back from other blocks: all {size} are the same, byte for byte.")


def _hit_after_restart(client: Client, cluster: LocalCluster) -> None:
    cache, group = client.open_cache().result(), client.wait_ready()
    prompt, table = cache.prompt(range(1024)), range(1024 // cache.block_tokens)
    data = Ledger(client, group).content(list(table))
    print(f"\nA prompt of {len(prompt)} tokens, in a new prefix cache:")
    print(f"  lookup: {cache.lookup(prompt).result().tokens} tokens")
    client.write(Blocks("device", table), data)
    print(f"  store: {cache.store(prompt, table).result().stored} blocks")
    while (state := client.wait_ready().cache) and state.backlog:  # on their way to disk
        time.sleep(0.01)

    print("Killing the leader and both workers, and starting them again:")
    for step in (Daemon.kill, Daemon.start, Daemon.wait_ready):
        for daemon in cluster.daemons:
            step(daemon)
    client.wait_ready()
    with cache.lookup(prompt).result() as lease:
        print(f"  lookup: {lease.tokens} tokens")
        lease.load(table).result()
    if client.read(Blocks("device", table)) != data:
        raise ChecksumMismatch("the blocks that were loaded differ from those stored")
    print("  load: from disk, and the same, byte for byte")


def _classic_checks(client: Client, group: GroupState) -> None:
    print("\nAn empty transfer is done at once:")
    future = client.transfer(Blocks("device", [], group.name), Blocks("host", [], group.name))
    print(f"  done: {future.done()}, bytes moved: {future.result().bytes}")
    print("Unequal counts are refused:")
    try:
        client.transfer(Blocks("device", [0, 1, 2], group.name), Blocks("host", [0, 1], group.name))
    except CountMismatch as error:
        print(f"  CountMismatch: {error}")
    else:
        raise AssertionError("a transfer with unequal counts was accepted")
