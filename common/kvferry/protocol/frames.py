"""Messages with file descriptors over a Unix socket, as proto/kvferry/v1/attach.proto describes."""

import errno
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from kvferry.validation import limits

_HEADER = struct.Struct("<II")


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """An address for `path` however deep its folder lies: the kernel takes only 107 bytes."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def send_frame(connection: socket.socket, message: bytes, descriptors: Sequence[int] = ()) -> None:
    connection.sendall(_HEADER.pack(len(message), len(descriptors)), socket.MSG_NOSIGNAL)
    for descriptor in descriptors:
        socket.send_fds(connection, [b"\0"], [descriptor], socket.MSG_NOSIGNAL)
    connection.sendall(message, socket.MSG_NOSIGNAL)


@contextmanager
def receive_frame(connection: socket.socket) -> Iterator[tuple[bytes, list[int]]]:
    """The next message and its descriptors, which are closed on leaving."""
    length, count = _HEADER.unpack(_receive(connection, _HEADER.size))
    limits.MESSAGE_BYTES.check(length)
    limits.BUFFERS_PER_POOL.check(count)
    descriptors: list[int] = []
    try:
        for _ in range(count):
            _, received, flags, _ = socket.recv_fds(connection, 1, 1)
            descriptors += received
            # The kernel drops a descriptor that this process has no room for. The rest of the
            # frame is read all the same, so that its sender gets as far as reading the answer.
            dropped = not received and flags & socket.MSG_CTRUNC
            if len(received) != 1 and not dropped:
                raise ConnectionError("a file descriptor did not arrive")
        message = _receive(connection, length)
        if len(descriptors) < count:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        yield message, descriptors
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _receive(connection: socket.socket, length: int) -> bytes:
    data = bytearray()
    while len(data) < length:
        if not (part := connection.recv(min(length - len(data), 1 << 20))):
            raise ConnectionError("the other side closed the socket")
        data += part
    return bytes(data)
