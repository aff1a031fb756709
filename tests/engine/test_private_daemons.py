"""How an engine's own daemons are started and restarted."""

import contextlib
import json
import logging
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from kvferry import Unsupported
from kvferry.daemon.private_files import find_published_leaders
from kvferry_engine import attachment, private_daemons
from kvferry_engine.private_daemons import PrivateDaemon, start_private_leader, start_private_worker
from kvferry_engine.settings import EngineSettings, PrivateLeader
from tests.engine.engines import BLOCK_BYTES, BLOCKS, Engine
from tests.engine.faults import fail_first
from tests.support import free_port, http_get, kvferry, wait_until


@pytest.mark.slow
def test_a_private_daemon_is_restarted_though_the_first_try_fails(monkeypatch):
    monkeypatch.setattr(private_daemons, "_RESTART_DELAY_S", 0.01)
    leader, _ = start_private_leader(EngineSettings())
    daemon = leader._daemon
    try:
        errors = fail_first(monkeypatch, subprocess, "Popen", BlockingIOError())
        first_process = daemon.process
        first_process.kill()
        wait_until(lambda: not errors and daemon.process is not first_process)
        assert leader.address.encode() in daemon.process.stdout.readline()
    finally:
        leader.close()


def test_a_private_daemon_with_a_bad_setting_stops_the_engine():
    with pytest.raises(Unsupported, match="private worker could not start"):
        PrivateDaemon("worker", host_size="plenty")


@contextlib.contextmanager
def private_engine(values, free_bytes=1 << 30, sizes=(), **differences):
    """Start an engine of one rank with its own daemons. Yield it, and its worker's `Daemon`."""

    def stop(private):
        private.close()
        if hasattr(private._daemon, "process"):
            private._daemon.process.wait()

    with contextlib.ExitStack() as stack:
        settings = EngineSettings.read(values)
        daemon, leader = start_private_leader(settings)
        stack.callback(stop, daemon)
        leader = replace(leader, free_memory_bytes=free_bytes)
        worker = start_private_worker(leader, settings, rank=0, ranks=1, replica=0, **dict(sizes))
        stack.callback(stop, worker)
        with Engine(leader.address, "private", token=leader.token, **differences) as engine:
            yield engine, worker._daemon


def test_a_private_worker_gets_its_share_of_memory_and_the_users_settings(caplog):
    caplog.set_level(logging.INFO, "kvferry.engine")
    values = {"worker": {"copy_path": "numpy"}}
    sizes = {"engine_cache_bytes": BLOCKS * BLOCK_BYTES, "local_replicas": 4}
    with private_engine(values, 64 << 20, sizes) as (engine, _):
        group = engine.client.state().groups["default"]
    assert group.pools["host"].capacity * BLOCK_BYTES == 8 << 20
    assert group.workers[0].copy_path == "numpy"
    assert "get 8 MiB of host memory each" in caplog.text
    assert "almost no hits" not in caplog.text


@pytest.mark.slow
def test_private_daemons_can_be_inspected_and_scraped_while_their_engine_runs(caplog):
    caplog.set_level(logging.INFO, "kvferry.engine")
    metrics = f"127.0.0.1:{free_port()}"
    with private_engine({"metrics": metrics, "host_size": "8MiB"}):
        (file,) = re.findall(r"kvferry status --config (\S+)", caplog.text)
        assert Path(file).stat().st_mode & 0o777 == 0o600
        assert json.loads(kvferry("status", "--json").stdout)["groups"]["default"]["ready"]
        assert "groups: default" in kvferry("cache", "explain", "--tokens=1", "--group=x").stderr
        assert 'kvferry_group_ranks_present{group="default"} 1' in http_get(metrics, "/metrics")[1]
        ((worker,),) = (each["targets"] for each in json.loads(http_get(metrics, "/workers")[1]))
        for name in ("kvferry_worker_joined", "process_open_fds", "kvferry_process_open_fds"):
            assert f"\n{name} " in http_get(worker, "/metrics")[1]

        second, _ = start_private_leader(EngineSettings())
        with contextlib.closing(second):
            assert f"--config {file}" in kvferry("status").stderr
            assert "1 of 1 groups ready" in kvferry("status", "--config", file).stdout
    assert not find_published_leaders()


def test_each_rank_of_each_replica_gets_its_own_port_and_files(monkeypatch, tmp_path):
    monkeypatch.setattr(private_daemons, "PrivateDaemon", lambda *_, **settings: settings)
    worker = {"metrics": "127.0.0.1:9000", "peer_listen": "127.0.0.1:0", "disk_dir": str(tmp_path)}
    settings = EngineSettings.read({"disk_size": "1MiB", "worker": worker})
    given = start_private_worker(PrivateLeader("", ""), settings, rank=1, ranks=2, replica=3)
    assert (str(given["metrics"]), str(given["peer_listen"])) == ("127.0.0.1:9007", "127.0.0.1:0")
    assert given["disk_dir"] == tmp_path / "replica-3"


@pytest.mark.slow
def test_an_engine_of_a_new_format_serves_until_the_old_one_frees_the_disk(
    tmp_path, monkeypatch, caplog
):
    values = {"host_size": "1MiB", "disk_size": "1MiB", "disk_dir": tmp_path}
    with contextlib.ExitStack() as old_engine:
        old, _ = old_engine.enter_context(private_engine(values))
        old.store(1)
        with monkeypatch.context() as patch, contextlib.ExitStack() as new_engine:
            patch.setattr(attachment, "_STARTUP_TIMEOUT_S", 0)
            new, _ = new_engine.enter_context(private_engine(values, dtype="int8"))
            assert (new.connection.cache, old.load(1)) == (None, BLOCKS)
            assert "because another engine's worker is using" in caplog.text
            old_engine.close()
            assert new.load(1) == 0
            new.store(1)
    with private_engine(values) as (rolled_back, _):
        assert rolled_back.load(1) == BLOCKS


@pytest.mark.slow
def test_a_restart_does_not_erase_the_disk_again(tmp_path):
    values = {"host_size": "1MiB", "disk_size": "1MiB", "disk_dir": tmp_path}
    with private_engine(values | {"worker": {"disk_reset": True}}) as (engine, worker):
        engine.store(1)
        first_process = worker.process
        first_process.kill()
        wait_until(lambda: worker.process is not first_process)
        engine.connection.advance_generation()
        engine.keepers[0].request_generation(1)
        assert engine.load(1) == BLOCKS
