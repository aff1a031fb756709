"""Daemons that run out of file descriptors log it once, and recover."""

import contextlib
import resource
from pathlib import Path

import pytest

import kvferry
from kvferry import Client, shared_array
from kvferry_engine.local_cluster import LocalCluster
from tests.support import BLOCK_BYTES, POOLS, Group, restart, wait_until

NOFILE = resource.RLIMIT_NOFILE


@contextlib.contextmanager
def leaving_free(daemon, count):
    """Lower a daemon's limit until only `count` descriptors are free."""
    used = {int(path.name) for path in Path(f"/proc/{daemon.pid}/fd").iterdir()}
    free = [number for number in range(len(used) + count + 1) if number not in used]
    before = resource.prlimit(daemon.pid, NOFILE)
    resource.prlimit(daemon.pid, NOFILE, (free[count] if count else 3, before[1]))
    try:
        yield
    finally:
        resource.prlimit(daemon.pid, NOFILE, before)


@pytest.fixture
def logged(tmp_path):
    """A cluster that was started under a low soft limit, its group, and its log's path."""
    limits, log = resource.getrlimit(NOFILE), tmp_path / "log"
    with contextlib.ExitStack() as stack:
        resource.setrlimit(NOFILE, (limits[1] - 1, limits[1]))
        stack.callback(resource.setrlimit, NOFILE, limits)
        cluster = stack.enter_context(LocalCluster(stderr=stack.enter_context(log.open("a"))))
        client = stack.enter_context(Client(cluster.address))
        yield cluster, Group(client, cluster.add_group(**POOLS)), log


def test_both_daemons_log_a_shortage_once_with_its_cure_and_recover(logged):
    cluster, group, log = logged
    group.fill("host", [0])
    for daemon in cluster.daemons:
        soft, hard = resource.prlimit(daemon.pid, NOFILE)
        assert soft == hard
    with leaving_free(cluster.leader, 0), leaving_free(group.workers[0], 0):
        with pytest.raises(kvferry.WorkerLost):
            group.client.attach("engine", shared_array((1, BLOCK_BYTES)), timeout=0.6)
        wait_until(lambda: log.read_text().count("out of file descriptors") >= 2)
    wait_until(lambda: log.read_text().count("free file descriptors again") == 2)
    assert log.read_text().count("ulimit -n") == log.read_text().lower().count("open files") == 2
    with Client(cluster.address) as client, client.attach("engine", shared_array((1, BLOCK_BYTES))):
        client.transfer(group.blocks("host", [0]), group.blocks("engine", [0])).result()


@pytest.mark.slow
def test_an_engine_is_told_when_the_worker_has_too_few_descriptors(logged):
    _, group, log = logged
    layers = [shared_array((1, BLOCK_BYTES // 6)) for _ in range(6)]
    with leaving_free(group.workers[0], 4):
        with pytest.raises(kvferry.WorkerLost, match=r"out of file descriptors.*ulimit -n"):
            group.client.attach("engine", layers, timeout=2)
    assert log.read_text().count("out of file descriptors") == 1
    # Once the worker has received the descriptors, it needs no more to map the memory.
    with leaving_free(group.workers[0], 10):
        assert group.client.attach("engine", layers).close()


@pytest.mark.slow
def test_a_worker_that_reconnects_without_descriptors_joins_once_it_has_some(logged):
    cluster, group, log = logged
    data = group.fill("host", [0])
    with leaving_free(group.workers[0], 0):
        restart(cluster.leader)
        wait_until(lambda: "out of file descriptors" in log.read_text())
        with pytest.raises(kvferry.KvferryError):
            group.client.wait_ready(timeout=2)
    group.client.wait_ready(timeout=30)
    assert group.read("host", [0]) == data
