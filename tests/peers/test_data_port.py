"""What a data port serves and refuses, and how a receiver verifies what it gets."""

import contextlib
import importlib.util
import os
import resource
import socket
from pathlib import Path

import pytest
import trustme

from kvferry import Client, Tls
from kvferry.types.addresses import HostPort
from kvferry.v1.peer_pb2 import Pull, Reply
from kvferry.validation import limits
from kvferry_engine.local_cluster import LocalCluster
from kvferry_worker.backends.peer.framing import encode_chunk_frame, encode_frame, read_frame
from tests.peers.proxy import Proxy
from tests.support import (
    BLOCK_BYTES,
    POOLS,
    PORT,
    kvferry,
    listening_ports,
    start_groups,
    wait_until,
)


@contextlib.contextmanager
def behind_proxy(cluster, client, **settings):
    with contextlib.closing(Proxy()) as proxy:
        hidden = settings | {"peer_listen": "127.0.0.1:0", "peer_advertise": proxy.address}
        sender, receiver = start_groups(cluster, client, 1, sender=hidden, receiver=settings)
        proxy.target = f"127.0.0.1:{listening_ports(sender.workers[0])[0]}"
        yield proxy, sender, receiver


@pytest.fixture(scope="module")
def proxied():
    with LocalCluster(silence_limit=2) as cluster, Client(cluster.address) as client:
        with behind_proxy(cluster, client, **POOLS) as parts:
            yield parts


@pytest.mark.parametrize(
    ("after", "toward_sender"),
    [
        (0, False),
        (5, False),
        (17, False),
        (1000, False),
        (len(encode_chunk_frame(BLOCK_BYTES)) + BLOCK_BYTES + 20, False),
        (4, True),
        (30, True),
    ],
)
def test_a_flipped_bit_gives_checksum_mismatch_and_the_next_try_works(
    proxied, after, toward_sender
):
    proxy, sender, receiver = proxied
    data = sender.fill("host", [0])
    proxy.flip_a_bit(after, toward_sender)
    error = sender.send("host", [0], receiver, "host", [0]).exception()
    assert (error.reason, error.settled) == ("CHECKSUM_MISMATCH", True)
    assert receiver.copy("host", [0], "device", [0]).exception().reason == "BLOCK_EMPTY"
    sender.send("host", [0], receiver, "host", [0]).result()
    assert receiver.read("host", [0]) == data


@pytest.mark.parametrize("segments", [1, 100], ids=["in place", "staged"])
@pytest.mark.slow
def test_a_large_transfer_takes_several_chunks_in_a_pull_and_verifies_them_all(segments):
    blocks, block_bytes = 35, 1_000_000  # That is 17 chunks and a half, or 9 pulls of two at most.
    settings = {"block_bytes": block_bytes, "segments": segments, "copy_threads": 2}
    with (
        LocalCluster() as cluster,
        Client(cluster.address) as client,
        behind_proxy(cluster, client, device_size=blocks * block_bytes, **settings) as parts,
    ):
        proxy, sender, receiver = parts
        ids, data = range(blocks), sender.fill("device", range(blocks))
        sender.send("device", ids, receiver, "device", ids).result()
        assert receiver.read("device", ids) == data
        start_of_last_reply = encode_frame(Reply(checksum=1))[:8]
        assert proxy.seen.count(start_of_last_reply) == 9

        proxy.flip_a_bit(1000)  # This is in the first chunk of some pull.
        error = sender.send("device", ids, receiver, "device", ids).exception()
        assert error.reason == "CHECKSUM_MISMATCH"
        assert receiver.state().pools["device"].used == 0


def test_connections_are_kept(proxied):
    proxy, sender, receiver = proxied
    sender.fill("host", [0])
    before = proxy.connections
    for _ in range(20):
        sender.send("host", [0], receiver, "host", [0]).result()
    assert proxy.connections - before <= 1


def ask(address, **pull):
    with socket.create_connection(HostPort.parse(address)) as connection:
        connection.sendall(encode_frame(Pull(**pull)))
        stream = connection.makefile("rb")
        reply = read_frame(stream.read, Reply)
        return reply.error.message or stream.read(reply.length)


def test_only_the_blocks_of_a_live_ticket_are_served_and_only_to_their_rank(proxied):
    proxy, sender, receiver = proxied
    [data] = sender.fill("host", [3, 4])
    proxy.seen.clear()
    with proxy.holding_after(0):
        future = sender.send("host", [3], receiver, "host", [0])
        assert proxy.holding.wait(30)
        ticket = Pull.FromString(bytes(proxy.seen[16:])).ticket
        assert ask(proxy.target, ticket=ticket, count=1) == data[:BLOCK_BYTES]
        for beyond in ({"count": 2}, {"first": 1, "count": 1}, {"count": 0}, {"count": 2**32 - 1}):
            assert "does not name" in ask(proxy.target, ticket=ticket, **beyond)
        assert "--peer-advertise" in ask(proxy.target, ticket=ticket, count=1, rank=1)
    future.result()
    sender.assert_drained()
    assert "no such ticket" in ask(proxy.target, ticket=ticket, count=1)


def test_a_caller_that_sends_nothing_or_nonsense_is_disconnected(proxied):
    address = HostPort.parse(proxied[0].target)
    with (
        socket.create_connection(address, 30) as mute,
        socket.create_connection(address, 30) as web,
    ):
        web.sendall(b"GET / HTTP/1.1\r\n")
        assert b"is not kvferry's" in web.makefile("rb").read()
        assert mute.recv(1) == b""


@pytest.mark.slow
def test_idle_callers_on_every_connection_do_not_keep_a_receiver_out(new_group):
    """The shared leader's heartbeat timeout is 60 s, so the port must evict them, not time out."""
    sender, receiver = new_group(**POOLS, **PORT), new_group(**POOLS)
    address, data = HostPort.parse(sender.state().workers[0].peer_address), sender.fill("host", [0])
    with contextlib.ExitStack() as stack:
        idle_callers = [
            stack.enter_context(socket.create_connection(address, 30))
            for _ in range(limits.PEER_CONNECTIONS.maximum)
        ]
        sender.send("host", [0], receiver, "host", [0], timeout=20).result()
        assert idle_callers[0].recv(1) == b""
    assert receiver.read("host", [0]) == data


@pytest.mark.slow
def test_running_out_of_descriptors_is_logged_once_and_ends_no_worker(tmp_path):
    with (
        (log := tmp_path / "log").open("w") as file,
        LocalCluster(silence_limit=3, stderr=file) as cluster,
        Client(cluster.address) as client,
    ):
        sender, receiver = start_groups(cluster, client, 1, sender=POOLS | PORT, receiver=POOLS)
        data, pid = sender.fill("host", [0]), sender.workers[0].pid
        usual = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, usual[1]))
        # A thread that is waiting to accept already has a descriptor, which this uses up.
        socket.create_connection(("127.0.0.1", listening_ports(sender.workers[0])[0])).close()
        assert sender.send("host", [0], receiver, "host", [0]).exception()
        wait_until(lambda: "data port cannot accept" in log.read_text())
        resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)
        sender.send("host", [0], receiver, "host", [0]).result()
        assert receiver.read("host", [0]) == data
    assert log.read_text().count("data port cannot accept") == 1


def test_under_tls_neither_bytes_nor_tickets_cross_in_the_clear(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(ca := tmp_path / "ca")
    certificate.private_key_and_cert_chain_pem.write_to_path(both := tmp_path / "both")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "other"
    )
    own = {"tls_cert": both, "tls_key": both}
    with (
        LocalCluster(silence_limit=2, **own) as cluster,
        Client(cluster.address, tls=Tls(ca=ca)) as client,
        behind_proxy(cluster, client, tls_ca=ca, **own, **POOLS) as (proxy, sender, receiver),
    ):
        other = {"tls_cert": tmp_path / "other", "tls_key": tmp_path / "other", "tls_ca": ca}
        cluster.add_group(group="c", **other, **PORT)
        proxy.target, right = client.wait_ready("c").workers[0].peer_address, proxy.target
        data = sender.fill("device", range(50))
        error = sender.send("device", range(50), receiver, "host", range(50)).exception()
        assert "its certificate is not the one" in str(error)
        proxy.target = right
        sender.send("device", range(50), receiver, "host", range(50)).result()
        assert receiver.read("host", range(50)) == data
        assert len(proxy.seen) > len(data[0])
        assert data[0][:16] not in proxy.seen
        assert b"KVF1" not in proxy.seen


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--peer-listen 0.0.0.0:0", "reaches beyond this machine"),
        ("--peer-listen 127.0.0.1:0 --tls", "needs --tls-cert"),
        ("--peer-listen TAKEN", "cannot listen on 127.0.0.1:"),
        ("--peer-advertise 127.0.0.1:1", "goes with --peer-listen"),
        ("--peer-listen 127.0.0.1:0 --peer-advertise 0.0.0.0:0", "leave out --peer-advertise"),
        ("--peer-transport nixl --tls", "does not encrypt"),
    ],
)
def test_a_port_that_would_be_unsafe_or_useless_stops_the_start(cluster, flags, cause):
    flags = flags.replace("TAKEN", cluster.address).split()
    result = kvferry("worker", "--leader", cluster.address, "--group", "refused", *flags)
    assert (result.returncode, cause in result.stderr) == (2, True)


@pytest.mark.slow
def test_nixl_without_its_ucx_plug_in_stops_the_start(cluster, tmp_path, ucx_on_loopback):
    if not (spec := importlib.util.find_spec("nixl")):
        pytest.skip("nixl is not installed")
    other = next(Path(spec.origin).parent.parent.glob(".nixl*/plugins/libplugin_POSIX.so"))
    (tmp_path / other.name).symlink_to(other)
    flags = "--leader", cluster.address, "--group", "refused", "--peer-transport", "nixl"
    environment = os.environ | {"NIXL_PLUGIN_DIR": str(tmp_path)}
    result = kvferry("worker", *flags, "--supervised", input="", env=environment)
    assert (result.returncode, result.stdout) == (2, "")
    assert "needs NIXL's UCX plug-in" in result.stderr
