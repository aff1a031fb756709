"""Two groups on machines of their own, and a fault in the middle of a transfer between them."""

import contextlib
from functools import partial
from pathlib import Path

import pytest

from kvferry import Client, shared_array
from kvferry_engine.local_cluster import LocalCluster
from tests.network import HERE, Machine, in_own_network
from tests.support import Group, frozen, restart, wait_until

BLOCK_BYTES, BLOCKS = 512 << 10, 64
SIZE = BLOCKS * BLOCK_BYTES
POOLS = {"block_bytes": BLOCK_BYTES, "segments": 8, "device_size": SIZE, "host_size": SIZE}
ALL = range(BLOCKS)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def ucx_on_eth0(transport, monkeypatch):
    if transport["peer_transport"] == "nixl" and not Path("/sys/class/net/eth0").exists():
        pytest.skip("UCX takes the names of interfaces from the host's /sys, which has no eth0")
    monkeypatch.setenv("UCX_NET_DEVICES", "eth0")


class Scene:
    """A sender and a receiver in separate network namespaces, with a leader."""

    def __init__(self, stack, transport):
        self.cluster = LocalCluster(listen=f"{HERE}:0", insecure=True, silence_limit=2)
        client = stack.enter_context(Client(stack.enter_context(self.cluster).address))
        self.there, self.here = Machine(), Machine()
        settings = POOLS | transport | {"peer_listen": "0.0.0.0:7422", "insecure": True}
        for machine, name in ((self.there, "sender"), (self.here, "receiver")):
            with machine.entered():
                workers = [self.cluster.add_worker(group=name, drain_timeout=0, **settings)]
            setattr(self, name, Group(client, workers, name))
        for worker in self.cluster.workers:
            worker.wait_ready()
        self.data = self.sender.fill("device", ALL)

    @contextlib.contextmanager
    def transfer_in_progress(self, target="device"):
        """Yield a transfer that has partly arrived, over a link too slow for it to finish soon."""
        counters = Path(f"/proc/{self.receiver.workers[0].pid}/net/dev")

        def received():
            return int(counters.read_text().partition("eth0:")[2].split()[0])

        with self.here.slowed_down():
            before = received()
            future = self.sender.send("device", ALL, self.receiver, target, ALL, timeout=3600)
            wait_until(lambda: received() > before + BLOCK_BYTES)
            yield future

    def check_recovery(self):
        for group in (self.sender, self.receiver):
            group.assert_drained()
        assert self.receiver.state().pools["device"].used == 0
        data = self.sender.fill("host", ALL)
        self.sender.send("host", ALL, self.receiver, "host", ALL).result()
        assert self.receiver.read("host", ALL) == data


@pytest.fixture
def scene(transport):
    with contextlib.ExitStack() as stack:
        yield lambda: Scene(stack, transport)


@in_own_network
def test_a_cut_between_the_two_ends_the_transfer_though_both_reach_the_leader(scene, transport):
    scene = scene()
    with scene.transfer_in_progress() as future, scene.there.kept_from(scene.here):
        error = future.exception()
        assert (error.reason, error.settled) == ("WORKER_LOST", True)
        assert f"{scene.there.address}:7422" in str(error)
        assert scene.sender.read("device", ALL) == scene.data
    if transport["peer_transport"] == "nixl":  # NIXL keeps a connection that has backed off.
        send = partial(scene.sender.send, "device", [0], scene.receiver, "host", [0])
        wait_until(lambda: send().exception() is None, 60)
    scene.check_recovery()


@in_own_network
def test_a_sender_is_killed_and_comes_back_on_the_same_port(scene):
    scene = scene()
    with scene.transfer_in_progress() as future:
        scene.sender.workers[0].kill()
        error = future.exception()
        assert (error.reason, error.settled) == ("WORKER_LOST", True)
        assert "group sender" in str(error)
    for _ in range(2):  # the second time, the receiver has kept connections to the dead one
        with scene.there.entered():
            restart(scene.sender.workers[0])
        scene.check_recovery()


@in_own_network
def test_a_frozen_receiver_lets_the_sender_go_on_and_writes_nothing_once_settled(scene):
    scene = scene()
    engine = shared_array((BLOCKS, BLOCK_BYTES))
    scene.receiver.client.attach("engine", engine, group="receiver")
    with scene.transfer_in_progress("engine") as future, frozen(scene.receiver.workers[0]):
        assert (future.exception().reason, future.exception().settled) == ("WORKER_LOST", False)
        assert scene.sender.fill("device", ALL) == scene.sender.read("device", ALL)
        assert not future.wait_settled(0.1)
    assert future.wait_settled(60)
    engine[:] = 7
    scene.check_recovery()
    assert (engine == 7).all()


@in_own_network
def test_nothing_lands_after_a_cancel_has_settled(scene):
    scene = scene()
    engine = shared_array((BLOCKS, BLOCK_BYTES))
    scene.receiver.client.attach("engine", engine, group="receiver")
    with scene.transfer_in_progress("engine") as future:
        future.cancel()
        assert (future.exception().reason, future.exception().settled) == ("CANCELLED", True)
        engine[:] = 7
    scene.check_recovery()
    assert (engine == 7).all()


def test_ucxs_log_stays_off_standard_output(transport, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo,missing")
    with LocalCluster() as cluster:
        assert cluster.add_group(**POOLS, **transport)[0].address


@in_own_network
def test_a_worker_on_the_leaders_machine_is_reachable_from_another_machine(transport):
    far, own = Machine(), POOLS | transport | {"peer_listen": "0.0.0.0:0", "insecure": True}
    with LocalCluster(listen="0.0.0.0:0", insecure=True) as cluster:
        port = cluster.address.rpartition(":")[2]
        workers = cluster.add_group(group="near", leader=f"127.0.0.1:{port}", **own)
        with far.entered():
            workers += cluster.add_group(group="far", leader=f"{HERE}:{port}", **own)
        with Client(f"127.0.0.1:{port}") as client:
            sender, receiver = Group(client, workers[:1], "near"), Group(client, workers[1:], "far")
            data = sender.fill("host", [0])
            sender.send("host", [0], receiver, "host", [0]).result()
            assert receiver.read("host", [0]) == data
