"""Starts the worker process: allocates its pools, wires its parts together, and shuts it down."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from kvferry.daemon.lifecycle import announce, first_of, run_daemon
from kvferry.daemon.monitoring import serve_pages, standard_pages
from kvferry.daemon.settings import as_startup_error
from kvferry.daemon.transfer_metrics import TransferMetrics
from kvferry.errors import WorkerLost
from kvferry.types.format import Format
from kvferry.v1.types_pb2 import POOL_KIND_DEVICE, POOL_KIND_HOST
from kvferry.v1.worker_pb2 import Hello
from kvferry_worker.attach.server import AttachServer
from kvferry_worker.attach.socket_file import SocketFile
from kvferry_worker.backends.interface import Backend
from kvferry_worker.backends.registry import create_backends
from kvferry_worker.control.leader_connection import LeaderConnection
from kvferry_worker.copy.copier import Copier
from kvferry_worker.copy.cuda.device import KernelUse
from kvferry_worker.copy.cuda.gpus import Gpus
from kvferry_worker.memory import host, numa
from kvferry_worker.memory.gpu import allocate_on_gpu
from kvferry_worker.memory.inventory import Inventory
from kvferry_worker.metrics import WorkerCollector
from kvferry_worker.settings import WorkerSettings
from kvferry_worker.transfers.executor import CopyExecutor

log = logging.getLogger("kvferry.worker")

# Before it exits, the worker gives its last reports this long to reach the leader.
_FINAL_REPORTS_S = 1.0


def run_worker(settings: WorkerSettings) -> None:
    """Run a worker: one rank of a group, with its pools."""
    run_daemon(partial(_serve, settings), settings)


async def _serve(settings: WorkerSettings, stopping: asyncio.Event) -> None:
    settings.check_worker_access(metrics=settings.metrics)
    endpoint = settings.endpoint(settings.leader)
    copier = Copier(settings.copy_path, Gpus(_kernel_use(settings)))
    with as_startup_error():
        backends = create_backends(settings, copier)
        inventory = await asyncio.to_thread(_create_inventory, settings, copier, backends)
    transfer_metrics = TransferMetrics("kvferry_worker", log)
    executor = CopyExecutor(inventory, backends, copier, transfer_metrics)
    hello = _create_hello(settings, copier, backends)
    leader = LeaderConnection(endpoint, hello, inventory, executor)
    attach_server = AttachServer(settings, inventory, leader, executor, copier)
    collectors = transfer_metrics, WorkerCollector(inventory, backends, executor, leader)

    with contextlib.ExitStack() as stack:
        name, mode = f"{settings.group}.{settings.rank}", int(settings.socket_mode, 8)
        socket_file = SocketFile(settings.socket_dir, name, mode)
        stack.callback(socket_file.close)
        hello.socket_path = str(socket_file.path)

        def is_ready() -> bool:
            return leader.joined and socket_file.reachable and not stopping.is_set()

        pages = standard_pages(collectors, is_ready)
        metrics_address = stack.enter_context(serve_pages(settings.metrics, pages))
        hello.metrics_address = settings.metrics_advertise or metrics_address
        try:
            # The worker exits as soon as any one of these returns or raises.
            await first_of(
                leader.run(),
                *(backend.run() for backend in backends),
                copier.scratch_pool.run(),
                attach_server.serve(socket_file),
                _announce_once_joined(leader, hello.socket_path, metrics_address),
                _drain_on_signal(stopping, leader, executor, settings.drain_timeout),
                _raise_fatal_gpu_error(copier.gpus),
            )
        finally:
            await executor.stop_all(WorkerLost("the worker shut down"))


def _kernel_use(settings: WorkerSettings) -> KernelUse:
    if settings.no_gpu_kernel:
        return KernelUse.NEVER
    return KernelUse.ALWAYS if settings.gpu_kernel_for_stores else KernelUse.TO_GPU


def _create_inventory(
    settings: WorkerSettings, copier: Copier, backends: Sequence[Backend]
) -> Inventory:
    """Open the storage and allocate the memory. Make pools of them if the block size is known."""
    shape = settings.read_model()
    format = replace(shape.format if shape else Format(), model_id=settings.model_id)
    block_bytes = (shape or settings).block_bytes or 0
    host.check_available(settings.main_memory_bytes)
    if settings.gpu is not None:
        numa.run_near_device(copier.gpus.open(settings.gpu).pci_address)
    opened = [backend.open_storage(format, block_bytes) for backend in backends]
    storages = [storage for storage in opened if storage]
    on_device = host.allocate if settings.gpu is None else partial(allocate_on_gpu, settings.gpu)
    wanted_pools = [
        (POOL_KIND_DEVICE, settings.device_size, on_device),
        (POOL_KIND_HOST, settings.host_size, host.allocate),
    ]
    memory = {kind: allocate(size) for kind, size, allocate in wanted_pools if size}
    inventory = Inventory(copier.region, format, memory, storages, settings.rank)
    if settings.gpu is not None:
        inventory.page_lock(settings.gpu)
    # A program may write different bytes to each rank of a --model group, so stripes are opt-in.
    replicas = shape.replicas_of(settings.rank) if shape and settings.stripe_width else ()
    stripe_ranks = settings.limit_stripe_width(replicas, block_bytes)
    for storage in storages:
        if storage.has_recorded_format:  # Blocks from an earlier run keep their form.
            format, block_bytes = storage.format, storage.block_bytes
            stripe_ranks = storage.stripe_ranks
    if block_bytes:
        # An engine that stated an order has stored its blocks in that order, and not in --model's.
        shards = shape.shards_of(settings.rank) if shape and not format.order else ()
        segments = (shape or settings).segments
        inventory.add(inventory.prepare(format, block_bytes, (), segments, shards, stripe_ranks))
    else:
        for storage in storages:
            storage.reserve()
    return inventory


def _create_hello(settings: WorkerSettings, copier: Copier, backends: Sequence[Backend]) -> Hello:
    """Return the message that introduces this worker to a leader."""
    hello = Hello(
        group=settings.group,
        rank=settings.rank,
        ranks=settings.ranks,
        incarnation=secrets.randbits(64),  # This tells a reconnect from a restart.
        hostname=socket.gethostname(),
        pid=os.getpid(),
        copy_path=copier.path,
        sharing_domain=settings.sharing_domain or "",
    )
    for backend in backends:
        backend.describe(hello)
    return hello


async def _announce_once_joined(leader: LeaderConnection, socket_path: str, metrics: str) -> None:
    """Print the line that says that the worker is ready, and then wait for ever."""
    await leader.has_joined.wait()
    announce(socket_path, metrics)
    await asyncio.Future()


async def _drain_on_signal(
    stopping: asyncio.Event, leader: LeaderConnection, executor: CopyExecutor, timeout_s: float
) -> None:
    """After a stop signal, ask the leader to drain the group. Return if that takes too long.

    Normally the leader ends the stream once the group's transfers have ended, and the worker then
    exits before this returns.
    """
    await stopping.wait()
    if not leader.joined:
        return
    log.info("draining")
    leader.leave()
    await asyncio.sleep(timeout_s)
    if unfinished := len(executor):
        log.warning("the drain timeout has run out; unfinished copies: %d", unfinished)
    await executor.stop_all(WorkerLost("the worker shut down"))
    await asyncio.sleep(_FINAL_REPORTS_S)


async def _raise_fatal_gpu_error(gpus: Gpus) -> None:
    """End the worker when a CUDA context breaks, because only a new process gets a new one."""
    error = await gpus.wait_for_fatal_error()
    await asyncio.sleep(_FINAL_REPORTS_S)
    raise error
