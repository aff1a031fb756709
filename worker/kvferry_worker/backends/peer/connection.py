"""A blocking connection between two workers, over TCP, TLS or a Unix socket."""

import socket
import ssl
import struct
from collections.abc import Callable, Iterable

from kvferry.daemon.connections import interrupt
from kvferry_worker.backends.peer.framing import MessageT, read_frame

Buffer = bytes | bytearray | memoryview

_MAX_VIEWS_PER_CALL = 1024  # This is Linux's IOV_MAX.
# A TLS socket's timeout covers a whole call, so each call sends a bounded amount.
_MAX_BYTES_PER_TLS_CALL = 256 << 10
# Unlike TCP's, a Unix socket's buffer does not grow by itself. The kernel may grant less.
_UNIX_SEND_BUFFER_BYTES = 1 << 20


class PeerConnection:
    """Sends and receives whole buffers on a socket, which it owns. Failures raise OSError.

    One thread uses it at a time, but any thread may call `interrupt`.
    """

    def __init__(self, sock: socket.socket) -> None:
        if sock.family == socket.AF_UNIX:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_SEND_BUFFER_BYTES)
        else:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = sock
        self._timeout_s = 0.0

    def set_timeout(self, seconds: float) -> None:
        """Make a call raise TimeoutError if no byte is sent or received for this long."""
        if seconds != self._timeout_s:
            self._timeout_s = seconds
            self._apply_timeout(seconds)

    def send(self, *buffers: Buffer) -> None:
        """Send all of each buffer."""
        self._transfer_all(self._send_some, buffers)

    def receive_into(self, *buffers: Buffer) -> None:
        """Fill each buffer completely."""
        self._transfer_all(self._receive_some, buffers)

    def read_message(self, message_class: type[MessageT]) -> MessageT:
        """Receive one framed message. Raise ChecksumMismatch if it is damaged."""
        return read_frame(self._read_bytes, message_class)

    def interrupt(self) -> None:
        """Make the call in progress fail, and all later ones."""
        interrupt(self._socket)

    def close(self) -> None:
        self._socket.close()

    def _apply_timeout(self, seconds: float) -> None:
        # With the kernel's timeouts, one system call moves a whole chunk. Python's would poll.
        self._socket.setblocking(True)
        timeval = struct.pack("ll", *divmod(int(seconds * 1e6), 1_000_000))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    def _send_some(self, views: list[memoryview]) -> int:
        return self._socket.sendmsg(views[:_MAX_VIEWS_PER_CALL])

    def _receive_some(self, views: list[memoryview]) -> int:
        return self._socket.recvmsg_into(views[:_MAX_VIEWS_PER_CALL], 0, socket.MSG_WAITALL)[0]

    def _read_bytes(self, length: int) -> bytes:
        data = bytearray(length)
        self.receive_into(data)
        return bytes(data)

    def _transfer_all(
        self, transfer_some: Callable[[list[memoryview]], int], buffers: Iterable[Buffer]
    ) -> None:
        """Call `transfer_some` on what remains of the buffers, until nothing remains."""
        views = [memoryview(buffer) for buffer in buffers if len(buffer)]
        try:
            while views:
                moved = transfer_some(views)
                if not moved:
                    raise ConnectionError("the connection was closed")
                while views and moved >= len(views[0]):
                    moved -= len(views.pop(0))
                if moved:
                    views[0] = views[0][moved:]
        except (BlockingIOError, TimeoutError):
            raise TimeoutError(f"no data was sent or received for {self._timeout_s:g} s") from None
        finally:
            views.clear()  # Otherwise a traceback could keep an engine's memory mapped.


class TlsPeerConnection(PeerConnection):
    """A connection over TLS, which can send from or receive into only one buffer at a time."""

    _socket: ssl.SSLSocket

    def handshake(self) -> bytes:
        """Do the TLS handshake. Return the peer's certificate as DER, or nothing if it has none."""
        self._socket.do_handshake()
        return self._socket.getpeercert(binary_form=True) or b""

    def _apply_timeout(self, seconds: float) -> None:
        self._socket.settimeout(seconds)

    def _send_some(self, views: list[memoryview]) -> int:
        return self._socket.send(views[0][:_MAX_BYTES_PER_TLS_CALL])

    def _receive_some(self, views: list[memoryview]) -> int:
        return self._socket.recv_into(views[0])
