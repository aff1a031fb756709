"""A standby takes over from a leader that is killed or frozen."""

import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.kubernetes.conftest import ask, frozen, pid_of
from tests.support import metric, wait_until

pytestmark = [pytest.mark.needs("load-image"), pytest.mark.timeout(1200)]

FAILOVER_S = 15


def is_serving(pod):
    leader = SimpleNamespace(metrics=f"{pod['status']['podIP']}:7421")
    return metric(leader, "kvferry_leader_serving") == 1


@pytest.fixture
def engine(release):
    """A busy engine, whose group has prompt 1."""
    release.helm(release.stand_in_values("sidecar"), {"engine": {"env": {"BUSY": "1"}}})
    (engine,) = release.wait_for_engines(1)
    assert ask(engine, 1) == {}
    return engine


def active_and_standby(release):
    pods = sorted(release.pods("leader").values(), key=is_serving, reverse=True)
    assert list(map(is_serving, pods)) == [True, False]
    return pods


def seconds_until_a_hit(engine):
    started_at = time.monotonic()
    assert wait_until(lambda: ask(engine, 1), 60) == {"host": 8}
    seconds = time.monotonic() - started_at
    print(f"hits were back after {seconds:.1f} s")
    return seconds


def test_hits_are_back_soon_after_the_leader_is_killed_or_deleted(release, engine):
    active, _ = active_and_standby(release)
    term = release.status()["term"]
    os.kill(pid_of(active), signal.SIGKILL)
    assert seconds_until_a_hit(engine) < FAILOVER_S
    assert release.status()["term"] == term + 1

    release.kubectl("wait", "pods", "--all", "--for=condition=Ready")
    active, _ = active_and_standby(release)
    release.kubectl("delete", "pod", active["metadata"]["name"], "--wait=false")
    wait_until(lambda: ask(engine, 1) is None)
    assert seconds_until_a_hit(engine) < FAILOVER_S


def test_a_frozen_leader_is_replaced_and_changes_nothing_when_it_wakes(release, engine):
    old, new = active_and_standby(release)
    with frozen(pid_of(old)):
        assert seconds_until_a_hit(engine) < FAILOVER_S
        assert is_serving(new)
        assert ask(engine, 2) == {}
    wait_until(lambda: "no longer serving" in release.kubectl("logs", old["metadata"]["name"]))
    before = release.status()
    hits = release.reports()["hit"]
    wait_until(lambda: release.reports()["hit"] > hits + 150)  # This outlasts the Lease's duration.
    after = release.status()
    assert (is_serving(old), is_serving(new)) == (False, True)
    assert (after["epoch"], after["term"]) == (before["epoch"], before["term"])
    assert (ask(engine, 1), ask(engine, 2)) == ({"host": 8}, {"host": 8})
    assert "a worker is lost" not in release.kubectl("logs", new["metadata"]["name"])


@pytest.mark.skipif(
    "API_SERVER_PID_FILE" not in os.environ, reason="API_SERVER_PID_FILE is not set"
)
def test_the_cache_pauses_without_the_api_server_and_returns_with_it(release, engine):
    leaders = active_and_standby(release)
    with frozen(int(Path(os.environ["API_SERVER_PID_FILE"]).read_text())):
        wait_until(lambda: not any(map(is_serving, leaders)))
        assert ask(engine, 1) is None
    assert seconds_until_a_hit(engine) < FAILOVER_S
    statuses = [pod["status"]["containerStatuses"][0] for pod in release.pods("leader").values()]
    assert [status["restartCount"] for status in statuses] == [0, 0]
