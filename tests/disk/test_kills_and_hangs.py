"""A worker is killed at the worst moment, or its disk stops answering."""

import itertools

import pytest

import kvferry
from kvferry import Client
from kvferry_engine.local_cluster import LocalCluster
from tests.cache.engine import Engine
from tests.support import BLOCK_BYTES, BLOCKS, POOLS, Group, disk, metric, restart, wait_until


@pytest.fixture
def one_worker(bad_disk, tmp_path):
    """Yield a leader with a short heartbeat timeout, and a group of one worker on the bad disk."""
    with LocalCluster(silence_limit=2) as cluster, Client(cluster.address) as client:
        yield cluster, Group(client, cluster.add_group(drain_timeout=0, **POOLS, **disk(tmp_path)))
        bad_disk.mend("stuck")


@pytest.mark.slow
def test_a_kill_in_any_write_leaves_each_block_whole_or_empty(bad_disk, one_worker):
    """The leader dies too, so that only the files can say what a block holds."""
    cluster, group = one_worker
    bystander = group.fill("disk", [0])
    for write in itertools.count(1):
        old, new = group.fill("disk", [1]), group.fill("host", [0])
        bad_disk.give("die-in-write", write)
        error = group.copy("host", [0], "disk", [1]).exception()
        bad_disk.mend("die-in-write")
        restart(cluster.leader)
        restart(group.workers[0])
        group.client.wait_ready()
        assert group.read("disk", [0]) == bystander
        if error is None:
            break
        if group.state().pools["disk"].used == 2:
            assert group.read("disk", [1]) in (old, new)
    assert (write, group.read("disk", [1])) == (4, new)


def test_a_slot_is_not_written_until_its_old_record_is_cleared(bad_disk, one_worker):
    cluster, group = one_worker
    old = group.fill("disk", [0])
    bad_disk.give("bad-page", 3)  # The first page of records can then not be cleared.
    with pytest.raises(kvferry.IoError):
        group.fill("disk", [0])
    group.workers[0].kill()
    bad_disk.mend("bad-page")
    restart(cluster.leader)
    restart(group.workers[0])
    group.client.wait_ready()
    assert group.read("disk", [0]) == old


@pytest.mark.slow
def test_blocks_outlast_a_start_of_one_rank_on_an_empty_folder(disk_group, tmp_path):
    group = disk_group(2)
    data, worker = group.fill("disk", [0, 1]), group.workers[1]
    for folder, used in ((tmp_path / "unmounted", 0), (tmp_path, 2)):
        worker.settings["disk_dir"] = folder
        restart(worker)
        assert group.state().pools["disk"].used == used
    assert group.read("disk", [0, 1]) == data


def test_sigterm_waits_for_the_caches_backlog(bad_disk, disk_group):
    group = disk_group(drain_timeout=60)
    engine, (worker,) = Engine(group), group.workers
    with bad_disk.having("stuck"):
        engine.store(prompt := engine.cache.prompt(range(4 * 40)))
        worker.terminate()
        group.wait_for(ready=False)
    assert worker.wait() == 0
    restart(worker)
    group.assert_drained()
    assert engine.reuse(prompt) == len(prompt)


@pytest.mark.parametrize("write", [2, 3])
@pytest.mark.slow
def test_a_kill_while_the_first_headers_are_written_needs_no_operator(bad_disk, disk_group, write):
    group = disk_group()
    bad_disk.give("die-in-write", write)
    with pytest.raises(kvferry.WorkerLost):
        group.fill("disk", [0])
    bad_disk.mend("die-in-write")
    restart(group.workers[0])
    assert group.fill("disk", [0]) == group.read("disk", [0])


def test_only_blocks_that_all_ranks_agree_on_come_back(disk_group, tmp_path):
    group = disk_group(2)
    data, _ = group.fill("disk", [0]), group.fill("disk", [1])
    backup = {path: path.read_bytes() for path in tmp_path.glob("*.1.*")}
    group.fill("disk", [1, 2])
    group.workers[1].kill()
    for path, content in backup.items():
        path.write_bytes(content)
    restart(group.workers[1])
    assert (group.read("disk", [0]), group.state().pools["disk"].used) == (data, 1)


def test_a_stuck_disk_fails_its_own_transfers_unsettled_and_nothing_else(bad_disk, one_worker):
    _, group = one_worker
    data = group.fill("host", [0])
    with bad_disk.having("stuck"):
        stuck = group.copy("host", [0], "disk", [0], timeout=0.5)
        bad_disk.wait_hanging()
        with pytest.raises(kvferry.DeadlineExceeded) as raised:
            group.client.write(group.blocks("disk", [1]), data, timeout=0.2)
        assert (stuck.exception().reason, stuck.exception().settled) == ("DEADLINE_EXCEEDED", False)
        assert not raised.value.settled
        group.copy("host", [0], "device", [0]).result()
        assert group.read("device", [0]) == data
        assert (group.state().ready, group.state().unsettled) == (True, 2)
    assert stuck.wait_settled(30)
    group.assert_drained()
    assert group.state().pools["disk"].used == 0


@pytest.mark.slow
def test_the_cache_promises_no_block_from_a_stuck_disk_under_any_leader(bad_disk, one_worker):
    cluster, group = one_worker
    engine = Engine(group, reserved_host_blocks=BLOCKS - 2)
    on_disk, in_memory = (engine.cache.prompt(range(8), salt=salt) for salt in "ab")
    for prompt in (on_disk, in_memory):
        engine.store(prompt)
        group.assert_drained()

    def promised():
        with engine.cache.lookup(on_disk).result() as lease:
            return lease.tokens

    with bad_disk.having("stuck"), engine.cache.lookup(on_disk).result() as lease:
        lease.load([0, 1])
        wait_until(lambda: promised() == 0)
        assert metric(group.workers[0], "kvferry_worker_disk_wait_seconds") >= 1
        restart(cluster.leader)
        group.client.wait_ready()
        wait_until(lambda: promised() == 0)
        assert engine.reuse(in_memory) == 8
    wait_until(promised)
    assert engine.reuse(on_disk) == 8


@pytest.mark.slow
def test_a_cancel_does_not_wait_for_a_stuck_disk(bad_disk, one_worker):
    _, group = one_worker
    group.fill("disk", [0])
    with bad_disk.having("stuck"):
        future = group.copy("disk", [0], "host", [0], timeout=3600)
        bad_disk.wait_hanging()
        future.cancel()
        assert (future.exception().reason, future.exception().settled) == ("CANCELLED", False)


@pytest.mark.slow
def test_a_new_leader_learns_which_blocks_a_stuck_disk_holds(bad_disk, one_worker):
    cluster, group = one_worker
    group.fill("disk", [0])
    data = group.fill("device", [0])
    with bad_disk.having("stuck"):
        stuck = group.copy("disk", [0], "host", [0])
        bad_disk.wait_hanging()
        restart(cluster.leader)
        assert group.client.wait_ready().unsettled == 1
        assert not stuck.wait_settled(0.1)
        group.copy("device", [0], "host", [1]).result()
        behind = group.copy("device", [0], "host", [0])
        group.wait_for(waiting=1)
    behind.result()
    assert stuck.wait_settled(30)
    assert group.read("host", [0]) == data


@pytest.mark.slow
def test_a_stuck_disk_blocks_neither_a_fence_nor_shutdown(bad_disk, one_worker):
    _, group = one_worker
    (worker,), cache = group.workers, kvferry.shared_array((2, BLOCK_BYTES))
    attachment = group.client.attach("engine", cache)
    group.fill("disk", [0])
    with bad_disk.having("stuck"):
        stuck = group.copy("disk", [0], "engine", [0])
        bad_disk.wait_hanging()
        assert attachment.fence(30)
        assert attachment.wait_attached(30)
        group.copy("engine", [1], "host", [0]).result()
    assert stuck.wait_settled(30)
    assert not cache.any()

    bad_disk.give("stuck")
    group.copy("disk", [0], "engine", [0])
    group.wait_for(running=1)
    worker.terminate()
    assert worker.wait() == 0
