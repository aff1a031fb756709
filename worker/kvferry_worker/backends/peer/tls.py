"""TLS between workers. The leader tells a receiver which certificate its sender will show, so
neither a name nor an authority has to vouch for it again."""

import hashlib
import re
import socket
import ssl
from functools import cache

from kvferry.daemon.settings import StartupError
from kvferry.protocol.channels import Tls, read_tls
from kvferry_worker.backends.peer.connection import TlsLine


class Identity:
    """A data port's certificate, read once."""

    def __init__(self, tls: Tls) -> None:
        *_, pem = read_tls(tls)
        found = re.search(rb"-+BEGIN CERTIFICATE-+.*?-+END CERTIFICATE-+", pem or b"", re.S)
        if not (tls.cert and found):
            raise StartupError("under TLS, --peer-listen needs --tls-cert and --tls-key")
        self.digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(found[0].decode())).digest()
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.load_cert_chain(tls.cert, tls.key)

    def wrap(self, connection: socket.socket) -> ssl.SSLSocket:
        return self._context.wrap_socket(
            connection, server_side=True, do_handshake_on_connect=False
        )


def wrap_dialled(connection: socket.socket) -> TlsLine:
    return TlsLine(_dialling_context().wrap_socket(connection, do_handshake_on_connect=False))


def check_sender(line: TlsLine, digest: bytes) -> None:
    """Before the ticket is shown."""
    if hashlib.sha256(line.shake_hands()).digest() != digest:
        raise ConnectionError("its certificate is not the one that it gave the leader")


@cache
def _dialling_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
