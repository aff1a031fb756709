"""The sending end of a copy between groups: the data port, which answers receivers' pulls.

A ticket is the secret that lets a receiver pull one copy's blocks. The port serves only the blocks
of a live ticket. It sends each pull's checksum last, and only if the ticket is still live by then,
because once the ticket has ended the blocks may be overwritten.
"""

import asyncio
import contextlib
import logging
import socket
import threading
import time
from collections.abc import Iterator
from functools import partial

from xxhash import xxh3_64

from kvferry.daemon.connections import AcceptedConnection, ConnectionServer
from kvferry.errors import (
    IoError,
    KvferryError,
    LimitExceeded,
    UnknownTransfer,
    clone_error,
    encode_error,
)
from kvferry.v1.peer_pb2 import Pull, Reply
from kvferry.validation import limits
from kvferry_worker.backends.interface import CopySpec, OnDone, RunCopy, StreamedPlan
from kvferry_worker.backends.peer import staging
from kvferry_worker.backends.peer.connection import PeerConnection, TlsPeerConnection
from kvferry_worker.backends.peer.context import IDLE_TIMEOUT_S, PeerContext
from kvferry_worker.backends.peer.framing import encode_chunk_frame, encode_frame
from kvferry_worker.backends.peer.slices import outgoing_slices
from kvferry_worker.backends.peer.staged_connection import StagedConnection
from kvferry_worker.backends.peer.tls import ServerCertificate
from kvferry_worker.memory.pools import PoolBlocks

log = logging.getLogger("kvferry.worker")

# A pull waits this long for its ticket, because the receiver may get its command first.
_WAIT_FOR_TICKET_S = 0.5


class Sender:
    """Owns the live tickets, and answers pulls. Each connection is served by its own thread."""

    def __init__(self, context: PeerContext) -> None:
        self._context = context
        self._tickets = _TicketTable()
        self._storage_readers = threading.Semaphore(limits.PEER_CONNECTIONS.maximum // 2)

    def plan(self, copy: CopySpec) -> StreamedPlan:
        """Return the plan that serves the copy's blocks until the leader stops it."""
        return _ServedCopy(copy, self._tickets, self._context)

    async def serve(self, listener: socket.socket, certificate: ServerCertificate | None) -> None:
        """Accept connections on a port until cancelled. With a certificate, they use TLS."""
        limit = limits.PEER_CONNECTIONS
        all_busy = LimitExceeded(
            f"all {limit.maximum} connections of its data port are busy",
            limit=limit.name,
            maximum=limit.maximum,
        )
        refusal = encode_frame(Reply(error=encode_error(all_busy)))
        serve = partial(self._serve_connection, certificate)
        server = ConnectionServer(listener, "data port", limit.maximum, serve, refusal)
        with contextlib.closing(server):
            await asyncio.Future()

    def _serve_connection(
        self, certificate: ServerCertificate | None, accepted: AcceptedConnection
    ) -> None:
        """Answer one connection's pulls, until it fails, idles too long or is refused one."""
        if certificate:
            accepted.connection = certificate.wrap(accepted.connection)
        connection_class = TlsPeerConnection if certificate else PeerConnection
        connection = connection_class(accepted.connection)
        incoming = _IncomingConnection(connection, self._context)
        try:
            connection.set_timeout(self._context.timeout_s)
            if isinstance(connection, TlsPeerConnection):
                connection.handshake()
            while self._answer_pull(incoming, accepted):
                # With NIXL, the receiver may go on reading the staging buffer until it times out.
                accepted.mark_idle(self._context.timeout_s if incoming.nixl else 0)
                connection.set_timeout(max(2 * IDLE_TIMEOUT_S, self._context.timeout_s))
        finally:
            incoming.release_nixl_buffer()

    def _answer_pull(self, incoming: "_IncomingConnection", accepted: AcceptedConnection) -> bool:
        """Answer one pull. Return False after a refusal, which ends the connection."""
        connection = incoming.connection
        try:
            pull = connection.read_message(Pull)
            served = self._find_copy(pull)
            with self._limit_storage_readers(served), served.reading(pull, connection) as blocks:
                accepted.mark_busy()
                with incoming.staging_buffer(blocks.pool.block_bytes, pull.by_nixl) as buffer:
                    checksum = self._send_blocks(incoming, blocks, buffer, pull.by_nixl)
        except KvferryError as error:
            connection.send(encode_frame(Reply(error=encode_error(error))))
            return False
        connection.send(encode_frame(Reply(checksum=checksum)))
        return True

    def _find_copy(self, pull: Pull) -> "_ServedCopy":
        served = self._tickets.wait_for(pull.ticket, _WAIT_FOR_TICKET_S)
        if served is None:
            raise UnknownTransfer("it has no such ticket")
        rank = self._context.rank
        if pull.rank != rank:
            raise IoError(f"it is rank {rank}, not {pull.rank}; is --peer-advertise wrong?")
        return served

    @contextlib.contextmanager
    def _limit_storage_readers(self, served: "_ServedCopy") -> Iterator[None]:
        """Let at most half of the connections read storage, or a hung disk would block them all."""
        if served.reads_storage and not self._storage_readers.acquire(blocking=False):
            raise LimitExceeded(
                "half of the connections of its data port are waiting for its disk",
                limit=limits.PEER_CONNECTIONS.name,
            )
        try:
            yield
        finally:
            if served.reads_storage:
                self._storage_readers.release()

    def _send_blocks(
        self,
        incoming: "_IncomingConnection",
        blocks: PoolBlocks,
        buffer: staging.StagingBuffer,
        by_nixl: bool,
    ) -> int:
        """Stage each chunk, and send it or publish it to NIXL. Return the checksum of them all."""
        digest = xxh3_64()
        for chunk in staging.split_into_chunks(blocks):
            content = buffer.copy_from(chunk)
            digest.update(content)
            if by_nixl and incoming.nixl:
                # The protocol calls the published staging buffer a shelf.
                shelf = incoming.nixl.publish(buffer, with_metadata=not incoming.has_nixl_metadata)
                incoming.connection.send(encode_frame(Reply(length=len(content), shelf=shelf)))
                incoming.has_nixl_metadata = True
            else:
                incoming.connection.send(encode_chunk_frame(len(content)), content)
        return digest.intdigest()


class _IncomingConnection(StagedConnection):
    """A receiver's connection to the data port."""

    # Whether the receiver has been sent the metadata of this worker's NIXL agent and of the buffer.
    has_nixl_metadata = False


class _TicketTable:
    """The copies that may be pulled, by ticket. The event loop writes it, and any thread reads."""

    def __init__(self) -> None:
        self._copies: dict[bytes, _ServedCopy] = {}
        self._ticket_added = threading.Condition()

    def add(self, ticket: bytes, served: "_ServedCopy") -> None:
        with self._ticket_added:
            self._copies[ticket] = served
            self._ticket_added.notify_all()

    def remove(self, ticket: bytes) -> None:
        del self._copies[ticket]

    def wait_for(self, ticket: bytes, timeout_s: float) -> "_ServedCopy | None":
        with self._ticket_added:
            return self._ticket_added.wait_for(lambda: self._copies.get(ticket), timeout_s)


class _ServedCopy:
    """The sender's side of one copy.

    The sender cannot tell when the receiver has everything, so the leader stops every such copy. It
    is done once it has been stopped and no thread is reading its blocks. It succeeds if the
    bytes sent add up to at least the size of its slices.
    """

    def __init__(self, copy: CopySpec, tickets: _TicketTable, context: PeerContext) -> None:
        assert copy.ticket is not None
        assert copy.source is not None
        self.reads_storage = copy.uses_storage
        self._ticket = copy.ticket.code
        self._by_receiver = outgoing_slices(copy.ticket, context.rank, copy.source, context.copier)
        self._deadline = copy.deadline
        self._tickets = tickets
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._readers: set[PeerConnection] = set()
        self._sent_bytes = 0
        self._stop_reason: KvferryError | None = None

    def start(self, on_done: OnDone, run_copy: RunCopy) -> None:
        self._on_done = on_done
        self._tickets.add(self._ticket, self)

    def stop(self, error: KvferryError) -> None:
        """End the ticket, and interrupt the pulls in progress. Any thread may call this."""
        with self._lock:
            if self._stop_reason is None:
                # The error is cloned because its traceback may hold this object.
                self._stop_reason = clone_error(error)
                for connection in self._readers:
                    connection.interrupt()
                self._finish_if_stopped()

    @contextlib.contextmanager
    def reading(self, pull: Pull, connection: PeerConnection) -> Iterator[PoolBlocks]:
        """Yield the blocks that `pull` asks for, and keep the copy from finishing meanwhile.

        Raise UnknownTransfer if the ticket has ended, both on entering and on leaving.
        """
        source = self._by_receiver.get(pull.receiver if pull.HasField("receiver") else None)
        if source is None:
            raise IoError("the ticket has no slice for that receiver")
        # With NIXL, the one staging buffer must keep its chunk until the next pull.
        max_chunks = 1 if pull.by_nixl else staging.MAX_CHUNKS_PER_PULL
        max_count = max_chunks * staging.blocks_per_chunk(source.pool.block_bytes)
        if not 0 < pull.count <= min(max_count, len(source.ids) - pull.first):
            raise IoError("the ticket does not name those blocks, or not so many at once")
        blocks = source.part(pull.first, pull.count)
        with self._lock:
            self._check_live()
            self._readers.add(connection)
        failure = None
        try:
            yield blocks
        except KvferryError as error:
            failure = clone_error(error)
            raise
        except OSError:
            raise  # Only this connection has failed, and the receiver may make another.
        except Exception as error:
            log.exception("a chunk could not be sent")
            failure = IoError(f"a chunk could not be sent: {error!r}")
            raise clone_error(failure) from None
        finally:
            with self._lock:
                self._readers.remove(connection)
                self._finish_if_stopped()
            if failure:
                self.stop(failure)
        with self._lock:
            self._check_live()
            self._sent_bytes += blocks.total_bytes

    def _check_live(self) -> None:
        if self._stop_reason or time.monotonic() > self._deadline:
            raise UnknownTransfer("the ticket has ended")

    def _finish_if_stopped(self) -> None:
        if self._stop_reason and not self._readers:
            total_bytes = sum(blocks.total_bytes for blocks in self._by_receiver.values())
            error = self._stop_reason if self._sent_bytes < total_bytes else None
            # A pull that the receiver retried has been counted twice.
            self._loop.call_soon_threadsafe(self._finish, error, min(self._sent_bytes, total_bytes))

    def _finish(self, error: KvferryError | None, sent_bytes: int) -> None:
        self._tickets.remove(self._ticket)
        self._on_done(error, sent_bytes)
