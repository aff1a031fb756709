"""Authenticates the leader's callers and workers, by a shared token or by client certificates."""

import hmac
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import grpc
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from kvferry.daemon.access import check_listen_addresses
from kvferry.daemon.settings import StartupError, as_startup_error
from kvferry.errors import Unauthenticated
from kvferry.protocol.channels import Tls, read_tls
from kvferry_leader.rpc.handlers import Context, set_error
from kvferry_leader.settings import LeaderSettings

_HEALTH_SERVICE = "/grpc.health.v1.Health/"


class Authenticator(grpc.aio.ServerInterceptor, Collector):
    """Refuses and counts every RPC that lacks the token, except health checks.

    It also holds the server's TLS credentials, with which gRPC itself checks certificates.
    """

    def __init__(self, settings: LeaderSettings) -> None:
        token = settings.read_token()
        allow_remote = bool(token or settings.tls_client_ca or settings.insecure)
        check_listen_addresses(allow_remote, listen=settings.listen, metrics=settings.metrics)
        self.credentials = _credentials(settings)
        self._expected = f"Bearer {token}".encode() if token else None
        self._refused_calls = 0

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        if self._expected is None or details.method.startswith(_HEALTH_SERVICE):
            return await continuation(details)
        given = str(dict(details.invocation_metadata).get("authorization", ""))
        if hmac.compare_digest(given.encode(errors="replace"), self._expected):
            return await continuation(details)
        self._refused_calls += 1
        # The refusal is a streaming handler for every kind of RPC, so that no message is read.
        return grpc.stream_stream_rpc_method_handler(_refuse)

    def collect(self) -> Iterator[Metric]:
        text = "Calls that were refused for a missing or wrong token."
        yield CounterMetricFamily("kvferry_unauthenticated_calls", text, self._refused_calls)


async def _refuse(requests: object, context: Context) -> None:
    set_error(context, Unauthenticated("the token is missing or wrong"))


def _credentials(settings: LeaderSettings) -> grpc.ServerCredentials | None:
    with as_startup_error():
        tls = Tls(ca=settings.tls_client_ca, cert=settings.tls_cert, key=settings.tls_key)
        ca, key, cert = read_tls(tls)
    if key and cert:
        return grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=bool(ca))
    if ca:
        raise StartupError("--tls-client-ca needs the leader's own --tls-cert and --tls-key")
    return None
