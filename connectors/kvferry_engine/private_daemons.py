"""Runs a leader and workers for an engine whose settings name no cluster.

These private daemons are restarted if they die, and they end with the engine.
"""

import os
import secrets
import threading

from kvferry import Unsupported
from kvferry.protocol.retry import RepeatedErrors, Retry
from kvferry_engine.local_cluster import ANY_LOCAL_PORT, Daemon, DaemonExited
from kvferry_engine.logs import log
from kvferry_engine.settings import PRIVATE_WORKER_SETTINGS, EngineSettings, PrivateLeader

_RESTART_DELAY_S = 1


class PrivateDaemon:
    """Owns one `Daemon`, and a thread that restarts it whenever it exits, until `close`."""

    def __init__(self, command: str, **settings: object) -> None:
        """Start the daemon and wait until it is ready. Raise Unsupported if it exits instead."""
        settings |= {"metrics": ANY_LOCAL_PORT, "log_level": "warning"}
        # The environment is copied so that a restart does not see what the engine changes later.
        self._daemon = Daemon(command, settings, environment=dict(os.environ))
        try:
            self.address = self._daemon.wait_ready(timeout_s=None).address
        except DaemonExited:
            raise Unsupported(
                f"kvferry's private {command} could not start. The reason is in the log above"
            ) from None
        self._closed = threading.Event()
        # The lock keeps a restart from starting a process after `close` has ended the last one.
        self._lock = threading.Lock()
        if "listen" in settings:
            self._daemon.settings["listen"] = self.address  # A restart keeps the same port.
        threading.Thread(target=self._keep_running, name="kvferry-private", daemon=True).start()

    def close(self) -> None:
        """Tell the daemon to shut down, without waiting for it."""
        with self._lock:
            self._closed.set()
            self._daemon.terminate()

    def _keep_running(self) -> None:
        daemon = self._daemon
        retry, errors = Retry([_RESTART_DELAY_S], wait=self._closed.wait), RepeatedErrors()
        cannot_restart = f"kvferry's private {daemon.command} cannot be restarted"
        while True:
            daemon.wait_for_exit()
            if not retry.pause():
                return
            with errors.log_and_suppress(log.logger, cannot_restart), self._lock:
                if not self._closed.is_set():
                    daemon.start()
                    log.warning("kvferry's private %s exited, and was restarted", daemon.command)


def start_private_leader() -> tuple[PrivateDaemon, PrivateLeader]:
    """Start a leader with a random token. Return its process, and how to reach it."""
    token = secrets.token_hex(32)
    daemon = PrivateDaemon("leader", token=token, listen=ANY_LOCAL_PORT)
    return daemon, PrivateLeader(daemon.address, token)


def start_private_worker(
    leader: PrivateLeader,
    settings: EngineSettings,
    *,
    rank: int,
    ranks: int,
    replica: int,
    gpu: int | None = None,
) -> PrivateDaemon:
    """Start the worker of one rank. `replica` is the engine's data-parallel index.

    `gpu` is the ordinal of the GPU that holds the rank's KV. The worker runs on its NUMA node.
    """
    pools = settings.model_dump(include=PRIVATE_WORKER_SETTINGS)
    if settings.disk_dir and replica:
        # All replicas have the same settings, and two workers cannot share a disk pool's files.
        pools["disk_dir"] = settings.disk_dir / f"replica-{replica}"
    return PrivateDaemon(
        "worker",
        leader=leader.address,
        token=leader.token,
        group=settings.group,
        rank=rank,
        ranks=ranks,
        gpu=gpu,
        **pools,
    )
