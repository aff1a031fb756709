"""`kvferry up`: runs a leader and one group's workers as child processes."""

import contextlib
import os
from typing import Any

from pydantic import Field

from kvferry.daemon.lifecycle import announce, interrupt_on_signals, stop_with_parent
from kvferry.daemon.logs import configure_logging
from kvferry.daemon.settings import Address, Settings, StartupError, flag
from kvferry.types.addresses import HostPort
from kvferry_engine.local_cluster import DaemonExited, LocalCluster
from kvferry_leader.settings import LeaderSettings
from kvferry_worker.memory import host
from kvferry_worker.settings import GroupSettings


class UpSettings(GroupSettings, LeaderSettings):
    """The flags of `kvferry up`: the leader's, and those that a group's workers share."""

    leader: Address | None = Field(None, description="Join this leader instead of starting one.")
    worker_metrics: Address = Field(
        "127.0.0.1:0", description="Rank 0's metrics address. Each later rank uses the next port."
    )


def run(settings: UpSettings) -> None:
    """Run a leader and --ranks workers on this machine, or only the workers with --leader.

    If one process exits, the others are stopped. Use a supervisor to restart this command.
    """
    configure_logging(settings.log_level)
    # The workers check these settings too, but each of them would print the same error.
    settings.read_model()
    settings.check_credentials()
    settings.check_worker_access(worker_metrics=settings.worker_metrics)
    if settings.tls_cert and not (settings.leader or settings.tls_ca or settings.tls):
        raise StartupError("the workers must trust the leader's certificate: give --tls-ca")
    addresses = [_worker_addresses(settings, rank) for rank in range(settings.ranks)]
    host.check_available(settings.ranks * settings.main_memory_bytes)
    interrupt_on_signals()
    if settings.supervised:
        stop_with_parent()
    leader_settings = _select_fields(settings, LeaderSettings)
    with (
        contextlib.suppress(KeyboardInterrupt),
        LocalCluster(settings.leader, **leader_settings) as cluster,
    ):
        _start_workers(cluster, settings, addresses)
        if cluster.leader:
            announce(cluster.address, cluster.leader.metrics, cluster.leader.pid)
        else:
            announce(cluster.address, cluster.workers[0].metrics)
        _wait_for_first_exit(cluster)


def _wait_for_first_exit(cluster: LocalCluster) -> None:
    """Block until any daemon exits, and raise `DaemonExited` if its status is not 0."""
    # WNOWAIT leaves the exit status for `daemon.wait` to collect.
    exited = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
    for daemon in cluster.daemons:
        if exited and daemon.pid == exited.si_pid:
            status = daemon.wait()
            if status != 0:
                raise DaemonExited(daemon.command, status)


def _start_workers(
    cluster: LocalCluster, settings: UpSettings, addresses: list[dict[str, HostPort]]
) -> None:
    """Start a worker for each rank, on consecutive GPUs if any, and wait until all have joined."""
    shared = _select_fields(settings, GroupSettings) | {"block_tokens": settings.given_block_tokens}
    leader = HostPort.parse(cluster.address)
    if cluster.leader and leader.on_every_interface:
        # Workers cannot connect to a wildcard address, and no certificate is issued for one.
        shared["leader"] = leader._replace(host="127.0.0.1")
    for rank, rank_addresses in enumerate(addresses):
        gpu = None if settings.gpu is None else settings.gpu + rank
        cluster.add_worker(rank=rank, **shared | rank_addresses | {"gpu": gpu})
    for worker in cluster.workers:
        worker.wait_ready(None)  # There is no timeout, since a remote leader may start much later.


def _worker_addresses(settings: UpSettings, rank: int) -> dict[str, HostPort]:
    """Return one rank's address settings. Each rank takes the next port, unless the port is 0."""
    addresses = {}
    for name in ("peer_listen", "peer_advertise", "worker_metrics"):
        if rank_0_address := getattr(settings, name):
            host, port = HostPort.parse(rank_0_address)
            if port + rank > 65535:
                raise StartupError(
                    f"{flag(name)} {rank_0_address} leaves no port for rank {rank}, since each"
                    f" rank takes the next one. Give a port of at most {65536 - settings.ranks}"
                )
            addresses[name.removeprefix("worker_")] = HostPort(host, port + rank if port else 0)
    return addresses


def _select_fields(settings: UpSettings, base: type[Settings]) -> dict[str, Any]:
    """Return the settings that one base class declares, with the token as plain text."""
    token = settings.token.get_secret_value() if settings.token else None
    return settings.model_dump(include=set(base.model_fields)) | {"token": token}
