"""Runs a leader and workers for an engine whose settings name no cluster.

These private daemons are restarted if they die, and they end with the engine.
"""

import contextlib
import os
import secrets
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kvferry import Unsupported
from kvferry.daemon.private_files import is_locked, publish_leader
from kvferry.protocol.retry import RepeatedErrors, Retry
from kvferry.types.addresses import HostPort
from kvferry_engine.host_size import choose_host_size, log_host_size
from kvferry_engine.local_cluster import ANY_LOCAL_PORT, Daemon, DaemonExited
from kvferry_engine.logs import log
from kvferry_engine.settings import EngineSettings, PrivateLeader

_RESTART_DELAY_S = 1
_ADDRESS_SETTINGS = {"metrics", "metrics_advertise", "peer_listen", "peer_advertise"}


class PrivateDaemon:
    """Owns one `Daemon`, and a thread that restarts it whenever it exits, until `close`."""

    def __init__(
        self, command: str, is_blocked: Callable[[], bool] | None = None, /, **settings: object
    ) -> None:
        """Start the daemon and wait until it is ready. Raise Unsupported if it exits instead.

        Given `is_blocked`, return at once, and start the daemon when that returns false.
        """
        settings = {"metrics": ANY_LOCAL_PORT, "log_level": "warning"} | settings
        # The environment is copied so that a restart does not see what the engine changes later.
        self._daemon = Daemon(command, settings, environment=dict(os.environ), start=not is_blocked)
        self._is_blocked = is_blocked
        self.address = self.metrics = ""
        self.cleanup = contextlib.ExitStack()  # This is closed with the daemon.
        if not is_blocked:
            try:
                self.address = self._daemon.wait_ready(timeout_s=None).address
                self.metrics = self._daemon.metrics
            except DaemonExited:
                raise Unsupported(
                    f"kvferry's private {command} could not start. The reason is in the log above"
                ) from None
        self._closed = threading.Event()
        # The lock keeps a restart from starting a process after `close` has ended the last one.
        self._lock = threading.Lock()
        if "listen" in settings:  # A restarted leader keeps the same ports.
            self._daemon.settings |= {"listen": self.address, "metrics": self.metrics}
        threading.Thread(target=self._keep_running, name="kvferry-private", daemon=True).start()

    def close(self) -> None:
        """Tell the daemon to shut down, without waiting for it."""
        with self._lock:
            self._closed.set()
            if not self._is_blocked:
                self._daemon.terminate()
        with contextlib.suppress(OSError):  # Somebody may have deleted a leader's file already.
            self.cleanup.close()

    def _keep_running(self) -> None:
        """Start the daemon whenever it has exited or is no longer blocked, until `close`."""
        daemon = self._daemon
        retry, errors = Retry([_RESTART_DELAY_S], wait=self._closed.wait), RepeatedErrors()
        cannot_start = f"kvferry's private {daemon.command} cannot be started"
        while True:
            if not self._is_blocked:
                daemon.settings.pop("disk_reset", None)  # Only the first start erases the disk.
                daemon.wait_for_exit()
            if not retry.pause():
                return
            with errors.log_and_suppress(log.logger, cannot_start), self._lock:
                if self._closed.is_set() or (self._is_blocked and self._is_blocked()):
                    continue
                daemon.start()
                if not self._is_blocked:
                    log.warning("kvferry's private %s exited, and was restarted", daemon.command)
                self._is_blocked = None


def start_private_leader(
    settings: EngineSettings, replica: int = 0
) -> tuple[PrivateDaemon, PrivateLeader]:
    """Start a leader with a random token. Return its process, and how to reach it.

    `replica` is the engine's data-parallel index.
    """
    token, (host, port) = secrets.token_hex(32), HostPort.parse(settings.metrics or ANY_LOCAL_PORT)
    metrics = HostPort(host, port and port + replica)
    daemon = PrivateDaemon("leader", token=token, listen=ANY_LOCAL_PORT, metrics=metrics)
    log.info("kvferry's private leader has its metrics at http://%s/metrics", daemon.metrics)
    try:
        file = daemon.cleanup.enter_context(publish_leader(daemon.address, token))
        log.info("to inspect it, run: kvferry status --config %s", file)
    except OSError as error:
        log.warning("kvferry's commands cannot find the private leader: %s", error)
    return daemon, PrivateLeader(daemon.address, token)


def start_private_worker(
    leader: PrivateLeader,
    settings: EngineSettings,
    *,
    rank: int,
    ranks: int,
    replica: int,
    gpu: int | None = None,
    engine_cache_bytes: int = 0,
    local_replicas: int = 1,
) -> PrivateDaemon:
    """Start the worker of one rank. `replica` is the engine's data-parallel index.

    `gpu` is the ordinal of the GPU that holds the rank's KV. The worker runs on its NUMA node.
    `engine_cache_bytes` is the size of that KV cache, and `local_replicas` is the number of
    data-parallel replicas on this machine. The default size of the host pool depends on both.
    """
    given = settings.for_private_workers()
    if "host_size" not in given:
        facts = engine_cache_bytes, leader.free_memory_bytes, ranks * local_replicas
        given["host_size"] = choose_host_size(*facts)
        if rank == 0:
            log_host_size(given["host_size"], *facts)
    if settings.metrics:  # Whoever can scrape the leader finds the workers on its page /workers.
        given.setdefault("metrics", str(HostPort.parse(settings.metrics)._replace(port=0)))
    # All ranks and replicas have the same settings, but cannot share a port or a disk pool's files.
    for name in _ADDRESS_SETTINGS & given.keys():
        host, port = HostPort.parse(given[name])
        given[name] = HostPort(host, port and port + replica * ranks + rank)
    is_blocked = None
    if "disk_dir" in given:
        given["disk_dir"] = folder = Path(
            given["disk_dir"], f"replica-{replica}" if replica else ""
        )
        index = folder / f"{settings.group}.{rank}.index"
        if is_locked(index):
            is_blocked = partial(is_locked, index)
            log.warning(
                "serving without kvferry for now, because another engine's worker is using %s."
                " This engine's worker starts by itself once that one has exited",
                index,
            )
    return PrivateDaemon(
        "worker",
        is_blocked,
        leader=leader.address,
        token=leader.token,
        group=settings.group,
        rank=rank,
        ranks=ranks,
        gpu=gpu,
        **given,
    )
