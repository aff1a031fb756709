"""Serves one term as the leader: a new core behind a gRPC server, and its graceful shutdown."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvferry.daemon.lifecycle import first_of
from kvferry.daemon.monitoring import Page, standard_pages
from kvferry.daemon.network import listen
from kvferry.daemon.settings import StartupError
from kvferry.daemon.transfer_metrics import TransferMetrics
from kvferry.errors import LeaderLost
from kvferry.types.addresses import HostPort
from kvferry.validation import limits
from kvferry_leader.core.leader import Leader
from kvferry_leader.driver import TICK_S, Driver
from kvferry_leader.monitoring.discovery import targets_page
from kvferry_leader.monitoring.metrics import (
    CacheMetrics,
    EventMetrics,
    GroupMetrics,
    ObjectStoreMetrics,
    TermMetrics,
)
from kvferry_leader.rpc.access import Authenticator
from kvferry_leader.rpc.handlers import add_service
from kvferry_leader.rpc.pacing import Pacer
from kvferry_leader.rpc.relay import Relays
from kvferry_leader.rpc.transfer_service import TransferService
from kvferry_leader.rpc.worker_service import WorkerService
from kvferry_leader.settings import LeaderSettings
from kvferry_leader.term import Term

if TYPE_CHECKING:
    from kvferry_leader.monitoring.events.publisher import Publisher

log = logging.getLogger("kvferry.leader")

_SERVICES = "kvferry.v1.TransferService", "kvferry.v1.WorkerService"
# Calls that wait have a limit of their own, which leaves room for workers, sessions and probes.
_MAX_CALLS = 3 * limits.WAITING_CALLS.maximum
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second leader could bind the same port.
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES.maximum),
    ("grpc.enable_channelz", 0),
    # Keepalive pings free the streams of callers whose machine has vanished.
    ("grpc.keepalive_time_ms", 30_000),
    # Callers may send keepalive pings as often as they like, with or without a call.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
    # Beyond these, gRPC cancels calls of a burst at random, a worker's among them.
    ("grpc.server.max_pending_requests", _MAX_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_CALLS),
)
_SHUTDOWN_GRACE_S = 0.2  # This lets the last answers reach their callers.

# Opens a term's publisher of KV events, or None if the leader was not asked for them.
OpenPublisher = Callable[[Leader], contextlib.AbstractContextManager["Publisher | None"]]


async def serve_term(
    settings: LeaderSettings,
    term: Term,
    authenticator: Authenticator,
    open_publisher: OpenPublisher,
    pages: dict[str, Callable[[], Page]],
    on_listening: Callable[[str], None],
    stopping: asyncio.Event,
) -> None:
    """Serve until the term ends, or until `stopping` is set and the leader has drained.

    The term's own pages are added to `pages`. `on_listening` gets the address with its real port.
    """
    epoch, secret = 1 + secrets.randbits(63), secrets.token_bytes(32)
    core = Leader(epoch, settings.silence_limit, secret, term.number)
    metrics = TransferMetrics("kvferry", log)
    driver = Driver(core, metrics, term)
    relays, pacer = Relays(driver), Pacer()

    server = grpc.aio.server(
        interceptors=[authenticator], options=_OPTIONS, maximum_concurrent_rpcs=_MAX_CALLS
    )
    add_service(server, _SERVICES[0], TransferService(driver, relays, pacer), pacer)
    add_service(server, _SERVICES[1], WorkerService(driver, relays))
    healthy = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(healthy, server)
    for service in _SERVICES:
        await healthy.set(service, health_pb2.HealthCheckResponse.SERVING)
    names = [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)

    async def drain_on_signal(publisher: "Publisher | None") -> None:
        await stopping.wait()
        log.info("draining")
        await healthy.enter_graceful_shutdown()
        await _drain(driver, relays, settings.drain_timeout)
        if publisher:
            await publisher.wait_until_saved()

    address = _listen(server, HostPort.parse(settings.listen), authenticator.credentials)
    event_metrics = EventMetrics()
    core_metrics = GroupMetrics(core), CacheMetrics(core), ObjectStoreMetrics(core)
    collectors = metrics, *core_metrics, event_metrics, authenticator, TermMetrics(term.number)
    pages.update(standard_pages(collectors, lambda: not core.draining))
    pages["/workers"] = lambda: targets_page(core.cluster.groups.values())
    with open_publisher(core) as publisher:
        if publisher:
            pages["/kv-events"], event_metrics.read = publisher.endpoints_page, publisher.counts
        await server.start()
        try:
            on_listening(address)
            publishing = [publisher.run()] if publisher else []
            await first_of(driver.run_ticks(), drain_on_signal(publisher), *publishing)
        except LeaderLost:
            log.warning("no longer serving, because the Lease was not renewed in time, or was lost")
        finally:
            await server.stop(_SHUTDOWN_GRACE_S)


def prepare_kv_events(settings: LeaderSettings) -> OpenPublisher:
    """Check the settings of KV events, once for all terms, and return what `serve_term` needs."""
    if settings.kv_events is None:
        if settings.kv_events_groups or settings.kv_events_dir:
            raise StartupError("--kv-events-groups and --kv-events-dir need --kv-events")
        return lambda _: contextlib.nullcontext()
    try:
        from kvferry_leader.monitoring.events.publisher import prepare_publishers
    except ModuleNotFoundError as error:
        raise StartupError(
            f"--kv-events needs the module {error.name}. Install kvferry with its `events` extra,"
            " as in: pip install '.[events]'"
        ) from None
    new_publisher = prepare_publishers(HostPort.parse(settings.kv_events), settings)
    return lambda core: contextlib.closing(new_publisher(core))


def _listen(
    server: grpc.aio.Server, address: HostPort, credentials: grpc.ServerCredentials | None
) -> str:
    """Bind the gRPC server, and return its address with the real port."""
    # gRPC does not say why it cannot bind, except in a log line of its own.
    listen(address)[0].close()
    try:
        if credentials is None:
            return str(address._replace(port=server.add_insecure_port(str(address))))
        return str(address._replace(port=server.add_secure_port(str(address), credentials)))
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {address}: {error}") from None


async def _drain(driver: Driver, relays: Relays, timeout_s: float) -> None:
    """Accept nothing new, wait up to `timeout_s` for open work, and then stop what is left."""

    async def wait_until_idle(seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not driver.core.idle or len(relays):
                    await asyncio.sleep(TICK_S)

    with driver.event() as now:
        driver.core.drain(now)
    await wait_until_idle(timeout_s)
    with driver.event() as now:
        driver.core.stop_all(LeaderLost("the leader shut down"), now)
    await wait_until_idle(1)
