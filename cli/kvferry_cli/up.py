"""`kvferry up`."""

import contextlib
import os
from typing import Any

from pydantic import Field

from kvferry.addresses import HostPort
from kvferry.daemon.lifecycle import announce, interrupt_on_signals, stop_with_parent
from kvferry.daemon.settings import Address, Settings, StartupError
from kvferry_cli.processes import DaemonExited, LocalCluster
from kvferry_leader.settings import LeaderSettings
from kvferry_worker import memory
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
    # Checked here, a mistake gets one line and not one from each worker.
    settings.read_model()
    settings.endpoint("")
    settings.check_worker_access(worker_metrics=settings.worker_metrics)
    if settings.tls_cert and not (settings.leader or settings.tls_ca or settings.tls):
        raise StartupError("the workers must trust the leader's certificate: give --tls-ca")
    memory.check_available(settings.ranks * settings.ordinary_bytes)
    interrupt_on_signals()
    if settings.supervised:
        stop_with_parent()
    leader = _part(settings, LeaderSettings)
    with contextlib.suppress(KeyboardInterrupt), LocalCluster(settings.leader, **leader) as cluster:
        _start_workers(cluster, settings)
        if cluster.leader:
            announce(cluster.address, cluster.leader.metrics, cluster.leader.pid)
        else:
            announce(cluster.address, cluster.workers[0].metrics)
        exited = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        for daemon in cluster.daemons:
            if exited and daemon.pid == exited.si_pid and (status := daemon.wait()):
                raise DaemonExited(daemon.command, status)


def _start_workers(cluster: LocalCluster, settings: UpSettings) -> None:
    shared = _part(settings, GroupSettings)
    firsts = {name: shared[name] for name in ("peer_listen", "peer_advertise") if shared[name]}
    firsts["metrics"] = settings.worker_metrics
    for rank in range(settings.ranks):
        own = {name: _next_port(address, rank) for name, address in firsts.items()}
        gpu = None if settings.gpu is None else settings.gpu + rank
        cluster.add_worker(rank=rank, **shared | own | {"gpu": gpu})
    for worker in cluster.workers:
        worker.wait_ready(None)  # a leader elsewhere may take any time to appear


def _next_port(address: str, steps: int) -> HostPort:
    host, port = HostPort.parse(address)
    return HostPort(host, port and port + steps)


def _part(settings: UpSettings, kind: type[Settings]) -> dict[str, Any]:
    token = settings.token.get_secret_value() if settings.token else None
    return settings.model_dump(include=set(kind.model_fields)) | {"token": token}
