"""Plans this worker's side of a copy between groups: as the receiver or as the sender."""

from kvferry.daemon.lifecycle import first_of
from kvferry.daemon.settings import StartupError
from kvferry.types.addresses import HostPort
from kvferry.v1.worker_pb2 import DataPort, Hello
from kvferry_worker.backends.interface import Backend, CopySpec, Plan
from kvferry_worker.backends.peer.advertising import advertised_address
from kvferry_worker.backends.peer.context import PeerContext
from kvferry_worker.backends.peer.nixl import NixlAgent
from kvferry_worker.backends.peer.receiver import Receiver
from kvferry_worker.backends.peer.sender import Sender
from kvferry_worker.backends.peer.tls import ServerCertificate
from kvferry_worker.copy.copier import Copier
from kvferry_worker.settings import WorkerSettings


class PeerBackend(Backend):
    """Owns the receiver, which every worker has, and the sender, which needs --peer-listen."""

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
        self._sender: Sender | None = None
        self._data_port: DataPort | None = None
        if settings.peer_listen:
            certificate = ServerCertificate(tls) if tls else None
            self._sender = Sender(settings.peer_listen, certificate, self._context)
            self._data_port = DataPort(
                address=str(advertised_address(self._sender.address, settings.peer_advertise)),
                certificate_digest=certificate.digest if certificate else b"",
            )

    def accepts(self, copy: CopySpec) -> bool:
        return copy.ticket is not None

    def plan(self, copy: CopySpec) -> Plan:
        if copy.target:
            return self._receiver.plan(copy)
        assert self._sender is not None  # The leader sends only from groups with a data port.
        return self._sender.plan(copy)

    def describe(self, hello: Hello) -> None:
        hello.peer_transport = self._settings.peer_transport
        hello.long_pulls = True
        if self._data_port:
            hello.data_port.CopyFrom(self._data_port)

    def set_heartbeat_timeout(self, seconds: float) -> None:
        self._context.timeout_s = seconds

    async def run(self) -> None:
        await first_of(*(side.run() for side in (self._receiver, self._sender) if side))
