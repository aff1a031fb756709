"""A thread-per-connection socket server on which idle clients cannot lock others out.

The number of connections is limited. At the limit, a new connection evicts the one that has been
idle longest, and is refused only if all of them are busy.
"""

import logging
import math
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from kvferry.daemon.logs import ThrottledLog

_PAUSE_AFTER_ERROR_S = 0.1


class AcceptedConnection:
    """An accepted connection, which counts as idle until its thread marks it busy."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.idle_from = time.monotonic()

    def mark_busy(self) -> None:
        """Protect the connection from eviction."""
        self.idle_from = math.inf

    def mark_idle(self, after_s: float = 0.0) -> None:
        """Allow the connection to be evicted, starting `after_s` seconds from now."""
        self.idle_from = time.monotonic() + after_s


class ConnectionServer:
    """Accepts connections on its own thread, and serves each on a new thread.

    It owns the listener and closes every accepted socket. At most `max_connections` connections are
    served at once, and at most as many again have been evicted and are still winding down.
    """

    def __init__(
        self,
        listener: socket.socket,
        name: str,
        max_connections: int,
        serve: Callable[[AcceptedConnection], object],
        refusal: bytes = b"",
    ) -> None:
        """Start accepting connections. `name` identifies the port in logs and thread names.

        `serve` runs on each connection's thread, and an OSError from it just ends that connection.
        `refusal` is sent to a new client when every connection is busy.
        """
        self._listener, self._name, self._max_connections = listener, name, max_connections
        self._serve, self._refusal = serve, refusal
        self._log = ThrottledLog(logging.getLogger("kvferry"))
        self._lock = threading.Lock()
        self._active: set[AcceptedConnection] = set()
        self._evicted: set[AcceptedConnection] = set()  # Their threads have yet to end.
        self._closed = threading.Event()
        threading.Thread(target=self._accept_forever, name=name, daemon=True).start()

    def close(self) -> None:
        """Stop accepting. Connections that are already open are served to their end."""
        self._closed.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_forever(self) -> None:
        while not self._closed.is_set():
            try:
                self._admit(self._listener.accept()[0])
            except ConnectionError:
                continue  # The client has already disconnected.
            except Exception as error:  # noqa: BLE001 - no other thread accepts on this port
                if not self._closed.wait(_PAUSE_AFTER_ERROR_S):
                    self._log.warning(
                        "the %s cannot accept a connection: %s", self._name, str(error)
                    )

    def _admit(self, connection: socket.socket) -> None:
        if not self._make_room():
            self._log.warning("the %s refuses connections: all are busy", self._name)
            with connection, suppress(OSError):
                connection.send(self._refusal, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
            return
        accepted = AcceptedConnection(connection)
        with self._lock:
            self._active.add(accepted)
        try:
            threading.Thread(
                target=self._run, args=[accepted], name=self._name, daemon=True
            ).start()
        except BaseException:
            self._release(accepted)
            raise

    def _make_room(self) -> bool:
        """Return whether there is room for a connection, evicting an idle one if necessary."""
        with self._lock:
            if len(self._active) < self._max_connections:
                return True
            now = time.monotonic()
            idle = [accepted for accepted in self._active if accepted.idle_from <= now]
            if not idle or len(self._evicted) >= self._max_connections:
                return False
            victim = min(idle, key=lambda accepted: accepted.idle_from)
            self._active.remove(victim)
            self._evicted.add(victim)
            interrupt(victim.connection)
            return True

    def _run(self, accepted: AcceptedConnection) -> None:
        try:
            with suppress(OSError):
                self._serve(accepted)
        except Exception:  # noqa: BLE001 - a failure must end only this connection
            self._log.exception("the %s failed on a connection", self._name)
        finally:
            self._release(accepted)

    def _release(self, accepted: AcceptedConnection) -> None:
        with self._lock:
            self._active.discard(accepted)
            self._evicted.discard(accepted)
        accepted.connection.close()


def interrupt(connection: socket.socket) -> None:
    """Make the current call on `connection` fail, and all later ones. Any thread may do this."""
    with suppress(OSError):
        # The base class's method is used because SSLSocket.shutdown first turns encryption off.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
