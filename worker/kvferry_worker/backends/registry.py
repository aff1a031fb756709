"""The list of backends. To add one, add its class here."""

from kvferry_worker.backends.disk.backend import DiskBackend
from kvferry_worker.backends.interface import Backend
from kvferry_worker.backends.local.backend import LocalBackend
from kvferry_worker.backends.object_store.backend import ObjectStoreBackend
from kvferry_worker.backends.peer.backend import PeerBackend
from kvferry_worker.backends.relay.backend import RelayBackend
from kvferry_worker.copy.copier import Copier
from kvferry_worker.settings import WorkerSettings

# The first backend that accepts a copy runs it. A backend that takes over some of another's copies
# must therefore come before that one.
BACKENDS: tuple[type[Backend], ...] = (
    LocalBackend,
    DiskBackend,
    PeerBackend,
    RelayBackend,
    ObjectStoreBackend,
)


def create_backends(settings: WorkerSettings, copier: Copier) -> list[Backend]:
    """Return one instance of each backend."""
    return [backend_class(settings, copier) for backend_class in BACKENDS]
