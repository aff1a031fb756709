"""A port that gives each connection a thread, and on which idle callers cannot keep others out.

The number of connections is bounded. At the bound, a new one takes the place of the one that has
been idle longest, and is refused only if all are busy.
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
    """An accepted connection. It counts as idle until its thread says that it is busy."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.idle_from = time.monotonic()

    def mark_busy(self) -> None:
        self.idle_from = math.inf

    def mark_idle(self, after_s: float = 0.0) -> None:
        self.idle_from = time.monotonic() + after_s


class ConnectionServer:
    """Accepts connections on a thread of its own. It owns the listener and closes every socket."""

    def __init__(
        self,
        listener: socket.socket,
        name: str,
        max_connections: int,
        serve: Callable[[AcceptedConnection], object],
        refusal: bytes = b"",
    ) -> None:
        """`serve` runs on the connection's thread, and an OSError from it just ends the connection.

        `refusal` is sent to a caller when every connection is busy.
        """
        self._listener, self._name, self._max_connections = listener, name, max_connections
        self._serve, self._refusal = serve, refusal
        self._log = ThrottledLog(logging.getLogger("kvferry"))
        self._lock = threading.Lock()
        self._callers: set[AcceptedConnection] = set()
        self._evicted: set[AcceptedConnection] = set()  # Their threads have yet to end.
        self._closed = threading.Event()
        threading.Thread(target=self._accept_forever, name=name, daemon=True).start()

    def close(self) -> None:
        """Stop accepting. Connections that are open run to their end."""
        self._closed.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_forever(self) -> None:
        while not self._closed.is_set():
            try:
                self._admit(self._listener.accept()[0])
            except ConnectionError:
                continue  # The caller has hung up already.
            except Exception as error:  # noqa: BLE001 - this thread is the port's only one
                if not self._closed.wait(_PAUSE_AFTER_ERROR_S):
                    self._log.warning("the %s cannot accept a caller: %s", self._name, str(error))

    def _admit(self, connection: socket.socket) -> None:
        if not self._make_room():
            self._log.warning("the %s refuses connections: all are busy", self._name)
            with connection, suppress(OSError):
                connection.send(self._refusal, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
            return
        caller = AcceptedConnection(connection)
        with self._lock:
            self._callers.add(caller)
        try:
            threading.Thread(target=self._run, args=[caller], name=self._name, daemon=True).start()
        except BaseException:
            self._release(caller)
            raise

    def _make_room(self) -> bool:
        with self._lock:
            if len(self._callers) < self._max_connections:
                return True
            now = time.monotonic()
            idle = [caller for caller in self._callers if caller.idle_from <= now]
            if not idle or len(self._evicted) >= self._max_connections:
                return False
            victim = min(idle, key=lambda caller: caller.idle_from)
            self._callers.remove(victim)
            self._evicted.add(victim)
            interrupt(victim.connection)
            return True

    def _run(self, caller: AcceptedConnection) -> None:
        try:
            with suppress(OSError):
                self._serve(caller)
        except Exception:  # noqa: BLE001 - it ends this connection and no other
            self._log.exception("the %s failed on a connection", self._name)
        finally:
            self._release(caller)

    def _release(self, caller: AcceptedConnection) -> None:
        with self._lock:
            self._callers.discard(caller)
            self._evicted.discard(caller)
        caller.connection.close()


def interrupt(connection: socket.socket) -> None:
    """Make the call under way on `connection` fail, and all later ones. Any thread may call it."""
    with suppress(OSError):
        # A TLS socket's own method would first turn its encryption off.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
