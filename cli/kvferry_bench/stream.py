"""The baseline for the network: one plain TCP stream to another process, as iperf3 makes it."""

import socket
import subprocess
import sys
import time
from typing import Self

_WRITE_BYTES = 128 << 10


class PlainStream:
    """Each end uses one buffer over and over, so no byte comes from memory or goes there."""

    def __enter__(self) -> Self:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = str(listener.getsockname()[1])
            self._sender = subprocess.Popen([sys.executable, "-P", "-m", __name__, port])
            self._connection, _ = listener.accept()
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        self._sender.wait()

    def rate(self, size: int) -> float:
        """In GB/s."""
        buffer, writes = bytearray(_WRITE_BYTES), size // _WRITE_BYTES
        started = time.perf_counter()
        self._connection.sendall(writes.to_bytes(4))
        for _ in range(writes):
            if self._connection.recv_into(buffer, 0, socket.MSG_WAITALL) < _WRITE_BYTES:
                raise ConnectionError("the baseline's stream broke")
        return writes * _WRITE_BYTES / (time.perf_counter() - started) / 1e9


def _send(port: int) -> None:
    data = bytes(range(256)) * (_WRITE_BYTES // 256)
    with socket.create_connection(("127.0.0.1", port)) as connection:
        while writes := int.from_bytes(connection.recv(4, socket.MSG_WAITALL)):
            for _ in range(writes):
                connection.sendall(data)


if __name__ == "__main__":
    _send(int(sys.argv[1]))
