"""One connection between two workers, for one thread at a time. Its methods raise OSError."""

import os
import socket
import ssl
import struct
from collections.abc import Callable, Iterable

from kvferry.daemon.connections import interrupt
from kvferry_worker.backends.peer.framing import M, read_frame

Buffer = bytes | bytearray | memoryview

_VIEWS_PER_CALL = 1024
_BYTES_PER_TLS_CALL = 256 << 10  # its timeout is for the whole call


class Line:
    """Sends and receives whole buffers on a blocking socket, with a limit on silence."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._patience_s = 0.0

    def bear_silence(self, seconds: float) -> None:
        """A call that moves no byte for so long raises TimeoutError."""
        if seconds != self._patience_s:
            self._patience_s = seconds
            self._set_timeout(seconds)

    def send(self, *buffers: Buffer) -> None:
        self._move(self._send_some, buffers)

    def send_file(self, frame: bytes, file: int, content: memoryview) -> None:
        """`content` shows the file's first bytes. They must stay as they are until received."""
        self._socket.sendall(frame, socket.MSG_MORE)
        sent = 0
        while sent < len(content):
            sent += os.sendfile(self._socket.fileno(), file, sent, len(content) - sent)

    def receive_into(self, *buffers: Buffer) -> None:
        self._move(self._receive_some, buffers)

    def read(self, kind: type[M]) -> M:
        return read_frame(self._read_bytes, kind)

    def interrupt(self) -> None:
        """From any thread: makes the call under way fail, and all later ones."""
        interrupt(self._socket)

    def close(self) -> None:
        self._socket.close()

    def _set_timeout(self, seconds: float) -> None:
        """The kernel's own, with which one call moves a whole chunk. Python's would poll."""
        self._socket.setblocking(True)
        timeval = struct.pack("ll", *divmod(int(seconds * 1e6), 1_000_000))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    def _send_some(self, views: list[memoryview]) -> int:
        return self._socket.send(views[0])

    def _receive_some(self, views: list[memoryview]) -> int:
        return self._socket.recvmsg_into(views[:_VIEWS_PER_CALL], 0, socket.MSG_WAITALL)[0]

    def _read_bytes(self, length: int) -> bytes:
        self.receive_into(data := bytearray(length))
        return bytes(data)

    def _move(self, some: Callable[[list[memoryview]], int], buffers: Iterable[Buffer]) -> None:
        views = [memoryview(buffer) for buffer in buffers if len(buffer)]
        try:
            while views:
                if not (moved := some(views)):
                    raise ConnectionError("the connection was closed")
                while views and moved >= len(views[0]):
                    moved -= len(views.pop(0))
                if moved:
                    views[0] = views[0][moved:]
        except (BlockingIOError, TimeoutError):
            raise TimeoutError(f"nothing moved for {self._patience_s:g} s") from None
        finally:
            views.clear()  # or a traceback would keep an engine's memory mapped


class TlsLine(Line):
    _socket: ssl.SSLSocket

    def shake_hands(self) -> bytes:
        """Returns the other side's certificate, if it showed one."""
        self._socket.do_handshake()
        return self._socket.getpeercert(binary_form=True) or b""

    def send_file(self, frame: bytes, file: int, content: memoryview) -> None:
        self.send(frame, content)

    def _set_timeout(self, seconds: float) -> None:
        self._socket.settimeout(seconds)

    def _send_some(self, views: list[memoryview]) -> int:
        return self._socket.send(views[0][:_BYTES_PER_TLS_CALL])

    def _receive_some(self, views: list[memoryview]) -> int:
        return self._socket.recv_into(views[0])
