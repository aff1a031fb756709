"""The metrics port: /metrics for Prometheus, and /healthz and /readyz for the orchestrator.

Pages are made on the event loop. So they see consistent state, and a loop that hangs fails them.
"""

import asyncio
import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from kvferry.addresses import HostPort
from kvferry.daemon.settings import StartupError

_TIMEOUT_S = 5
_MAX_CONNECTIONS = 64


class Page(NamedTuple):
    body: bytes
    status: HTTPStatus = HTTPStatus.OK
    content_type: str = "text/plain; version=0.0.4; charset=utf-8"


def standard_pages(
    collectors: Iterable[Collector], is_ready: Callable[[], bool]
) -> dict[str, Callable[[], Page]]:
    registry = CollectorRegistry()
    ProcessCollector(namespace="kvferry", registry=registry)
    for collector in collectors:
        registry.register(collector)
    not_ready = Page(b"not ready\n", HTTPStatus.SERVICE_UNAVAILABLE)
    return {
        "/metrics": lambda: Page(generate_latest(registry)),
        "/healthz": lambda: Page(b"ok\n"),
        "/readyz": lambda: Page(b"ready\n") if is_ready() else not_ready,
    }


@contextlib.contextmanager
def serve_pages(address: str, pages: Mapping[str, Callable[[], Page]]) -> Iterator[str]:
    """Yields the address with its real port."""
    listen = HostPort.parse(address)
    try:
        server = _Server(listen, pages)
    except OSError as error:
        raise StartupError(f"cannot serve metrics on {address}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield str(listen._replace(port=server.socket.getsockname()[1]))
    finally:
        server.shutdown()
        server.server_close()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    block_on_close = False

    def __init__(self, listen: HostPort, pages: Mapping[str, Callable[[], Page]]) -> None:
        self.address_family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
        self._pages = pages
        self._loop = asyncio.get_running_loop()
        self._connections: set[object] = set()
        super().__init__(listen, _Handler)

    def page(self, path: str) -> Page:
        async def make() -> Page:
            return self._pages[path]()

        if path not in self._pages:
            return Page(f"try {', '.join(self._pages)}\n".encode(), HTTPStatus.NOT_FOUND)
        try:
            return asyncio.run_coroutine_threadsafe(make(), self._loop).result(_TIMEOUT_S)
        except TimeoutError:
            return Page(b"the event loop does not answer\n", HTTPStatus.SERVICE_UNAVAILABLE)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._connections.add(request)
        return len(self._connections) <= _MAX_CONNECTIONS

    def close_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().close_request(request)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _TIMEOUT_S

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        page = self.server.page(self.path.partition("?")[0])
        self.send_response(page.status)
        self.send_header("Content-Type", page.content_type)
        self.send_header("Content-Length", str(len(page.body)))
        self.end_headers()
        self.wfile.write(page.body)

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes and probes are not news."""
