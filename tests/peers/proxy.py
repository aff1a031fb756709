"""A TCP proxy between a receiver and a data port, which can corrupt or delay the bytes."""

import contextlib
import socket
import threading

from kvferry.types.addresses import HostPort


class Proxy:
    """Forwards connections to `target`, and records all their bytes in `seen`."""

    def __init__(self, host="127.0.0.1"):
        self._listener = socket.create_server((host, 0))
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        self.target = None
        self.connections = 0
        self.seen = bytearray()
        self.holding = threading.Event()
        self._open = threading.Event()
        # For each direction: the number of bytes to forward first, and the fault that follows.
        self._traps = {}
        threading.Thread(target=self._accept, daemon=True).start()

    def flip_a_bit(self, after, toward_sender=False):
        self._traps[toward_sender] = [after, self._flip]

    @contextlib.contextmanager
    def holding_after(self, count):
        self._open.clear()
        self._traps[False] = [count, self._hold]
        try:
            yield
        finally:
            self._open.set()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _flip(self, data, at):
        data[at] ^= 0x10

    def _hold(self, data, at):
        self.holding.set()
        self._open.wait()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                self.connections += 1
                threading.Thread(target=self._join, args=[near], daemon=True).start()

    def _join(self, near):
        with near, contextlib.suppress(OSError):
            with socket.create_connection(HostPort.parse(self.target)) as far:
                threading.Thread(target=self._pump, args=[near, far, True], daemon=True).start()
                self._pump(far, near, False)

    def _pump(self, source, target, toward_sender):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if trap := self._traps.get(toward_sender):
                    trap[0] -= len(data)
                    if trap[0] < 0 and self._traps.pop(toward_sender, None):
                        trap[1](data, trap[0])
                self.seen += data
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)
