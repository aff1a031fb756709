"""TLS between workers, with certificate pinning.

The leader tells a receiver the digest of the certificate that its sender will present. The receiver
compares digests, and so checks neither a host name nor a certificate authority.
"""

import hashlib
import re
import socket
import ssl
from functools import cache

from kvferry.daemon.settings import StartupError
from kvferry.protocol.channels import Tls, read_tls
from kvferry_worker.backends.peer.connection import TlsPeerConnection


class ServerCertificate:
    """A data port's certificate and key. They are read once, so that `digest` stays true."""

    def __init__(self, tls: Tls) -> None:
        *_, pem = read_tls(tls)
        found = re.search(rb"-+BEGIN CERTIFICATE-+.*?-+END CERTIFICATE-+", pem or b"", re.S)
        if not (tls.cert and found):
            raise StartupError("under TLS, --peer-listen needs --tls-cert and --tls-key")
        self.digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(found[0].decode())).digest()
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.load_cert_chain(tls.cert, tls.key)

    def wrap(self, sock: socket.socket) -> ssl.SSLSocket:
        """Wrap an accepted socket in TLS, without doing the handshake yet."""
        return self._context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)


def wrap_client(sock: socket.socket) -> TlsPeerConnection:
    """Wrap a receiver's socket in TLS. Call `check_sender` before sending anything on it."""
    return TlsPeerConnection(_client_context().wrap_socket(sock, do_handshake_on_connect=False))


def check_sender(connection: TlsPeerConnection, digest: bytes) -> None:
    """Do the handshake, and raise ConnectionError unless the sender's certificate has this digest.

    This must come before the ticket is sent, because the ticket is a secret.
    """
    if hashlib.sha256(connection.handshake()).digest() != digest:
        raise ConnectionError("its certificate is not the one that it gave the leader")


@cache
def _client_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
