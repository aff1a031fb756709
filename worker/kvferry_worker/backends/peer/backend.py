"""A worker's dealings with other groups. Any worker may pull; only one with a data port sends."""

from kvferry.daemon.lifecycle import first_of
from kvferry.daemon.settings import StartupError
from kvferry.types.addresses import HostPort
from kvferry.v1.worker_pb2 import DataPort, Ticket
from kvferry_worker.backends.peer.advertising import advertised_address
from kvferry_worker.backends.peer.nixl import Nixl
from kvferry_worker.backends.peer.receiver import Receiver
from kvferry_worker.backends.peer.sender import Sender
from kvferry_worker.backends.peer.tls import Identity
from kvferry_worker.backends.peer.transport import Transport
from kvferry_worker.backends.plan import Plan
from kvferry_worker.copy.copier import Copier
from kvferry_worker.settings import WorkerSettings
from kvferry_worker.transfers.work import Finish, Work


class Peers:
    def __init__(self, settings: WorkerSettings, copier: Copier) -> None:
        tls, by_nixl = settings.endpoint("").tls, settings.peer_transport == "nixl"
        if tls and by_nixl and not settings.insecure:
            raise StartupError("NIXL does not encrypt: under TLS, it needs --insecure")
        self.transport = Transport(
            settings.rank,
            HostPort.parse(settings.leader).host,
            copier,
            Nixl(copier) if by_nixl else None,
        )
        self._receiver = Receiver(self.transport, max(settings.copy_threads, 2))
        self._sender: Sender | None = None
        self.data_port: DataPort | None = None
        if settings.peer_listen:
            identity = Identity(tls) if tls else None
            self._sender = Sender(settings.peer_listen, identity, self.transport)
            self.data_port = DataPort(
                address=str(advertised_address(self._sender.address, settings.peer_advertise)),
                certificate_digest=identity.digest if identity else b"",
            )

    async def run(self) -> None:
        await first_of(*(end.run() for end in (self._receiver, self._sender) if end))

    def start(self, plan: Plan, ticket: Ticket, finish: Finish) -> Work:
        if plan.target:
            return self._receiver.start(plan, ticket, finish)
        assert self._sender is not None
        return self._sender.start(plan, ticket.code, finish)
