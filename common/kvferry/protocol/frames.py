"""Sends and receives messages with file descriptors on a Unix socket.

Engines attach their memory to a worker this way. A frame is a header with the message's length and
the number of descriptors, then one byte for each descriptor to carry it, then the message. See
proto/kvferry/v1/attach.proto.
"""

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
    """Yield an address with which to bind or connect to `path`, however long the path is.

    The kernel limits a socket's address to 107 bytes, so the folder is named by a descriptor.
    """
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def send_frame(connection: socket.socket, message: bytes, descriptors: Sequence[int] = ()) -> None:
    """Send one message with its descriptors. The caller's descriptors stay open."""
    connection.sendall(_HEADER.pack(len(message), len(descriptors)), socket.MSG_NOSIGNAL)
    for descriptor in descriptors:
        socket.send_fds(connection, [b"\0"], [descriptor], socket.MSG_NOSIGNAL)
    connection.sendall(message, socket.MSG_NOSIGNAL)


@contextmanager
def receive_frame(connection: socket.socket) -> Iterator[tuple[bytes, list[int]]]:
    """Yield the next message and its descriptors, and close the descriptors afterwards."""
    length, count = _HEADER.unpack(_receive_exactly(connection, _HEADER.size))
    limits.MESSAGE_BYTES.check(length)
    limits.BUFFERS_PER_POOL.check(count)
    descriptors: list[int] = []
    try:
        for _ in range(count):
            _, received, flags, _ = socket.recv_fds(connection, 1, 1)
            descriptors += received
            # The kernel drops a descriptor that this process has no room for. The rest of the
            # frame is still read, so that the sender finishes sending and can read the error.
            dropped = not received and flags & socket.MSG_CTRUNC
            if len(received) != 1 and not dropped:
                raise ConnectionError(f"a frame announced {count} descriptors, but one is missing")
        message = _receive_exactly(connection, length)
        if len(descriptors) < count:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        yield message, descriptors
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _receive_exactly(connection: socket.socket, length: int) -> bytes:
    data = bytearray()
    while len(data) < length:
        part = connection.recv(min(length - len(data), 1 << 20))
        if not part:
            raise ConnectionError("the other side closed the socket")
        data += part
    return bytes(data)
