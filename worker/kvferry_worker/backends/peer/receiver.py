"""Pulls blocks from other groups, a chunk at a time, on connections that are kept and re-made.

Each sender has threads of its own, and others again for what touches its disk or this worker's. So
a sender or a disk that hangs holds up nothing else.
"""

import asyncio
import contextlib
import errno
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from functools import partial

from kvferry.errors import (
    ChecksumMismatch,
    KvferryError,
    LimitExceeded,
    UnknownTransfer,
    WorkerLost,
    clone_error,
    decode_error,
)
from kvferry.protocol.channels import retry_delays
from kvferry.types.addresses import HostPort
from kvferry.types.format import mismatch
from kvferry.v1.peer_pb2 import Pull, Reply, Shelf
from kvferry.v1.types_pb2 import POOL_KIND_DISK
from kvferry.v1.worker_pb2 import DataPort, Ticket
from kvferry_worker.backends.peer import staging, tls
from kvferry_worker.backends.peer.connection import Line, TlsLine
from kvferry_worker.backends.peer.framing import encode_frame
from kvferry_worker.backends.peer.transport import (
    IDLE_LIMIT_S,
    Connection,
    Transport,
    throttled_log,
)
from kvferry_worker.backends.plan import End, Plan
from kvferry_worker.transfers.scheduler import Scheduler
from kvferry_worker.transfers.work import Finish, Work, by_blocks

_CONNECT_TIMEOUT_S = 1.0  # short, since it cannot be interrupted; it is tried again
# From an address that has never worked, these answers mean that it is the wrong one. The short wait
# lets the leader speak first if the sender has only just died.
_WRONG_ADDRESS = {
    errno.ECONNREFUSED,
    errno.ENETUNREACH,
    errno.EADDRNOTAVAIL,
    errno.EAFNOSUPPORT,
    socket.EAI_NONAME,
    socket.EAI_NODATA,
}
_WRONG_ADDRESS_PATIENCE_S = 0.25
_OUT_OF_DESCRIPTORS = {errno.EMFILE, errno.ENFILE}


class _CannotConnect(OSError):
    """No connection could be made, as opposed to one that broke."""


class _Dialled(Connection):
    def __init__(self, port: DataPort, transport: Transport) -> None:
        place = HostPort.parse(port.address)
        if place.on_every_interface:  # of the leader's machine
            place = place._replace(host=transport.leader_host)
        try:
            connection = socket.create_connection(place, _CONNECT_TIMEOUT_S)
        except OSError as error:
            if error.errno in _OUT_OF_DESCRIPTORS:
                throttled_log.warning("cannot connect to a peer: %s", error.strerror)
                raise
            raise _CannotConnect(error.errno, error.strerror or str(error)) from None
        line = tls.wrap_dialled(connection) if port.certificate_digest else Line(connection)
        super().__init__(line, transport)
        self.used_at = 0.0  # zero until it has carried a chunk
        self.sender_agent = ""  # its name in NIXL

    def close(self) -> None:
        """Close it. This never waits, so the event loop may call it."""
        self.line.close()
        if self.sender_agent and self.nixl:
            self.nixl.part(self.sender_agent)
        self.release_stage()


class _Lane:
    def __init__(self, threads: int) -> None:
        self.scheduler = Scheduler(threads, "pull")
        self.idle: deque[_Dialled] = deque()
        self.pulls = 0
        self.has_connected = False

    def take_idle(self) -> _Dialled | None:
        with contextlib.suppress(IndexError):
            return self.idle.pop()
        return None

    def close_idle(self) -> None:
        while connection := self.take_idle():
            connection.close()


class _Pulling:
    """One copy from another group. It tracks its connections, so that `stop` can cut them."""

    def __init__(
        self, plan: Plan, ticket: Ticket, lane: _Lane, transport: Transport, finish: Finish
    ) -> None:
        assert plan.target is not None
        self._target, self._stamp, self._code = plan.target, plan.stamp, ticket.code
        self._port, self._lane, self._transport = ticket.senders[transport.rank], lane, transport
        self._lock = threading.Lock()
        self._lines: set[Line] = set()
        self._stopped = threading.Event()
        count = staging.blocks_per_chunk(self._target.pool.block_bytes)
        self._work = by_blocks(lane.scheduler, plan, self._pull, count, finish)
        self.hurry = self._work.hurry

    def stop(self, error: KvferryError) -> None:
        self._work.stop(error)
        with self._lock:
            self._reason = clone_error(error)
            self._stopped.set()
            for line in self._lines:
                line.interrupt()

    def _pull(self, first: int, count: int) -> None:
        started_at = time.monotonic()
        for delay in retry_delays():
            kept = self._lane.take_idle()
            try:
                with self._using(kept or _Dialled(self._port, self._transport)) as connection:
                    blocks = self._target.part(first, count)
                    if stage := self._fetch(connection, first, blocks):
                        stage.empty(blocks, self._stamp)
                return
            except (OSError, UnknownTransfer, LimitExceeded) as error:
                failure, patience_s = self._judge(error)
            self._check_going()
            if kept:  # which says nothing of the sender, and the others are as old
                self._lane.close_idle()
            elif time.monotonic() >= started_at + patience_s:
                raise clone_error(failure)  # Raising a local would make a cycle with this frame.
            else:
                self._stopped.wait(delay)
                self._check_going()

    def _judge(self, error: Exception) -> tuple[WorkerLost, float]:
        """Return what to report if `error` persists, and for how many seconds to try again."""
        address, patience_s = self._port.address, self._transport.patience_s
        cause = getattr(error, "strerror", None) or error
        message = f"cannot pull from its sender at {address}: {cause}"
        if not isinstance(error, _CannotConnect):
            return WorkerLost(message), patience_s
        if error.errno in _WRONG_ADDRESS and not self._lane.has_connected:
            patience_s = _WRONG_ADDRESS_PATIENCE_S
        cure = "Check that the sender's --peer-listen or --peer-advertise can be reached from here"
        # The leader reads `unreachable`, and stops promising cache hits from that sender.
        return WorkerLost(f"{message}. {cure}", unreachable=address), patience_s

    @contextlib.contextmanager
    def _using(self, connection: _Dialled) -> Iterator[_Dialled]:
        """It is kept only after a clean exchange, so no reply can be taken for another's."""
        line, clean = connection.line, False
        self._lane.has_connected = True
        try:
            with self._lock:
                self._check_going()
                self._lines.add(line)
            line.bear_silence(self._transport.patience_s)
            if isinstance(line, TlsLine) and not connection.used_at:
                tls.check_sender(line, self._port.certificate_digest)
            yield connection
            clean = True
        finally:
            with self._lock:
                self._lines.discard(line)
                clean &= not self._stopped.is_set()
            if clean:
                connection.used_at = time.monotonic()
                self._lane.idle.append(connection)
            else:
                connection.close()

    def _fetch(self, connection: _Dialled, first: int, blocks: End) -> staging.Stage | None:
        """Returns the stage that the bytes are in, unless they have gone straight to the blocks."""
        if self._transport.nixl:
            connection.stage(blocks.pool.block_bytes, for_nixl=True)
        line, rank, by_nixl = connection.line, self._transport.rank, bool(connection.nixl)
        pull = Pull(
            ticket=self._code, rank=rank, first=first, count=len(blocks.ids), by_nixl=by_nixl
        )
        line.send(encode_frame(pull))
        if (reply := self._reply(line)).length != blocks.bytes:
            raise mismatch("block_bytes", blocks.pool.block_bytes, reply.length // pull.count)
        if not reply.HasField("shelf") and staging.lies_in_large_pieces(blocks):
            with staging.in_place(blocks) as views:
                line.receive_into(*views)
                self._check_bytes(line, views)
            return None
        stage = connection.stage(blocks.pool.block_bytes)
        if reply.HasField("shelf"):
            self._read_shelf(connection, reply.shelf, stage, blocks.bytes)
        else:
            line.receive_into(stage.view(blocks))
        self._check_bytes(line, [stage.view(blocks)])
        return stage

    def _read_shelf(
        self, connection: _Dialled, shelf: Shelf, stage: staging.Stage, length: int
    ) -> None:
        def check(give_up_at: float) -> None:
            self._check_going()
            if time.monotonic() > give_up_at:
                raise TimeoutError(f"NIXL's read did not end within {patience_s:g} s")

        nixl, patience_s = connection.nixl, self._transport.patience_s
        assert nixl is not None
        connection.sender_agent = connection.sender_agent or nixl.meet(shelf.metadata)
        going = partial(check, time.monotonic() + patience_s)
        nixl.read(connection.sender_agent, shelf, stage, length, going)

    def _check_bytes(self, line: Line, views: list[memoryview]) -> None:
        if staging.checksum(views) != self._reply(line).checksum:
            raise ChecksumMismatch(f"bytes from {self._port.address} were damaged on the network")

    def _reply(self, line: Line) -> Reply:
        if (reply := line.read(Reply)).HasField("error"):
            error = decode_error(reply.error)
            raise clone_error(error, f"the sender at {self._port.address} says: {error}")
        return reply

    def _check_going(self) -> None:
        if self._stopped.is_set():
            raise clone_error(self._reason)


class Receiver:
    def __init__(self, transport: Transport, threads: int) -> None:
        self._transport, self._threads = transport, threads
        self._lanes: dict[tuple[str, bytes, bool, bool], _Lane] = {}

    def start(self, plan: Plan, ticket: Ticket, finish: Finish) -> Work:
        port = ticket.senders[self._transport.rank]
        disks = bool(plan.disk), ticket.source_kind == POOL_KIND_DISK
        if (key := (port.address, port.certificate_digest, *disks)) not in self._lanes:
            self._lanes[key] = _Lane(self._threads)
        lane = self._lanes[key]

        def leave_lane(error: KvferryError | None, moved_bytes: int) -> None:
            lane.pulls -= 1
            finish(error, moved_bytes)

        lane.pulls += 1
        return _Pulling(plan, ticket, lane, self._transport, leave_lane)

    async def run(self) -> None:
        """Closes what has not been used for a while."""
        while True:
            await asyncio.sleep(IDLE_LIMIT_S / 10)
            for key, lane in list(self._lanes.items()):
                stale = time.monotonic() - IDLE_LIMIT_S
                if not lane.pulls and all(connection.used_at < stale for connection in lane.idle):
                    self._lanes.pop(key).close_idle()
