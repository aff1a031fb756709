"""Real processes are killed, frozen and told to stop."""

import os
import resource
import socket
import time
from pathlib import Path

import pytest

import kvferry
from kvferry import Blocks, Client
from kvferry.validation import limits
from kvferry_bench.footprint import footprint_of
from kvferry_engine.local_cluster import DaemonExited, LocalCluster
from tests.support import POOLS, Group, frozen, http_get, metric, restart, wait_until


def test_a_killed_worker_fails_its_transfers_and_its_blocks_are_empty_on_return(fragile):
    _, group = fragile
    group.fill("device", [0])
    group.workers[1].freeze()
    future = group.copy("device", [0], "host", [0])
    group.wait_for(running=1)
    group.workers[1].kill()
    error = future.exception()
    assert (error.reason, error.metadata["rank"], error.settled) == ("WORKER_LOST", "1", False)
    assert error.result.ranks[1].reason == "WORKER_LOST"
    assert group.copy("device", [0], "host", [0]).exception().reason == "GROUP_NOT_READY"
    restart(group.workers[1])
    assert future.wait_settled(30)
    with pytest.raises(kvferry.BlockEmpty):
        group.read("device", [0])
    assert group.fill("host", [0]) == group.read("host", [0])


def test_a_worker_may_come_back_with_smaller_pools(new_group):
    group = new_group()
    (worker,) = group.workers
    group.fill("device", [0])
    worker.freeze()
    future = group.copy("device", [0], "host", [63])
    group.wait_for(running=1)
    worker.settings["host_size"] //= 2
    restart(worker)
    assert future.wait_settled(30)
    assert group.fill("host", [31]) == group.read("host", [31])


@pytest.mark.slow
def test_a_worker_that_wakes_too_late_does_not_run_old_commands(fragile):
    _, group = fragile
    caches = [kvferry.shared_array((1, POOLS["block_bytes"])) for _ in range(2)]
    for rank, cache in enumerate(caches):
        group.client.attach("engine", cache, rank=rank)
    group.fill("host", [0])
    with frozen(group.workers[1]):
        paused_at = time.monotonic()
        future = group.copy("host", [0], "engine", [0])
        assert future.exception().reason == "WORKER_LOST"
        wait_until(lambda: time.monotonic() - paused_at > 2)
    assert future.wait_settled(30)
    assert not caches[1].any()


def test_a_frozen_worker_is_unsettled_until_it_wakes_and_keeps_its_other_blocks(fragile):
    cluster, group = fragile
    other = Group(group.client, cluster.add_group(group="other", **POOLS), "other")
    data = group.fill("device", [0])
    with frozen(group.workers[1]):
        future = group.copy("device", [0], "host", [0])
        assert (future.exception().reason, future.wait_settled(0.2)) == ("WORKER_LOST", False)
        assert other.fill("host", [0]) == other.read("host", [0])
    assert future.wait_settled(30)
    group.assert_drained()
    assert group.read("device", [0]) == data
    with pytest.raises(kvferry.BlockEmpty):
        group.read("host", [0])


def test_a_killed_leader_ends_futures_and_the_next_learns_the_blocks(fragile):
    cluster, group = fragile
    data, epoch = group.fill("host", [3, 4]), group.client.state().epoch
    with frozen(group.workers[1]):
        future = group.copy("host", [3], "device", [0])
        group.wait_for(running=1)
        cluster.leader.kill()
        assert (future.exception().reason, future.exception().settled) == ("LEADER_LOST", False)
        restart(cluster.leader)
        assert not future.wait_settled(0.2)
    assert future.wait_settled(30)
    assert group.read("host", [3, 4]) == data
    retry = group.copy("host", [3], "device", [0], request_id="r", epoch=epoch)
    assert retry.exception().reason == "LEADER_LOST"


@pytest.fixture
def lost_with_the_leader():
    """Two transfers into an attached pool that a frozen worker had when the leader was killed.

    One comes from the engine's own client, and the other from a client that attached nothing.
    """
    with LocalCluster(silence_limit=60) as cluster:
        with Client(cluster.address) as engine, Client(cluster.address) as scheduler:
            group = Group(engine, cluster.add_group(**POOLS))
            attachment = engine.attach("engine", kvferry.shared_array((2, POOLS["block_bytes"])))
            group.fill("host", [0])
            group.workers[0].freeze()
            futures = [
                client.transfer(Blocks("host", [0]), Blocks("engine", [block]))
                for block, client in enumerate((engine, scheduler))
            ]
            group.wait_for(running=2)
            wait_until(lambda: scheduler._core.session.connection(30).workers_of("default"))
            restart(cluster.leader)
            assert [future.exception().settled for future in futures] == [False, False]
            assert not attachment.close(0)
            yield cluster, group.workers[0], futures


def test_a_transfer_whose_pool_was_detached_settles_when_its_worker_joins_the_next_leader(
    lost_with_the_leader,
):
    _, worker, futures = lost_with_the_leader
    assert not any(future.wait_settled(0) for future in futures)
    worker.thaw()
    assert [future.wait_settled(30) for future in futures] == [True, True]


@pytest.mark.slow
def test_a_transfer_whose_pool_was_detached_does_not_settle_while_a_replaced_worker_lives(
    lost_with_the_leader, monkeypatch
):
    cluster, worker, (engine_future, scheduler_future) = lost_with_the_leader
    cluster.add_group(**POOLS)
    assert not engine_future.wait_settled(0.2)
    with Client(cluster.address) as other, monkeypatch.context() as patch:
        other.attach("engine", kvferry.shared_array((2, POOLS["block_bytes"])))
        patch.setattr(limits, "PRESUMED_DEAD_AFTER_S", 0)
        assert not engine_future.wait_settled(0.2)  # Neither a same-named pool nor time is proof.
    worker.kill()
    assert engine_future.wait_settled(30)
    with Client(cluster.address) as client:
        wait_until(lambda: "engine" not in client.wait_ready().pools)
    assert not scheduler_future.wait_settled(0.2)  # Its client cannot know that the worker died.
    monkeypatch.setattr(limits, "PRESUMED_DEAD_AFTER_S", 0)
    assert scheduler_future.wait_settled(30)


@pytest.mark.slow
def test_losing_a_worker_with_a_million_blocks_harms_no_other(fragile):
    cluster, bystanders = fragile
    client, ids = bystanders.client, range(1_000_000)
    workers = cluster.add_group(2, group="big", block_bytes=8, host_size=8 * len(ids))
    big = Group(client, workers, "big")
    client.write(big.blocks("host", ids), [bytes(8 * len(ids))] * 2)
    bystanders.fill("host", [0])
    workers[1].kill()
    big.wait_for(ready=False)
    workers[1].start()
    while not big.state().ready or metric(workers[0], "kvferry_worker_pool_used_blocks"):
        bystanders.copy("host", [0], "host", [1]).result()
    assert big.state().pools["host"].used == 0


@pytest.mark.slow
def test_crashes_leave_no_shared_memory_behind(new_group):
    group, cache = new_group(), kvferry.shared_array((1, POOLS["block_bytes"]))

    def shared():
        descriptors = [os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()]
        named = [path for path in Path("/dev/shm").iterdir() if "kvferry" in path.name]
        return sum("memfd:kvferry" in path for path in descriptors), named

    with group.client.attach("engine", cache, group=group.name) as attachment:
        before = shared()
        for _ in range(5):
            restart(group.workers[0])
            wait_until(lambda: "engine" in group.state().pools and attachment.attached)
            group.copy("engine", [0], "host", [0]).result()
            maps = Path(f"/proc/{group.workers[0].pid}/maps").read_text().splitlines()
            mapped = [line.split()[5] for line in maps if " rw-s " in line and "/" in line]
            assert (mapped, shared()) == (["/memfd:kvferry"], before)


@pytest.mark.slow
def test_the_client_does_not_wait_for_a_frozen_leader(fragile):
    cluster, group = fragile
    data = group.fill("host", [0])
    with frozen(cluster.leader):
        future = group.copy("host", [0], "host", [1], timeout=600)
        with pytest.raises(kvferry.LeaderLost):
            group.read("host", [0])
        assert future.exception().reason == "LEADER_LOST"
        wait_until(lambda: all(http_get(w.metrics, "/readyz")[0] == 503 for w in group.workers))
    assert future.wait_settled(30)
    wait_until(lambda: all(http_get(w.metrics, "/readyz")[0] == 200 for w in group.workers))
    assert group.read("host", [0]) == data


def test_processes_may_start_in_any_order():
    with LocalCluster() as cluster, Client(cluster.address) as client:
        cluster.leader.kill()
        error = client.transfer(Blocks("a", [0]), Blocks("b", [0]), timeout=0.2).exception()
        assert (error.reason, error.settled) == ("LEADER_LOST", True)
        assert cluster.address in str(error)
        cluster.add_worker(**POOLS)
        cluster.leader.start()
        assert client.wait_ready(timeout=60).ready


def test_a_second_process_for_a_live_rank_exits_and_disturbs_nothing(cluster, group, capfd):
    data = group.fill("host", [0])
    with pytest.raises(DaemonExited):
        cluster.add_worker(rank=1, ranks=2, **POOLS).wait_ready()
    assert f"held by process {group.workers[1].pid}" in capfd.readouterr().err
    assert group.read("host", [0]) == data


@pytest.mark.parametrize("who", ["leader", "worker"])
def test_sigterm_drains_and_exits_with_zero(who):
    with LocalCluster(silence_limit=60) as cluster, Client(cluster.address) as client:
        group = Group(client, cluster.add_group(2, **POOLS))
        daemon = cluster.leader if who == "leader" else group.workers[0]
        group.fill("device", [0])
        with frozen(group.workers[1]):
            futures = [group.copy("device", [0], "host", [0]) for _ in range(3)]
            group.wait_for(running=1, waiting=2)
            daemon.terminate()
            wait_until(lambda: http_get(daemon.metrics, "/readyz")[0] == 503)
            if who == "worker":
                group.wait_for(ready=False)
            assert "shutting down" in str(group.copy("device", [0], "host", [1]).exception())
            assert http_get(daemon.metrics, "/healthz")[0] == 200
        assert [future.exception() for future in futures] == [None] * 3
        assert daemon.wait() == 0


def test_draining_does_not_wait_forever():
    with LocalCluster(silence_limit=60, drain_timeout=0.1) as cluster:
        with Client(cluster.address) as client:
            group = Group(client, cluster.add_group(**POOLS))
            group.fill("device", [0])
            group.workers[0].freeze()
            future = group.copy("device", [0], "host", [0])
            group.wait_for(running=1)
            cluster.leader.terminate()
            assert (cluster.leader.wait(), future.exception().reason) == (0, "LEADER_LOST")


@pytest.mark.slow
def test_descriptors_stay_flat_when_futures_are_dropped(fragile):
    cluster, group = fragile
    pids = [cluster.leader.pid, *(worker.pid for worker in group.workers)]
    for pid in pids:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (256, 256))

    def descriptors():
        return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in [os.getpid(), *pids])  # noqa: PTH208

    data, before = group.fill("device", [0]), descriptors()
    for serial in range(5000):
        group.copy("device", [0], "host", [serial % 8])
        if serial % 50 == 0:
            assert group.read("host", [0]) == data
    group.assert_drained()
    assert descriptors() <= before


@pytest.mark.slow
def test_a_worker_that_reconnects_leaves_no_connection_behind(fragile):
    cluster, group = fragile
    group.fill("host", [0])
    before = footprint_of(cluster.leader.pid).descriptors
    with frozen(cluster.leader):
        wait_until(lambda: not any(metric(w, "kvferry_worker_joined") for w in group.workers))
    wait_until(lambda: all(metric(w, "kvferry_worker_joined") for w in group.workers))
    group.assert_drained()
    wait_until(lambda: footprint_of(cluster.leader.pid).descriptors <= before)


def test_a_server_that_accepts_and_never_answers_is_not_waited_for():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        with Client(f"127.0.0.1:{mute.getsockname()[1]}") as client:
            future = client.transfer(Blocks("a", [0]), Blocks("b", [0]), timeout=0.2)
            assert future.exception(timeout=30).reason == "LEADER_LOST"
