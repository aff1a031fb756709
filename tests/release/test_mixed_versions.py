"""The first release's programs work with today's. RELEASED_PYTHON has that release installed."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from kvferry import Client
from kvferry_engine.local_cluster import LocalCluster
from tests.cache.conftest import SMALL
from tests.cache.engine import Engine
from tests.support import PORT, Group, disk, kvferry

RELEASED_PYTHON = os.environ.get("RELEASED_PYTHON", "")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not RELEASED_PYTHON, reason="run `make test-released`"),
]


def version(is_released):
    """Return a context in which daemons start from the release, or else from this checkout."""
    return mock.patch.object(sys, "executable", RELEASED_PYTHON if is_released else sys.executable)


@contextlib.contextmanager
def mixed_cluster(folder, old_leader, old_groups):
    """Yield a cluster and its groups `a` and `b` of two ranks, which share blocks."""
    with version(old_leader):
        cluster = LocalCluster(silence_limit=3)
    with cluster, Client(cluster.address) as client:
        groups = []
        for name in "ab":
            with version(name in old_groups):
                settings = SMALL | PORT | disk(folder, slot_bytes=4096) | {"model_id": "m"}
                groups.append(Group(client, cluster.add_group(2, group=name, **settings), name))
        yield cluster, *groups


@pytest.mark.parametrize("old_groups", ["", "a"])
def test_the_released_client_runs_its_demo_against_todays_leader(tmp_path, old_groups):
    with mixed_cluster(tmp_path, False, old_groups) as (cluster, *_):
        demo = [Path(RELEASED_PYTHON).with_name("kvferry"), "demo", "--cache"]
        shown = subprocess.check_output([*demo, "--leader", cluster.address], text=True)
    assert shown.count("byte for byte") == 2
    assert "prefilled True" in shown


@pytest.mark.parametrize("old_groups", ["a", "ab"])
def test_released_workers_share_a_cache_under_todays_leader(tmp_path, old_groups):
    with mixed_cluster(tmp_path, False, old_groups) as (cluster, *groups):
        a, b = map(Engine, groups)
        for holder, other, salt in ((a, b, "one"), (b, a, "two")):
            holder.store(prompt := holder.cache.prompt(range(32), salt=salt))
            assert (other.reuse(prompt), holder.reuse(prompt)) == (32, 32)
        refused = kvferry("cache", "erase", "--yes", "--group=a", "--leader", cluster.address)
        assert (refused.returncode, "too old to erase" in refused.stdout) == (1, True)
        assert kvferry("cache", "reset", "--yes", "--leader", cluster.address).returncode == 0
        assert (a.reuse(prompt), b.reuse(prompt)) == (0, 0)


def test_the_released_daemons_disk_pools_open_whole_and_any_tenants_erase_covers_them(tmp_path):
    with mixed_cluster(tmp_path, True, "ab") as (_, group, _):
        engine = Engine(group, reserved_disk_blocks=1)
        by_id = group.fill("disk", [0])
        engine.store(prompt := engine.cache.prompt(range(30), salt="alice"), partial_block=True)
        group.assert_drained()
    with mixed_cluster(tmp_path, False, "") as (cluster, group, _):
        engine = Engine(group)
        assert engine.reuse(prompt) == 30
        erase = kvferry("cache", "erase", "--yes", "--salt=alice", "--leader", cluster.address)
        assert (erase.returncode, engine.reuse(prompt)) == (0, 0)
        assert group.read("disk", [0]) == by_id
