"""The metrics port: /metrics for Prometheus, and /healthz and /readyz for the orchestrator.

Pages are rendered on the daemon's event loop, so they see consistent state, and the probes fail if
the loop hangs.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from kvferry.daemon.connections import AcceptedConnection, ConnectionServer
from kvferry.daemon.logs import queue_stderr
from kvferry.daemon.network import listen
from kvferry.types.addresses import HostPort

_TIMEOUT_S = 5
_MAX_CONNECTIONS = 64


class Page(NamedTuple):
    """An HTTP response. The default content type is Prometheus's text format."""

    body: bytes
    status: HTTPStatus = HTTPStatus.OK
    content_type: str = "text/plain; version=0.0.4; charset=utf-8"


class Request(NamedTuple):
    """The IP addresses at the two ends of a request's connection."""

    client_host: str
    server_host: str


# A page whose content depends on the client can read this while it is being rendered.
current_request: ContextVar[Request] = ContextVar("current_request")


def standard_pages(
    collectors: Iterable[Collector], is_ready: Callable[[], bool]
) -> dict[str, Callable[[], Page]]:
    """Return the function that renders each of /metrics, /healthz and /readyz."""
    registry = CollectorRegistry()
    for namespace in ("", "kvferry"):  # The prefixed names are released, so they stay.
        ProcessCollector(namespace=namespace, registry=registry)
    for collector in (*collectors, _DroppedLogLines()):
        registry.register(collector)
    not_ready = Page(b"not ready\n", HTTPStatus.SERVICE_UNAVAILABLE)
    return {
        "/metrics": lambda: Page(generate_latest(registry)),
        "/healthz": lambda: Page(b"ok\n"),
        "/readyz": lambda: Page(b"ready\n") if is_ready() else not_ready,
    }


class _DroppedLogLines(Collector):
    """Exports the number of log lines that this process has dropped."""

    def collect(self) -> Iterator[Metric]:
        text = "Log lines that were dropped, because standard error was not being read."
        yield CounterMetricFamily("kvferry_log_lines_dropped", text, queue_stderr().dropped_lines)


@contextlib.contextmanager
def serve_pages(address: str, pages: Mapping[str, Callable[[], Page]]) -> Iterator[str]:
    """Serve `pages`, which are keyed by path, over HTTP. Yield the address with its real port."""
    listener, bound = listen(HostPort.parse(address), "serve metrics")
    serve = partial(_Handler, pages, asyncio.get_running_loop())
    with contextlib.closing(ConnectionServer(listener, "metrics port", _MAX_CONNECTIONS, serve)):
        yield str(bound)


class _Handler(BaseHTTPRequestHandler):
    """Answers a connection's single request. The base class does so inside the constructor."""

    timeout = _TIMEOUT_S

    def __init__(
        self,
        pages: Mapping[str, Callable[[], Page]],
        loop: asyncio.AbstractEventLoop,
        accepted: AcceptedConnection,
    ) -> None:
        self._pages, self._loop, self._accepted = pages, loop, accepted
        connection = accepted.connection
        super().__init__(connection, connection.getpeername(), None)  # type: ignore[arg-type]

    def do_GET(self) -> None:
        self._accepted.mark_busy()
        page = self._render_page(self.path.partition("?")[0])
        self._accepted.mark_idle()
        self.send_response(page.status)
        self.send_header("Content-Type", page.content_type)
        self.send_header("Content-Length", str(len(page.body)))
        self.end_headers()
        self.wfile.write(page.body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since scrapes and probes are routine."""

    def _render_page(self, path: str) -> Page:
        """Render a page on the event loop, and wait for it on this connection's thread."""

        async def render() -> Page:
            if path not in self._pages:
                return Page(f"try {', '.join(self._pages)}\n".encode(), HTTPStatus.NOT_FOUND)
            current_request.set(request)
            return self._pages[path]()

        request = Request(self.client_address[0], self.connection.getsockname()[0])
        try:
            return asyncio.run_coroutine_threadsafe(render(), self._loop).result(_TIMEOUT_S)
        except TimeoutError:
            return Page(b"the event loop does not answer\n", HTTPStatus.SERVICE_UNAVAILABLE)
