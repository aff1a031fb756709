"""Plans this worker's side of a copy between groups: as the receiver or as the sender."""

import socket

from kvferry.daemon.lifecycle import first_of
from kvferry.daemon.network import listen
from kvferry.daemon.settings import StartupError
from kvferry.types.addresses import HostPort
from kvferry.v1.worker_pb2 import Hello
from kvferry_worker.backends.interface import Backend, CopySpec, Plan
from kvferry_worker.backends.peer import local_port
from kvferry_worker.backends.peer.advertising import advertised_address
from kvferry_worker.backends.peer.context import PeerContext
from kvferry_worker.backends.peer.nixl import NixlAgent
from kvferry_worker.backends.peer.receiver import Receiver
from kvferry_worker.backends.peer.sender import Sender
from kvferry_worker.backends.peer.tls import ServerCertificate
from kvferry_worker.copy.copier import Copier
from kvferry_worker.settings import WorkerSettings


class PeerBackend(Backend):
    """Owns the receiver and the sender, with its data port and its local port if it has those."""

    def __init__(self, settings: WorkerSettings, copier: Copier) -> None:
        super().__init__(settings, copier)
        tls = settings.endpoint("").tls
        use_nixl = settings.peer_transport == "nixl"
        if tls and use_nixl and not settings.insecure:
            raise StartupError("NIXL does not encrypt: under TLS, it needs --insecure")
        self._context = PeerContext(
            rank=settings.rank,
            leader_host=HostPort.parse(settings.leader).host,
            copier=copier,
            nixl=NixlAgent(copier) if use_nixl else None,
        )
        self._receiver = Receiver(self._context, max(settings.copy_threads, 2))
        self._sender = Sender(self._context)
        self._listeners: list[tuple[socket.socket, ServerCertificate | None]] = []
        self._ports = Hello()
        if settings.peer_listen:
            certificate = ServerCertificate(tls) if tls else None
            listener, address = listen(HostPort.parse(settings.peer_listen))
            self._listeners.append((listener, certificate))
            data_port = self._ports.data_port
            data_port.address = str(advertised_address(address, settings.peer_advertise))
            data_port.certificate_digest = certificate.digest if certificate else b""
        if settings.ranks > 1:
            listener, self._ports.local_port.address = local_port.listen()
            self._listeners.append((listener, None))

    def accepts(self, copy: CopySpec) -> bool:
        return copy.ticket is not None

    def plan(self, copy: CopySpec) -> Plan:
        return (self._receiver if copy.target else self._sender).plan(copy)

    def describe(self, hello: Hello) -> None:
        hello.peer_transport = self._settings.peer_transport
        hello.long_pulls = True
        hello.MergeFrom(self._ports)

    def set_heartbeat_timeout(self, seconds: float) -> None:
        self._context.timeout_s = seconds

    async def run(self) -> None:
        ports = (self._sender.serve(*each) for each in self._listeners)
        await first_of(self._receiver.run(), self._context.staging_pool.run(), *ports)
