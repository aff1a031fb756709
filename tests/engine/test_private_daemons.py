"""How an engine's own daemons are started and restarted."""

import subprocess

import pytest

from kvferry import Unsupported
from kvferry_engine import private_daemons
from kvferry_engine.private_daemons import PrivateDaemon, start_private_leader
from tests.engine.faults import fail_first
from tests.support import wait_until


@pytest.mark.slow
def test_a_private_daemon_is_restarted_though_the_first_try_fails(monkeypatch):
    monkeypatch.setattr(private_daemons, "_RESTART_DELAY_S", 0.01)
    leader, _ = start_private_leader()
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
