"""`kvferry up`."""

import contextlib
import os
from typing import Any

from pydantic import Field

from kvferry.daemon.lifecycle import announce, interrupt_on_signals, stop_with_parent
from kvferry.daemon.logs import configure_logging
from kvferry.daemon.settings import Address, Settings, StartupError
from kvferry.types.addresses import HostPort
from kvferry_cli.options import flag
from kvferry_engine.local_cluster import DaemonExited, LocalCluster
from kvferry_leader.settings import LeaderSettings
from kvferry_worker.memory import host
from kvferry_worker.settings import GroupSettings


class UpSettings(GroupSettings, LeaderSettings):
    leader: Address | None = Field(None, description="Join this leader instead of starting one.")
    worker_metrics: Address = Field(
        "127.0.0.1:0", description="Where rank 0 serves metrics; later ranks take the next ports."
    )


def run(settings: UpSettings) -> None:
    """Run a leader and --ranks workers on this machine; with --leader, the workers alone.

    If one of them exits, so do the rest: restarting is for whatever runs this command.
    """
    configure_logging(settings.log_level)
    # Checked here, a mistake gets one line and not one from each worker.
    settings.read_model()
    settings.endpoint("")
    settings.check_worker_access(worker_metrics=settings.worker_metrics)
    if settings.tls_cert and not (settings.leader or settings.tls_ca or settings.tls):
        raise StartupError("the workers must trust the leader's certificate: give --tls-ca")
    addresses = [_worker_addresses(settings, rank) for rank in range(settings.ranks)]
    host.check_available(settings.ranks * settings.ordinary_bytes)
    interrupt_on_signals()
    if settings.supervised:
        stop_with_parent()
    leader = _part(settings, LeaderSettings)
    with contextlib.suppress(KeyboardInterrupt), LocalCluster(settings.leader, **leader) as cluster:
        _start_workers(cluster, settings, addresses)
        if cluster.leader:
            announce(cluster.address, cluster.leader.metrics, cluster.leader.pid)
        else:
            announce(cluster.address, cluster.workers[0].metrics)
        exited = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        for daemon in cluster.daemons:
            if exited and daemon.pid == exited.si_pid and (status := daemon.wait()):
                raise DaemonExited(daemon.command, status)


def _start_workers(
    cluster: LocalCluster, settings: UpSettings, addresses: list[dict[str, HostPort]]
) -> None:
    shared, leader = _part(settings, GroupSettings), HostPort.parse(cluster.address)
    if cluster.leader and leader.on_every_interface:
        # A wildcard is not an address to dial, and no certificate is issued for one.
        shared["leader"] = leader._replace(host="127.0.0.1")
    for rank, own in enumerate(addresses):
        gpu = None if settings.gpu is None else settings.gpu + rank
        cluster.add_worker(rank=rank, **shared | own | {"gpu": gpu})
    for worker in cluster.workers:
        worker.wait_ready(None)  # a leader elsewhere may take any time to appear


def _worker_addresses(settings: UpSettings, rank: int) -> dict[str, HostPort]:
    """Return one rank's address settings. Each rank takes the next port, unless the port is 0."""
    addresses = {}
    for name in ("peer_listen", "peer_advertise", "worker_metrics"):
        if first := getattr(settings, name):
            host, port = HostPort.parse(first)
            if port + rank > 65535:
                raise StartupError(
                    f"{flag(name)} {first} leaves no port for rank {rank}, since each rank takes"
                    f" the next one. Give a port of at most {65536 - settings.ranks}"
                )
            addresses[name.removeprefix("worker_")] = HostPort(host, port and port + rank)
    return addresses


def _part(settings: UpSettings, kind: type[Settings]) -> dict[str, Any]:
    token = settings.token.get_secret_value() if settings.token else None
    return settings.model_dump(include=set(kind.model_fields)) | {"token": token}
