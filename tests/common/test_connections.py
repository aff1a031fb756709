"""The bound on a port's connections, and the metrics port that relies on it."""

import asyncio
import contextlib
import queue
import socket
import threading

import pytest

from kvferry.daemon import monitoring
from kvferry.daemon.connections import ConnectionServer
from kvferry.daemon.network import listen
from kvferry.types.addresses import HostPort
from tests.support import http_get, wait_until


@pytest.mark.parametrize("said", [b"", b"GET /slow HTTP/1.1\r\nHost: slow"])
def test_idle_or_slow_clients_of_the_metrics_port_do_not_keep_a_probe_out(monkeypatch, said):
    monkeypatch.setattr(monitoring._Handler, "timeout", None)  # No place comes free by itself.
    monkeypatch.setattr(monitoring, "_MAX_CONNECTIONS", 4)

    async def probe():
        with contextlib.ExitStack() as stack:
            pages = {"/healthz": lambda: monitoring.Page(b"ok")}
            address = stack.enter_context(monitoring.serve_pages("127.0.0.1:0", pages))
            for _ in range(4):
                connection = socket.create_connection(HostPort.parse(address))
                stack.enter_context(connection).sendall(said)
            return await asyncio.to_thread(http_get, address, "/healthz")

    assert asyncio.run(probe()) == (200, "ok")


@pytest.fixture
def port():
    """Has room for one connection, which is busy until it sends a number to divide 84 by."""
    listener, address = listen(HostPort("127.0.0.1", 0))
    busy = queue.Queue()

    def serve(caller):
        caller.mark_busy()
        busy.put(None)
        caller.connection.sendall(bytes([84 // caller.connection.recv(1)[0]]))

    with contextlib.closing(ConnectionServer(listener, "test port", 1, serve, b"!")):
        yield lambda: socket.create_connection(address, 30), lambda: busy.get(timeout=30)


def ask(connection, number):
    connection.sendall(bytes([number]))
    return connection.makefile("rb").read()


def test_a_busy_connection_keeps_its_place_and_a_newcomer_is_told_why(port):
    connect, wait_until_busy = port
    with connect() as first:
        wait_until_busy()
        with connect() as second:
            assert second.recv(1) == b"!"
        assert ask(first, 2) == bytes([42])


def test_a_failure_in_a_thread_or_to_start_one_ends_that_connection_alone(port, caplog):
    connect, _ = port
    with connect() as connection:
        assert ask(connection, 0) == b""
    assert "ZeroDivisionError" in caplog.text

    def fail(_):
        raise RuntimeError("can't start new thread")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", fail)
        for _ in range(2):
            with connect() as connection:
                assert connection.recv(1) == b""
    with connect() as connection:
        assert ask(connection, 2) == bytes([42])
    wait_until(lambda: caplog.text.count("can't start new thread") == 1)
