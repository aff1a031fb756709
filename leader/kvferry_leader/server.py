"""The leader as a process."""

import asyncio
import contextlib
import logging
import secrets
from functools import partial

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvferry.daemon.lifecycle import announce, first_of, run_daemon
from kvferry.daemon.monitoring import serve_pages, standard_pages
from kvferry.daemon.network import listen
from kvferry.daemon.settings import StartupError
from kvferry.daemon.transfer_metrics import TransferMetrics
from kvferry.errors import LeaderLost
from kvferry.types.addresses import HostPort
from kvferry.validation import limits
from kvferry_leader.access import Gate
from kvferry_leader.core.leader import Leader
from kvferry_leader.discovery import targets_page
from kvferry_leader.handlers import add_service
from kvferry_leader.hub import TICK_S, Hub
from kvferry_leader.metrics import CacheMetrics, LeaderGauges
from kvferry_leader.relay import Relays
from kvferry_leader.settings import LeaderSettings
from kvferry_leader.transfer_service import TransferService
from kvferry_leader.worker_service import WorkerService

log = logging.getLogger("kvferry.leader")

_SERVICES = "kvferry.v1.TransferService", "kvferry.v1.WorkerService"
# Calls that wait have a limit of their own, which leaves room for workers, sessions and probes.
_MAX_CALLS = 3 * limits.WAITING_CALLS.maximum
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second leader would share the port in silence
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES.maximum),
    ("grpc.enable_channelz", 0),
    # Frees the streams of callers whose machine vanished.
    ("grpc.keepalive_time_ms", 30_000),
    # Callers may send keepalive pings as often as they like, with or without a call.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
    # Beyond these, gRPC cancels calls of a burst at random, a worker's among them.
    ("grpc.server.max_pending_requests", _MAX_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_CALLS),
)
_LAST_WORDS_S = 0.2


def run_leader(settings: LeaderSettings) -> None:
    """Run a leader: it takes requests, checks them and fans them out to the workers."""
    run_daemon(partial(_serve, settings), settings)


async def _serve(settings: LeaderSettings, stopping: asyncio.Event) -> None:
    gate = Gate(settings)
    core = Leader(1 + secrets.randbits(63), settings.silence_limit, secrets.token_bytes(32))
    outcomes = TransferMetrics("kvferry", log)
    hub = Hub(core, outcomes)
    relays = Relays(hub)

    server = grpc.aio.server(
        interceptors=[gate], options=_OPTIONS, maximum_concurrent_rpcs=_MAX_CALLS
    )
    add_service(server, _SERVICES[0], TransferService(hub, relays), hub.pacer)
    add_service(server, _SERVICES[1], WorkerService(hub, relays))
    healthy = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(healthy, server)
    for service in _SERVICES:
        await healthy.set(service, health_pb2.HealthCheckResponse.SERVING)
    names = [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)

    async def drain_when_told() -> None:
        await stopping.wait()
        log.info("draining")
        await healthy.enter_graceful_shutdown()
        await _drain(hub, relays, settings.drain_timeout)

    address = _listen(server, HostPort.parse(settings.listen), gate.credentials)
    collectors = outcomes, LeaderGauges(core), CacheMetrics(core), gate
    pages = standard_pages(collectors, lambda: not core.draining)
    pages["/workers"] = lambda: targets_page(core.groups.values())
    with serve_pages(settings.metrics, pages) as metrics_address:
        await server.start()
        try:
            log.info("serving", extra={"address": address, "metrics": metrics_address})
            announce(address, metrics_address)
            await first_of(hub.keep_time(), drain_when_told())
        finally:
            await server.stop(_LAST_WORDS_S)


def _listen(
    server: grpc.aio.Server, address: HostPort, credentials: grpc.ServerCredentials | None
) -> str:
    # gRPC does not say why it cannot bind, except in a log line of its own.
    listen(address)[0].close()
    try:
        if credentials is None:
            return str(address._replace(port=server.add_insecure_port(str(address))))
        return str(address._replace(port=server.add_secure_port(str(address), credentials)))
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {address}: {error}") from None


async def _drain(hub: Hub, relays: Relays, timeout_s: float) -> None:
    """Accept nothing new, let the rest end, and stop whatever outlasts the time given."""

    async def idle_within(seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not hub.core.idle or len(relays):
                    await asyncio.sleep(TICK_S)

    with hub.turn() as now:
        hub.core.drain(now)
    await idle_within(timeout_s)
    for transfer in list(hub.core.scheduler.transfers.values()):
        hub.stop(transfer, LeaderLost("the leader shut down"))
    await idle_within(1)
