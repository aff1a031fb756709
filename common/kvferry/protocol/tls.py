"""The TLS settings of a connection, and the reading and checking of their files."""

import codecs
import os
import ssl
from dataclasses import dataclass
from pathlib import Path

from kvferry.errors import InvalidRequest
from kvferry.validation.arguments import check_type


@dataclass(frozen=True, kw_only=True)
class Tls:
    """TLS settings for connecting to a leader, given as the paths of PEM files.

    The files are read again for each connection, so renewed certificates are picked up.

    Attributes:
        ca: The certificate authority that signed the leader's certificate. By default, the
            public authorities are trusted.
        cert: The caller's own certificate, for a leader that requires mutual TLS.
        key: The private key of `cert`, with no password.
        server_name: The name in the leader's certificate, if it differs from the address's host.

    Raises:
        InvalidRequest: A file cannot be read or used, or only one of `cert` and `key` is given.
    """

    ca: str | Path | None = None
    cert: str | Path | None = None
    key: str | Path | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        for path in (self.ca, self.cert, self.key):
            check_type(path, str | os.PathLike | None, "a TLS file must be given as a path")
        check_type(self.server_name, str | None, "server_name must be a string")
        read_tls(self)


def read_tls(tls: Tls) -> tuple[bytes | None, bytes | None, bytes | None]:
    """Return the contents of the CA, key and certificate files, in the order that gRPC takes them.

    The files are checked here, because gRPC would fail without saying what is wrong with them.
    """
    if bool(tls.cert) != bool(tls.key):
        given, missing = ("certificate", "key") if tls.cert else ("key", "certificate")
        raise InvalidRequest(
            f"a TLS certificate and its key go together, but the {given} {tls.cert or tls.key} was"
            f" given without a {missing}"
        )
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
    """Return a PEM file's bytes without a byte order mark. Raise ValueError if it is not PEM."""
    if not path:
        return None
    data = Path(path).read_bytes()
    if b"-----BEGIN" not in data:
        raise ValueError(f"{path} is not a PEM file")
    return data.removeprefix(codecs.BOM_UTF8)
