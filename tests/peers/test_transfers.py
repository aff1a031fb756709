"""Transfers between two groups, on each transport."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest

import kvferry
from kvferry import Client
from kvferry_bench.workloads.checker import Checker
from kvferry_bench.workloads.transfers import TransferWorkload
from kvferry_engine.local_cluster import LocalCluster
from tests.support import (
    BLOCK_BYTES,
    BLOCKS,
    POOLS,
    PORT,
    disk,
    frozen,
    listening_ports,
    metric,
    start_groups,
    wait_until,
)

KINDS = "device", "host", "disk"


@pytest.mark.parametrize(("source", "target"), list(itertools.product(KINDS, KINDS)))
def test_blocks_cross_between_pools_of_any_kind(pair, source, target):
    sender, receiver = pair
    ours, theirs = (random.Random(seed).sample(range(BLOCKS), 60) for seed in (1, 2))
    data = sender.fill(source, ours)
    result = sender.send(source, ours, receiver, target, theirs).result()
    assert [rank.bytes for rank in result.ranks] == [60 * BLOCK_BYTES] * 2
    assert receiver.read(target, theirs) == data


def test_engines_memory_crosses_and_one_may_be_detached_under_it(pair, engine_array):
    sender, receiver = pair
    ours, theirs = (engine_array((2, 3, 8, BLOCK_BYTES // 3)) for _ in pair)
    ours[:] = np.random.default_rng(0).integers(256, size=ours.shape)
    attached = [
        group.client.attach("engine", memory[rank], group=group.name, rank=rank, block_axis=1)
        for group, memory in zip(pair, (ours, theirs), strict=True)
        for rank in range(2)
    ]
    sender.send("engine", [1, 1, 5], receiver, "engine", [7, 0, 2]).result()
    assert np.array_equal(np.take(theirs, [7, 0, 2], 2), np.take(ours, [1, 1, 5], 2))
    with frozen(receiver.workers[1]):
        future = sender.send("engine", [2], receiver, "engine", [3])
        sender.wait_for(running=1)
        assert attached[1].close()
    assert future.exception().reason == "POOL_DETACHED"
    assert not np.asarray(theirs)[1, :, 3].any()
    assert all(attachment.close() for attachment in attached)


def test_a_transfer_between_groups_respects_the_dependencies_in_both(pair):
    sender, receiver = pair
    first, second = sender.fill("device", [0]), sender.fill("device", [1])
    with frozen(receiver.workers[0]):
        futures = [
            sender.copy("device", [0], "host", [0]),
            sender.send("host", [0], receiver, "host", [0]),
            sender.copy("device", [1], "host", [0]),
            receiver.send("host", [0], sender, "disk", [0]),
        ]
        futures[0].result()
        sender.wait_for(waiting=2)
    assert not any(future.exception() for future in futures)
    assert (sender.read("disk", [0]), sender.read("host", [0])) == (first, second)


@pytest.mark.parametrize("reason", ["CANCELLED", "DEADLINE_EXCEEDED"])
def test_a_frozen_sender_delays_neither_a_stop_nor_other_work(pair, reason):
    sender, receiver = pair
    sender.fill("host", [0])
    data = receiver.fill("host", [0, 1])
    with frozen(sender.workers[1]):
        timeout = 60 if reason == "CANCELLED" else 0.3
        future = sender.send("host", [0], receiver, "device", [0], timeout=timeout)
        after = receiver.copy("device", [0], "disk", [0])
        receiver.copy("host", [0, 1], "device", [2, 3]).result()
        if reason == "CANCELLED":
            future.cancel()
        assert (future.exception().reason, future.exception().settled) == (reason, True)
        assert after.exception().reason in ("DEPENDENCY_FAILED", "BLOCK_EMPTY")
        pattern = receiver.fill("device", [0])
    sender.assert_drained()
    assert (receiver.read("device", [0]), receiver.read("device", [2, 3])) == (pattern, data)


def test_pulls_that_fail_leave_no_descriptor_behind(pair):
    sender, receiver = pair
    sender.fill("host", [0])
    sender.send("host", [0], receiver, "host", [0]).result()
    descriptors = Path(f"/proc/{receiver.workers[0].pid}/fd")
    before = len(list(descriptors.iterdir()))
    for _ in range(20):
        with frozen(sender.workers[0]):
            assert sender.send("host", [0], receiver, "host", [0], timeout=0.02).exception()
        sender.send("host", [0], receiver, "host", [0]).result()
    assert len(list(descriptors.iterdir())) <= before + 4


def test_each_side_counts_its_part_once(two_groups, pair):
    sender, receiver = pair
    sender.fill("host", [0, 1, 2])
    counters = [
        (two_groups[0].leader, "kvferry_transferred_bytes_total", "peer_to_disk"),
        (sender.workers[0], "kvferry_worker_transferred_bytes_total", "host_to_peer"),
        (receiver.workers[0], "kvferry_worker_transferred_bytes_total", "peer_to_disk"),
    ]
    before = np.array([metric(daemon, name, route=route) for daemon, name, route in counters])
    sender.send("host", [0, 1, 2], receiver, "disk", [0, 1, 2]).result()
    sender.assert_drained()
    after = np.array([metric(daemon, name, route=route) for daemon, name, route in counters])
    assert (after - before).tolist() == [6 * BLOCK_BYTES, 3 * BLOCK_BYTES, 3 * BLOCK_BYTES]


@pytest.mark.parametrize(("block_bytes", "segments"), [(1001, 7), (3 << 20, 3)])
def test_blocks_of_odd_and_of_large_sizes_cross(
    cluster, client, transport, tmp_path, block_bytes, segments
):
    sizes = {f"{kind}_size": 5 * block_bytes + (1 << 20) for kind in KINDS}
    own = {"block_bytes": block_bytes, "segments": segments, "disk_dir": tmp_path, **sizes}
    # A worker that lacks the other's transport uses TCP.
    with LocalCluster(cluster.address) as machine:
        tag = f"{segments}-{transport['peer_transport']}"
        names = {f"a-{tag}": own | transport, f"b-{tag}": own | PORT}
        a, b = start_groups(machine, client, 1, **names)
        data, stops = (
            a.fill("device", [3, 0, 1]),
            zip(itertools.cycle([a, b]), [*KINDS, *KINDS, "device"]),
        )
        for (sender, source), (receiver, target) in itertools.pairwise(stops):
            sender.send(source, [3, 0, 1], receiver, target, [3, 0, 1]).result()
            assert receiver.read(target, [3, 0, 1]) == data


def test_a_damaged_disk_block_is_not_sent_and_is_empty_from_then_on(pair):
    sender, receiver = pair
    data = sender.fill("disk", [4])
    folder = Path(sender.workers[0].settings["disk_dir"])
    path, content = next(
        (path, content)
        for path in folder.glob(f"{sender.name}*")
        if data[1] in (content := path.read_bytes())
    )
    with path.open("r+b") as file:
        file.seek(content.index(data[1]))
        file.write(bytes([data[1][0] ^ 1]))
    error = sender.send("disk", [4], receiver, "host", [4]).exception()
    assert (error.reason, error.metadata["rank"]) == ("CHECKSUM_MISMATCH", "1")
    sender.assert_drained()
    for group, pool in ((sender, "disk"), (receiver, "host")):
        with pytest.raises(kvferry.BlockEmpty):
            group.read(pool, [4])


@pytest.mark.slow
def test_a_data_port_changes_nothing_for_a_group_alone_and_is_not_open_unless_asked_for(tmp_path):
    def run(folder, **port):
        with LocalCluster() as cluster, Client(cluster.address) as client:
            [group] = start_groups(cluster, client, 1, default=POOLS | disk(folder) | port)
            checker = Checker(client, group.state())
            workload = TransferWorkload(checker, seed=7)
            for _ in range(10):
                workload.run_round()
            blocks = {}
            for block in itertools.product(KINDS, range(BLOCKS)):
                try:
                    blocks[block] = group.read(block[0], [block[1]])
                except kvferry.BlockEmpty:
                    blocks[block] = None
            cache, hits, rng = group.open_cache(reserved_disk_blocks=BLOCKS), [], random.Random(7)
            group.fill("device", range(12))
            for _ in range(60):
                prompt = cache.prompt(rng.choices(range(2), [9, 1], k=48))
                with cache.lookup(prompt).result() as lease:
                    hits.append(lease.tokens)
                cache.store(prompt, range(12)).result()
            wait_until(lambda: not group.state().running)
            routes = {name: (r.outcomes, r.bytes) for name, r in client.state().routes.items()}
            return (checker.outcomes, blocks, hits, routes), listening_ports(group.workers[0])

    (without, closed), (given, opened) = run(tmp_path / "a"), run(tmp_path / "b", **PORT)
    assert without == given
    assert any(without[1].values())
    assert any(without[2])
    assert (len(closed), len(opened)) == (0, 1)
