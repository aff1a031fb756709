"""A failure inside a client ends the calls that depend on it, and the client recovers."""

import asyncio
import contextlib
import errno
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme

import kvferry
from kvferry import AsyncClient, Blocks, Client, Tls
from kvferry.client import blocking, read_write, session
from kvferry.protocol.channels import Endpoint
from kvferry.protocol.chunks import encode_chunk
from kvferry.protocol.status import to_status
from kvferry.protocol.streams import HeartbeatTimer
from kvferry.v1 import transfer_pb2 as pb
from kvferry.v1.transfer_pb2_grpc import (
    TransferServiceServicer,
    add_TransferServiceServicer_to_server,
)
from kvferry.v1.types_pb2 import Welcome
from kvferry_engine.local_cluster import LocalCluster
from tests.service.test_cuda_gate import Event
from tests.support import BLOCK_BYTES, frozen, restart, wait_until

ENDS = Blocks("device", [0]), Blocks("host", [0])


def out_of_memory(*_, **__):
    raise MemoryError


def copy_works(client):
    return client.transfer(*ENDS).exception(30) is None


@contextlib.contextmanager
def no_threads(refused=lambda thread: True):
    start = threading.Thread.start

    def start_or_refuse(thread):
        if refused(thread):
            raise RuntimeError("can't start new thread")
        start(thread)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_or_refuse)
        yield


@pytest.mark.slow
def test_futures_end_while_a_tls_file_is_unreadable_and_work_when_it_is_back(tmp_path):
    authority, ca, pem = trustme.CA(), tmp_path / "ca", tmp_path / "pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    with LocalCluster(silence_limit=1, tls_cert=pem, tls_key=pem) as cluster:
        client = Client(cluster.address, tls=Tls(ca=ca))
        client.state()
        ca.unlink()
        restart(cluster.leader)
        # The longer wait outlasts the heartbeat timeout of the connection that was lost.
        for timeout in (1.2, 0.1):
            error = client.transfer(*ENDS, timeout=timeout).exception(30)
        assert (error.reason, error.settled) == ("LEADER_LOST", True)
        assert f"cannot read {ca}" in str(error)
        authority.cert_pem.write_to_path(ca)
        assert client.transfer(*ENDS).exception(30).reason == "UNKNOWN_GROUP"
        client.close()


@pytest.mark.parametrize(
    "where",
    [(session, "encode_item"), (HeartbeatTimer, "reset"), (HeartbeatTimer, "expired")],
    ids=["sending", "receiving", "timer"],
)
def test_an_exception_in_a_session_thread_ends_the_open_futures(group, monkeypatch, where):
    group.fill("device", [0])
    gate = Event()
    held = group.copy("device", [0], "host", [1], after=gate)
    group.wait_for(waiting=1)
    with monkeypatch.context() as patch:
        patch.setattr(*where, out_of_memory)
        other = group.client.transfer(*ENDS, timeout=1)
        error = held.exception(30)
    gate.set()
    assert (error.reason, error.settled) == ("LEADER_LOST", False)
    assert "MemoryError" in str(error)
    assert [future.wait_settled(30) for future in (held, other)] == [True, True]
    wait_until(lambda: copy_works(group.client))


def test_an_exception_while_connecting_ends_futures(cluster, group, monkeypatch):
    group.fill("device", [0])
    with Client(cluster.address) as client:
        with monkeypatch.context() as patch:
            patch.setattr(Endpoint, "connect", out_of_memory)
            wait_until(
                lambda: "MemoryError" in str(client.transfer(*ENDS, timeout=0.1).exception())
            )
        assert copy_works(client)


def test_an_exception_while_decoding_a_result_ends_that_future_alone(group, monkeypatch):
    group.fill("device", [0])
    held = group.copy("device", [0], "host", [1], after=(gate := Event()))
    with monkeypatch.context() as patch:
        patch.setattr(blocking, "decode_result", out_of_memory)
        future = group.client.transfer(*ENDS)
    gate.set()
    assert (future.exception(30).reason, future.wait_settled(30)) == ("IO_ERROR", True)
    assert held.exception(30) is None


def test_an_event_that_exits_its_thread_cancels_its_transfer(group):
    class Exits:
        def synchronize(self):
            raise SystemExit

    group.fill("device", [0])
    assert group.client.transfer(*ENDS, after=Exits()).exception(30).reason == "CANCELLED"


def test_a_call_that_cannot_get_a_thread_is_refused_and_changes_nothing(cluster, group):
    group.fill("device", [0])
    data, memory = group.fill("host", [0]), kvferry.shared_array((1, BLOCK_BYTES))
    client, unused, async_client = (
        group.client,
        Client(cluster.address),
        AsyncClient(cluster.address),
    )
    asyncio.run(async_client.state())
    held = group.copy("device", [0], "host", [1], after=(gate := Event()))
    with no_threads():
        for call in (
            lambda: unused.transfer(*ENDS),
            lambda: client.transfer(*ENDS, after=Event()),
            lambda: client.write(Blocks("host", [0]), [bytes(BLOCK_BYTES)] * 2),
            lambda: client.attach("no-thread", memory),
            lambda: held.add_done_callback(print),
            lambda: asyncio.run(async_client.read(Blocks("host", [0]))),
            lambda: asyncio.run(async_client.state()),
        ):
            with pytest.raises(kvferry.LimitExceeded, match="cannot start a thread"):
                call()
    gate.set()
    assert asyncio.run(async_client.read(Blocks("host", [0]))) == data
    assert copy_works(unused)
    unused.close()
    asyncio.run(async_client.close())


def test_a_client_that_has_opened_a_cache_needs_no_thread_for_a_callback(new_group):
    group, called = new_group(), threading.Event()
    cache = group.open_cache()
    with no_threads(), frozen(group.workers[0]):
        cache.reset().add_done_callback(lambda _: called.set())
    assert called.wait(30)


def test_a_client_recovers_after_grpc_could_not_start_its_threads(cluster, group):
    group.fill("device", [0])
    with Client(cluster.address) as client:
        with no_threads(lambda thread: thread.name != "kvferry-session"):
            wait_until(lambda: "a thread" in str(client.transfer(*ENDS, timeout=0.1).exception()))
        assert copy_works(client)


def test_an_attachment_is_restored_after_descriptors_had_run_out(group, monkeypatch, caplog):
    def no_socket(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    with group.client.attach("engine", kvferry.shared_array((1, BLOCK_BYTES))) as attachment:
        with monkeypatch.context() as patch:
            patch.setattr(socket, "socket", no_socket)
            assert attachment.fence(30)
            wait_until(lambda: "Too many open files" in caplog.text)
        assert attachment.wait_attached(30)


def test_a_process_with_no_free_descriptor_gets_errors_and_then_recovers(cluster, group):
    group.fill("device", [0])
    script = f"""
import resource
from kvferry import Blocks, Client, LeaderLost

def copy(timeout):
    error = client.transfer(Blocks("device", [0]), Blocks("host", [0]), timeout=timeout).exception()
    print(error and error.reason)

client, usual = Client({cluster.address!r}), resource.getrlimit(resource.RLIMIT_NOFILE)
for _ in ("at the first connection", "at a later one"):
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, usual[1]))
    session = client._core.session
    session._disconnect(session._connection, LeaderLost("the connection broke"))
    copy(0.2)
    resource.setrlimit(resource.RLIMIT_NOFILE, usual)
    copy(30)
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=90)
    assert ran.stdout.split() == ["LEADER_LOST", "None"] * 2, ran.stderr


def test_a_write_whose_bytes_cannot_be_sent_says_why(group, monkeypatch):
    monkeypatch.setattr(read_write, "encode_chunk", out_of_memory)
    with pytest.raises(kvferry.IoError, match="MemoryError") as raised:
        group.fill("host", [0])
    assert raised.value.settled


class ScriptedLeader(TransferServiceServicer):
    """A fake leader that refuses the first `busy` RPCs of each kind, then answers every call."""

    def __init__(self, read=None, busy=0):
        self._read, self._busy = read, {"Session": busy, "GetState": busy}

    def Session(self, requests, context):
        self._refuse_if_busy("Session", context)
        yield pb.SessionResponse(welcome=Welcome(epoch=1, silence_limit_s=60))
        for request in requests:
            yield pb.SessionResponse(answers=[pb.Answer(tag=call.tag) for call in request.calls])

    def GetState(self, request, context):
        self._refuse_if_busy("GetState", context)
        return pb.GetStateResponse(groups=[pb.GroupState(name="default", ready=True)])

    def Read(self, request, context):
        return self._read(context)

    def _refuse_if_busy(self, method, context):
        if self._busy[method]:
            self._busy[method] -= 1
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "Concurrent RPC limit exceeded!")


@contextlib.contextmanager
def client_of(leader):
    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads)
        add_TransferServiceServicer_to_server(leader, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            with Client(f"127.0.0.1:{port}") as client:
                yield client
        finally:
            server.stop(None).wait()


def test_a_leader_that_is_too_busy_is_retried():
    with client_of(ScriptedLeader(busy=2)) as client:
        assert client.wait_ready(timeout=60).ready


def cut_short(context):
    yield pb.ReadResponse(chunk=encode_chunk(0, b"the first half"))


def damaged(context):
    (response := pb.ReadResponse(chunk=encode_chunk(0, b"right"))).chunk.data = b"wrong"
    yield response


def refused(context):
    code, message, metadata = to_status(kvferry.LeaderLost("the leader is shutting down"))
    context.set_trailing_metadata(metadata)
    context.abort(code, message)


@pytest.mark.parametrize(
    ("read", "reason", "settled"),
    [
        (cut_short, "LEADER_LOST", False),
        (damaged, "CHECKSUM_MISMATCH", False),
        (refused, "LEADER_LOST", True),
    ],
)
def test_a_failed_read_is_settled_only_if_the_leader_says_so(read, reason, settled):
    with client_of(ScriptedLeader(read)) as client:
        with pytest.raises(kvferry.KvferryError) as raised:
            client.read(Blocks("host", [0]))
    assert (raised.value.reason, raised.value.settled) == (reason, settled)


def test_a_read_keeps_its_reason_though_the_connection_is_lost_just_after(cluster, monkeypatch):
    finish, other = read_write.Read._finish, Client(cluster.address)

    def finish_after_the_loss(read):
        read._rpc.code()
        other.close()
        return finish(read)

    monkeypatch.setattr(read_write.Read, "_finish", finish_after_the_loss)
    with pytest.raises(kvferry.UnknownPool):
        other.read(Blocks("absent", [0]))
