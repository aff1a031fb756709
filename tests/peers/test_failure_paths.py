"""A sender and a receiver in this process, so that a fault can be put at any step between them."""

import asyncio
import contextlib
import errno
import gc
import math
import mmap
import socket
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from xxhash import xxh3_64

from kvferry.daemon.network import listen
from kvferry.errors import Cancelled
from kvferry.types.addresses import HostPort
from kvferry.v1.peer_pb2 import Pull, Reply
from kvferry.v1.types_pb2 import POOL_KIND_DISK
from kvferry.v1.worker_pb2 import Ticket
from kvferry.validation import limits
from kvferry_worker.backends.interface import CopySpec
from kvferry_worker.backends.peer import puller, receiver, sender, staged_connection, staging
from kvferry_worker.backends.peer.connection import PeerConnection
from kvferry_worker.backends.peer.context import PeerContext
from kvferry_worker.backends.peer.framing import encode_frame, read_frame
from kvferry_worker.backends.peer.nixl import NixlAgent
from kvferry_worker.copy.copier import Copier
from kvferry_worker.transfers.runner import CopyRunner
from tests.support import wait_until

BLOCK_BYTES = 4096


class Pair:
    """A sender and a receiver for copies of one block. Their event loop is on another thread."""

    def __init__(self, loop):
        self._loop, self._copier, self._serial = loop, Copier(), 0
        self.sending, self.receiving = (
            PeerContext(0, "", self._copier, timeout_s=60) for _ in range(2)
        )
        self.listener, self.address = listen(HostPort("127.0.0.1", 0))
        self.sender = sender.Sender(self.sending)
        self.receiver = receiver.Receiver(self.receiving, 2)
        self.memories = []

    def offer(self, block_bytes=BLOCK_BYTES, deadline=math.inf, copy_class=CopySpec):
        self._serial += 1
        code, source = bytes([self._serial]), self._block(block_bytes, self._serial)
        ticket = Ticket(code=code, senders=[{"address": str(self.address)}])
        copy = copy_class(self._serial, source, None, block_bytes, 0, deadline, ticket)
        return ticket, self._start(self.sender, copy)

    def pull(self, ticket, block_bytes=BLOCK_BYTES, copy_class=CopySpec):
        copy = copy_class(1, None, self._block(block_bytes, 0), block_bytes, 0, math.inf, ticket)
        return self._start(self.receiver, copy)

    def _block(self, block_bytes, value):
        self.memories.append(weakref.ref(memory := np.full(block_bytes, value, np.uint8)))
        return self._copier.staging_blocks(memory, block_bytes)

    def _start(self, side, copy):
        ended, errors, loop = threading.Event(), [], self._loop

        async def start():
            return CopyRunner([]).start_plan(
                copy, side.plan(copy), lambda error, _: (errors.append(error), ended.set())
            )

        def outcome():
            assert ended.wait(30)
            return errors[0] and errors[0].reason

        handle = asyncio.run_coroutine_threadsafe(start(), loop).result()
        return SimpleNamespace(
            outcome=outcome,
            stop=lambda: loop.call_soon_threadsafe(handle.stop, Cancelled("told to")),
        )


class CopyOnDisk(CopySpec):
    uses_storage = True


@pytest.fixture
def start_pair():
    loop, tasks = asyncio.new_event_loop(), []
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()

    async def stop():
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def start():
        pair = Pair(loop)
        serving = pair.sender.serve(pair.listener, None)
        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(serving)))
        stack.callback(lambda: [queue.close_idle() for queue in pair.receiver._queues.values()])
        return pair

    with contextlib.ExitStack() as stack:
        yield start
    asyncio.run_coroutine_threadsafe(stop(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def test_bytes_get_no_checksum_if_the_ticket_ended_while_they_were_sent(start_pair, monkeypatch):
    """After its deadline the source may be overwritten, so the bytes may be another block's."""
    clock, fill, pair = (
        SimpleNamespace(monotonic=lambda: 0),
        staging.StagingBuffer.copy_from,
        start_pair(),
    )

    def fill_past_the_deadline(buffer, source):
        clock.monotonic = lambda: 2
        return fill(buffer, source)

    monkeypatch.setattr(sender, "time", clock)
    monkeypatch.setattr(staging.StagingBuffer, "copy_from", fill_past_the_deadline)
    ticket, serving = pair.offer(deadline=1)
    with socket.create_connection(pair.address, 30) as connection:
        connection.sendall(encode_frame(Pull(ticket=ticket.code, count=1)))
        stream = connection.makefile("rb")
        assert len(stream.read(read_frame(stream.read, Reply).length)) == BLOCK_BYTES
        last = read_frame(stream.read, Reply)
    assert (last.error.message, last.checksum) == ("the ticket has ended", 0)
    serving.stop()
    assert serving.outcome() == "CANCELLED"


def raising(kind, *arguments):
    def fail(*_):
        raise kind(*arguments)

    return fail


@pytest.mark.parametrize("block_bytes", [BLOCK_BYTES, 1 << 20], ids=["staged", "in place"])
@pytest.mark.parametrize(
    ("owner", "step", "fault", "reason"),
    [
        (staging.StagingBuffer, "copy_from", raising(MemoryError), "IO_ERROR"),
        (mmap, "mmap", raising(OSError, errno.ENOMEM, "no memory"), "IO_ERROR"),
        (PeerConnection, "send", raising(ConnectionResetError), "WORKER_LOST"),
        (puller.Puller, "_verify_checksum", raising(ValueError), "IO_ERROR"),
        (puller.Puller, "_verify_checksum", raising(TimeoutError), "WORKER_LOST"),
        (sender, "xxh3_64", lambda: xxh3_64(seed=1), "CHECKSUM_MISMATCH"),
        (socket, "create_connection", raising(OSError, errno.ENETUNREACH, "no"), "WORKER_LOST"),
    ],
)
def test_a_fault_ends_that_pull_alone_and_frees_its_memory_without_the_collector(
    start_pair, monkeypatch, caplog, request, block_bytes, owner, step, fault, reason
):
    pair, buffers, make_buffer = start_pair(), weakref.WeakSet(), staging.StagingBuffer

    def watched_buffer(*arguments):
        buffers.add(buffer := make_buffer(*arguments))
        return buffer

    caplog.set_level("CRITICAL")  # Captured records would keep the tracebacks.
    monkeypatch.setattr(staged_connection, "StagingBuffer", watched_buffer)
    if reason == "WORKER_LOST":
        pair.receiving.timeout_s = 0.05
    gc.disable()
    request.addfinalizer(gc.enable)
    ticket, serving = pair.offer(block_bytes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, step, fault)
        assert pair.pull(ticket, block_bytes).outcome() == reason
    serving.stop()
    serving.outcome()
    del serving

    def is_freed():
        for context in (pair.sending, pair.receiving):  # One end may have seen no fault.
            context.staging_pool.free_idle(0)
        return not buffers and not any(memory() is not None for memory in pair.memories)

    wait_until(is_freed)
    pair.receiving.timeout_s = 60
    assert pair.pull(pair.offer(block_bytes)[0], block_bytes).outcome() is None


def test_idle_connections_hold_no_staging_buffer(start_pair, monkeypatch):
    pair, buffers, make_buffer = start_pair(), [], staging.StagingBuffer

    def watched_buffer(*arguments):
        buffers.append(buffer := make_buffer(*arguments))
        return buffer

    monkeypatch.setattr(staged_connection, "StagingBuffer", watched_buffer)
    request = encode_frame(Pull(ticket=pair.offer()[0].code, count=1))
    with contextlib.ExitStack() as stack:
        for _ in range(5):
            connection = stack.enter_context(socket.create_connection(pair.address, 30))
            connection.sendall(request)
            read = stack.enter_context(connection.makefile("rb")).read
            assert len(read(read_frame(read, Reply).length)) == BLOCK_BYTES
            assert read_frame(read, Reply).checksum
        assert len(buffers) == 1


@contextlib.contextmanager
def hanging(owner, step, count):
    """Make the first `count` calls hang. Yield a function that waits until they all do."""
    entered, released, original = [], threading.Event(), getattr(owner, step)

    def hang(*arguments):
        if len(entered) < count:
            entered.append(None)
            released.wait()
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, step, hang)
        try:
            yield lambda: wait_until(lambda: len(entered) == count)
        finally:
            released.set()


def test_a_receivers_hung_disk_does_not_delay_pulls_from_the_senders_disk(start_pair):
    pair = start_pair()
    with hanging(staging.StagingBuffer, "copy_to", 2) as wait_until_hung:
        stuck = [pair.pull(pair.offer()[0], copy_class=CopyOnDisk) for _ in range(2)]
        wait_until_hung()
        ticket, _ = pair.offer()
        ticket.source_kind = POOL_KIND_DISK
        assert pair.pull(ticket).outcome() is None
    assert [pull.outcome() for pull in stuck] == [None, None]


def test_a_senders_hung_disk_leaves_connections_for_pulls_from_memory(start_pair, monkeypatch):
    monkeypatch.setattr(limits, "PEER_CONNECTIONS", limits.Limit("peer_connections", 2))
    pair = start_pair()
    request = encode_frame(Pull(ticket=pair.offer(copy_class=CopyOnDisk)[0].code, count=1))
    with (
        hanging(staging.StagingBuffer, "copy_from", 1) as wait_until_hung,
        socket.create_connection(pair.address, 30) as first,
        socket.create_connection(pair.address, 30) as second,
    ):
        first.sendall(request)
        wait_until_hung()
        second.sendall(request)
        assert "waiting for its disk" in read_frame(second.makefile("rb").read, Reply).error.message
        assert pair.pull(pair.offer()[0]).outcome() is None


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["no buffers", "a stuck call"])
@pytest.mark.parametrize("end", ["sending", "receiving"])
def test_pulls_go_on_over_tcp_when_nixl_cannot_serve(
    start_pair, ucx_on_loopback, monkeypatch, end, trouble
):
    pytest.importorskip("nixl")
    pair = start_pair()
    pair.sending.nixl, pair.receiving.nixl = NixlAgent(Copier()), NixlAgent(Copier())
    nixl = getattr(pair, end).nixl
    with contextlib.ExitStack() as stack:
        if trouble == "no buffers":
            monkeypatch.setattr(limits, "NIXL_STAGES", limits.Limit("nixl_stages", 1))
            nixl.acquire_buffer(BLOCK_BYTES)
        else:
            stack.enter_context(hanging(nixl._agent, "get_new_notifs", 1))()
        assert pair.pull(pair.offer()[0]).outcome() is None


def test_a_pull_that_gets_no_thread_fails_and_the_next_one_works(start_pair):
    pair, start = start_pair(), threading.Thread.start

    def start_all_but_pulls(thread):
        if thread.name.startswith("pull"):
            raise RuntimeError("can't start new thread")
        start(thread)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_all_but_pulls)
        assert pair.pull(pair.offer()[0]).outcome() is not None
    assert pair.pull(pair.offer()[0]).outcome() is None
