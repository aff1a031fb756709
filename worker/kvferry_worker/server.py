"""The worker as a process."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
from dataclasses import replace
from functools import partial

from kvferry.daemon.lifecycle import announce, first_of, run_daemon
from kvferry.daemon.monitoring import serve_pages, standard_pages
from kvferry.daemon.settings import refusals_stop_startup
from kvferry.daemon.transfer_metrics import TransferMetrics
from kvferry.errors import WorkerLost
from kvferry.types.format import Format
from kvferry.v1.types_pb2 import POOL_KIND_DEVICE, POOL_KIND_HOST
from kvferry.v1.worker_pb2 import Hello
from kvferry_worker.attach.server import AttachServer
from kvferry_worker.attach.socket_file import SocketFile
from kvferry_worker.backends.disk.header import Header
from kvferry_worker.backends.disk.volume import Volume
from kvferry_worker.backends.peer.backend import Peers
from kvferry_worker.control.leader_connection import Link
from kvferry_worker.copy.copier import Copier
from kvferry_worker.copy.cuda.gpus import Gpus
from kvferry_worker.memory import host
from kvferry_worker.memory.gpu import allocate_on_gpu
from kvferry_worker.memory.inventory import Inventory
from kvferry_worker.metrics import WorkerGauges
from kvferry_worker.settings import WorkerSettings
from kvferry_worker.transfers.executor import Copies

log = logging.getLogger("kvferry.worker")

_LAST_WORDS_S = 1.0


def run_worker(settings: WorkerSettings) -> None:
    """Run a worker: one rank of a group, with its pools."""
    run_daemon(partial(_serve, settings), settings)


async def _serve(settings: WorkerSettings, stopping: asyncio.Event) -> None:
    settings.check_worker_access(metrics=settings.metrics)
    leader = settings.endpoint(settings.leader)
    copier = Copier(settings.copy_path, Gpus(with_kernel=not settings.no_gpu_kernel))
    with refusals_stop_startup():
        peers = Peers(settings, copier)
        inventory = await asyncio.to_thread(_stock, settings, copier)
    outcomes = TransferMetrics("kvferry_worker", log)
    copies = Copies(inventory, copier, peers, settings.copy_threads, outcomes)
    hello = Hello(
        group=settings.group,
        rank=settings.rank,
        ranks=settings.ranks,
        incarnation=secrets.randbits(64),
        hostname=socket.gethostname(),
        pid=os.getpid(),
        copy_path=copier.path,
        disk_mode=inventory.volume.mode if inventory.volume else "",
        data_port=peers.data_port,
        peer_transport=settings.peer_transport,
        sharing_domain=settings.sharing_domain or "",
    )
    link = Link(leader, hello, inventory, copies, copier)
    engines = AttachServer((settings.group, settings.rank), inventory, link, copies, copier)
    collectors = outcomes, WorkerGauges(inventory, copies, link)

    async def announce_once_joined(metrics: str) -> None:
        await link.has_joined.wait()
        announce(hello.socket_path, metrics)
        await asyncio.Future()

    async def drain_when_told() -> None:
        """The leader ends the link, and so the worker, once the group's transfers have ended."""
        await stopping.wait()
        if link.joined:
            log.info("draining")
            link.leave()
            await asyncio.sleep(settings.drain_timeout)
            if unfinished := len(copies):
                log.warning("the drain timeout has run out; unfinished copies: %d", unfinished)
            await copies.stop_all(WorkerLost("the worker shut down"))
            await asyncio.sleep(_LAST_WORDS_S)

    async def end_with_a_broken_gpu() -> None:
        """Only a new process gets a new context. First let the failures be reported."""
        error = await copier.gpus.broken()
        await asyncio.sleep(_LAST_WORDS_S)
        raise error

    with contextlib.ExitStack() as stack:
        name, mode = f"{settings.group}.{settings.rank}", int(settings.socket_mode, 8)
        socket_file = SocketFile(settings.socket_dir, name, mode)
        stack.callback(socket_file.close)
        hello.socket_path = str(socket_file.path)
        pages = standard_pages(
            collectors, lambda: link.joined and socket_file.reachable and not stopping.is_set()
        )
        metrics = stack.enter_context(serve_pages(settings.metrics, pages))
        hello.metrics_address = settings.metrics_advertise or metrics
        try:
            await first_of(
                link.run(),
                peers.run(),
                engines.serve(socket_file),
                announce_once_joined(metrics),
                drain_when_told(),
                end_with_a_broken_gpu(),
            )
        finally:
            await copies.stop_all(WorkerLost("the worker shut down"))


def _stock(settings: WorkerSettings, copier: Copier) -> Inventory:
    shape = settings.read_model()
    format = replace(shape.format if shape else Format(), model_id=settings.model_id)
    block_bytes = (shape or settings).block_bytes or 0
    host.check_available(settings.ordinary_bytes)
    if settings.gpu is not None:
        copier.gpus.open(settings.gpu)
    volume = None
    if settings.disk_dir:
        configured = [name for name, value in vars(format).items() if value]
        place = settings.group, settings.rank, settings.ranks
        wanted = Header(*place, block_bytes, format, configured)
        volume = Volume(settings.disk_dir, settings.disk_size, wanted, settings.disk_reset)
    on_device = host.allocate if settings.gpu is None else partial(allocate_on_gpu, settings.gpu)
    wanted_pools = [
        (POOL_KIND_DEVICE, settings.device_size, on_device),
        (POOL_KIND_HOST, settings.host_size, host.allocate),
    ]
    owned = {kind: allocate(size) for kind, size, allocate in wanted_pools if size}
    inventory = Inventory(copier, format, owned, volume)
    if settings.gpu is not None:
        inventory.page_lock(settings.gpu)
    if volume:
        format, block_bytes = volume.header.format, volume.header.block_bytes
    if block_bytes:
        inventory.add(inventory.prepare(format, block_bytes, segments=(shape or settings).segments))
    elif volume:
        volume.resize(volume.room_bytes, 0)
    return inventory
