"""Who can reach a worker's ports, for each way of listening and of connecting to the leader."""

import contextlib
import itertools
import json
import socket
from typing import NamedTuple

import pytest
import trustme

from kvferry import Client, Tls
from kvferry.daemon.network import listen
from kvferry.daemon.settings import StartupError
from kvferry.types.addresses import HostPort
from kvferry_engine.local_cluster import LocalCluster
from kvferry_worker.backends.peer.advertising import advertised_address
from kvferry_worker.settings import WorkerSettings
from tests.network import HERE, HERE_V6, Machine, in_own_network
from tests.support import POOLS, Group, http_get, kvferry, up


class Row(NamedTuple):
    machine: str
    connects_to: str
    listens: str  # for both the data port and the metrics
    advertises: str | None
    reached_from: str


MATRIX = [
    Row("leader", "127.0.0.1", "[::]", None, "anywhere"),
    Row("leader", "[::1]", "0.0.0.0", None, "anywhere"),
    Row("leader", HERE, "localhost", None, "its machine"),
    Row("first", HERE, "[::0]", None, "anywhere"),
    Row("first", f"[{HERE_V6}]", "0.0.0.0", None, "anywhere"),
    Row("first", f"[::ffff:{HERE}]", "[::1]", None, "its machine"),
    Row("second", HERE, "0.0.0.0", "127.1", "its machine"),
    Row("second", f"[::ffff:{HERE}]", "[::]", "0.0.0.0", "anywhere"),
    Row("second", f"[{HERE_V6}]", "0.0.0.0", "192.0.2.1", "nowhere"),
]


@pytest.mark.slow
@in_own_network
def test_every_combination_of_addresses_works_or_fails_at_once_with_the_cure():
    machines = {"leader": None, "first": Machine(), "second": Machine()}
    for machine in filter(None, machines.values()):
        machine.add_ipv6()

    def on(name):
        return machines[name].entered() if machines[name] else contextlib.nullcontext()

    # With this heartbeat timeout, a pull that is not given up at once runs into its deadline.
    settings = {"listen": "[::]:0", "metrics": "0.0.0.0:0", "silence_limit": 600}
    with LocalCluster(insecure=True, **settings) as cluster:
        port = HostPort.parse(cluster.address).port
        for index, row in enumerate(MATRIX):
            with on(row.machine):
                cluster.add_worker(
                    group=f"g{index}",
                    leader=f"{row.connects_to}:{port}",
                    metrics=f"{row.listens}:{7000 + index}",
                    metrics_advertise=row.advertises and f"{row.advertises}:0",
                    peer_listen=f"{row.listens}:0",
                    peer_advertise=row.advertises and f"{row.advertises}:0",
                    insecure=True,
                    **POOLS,
                )
        with Client(f"127.0.0.1:{port}") as client:
            groups = {
                row: Group(client, [worker.wait_ready()], worker.settings["group"])
                for row, worker in zip(MATRIX, cluster.workers, strict=True)
            }
            check_transfers(groups)
            check_shared_cache(groups)
        for name in machines:
            with on(name):
                check_discovery(f"{HERE}:{HostPort.parse(cluster.leader.metrics).port}", name)


def reaches(machine, row):
    return row.reached_from == "anywhere" or (
        row.reached_from == "its machine" and machine == row.machine
    )


def check_transfers(groups):
    for (source, sender), (target, receiver) in itertools.permutations(groups.items(), 2):
        data = sender.fill("device", [0])
        error = sender.send("device", [0], receiver, "device", [1], timeout=20).exception()
        if reaches(target.machine, source):
            assert error is None, (source, target)
            assert receiver.read("device", [1]) == data
        else:
            reason = "WORKER_LOST" if source.reached_from == "nowhere" else "UNSUPPORTED"
            assert (error.reason, "--peer-listen" in str(error)) == (reason, True), (source, target)


def check_shared_cache(groups):
    caches = {row: group.open_cache() for row, group in groups.items()}
    for index, (source, owner) in enumerate(caches.items()):
        owner.store(prompt := owner.prompt([index] * 4), [0]).result()
        for target, requester in caches.items():
            if target != source:
                # Only a pull that has lately failed shows that an advertised address is wrong.
                if source.reached_from == "nowhere":
                    groups[source].send("device", [0], groups[target], "device", [1]).exception()
                with requester.lookup(prompt).result() as lease:
                    assert lease.tokens == 4 * reaches(target.machine, source), (source, target)


def check_discovery(leader, machine):
    listed = json.loads(http_get(leader, "/workers")[1])
    targets = {MATRIX[int(each["labels"]["group"][1:])]: each["targets"][0] for each in listed}
    for index, row in enumerate(MATRIX):
        if reaches(machine, row):
            assert HostPort.parse(targets[row]).port == 7000 + index
            assert http_get(targets[row], "/readyz")[0] == 200
        elif row.reached_from == "its machine":
            assert row not in targets


@pytest.mark.slow
@in_own_network
def test_up_on_a_wildcard_has_its_workers_connect_to_loopback_so_that_a_certificate_fits(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        both := tmp_path / "both"
    )
    tls = f"--tls-ca={ca}", f"--tls-cert={both}", f"--tls-key={both}"
    with up("--listen=[::]:0", "--insecure", *tls) as (_, announced):
        port = HostPort.parse(announced["address"]).port
        with Client(f"127.0.0.1:{port}", tls=Tls(ca=ca)) as client:
            assert client.state().groups["default"].ready


def test_up_refuses_ports_that_would_count_past_the_last():
    result = kvferry("up", "--ranks=2", "--peer-listen=127.0.0.1:65535")
    assert (result.returncode, "at most 65534" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("bound", "wanted", "announced"),
    [
        ("127.0.0.1:5", "localhost:0", "localhost:5"),
        ("127.0.0.1:5", "192.0.2.1:6", "192.0.2.1:6"),
        ("[::]:5", "192.0.2.1:0", "192.0.2.1:5"),
        ("127.0.0.1:5", "192.0.2.1:0", None),
        ("127.0.0.1:5", "[::1]:0", None),
        ("192.0.2.1:5", "127.0.0.1:0", None),
    ],
)
def test_an_advertised_address_that_cannot_lead_to_the_port_is_refused(bound, wanted, announced):
    if announced:
        assert str(advertised_address(HostPort.parse(bound), wanted)) == announced
    else:
        with pytest.raises(StartupError, match="leave out --peer-advertise"):
            advertised_address(HostPort.parse(bound), wanted)


def test_metrics_are_never_advertised_on_port_zero():
    settings = WorkerSettings(metrics="127.0.0.1:7431", metrics_advertise="worker.example:0")
    assert settings.metrics_advertise == "worker.example:7431"
    with pytest.raises(ValueError, match="give the port"):
        WorkerSettings(metrics_advertise="worker.example:0")


def test_a_name_for_loopback_is_announced_as_the_address_that_it_is():
    listener, announced = listen(HostPort("localhost", 0))
    with listener, socket.create_connection(announced):
        assert announced.host == "127.0.0.1"
