"""A receiver's connections to its senders, which are kept open and reused between pulls."""

import contextlib
import errno
import socket
from collections import deque

from kvferry.types.addresses import HostPort
from kvferry.v1.worker_pb2 import DataPort
from kvferry_worker.backends.peer import local_port, tls
from kvferry_worker.backends.peer.connection import PeerConnection
from kvferry_worker.backends.peer.context import PeerContext, throttled_log
from kvferry_worker.backends.peer.staged_connection import StagedConnection
from kvferry_worker.threads.scheduler import Scheduler

# Connecting cannot be interrupted, so its timeout is short, and the caller tries again.
_CONNECT_TIMEOUT_S = 1.0
_OUT_OF_DESCRIPTORS = {errno.EMFILE, errno.ENFILE}


class ConnectError(OSError):
    """The sender could not be reached at all, as opposed to a connection that broke."""


class OutgoingConnection(StagedConnection):
    """A connection to a sender's data port."""

    def __init__(self, port: DataPort, context: PeerContext) -> None:
        """Connect, or raise OSError. The TLS handshake is left to the first use."""
        try:
            sock = _connect(port.address, context.leader_host)
        except OSError as error:
            if error.errno in _OUT_OF_DESCRIPTORS:  # This is no fault of the sender's address.
                throttled_log.warning("cannot connect to a peer: %s", error.strerror)
                raise
            raise ConnectError(error.errno, error.strerror or str(error)) from None
        connection = tls.wrap_client(sock) if port.certificate_digest else PeerConnection(sock)
        super().__init__(connection, context)
        self.last_used_at = 0.0  # This is zero until the connection has carried a chunk.
        self.nixl_sender = ""  # This is the sender's name in NIXL, once its metadata is loaded.

    def close(self) -> None:
        """Close the connection. This never blocks, so the event loop may call it."""
        self.connection.close()
        if self.nixl_sender and self.nixl:
            self.nixl.remove_sender(self.nixl_sender)
        self.release_nixl_buffer()


class PullQueue:
    """Owns the threads that pull from one sender, and their idle connections to it."""

    def __init__(self, threads: int) -> None:
        self.scheduler = Scheduler(threads, "pull")
        self.idle: deque[OutgoingConnection] = deque()  # A deque's operations are thread-safe.
        self.running_copies = 0  # Only the event loop changes this.
        self.has_connected = False

    def take_idle(self) -> OutgoingConnection | None:
        """Remove and return the most recently used idle connection, if there is one."""
        with contextlib.suppress(IndexError):
            return self.idle.pop()
        return None

    def close_idle(self) -> None:
        """Close every idle connection."""
        while outgoing := self.take_idle():
            outgoing.close()


def _connect(address: str, leader_host: str) -> socket.socket:
    if local_port.is_local(address):
        return local_port.connect(address, _CONNECT_TIMEOUT_S)
    port = HostPort.parse(address)
    if port.on_every_interface:  # In a ticket, a wildcard stands for the leader's machine.
        port = port._replace(host=leader_host)
    return socket.create_connection(port, _CONNECT_TIMEOUT_S)
