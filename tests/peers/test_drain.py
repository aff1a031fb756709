"""`kvferry group drain`, with real processes."""

import json
import signal
import subprocess

import pytest

from kvferry import Client
from kvferry_engine.local_cluster import LocalCluster
from tests.cache.conftest import SMALL
from tests.cache.engine import Engine
from tests.support import KVFERRY, PORT, disk, frozen, kvferry, metric, restart, start_groups

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def start(cluster, client, tmp_path):
    settings = SMALL | PORT | {"model_id": "m"}
    with_disk = settings | disk(tmp_path, slot_bytes=4096)
    leaving, staying = map(Engine, start_groups(cluster, client, 2, a=settings, b=with_disk))
    prompts = [leaving.cache.prompt(range(32), salt=str(n)) for n in range(4)]
    for prompt in prompts:
        leaving.store(prompt)
    return leaving, staying, prompts


@pytest.mark.slow
def test_a_drained_groups_blocks_outlast_it_and_its_absence_is_expected(tmp_path):
    with LocalCluster() as cluster, Client(cluster.address) as client:
        leaving, staying, prompts = start(cluster, client, tmp_path)
        command = "group", "drain", "--leader", cluster.address
        unknown = kvferry(*command, "--group=c")
        assert (unknown.returncode, "groups: a, b" in unknown.stderr) == (1, True)
        last_line = kvferry(*command, "--group=a").stdout.splitlines()[-1]
        assert last_line == "group a: drained 32 blocks: 32 moved, 0 skipped, 0 left"
        again = json.loads(kvferry(*command, "--group=a", "--json").stdout)
        assert (again["skipped_blocks"], again["left_blocks"], again["problem"]) == (32, 0, "")
        for worker in leaving.group.workers:
            worker.kill()
        assert [staying.reuse(prompt) for prompt in prompts] == [32] * 4
        drained = [metric(cluster.leader, "kvferry_group_drained", group=name) for name in "ab"]
        assert drained == [1, 0]


@pytest.mark.slow
def test_a_drain_ends_at_its_time_limit_or_when_cancelled_and_outlasts_a_leaders_restart(tmp_path):
    with LocalCluster(silence_limit=60) as cluster, Client(cluster.address) as client:
        leaving, staying, prompts = start(cluster, client, tmp_path)
        command = ["group", "drain", "--leader", cluster.address, "--group=a"]
        with frozen(staying.group.workers[0]):
            shown = kvferry(*command, "--time-limit=0.5").stdout
            assert shown.endswith("32 left, because the time ran out\n")
            cancelled = subprocess.Popen([*KVFERRY, *command], **PIPES)
            assert "draining 32 blocks" in cancelled.stdout.readline()
            assert "expected to stay" in kvferry(*command, "--cancel").stdout
            assert "was cancelled" in cancelled.communicate()[1]
            assert (cancelled.returncode, client.state().groups["a"].drain) == (1, None)
            draining = subprocess.Popen([*KVFERRY, *command], **PIPES)
            assert "draining 32 blocks" in draining.stdout.readline()
            draining.send_signal(signal.SIGSTOP)  # It must not ask before the peer is back.
            cluster.leader.kill()
        restart(cluster.leader)
        for name in "ab":
            client.wait_ready(name)
        draining.send_signal(signal.SIGCONT)
        assert draining.communicate()[0].endswith(" 0 left\n")
        for worker in leaving.group.workers:
            worker.kill()
        assert [staying.reuse(prompt) for prompt in prompts] == [32] * 4
