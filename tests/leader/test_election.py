"""Real leaders compete for a Lease on a stand-in server. tests/kubernetes uses the real one."""

import contextlib
import socket

import pytest

from kvferry import Client, LeaderLost
from kvferry.daemon.transfer_metrics import TransferMetrics
from kvferry.protocol.terms import TermFence
from kvferry_engine.local_cluster import Daemon, LocalCluster
from kvferry_leader.driver import Driver, log
from kvferry_leader.term import Term
from tests.leader.lease_server import LeaseServer
from tests.leader.script import Script
from tests.support import POOLS, Group, free_port, frozen, http_get, kvferry, metric, wait_until


@pytest.fixture
def server(tmp_path, monkeypatch):
    with LeaseServer() as server:
        monkeypatch.setenv("KUBECONFIG", str(server.write_kubeconfig(tmp_path / "config")))
        yield server


@pytest.fixture
def start_leader(server, tmp_path):
    """Start a leader, by default at the one address that all share. It logs to the file `log`."""
    shared = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        log_file = stack.enter_context((tmp_path / "log").open("a"))

        def start(listen=shared, election_timeout=4, **more):
            settings = {"listen": listen, "metrics": "127.0.0.1:0", "election": "kubernetes"}
            settings |= {"election_timeout": election_timeout, **more}
            leader = Daemon("leader", settings, log_file)
            stack.callback(leader.kill)
            return leader.wait_ready()

        yield start


def term_of(leader):
    """Return the leader's term, which is 0 while it is a standby."""
    return int(metric(leader, "kvferry_leader_term"))


def wait_for_reads(server, count):
    reads = server.reads + count
    wait_until(lambda: server.reads >= reads)


def test_no_event_reaches_the_core_after_the_terms_deadline():
    driver = Driver(Script().core, TransferMetrics("test", log), Term(1, deadline=0))
    with pytest.raises(LeaderLost, match="term has ended"), driver.event():
        pytest.fail("the event was handled")


def test_only_a_lower_term_is_refused_and_a_leader_without_one_changes_nothing():
    fence = TermFence()
    for term in (5, 5, 7, 0):
        fence.check(term)
    with pytest.raises(LeaderLost, match="the term 6, and was replaced by one with 7"):
        fence.check(6)


@pytest.mark.slow
def test_a_standby_takes_over_at_the_same_address_and_no_block_is_lost(start_leader, server):
    first = start_leader()
    term = wait_until(lambda: term_of(first))
    second = start_leader(election_timeout=600)
    with LocalCluster(first.address) as cluster, Client(cluster.address) as client:
        group = Group(client, cluster.add_group(**POOLS))
        data = group.fill("host", [0])
        wait_for_reads(server, 10)  # This is longer than the first leader's Lease lasts.
        assert (client.state().term, term_of(second)) == (term, 0)
        assert http_get(second.metrics, "/readyz")[0] == 200
        second.kill()

        second = start_leader()
        first.kill()
        wait_until(lambda: term_of(second) == term + 1)
        client.wait_ready()
        assert group.read("host", [0]) == data
    second.terminate()
    assert (second.wait(), server.lease["spec"]["holderIdentity"]) == (0, "")


@pytest.mark.slow
def test_a_leader_that_wakes_after_its_term_stands_by(start_leader, server):
    old = start_leader()
    term = wait_until(lambda: term_of(old))
    new = start_leader(listen=f"127.0.0.1:{free_port()}")
    with frozen(old):
        wait_until(lambda: term_of(new) == term + 1)
    wait_until(lambda: not term_of(old))
    wait_for_reads(server, 20)
    assert (term_of(old), term_of(new)) == (0, term + 1)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(old.address.split(":"))


@pytest.mark.slow
def test_a_leader_pauses_while_it_cannot_renew_and_its_terms_never_fall(
    start_leader, server, tmp_path
):
    leader = start_leader(election_timeout=2)
    first = wait_until(lambda: term_of(leader))
    with server.lock:
        wait_until(lambda: not term_of(leader))
    second = wait_until(lambda: term_of(leader))
    server.forbidden = True
    wait_until(lambda: not term_of(leader))
    server.lease, server.created_at, server.forbidden = None, "2026-01-03T00:00:00Z", False
    third = wait_until(lambda: term_of(leader))
    with server.lock:  # This is what `kubectl replace` does with the chart's Lease.
        server.answer("PUT", {"metadata": server.lease["metadata"]})
    wait_until(lambda: term_of(leader) not in (0, third))
    assert first < second < third < term_of(leader)
    for cause in ("the API server does not answer", "403 Forbidden. The service account must"):
        assert cause in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_a_leader_publishes_kv_events_again_in_its_next_term(start_leader, server, tmp_path):
    events = {"kv_events": "127.0.0.1:0", "kv_events_dir": tmp_path, "kv_events_groups": "g"}
    leader = start_leader(election_timeout=2, **events)
    first = wait_until(lambda: term_of(leader))
    with server.lock:
        wait_until(lambda: not term_of(leader))
    wait_until(lambda: term_of(leader) > first)
    wait_until(lambda: "replay_endpoint" in str(http_get(leader.metrics, "/kv-events")[1]))


@pytest.mark.slow
def test_wrong_settings_of_kv_events_are_refused_before_the_election(server):
    result = kvferry("leader", "--election=kubernetes", "--kv-events-groups=g")
    assert (result.returncode, "need --kv-events" in result.stderr, server.reads) == (2, True, 0)


@pytest.mark.slow
def test_a_worker_refuses_a_leader_of_a_lower_term(start_leader, server, tmp_path):
    newer, worker_log = start_leader(), tmp_path / "worker"
    with worker_log.open("w") as file, LocalCluster(newer.address, stderr=file) as cluster:
        (worker,) = cluster.add_group(**POOLS)
        newer.kill()
        server.lease, server.created_at = None, "2026-01-01T00:00:00Z"
        start_leader()
        wait_until(lambda: "was replaced by one with" in worker_log.read_text())
        assert metric(worker, "kvferry_worker_joined") == 0


@pytest.mark.slow
def test_an_election_outside_kubernetes_is_refused(monkeypatch):
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    result = kvferry("leader", "--election=kubernetes")
    assert (result.returncode, "service account, or else KUBECONFIG" in result.stderr) == (2, True)
