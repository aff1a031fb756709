"""Plans uploads, downloads and removals in the worker's object store, if it has one."""

import asyncio
from collections.abc import Callable

from kvferry.daemon.settings import StartupError
from kvferry.v1.worker_pb2 import Hello, Notice, Order, Upload
from kvferry_worker.backends.interface import Backend, CopySpec, StreamedPlan
from kvferry_worker.backends.object_store.removal import RemovalPlan
from kvferry_worker.backends.object_store.transfers import Context, DownloadPlan, UploadPlan
from kvferry_worker.backends.object_store.watcher import Watcher
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.host import keep_freed_buffers
from kvferry_worker.settings import WorkerSettings

# Downloads below the default priority have connections of their own, so that an engine's load
# never queues behind them.
_BACKGROUND_CONNECTIONS = 4


class ObjectStoreBackend(Backend):
    """Copies between any of the worker's pools and its object store, and owns the watcher."""

    def __init__(self, settings: WorkerSettings, copier: Copier) -> None:
        super().__init__(settings, copier)
        url = settings.object_store
        self._context = _connect(url, settings, copier) if url else None
        self._connections = asyncio.Semaphore(settings.object_store_connections)
        self._background_connections = asyncio.Semaphore(_BACKGROUND_CONNECTIONS)
        self._watching: asyncio.Task[None] | None = None

    def accepts(self, copy: CopySpec) -> bool:
        if copy.removal is not None:
            # Rank 0 removes every rank's objects, since the objects of a batch must stay alike.
            is_ours = copy.removal.HasField("from_objects") and self._settings.rank == 0
        else:
            is_ours = copy.objects is not None
        return is_ours and self._context is not None

    def plan(self, copy: CopySpec) -> StreamedPlan:
        assert self._context is not None
        if copy.removal is not None:
            return RemovalPlan(self._context.bucket, copy.removal.from_objects)
        assert copy.objects is not None
        if isinstance(copy.objects, Upload):
            return UploadPlan(copy, copy.objects, self._context)
        connections = self._background_connections if copy.priority < 0 else self._connections
        return DownloadPlan(copy, copy.objects, self._context, connections)

    def describe(self, hello: Hello) -> None:
        hello.object_store = self._settings.object_store or ""

    def on_command(self, command: Order, send: Callable[[Notice], None]) -> None:
        if command.HasField("watch") and self._context:
            self._stop_watching()
            if command.watch.namespace:
                max_bytes = self._settings.object_store_size
                watcher = Watcher(self._context.bucket, command.watch, max_bytes, send)
                self._watching = asyncio.create_task(watcher.run())

    def on_leader_lost(self) -> None:
        self._stop_watching()

    def _stop_watching(self) -> None:
        if self._watching:
            self._watching.cancel()
            self._watching = None


def _connect(url: str, settings: WorkerSettings, copier: Copier) -> Context:
    try:
        from kvferry_worker.backends.object_store.bucket import Bucket
    except ImportError as error:
        raise StartupError(
            f"--object-store needs kvferry's extra `object-store`, which is not installed ({error})"
        ) from None
    keep_freed_buffers()  # obstore allocates a new buffer for each response.
    timeout_s = settings.object_store_timeout
    bucket = Bucket(url, timeout_s, settings.object_store_cloud_credentials)
    return Context(bucket, copier, settings.rank, timeout_s)
