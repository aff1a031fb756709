"""The baseline for the network: one plain TCP stream from another process, like iperf3's."""

import socket
import subprocess
import sys
import time
from typing import Self

_WRITE_BYTES = 128 << 10


class TcpStream:
    """A context manager that starts a sender process on loopback and times receiving from it.

    Each end reuses one small buffer, which stays in the CPU's caches. The stream therefore pays for
    no reads or writes of main memory, unlike a real transfer.
    """

    def __enter__(self) -> Self:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = str(listener.getsockname()[1])
            self._sender = subprocess.Popen([sys.executable, "-P", "-m", __name__, port])
            self._connection, _ = listener.accept()
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        self._sender.wait()

    def bandwidth(self, size: int) -> float:
        """Receive about `size` bytes and return the bandwidth in GB/s."""
        buffer, writes = bytearray(_WRITE_BYTES), size // _WRITE_BYTES
        started = time.perf_counter()
        self._connection.sendall(writes.to_bytes(4))
        for _ in range(writes):
            if self._connection.recv_into(buffer, 0, socket.MSG_WAITALL) < _WRITE_BYTES:
                raise ConnectionError("the sender of the TCP baseline closed its stream early")
        return writes * _WRITE_BYTES / (time.perf_counter() - started) / 1e9


def _run_sender(port: int) -> None:
    """Make as many writes as the receiver asks for, until it disconnects."""
    data = bytes(range(256)) * (_WRITE_BYTES // 256)
    with socket.create_connection(("127.0.0.1", port)) as connection:
        while writes := int.from_bytes(connection.recv(4, socket.MSG_WAITALL)):
            for _ in range(writes):
                connection.sendall(data)


if __name__ == "__main__":
    _run_sender(int(sys.argv[1]))
