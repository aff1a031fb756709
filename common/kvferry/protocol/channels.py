"""Opens gRPC channels to the leader, for clients and workers alike.

Callers open a new channel for each connection attempt, and do not rely on gRPC to reconnect. A gRPC
channel backs off to two minutes between attempts, and keeps using a connection that has gone
silent.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvferry.errors import InvalidRequest, LeaderLost
from kvferry.protocol.tls import Tls as Tls
from kvferry.protocol.tls import read_tls as read_tls
from kvferry.validation import limits
from kvferry.validation.arguments import check_type

DEFAULT_LEADER = "127.0.0.1:7420"

_OPTIONS = (
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES.maximum),
    # Without this, a new channel would share an old channel's connection and its backoff.
    ("grpc.use_local_subchannel_pool", 1),
    # Traffic inside a cluster must not go through an HTTP proxy that the shell happens to set.
    ("grpc.enable_http_proxy", 0),
    # This is gRPC's timeout for connecting. If a name has several addresses, gRPC does not try a
    # standby again while it still waits for a leader that is frozen or gone.
    ("grpc.min_reconnect_backoff_ms", 2000),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
)


def check_token(token: str) -> str:
    """Return `token` if it can be sent as a bearer token. The error never quotes it."""
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,1024}", token):
        raise InvalidRequest("a token is 1 to 1,024 visible ASCII characters, with no spaces")
    return token


@dataclass(frozen=True)
class Endpoint:
    """The leader's address, with the token and the TLS settings to connect with."""

    address: str
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    def __post_init__(self) -> None:
        if self.token is not None:
            check_token(self.token)
        check_type(self.tls, Tls | None, "tls must be a Tls, such as Tls() or Tls(ca=...)")

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The gRPC metadata that carries the token.

        Every call must pass it, because gRPC attaches call credentials by itself only under TLS.
        """
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def connect(self) -> grpc.Channel:
        """Return a new blocking channel. Raise LeaderLost if the TLS files cannot be read."""
        if self.tls is None:
            return grpc.insecure_channel(self.address, _OPTIONS)
        return grpc.secure_channel(self.address, *_credentials_and_options(self.tls))

    def connect_async(self) -> grpc.aio.Channel:
        """Return a new asyncio channel. Raise LeaderLost if the TLS files cannot be read."""
        if self.tls is None:
            return grpc.aio.insecure_channel(self.address, _OPTIONS)
        return grpc.aio.secure_channel(self.address, *_credentials_and_options(self.tls))


def _credentials_and_options(tls: Tls) -> tuple[grpc.ChannelCredentials, list[tuple[str, Any]]]:
    options: list[tuple[str, Any]] = [*_OPTIONS]
    if tls.server_name:
        options.append(("grpc.ssl_target_name_override", tls.server_name))
    try:
        return grpc.ssl_channel_credentials(*read_tls(tls)), options
    except InvalidRequest as error:
        # The files may be in the middle of a renewal, so this is an error that callers retry.
        raise LeaderLost(str(error)) from None
