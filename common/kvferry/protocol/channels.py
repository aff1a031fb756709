"""How every process dials the leader.

Each try at connecting gets a channel of its own. Left to itself, a channel backs off to two
minutes between tries, and keeps using a connection that has gone silent.
"""

import codecs
import os
import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from kvferry.errors import InvalidRequest, LeaderLost
from kvferry.validation import limits
from kvferry.validation.arguments import check_kind

DEFAULT_LEADER = "127.0.0.1:7420"

_OPTIONS = (
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES.maximum),
    ("grpc.use_local_subchannel_pool", 1),
    # A cluster's own traffic does not belong to whatever proxy the shell has set.
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
)


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Paths of PEM files. They are read for each connection, so renewed ones are picked up."""

    ca: str | Path | None = None  # what vouches for the leader; by default, the public authorities
    cert: str | Path | None = None  # the caller's own, for a leader that asks for one
    key: str | Path | None = None
    server_name: str | None = None  # the name in the leader's certificate, if not the one dialled

    def __post_init__(self) -> None:
        for path in (self.ca, self.cert, self.key):
            check_kind(path, str | os.PathLike | None, "a TLS file is given by its path")
        check_kind(self.server_name, str | None, "a server's name is text")
        read_tls(self)


def read_tls(tls: Tls) -> tuple[bytes | None, bytes | None, bytes | None]:
    """The authority, the key and the certificate, checked: gRPC would not say what's wrong."""
    if bool(tls.cert) != bool(tls.key):
        raise InvalidRequest("a TLS certificate and its key go together")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        ca, key, cert = (_read_pem(path) for path in (tls.ca, tls.key, tls.cert))
        if ca:
            context.load_verify_locations(cadata=ca.decode(errors="ignore"))
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password="")
    except (ssl.SSLError, ValueError) as error:
        files = ", ".join(str(path) for path in (tls.ca, tls.cert, tls.key) if path)
        cause = getattr(error, "reason", None) or "not PEM, or a key with a password"
        raise InvalidRequest(f"the TLS files {files} cannot be used: {cause}") from None
    except OSError as error:
        raise InvalidRequest(f"cannot read {error.filename}: {error.strerror}") from None
    return ca, key, cert


def _read_pem(path: str | Path | None) -> bytes | None:
    if not path:
        return None
    if b"-----BEGIN" not in (data := Path(path).read_bytes()):
        raise ValueError
    return data.removeprefix(codecs.BOM_UTF8)


def check_token(token: str) -> str:
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,1024}", token):
        raise InvalidRequest("a token is 1 to 1,024 visible ASCII characters, with no spaces")
    return token


@dataclass(frozen=True)
class Endpoint:
    """The leader's address, and what it takes to be let in."""

    address: str
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    def __post_init__(self) -> None:
        if self.token is not None:
            check_token(self.token)
        check_kind(self.tls, Tls | None, "tls is a Tls, such as Tls() or Tls(ca=...)")

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """To be given with every call. gRPC adds credentials by itself only under TLS."""
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def dial(self) -> grpc.Channel:
        if self.tls is None:
            return grpc.insecure_channel(self.address, _OPTIONS)
        return grpc.secure_channel(self.address, *self._security(self.tls))

    def dial_async(self) -> grpc.aio.Channel:
        if self.tls is None:
            return grpc.aio.insecure_channel(self.address, _OPTIONS)
        return grpc.aio.secure_channel(self.address, *self._security(self.tls))

    @staticmethod
    def _security(tls: Tls) -> tuple[grpc.ChannelCredentials, list[tuple[str, Any]]]:
        options: list[tuple[str, Any]] = [*_OPTIONS]
        if tls.server_name:
            options.append(("grpc.ssl_target_name_override", tls.server_name))
        try:
            return grpc.ssl_channel_credentials(*read_tls(tls)), options
        except InvalidRequest as error:  # perhaps they are being renewed just now
            raise LeaderLost(str(error)) from None


def retry_delays() -> Iterator[float]:
    """Seconds to wait before each further try."""
    yield from (0.02, 0.05, 0.1, 0.1, 0.2)
    while True:
        yield 0.25
