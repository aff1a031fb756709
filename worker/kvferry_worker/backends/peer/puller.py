"""Pulls blocks, or their slices, from one sending rank, and verifies them."""

import contextlib
import errno
import socket
import threading
import time
from collections.abc import Iterator

from xxhash import xxh3_64

from kvferry.errors import (
    ChecksumMismatch,
    KvferryError,
    LimitExceeded,
    UnknownTransfer,
    WorkerLost,
    clone_error,
    decode_error,
)
from kvferry.protocol.retry import Retry
from kvferry.types.format import mismatch
from kvferry.v1.peer_pb2 import Pull, Reply, Shelf
from kvferry_worker.backends.interface import CopySpec
from kvferry_worker.backends.peer import local_port, staging, tls
from kvferry_worker.backends.peer.connection import PeerConnection, TlsPeerConnection
from kvferry_worker.backends.peer.context import PeerContext
from kvferry_worker.backends.peer.framing import encode_frame
from kvferry_worker.backends.peer.outgoing import ConnectError, OutgoingConnection, PullQueue
from kvferry_worker.backends.peer.staging import StagingBuffer
from kvferry_worker.memory.pools import PoolBlocks

# From an address that has never worked, these errors mean that the address is wrong.
_WRONG_ADDRESS = {
    errno.ECONNREFUSED,
    errno.ENETUNREACH,
    errno.EADDRNOTAVAIL,
    errno.EAFNOSUPPORT,
    socket.EAI_NONAME,
    socket.EAI_NODATA,
}
# They are retried briefly all the same. If the sender has only just died, the leader says so first.
_WRONG_ADDRESS_RETRY_S = 0.25


class Puller:
    """Pulls the chunks of one copy from one sender, on several threads at once.

    It tracks the connections that are in use, so that `stop` can interrupt them.
    """

    def __init__(self, copy: CopySpec, sender: int, queue: PullQueue, context: PeerContext) -> None:
        """`sender` is the rank to pull from."""
        assert copy.ticket is not None
        self._stamp = copy.stamp
        self._ticket = copy.ticket.code
        self._sender = sender
        self._receiver = context.rank if copy.ticket.slices else None
        self._port = copy.ticket.senders[sender]
        self._use_nixl = bool(context.nixl) and not local_port.is_local(self._port.address)
        self._queue = queue
        self._context = context
        self._lock = threading.Lock()
        self._connections_in_use: set[PeerConnection] = set()
        self._stopped = threading.Event()

    def stop(self, error: KvferryError) -> None:
        """Make the pulls in progress, and any later ones, fail with `error`."""
        with self._lock:
            self._stop_reason = clone_error(error)
            self._stopped.set()
            for connection in self._connections_in_use:
                connection.interrupt()

    def pull(self, first: int, target: PoolBlocks) -> None:
        """Fill `target` with the blocks from position `first` of the copy's list on.

        This retries after a network failure, and while the sender is busy or lacks the ticket.
        """
        retry = Retry(wait=self._stopped.wait)
        while True:
            reused = self._queue.take_idle()
            try:
                outgoing = reused or OutgoingConnection(self._port, self._context)
                with (
                    self._using(outgoing),
                    outgoing.staging_buffer(target.pool.block_bytes, self._use_nixl) as buffer,
                ):
                    self._receive_blocks(outgoing, buffer, first, target)
                return
            except (OSError, UnknownTransfer, LimitExceeded) as error:
                failure, retry_for_s = self._classify(error)
            self._raise_if_stopped()
            if reused:
                # An old connection's failure says nothing about the sender, so try a new one at
                # once. The other idle connections are at least as old.
                self._queue.close_idle()
            elif retry.elapsed_s >= retry_for_s:
                raise clone_error(failure)  # Raising a local would make a cycle with this frame.
            else:
                retry.pause()
                self._raise_if_stopped()

    def _classify(self, error: Exception) -> tuple[WorkerLost, float]:
        """Return what to report if `error` persists, and for how many seconds to keep trying."""
        address, retry_for_s = self._port.address, self._context.timeout_s
        cause = getattr(error, "strerror", None) or error
        message = f"cannot pull from its sender at {address}: {cause}"
        if not isinstance(error, ConnectError):
            return WorkerLost(message), retry_for_s
        if error.errno in _WRONG_ADDRESS and not self._queue.has_connected:
            retry_for_s = _WRONG_ADDRESS_RETRY_S
        cure = "Check that the sender's --peer-listen or --peer-advertise can be reached from here"
        # The leader reads `unreachable`, and stops promising remote hits from that sender.
        return WorkerLost(f"{message}. {cure}", unreachable=address), retry_for_s

    @contextlib.contextmanager
    def _using(self, outgoing: OutgoingConnection) -> Iterator[None]:
        """Use a connection for one pull, and then return it to the queue or close it.

        It is reused only after a complete exchange, so no reply can be mistaken for a later one.
        """
        connection, reusable = outgoing.connection, False
        self._queue.has_connected = True
        try:
            with self._lock:
                self._raise_if_stopped()
                self._connections_in_use.add(connection)
            connection.set_timeout(self._context.timeout_s)
            if isinstance(connection, TlsPeerConnection) and not outgoing.last_used_at:
                tls.check_sender(connection, self._port.certificate_digest)
            yield
            reusable = True
        finally:
            with self._lock:
                self._connections_in_use.discard(connection)
                reusable &= not self._stopped.is_set()  # `stop` may have interrupted it.
            if reusable:
                outgoing.last_used_at = time.monotonic()
                self._queue.idle.append(outgoing)
            else:
                outgoing.close()

    def _receive_blocks(
        self, outgoing: OutgoingConnection, buffer: StagingBuffer, first: int, blocks: PoolBlocks
    ) -> None:
        """Send one pull, receive its chunks into `blocks`, and verify them."""
        connection = outgoing.connection
        request = Pull(
            ticket=self._ticket,
            rank=self._sender,
            receiver=self._receiver,
            first=first,
            count=len(blocks.ids),
            by_nixl=bool(outgoing.nixl),
        )
        connection.send(encode_frame(request))
        chunks, digest = staging.split_into_chunks(blocks), xxh3_64()
        for chunk in chunks:
            is_staged = self._receive_chunk(outgoing, buffer, chunk, digest)
            if chunk is chunks[-1]:  # So a pull of one staged chunk writes nothing unverified.
                self._verify_checksum(connection, digest.intdigest())
            if is_staged:
                buffer.copy_to(chunk, self._stamp)

    def _receive_chunk(
        self,
        outgoing: OutgoingConnection,
        buffer: StagingBuffer,
        chunk: PoolBlocks,
        digest: xxh3_64,
    ) -> bool:
        """Receive one chunk, and add its bytes to `digest`.

        Return True if it is in `buffer`, and False if it went straight into the pool.
        """
        connection, block_bytes = outgoing.connection, chunk.pool.block_bytes
        reply = self._read_reply(connection)
        if reply.length != chunk.total_bytes:
            raise mismatch("block_bytes", block_bytes, reply.length // len(chunk.ids))
        by_nixl = reply.HasField("shelf")  # The protocol calls the sender's staging buffer a shelf.
        if not by_nixl and staging.can_receive_in_place(chunk):
            with staging.views_in_place(chunk) as views:
                connection.receive_into(*views)
                for view in views:
                    digest.update(view)
            return False
        if by_nixl:
            self._read_by_nixl(outgoing, reply.shelf, buffer, chunk.total_bytes)
        else:
            connection.receive_into(buffer.view_for(chunk))
        digest.update(buffer.view_for(chunk))
        return True

    def _read_by_nixl(
        self, outgoing: OutgoingConnection, remote: Shelf, buffer: StagingBuffer, length: int
    ) -> None:
        nixl, timeout_s = outgoing.nixl, self._context.timeout_s
        assert nixl is not None
        if not outgoing.nixl_sender:
            outgoing.nixl_sender = nixl.add_sender(remote.metadata)
        deadline = time.monotonic() + timeout_s

        def check_abandoned() -> None:
            self._raise_if_stopped()
            if time.monotonic() > deadline:
                raise TimeoutError(f"NIXL's read did not end within {timeout_s:g} s")

        nixl.read(outgoing.nixl_sender, remote, buffer, length, check_abandoned)

    def _verify_checksum(self, connection: PeerConnection, checksum: int) -> None:
        """Read the last reply, which is sent only if the ticket is still valid."""
        if checksum != self._read_reply(connection).checksum:
            raise ChecksumMismatch(f"bytes from {self._port.address} were damaged on the network")

    def _read_reply(self, connection: PeerConnection) -> Reply:
        reply = connection.read_message(Reply)
        if reply.HasField("error"):
            error = decode_error(reply.error)
            raise clone_error(error, f"the sender at {self._port.address} says: {error}")
        return reply

    def _raise_if_stopped(self) -> None:
        if self._stopped.is_set():
            raise clone_error(self._stop_reason)
