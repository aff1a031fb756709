"""Lists the workers' metrics ports, for Prometheus's HTTP service discovery."""

import json
from collections.abc import Iterable

from kvferry.daemon.monitoring import Page, current_request
from kvferry.types.addresses import IpAddress, parse_ip
from kvferry_leader.addresses import identify_machine, parse_address
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.reachability import Machine
from kvferry_leader.core.cluster.worker_session import WorkerSession


def targets_page(groups: Iterable[Group]) -> Page:
    """Return the /workers page. It lists only the ports that this Prometheus can reach."""
    request = current_request.get()
    scraper = identify_machine(parse_ip(request.client_host))
    leader_ip = parse_ip(request.server_host)
    targets = [
        {"targets": [address], "labels": {"group": group.name, "rank": str(rank)}}
        for group in groups
        for rank, worker in group.workers.items()
        if (address := _metrics_target(worker, scraper, leader_ip))
    ]
    return Page(json.dumps(targets).encode(), content_type="application/json")


def _metrics_target(worker: WorkerSession, scraper: Machine, leader_ip: IpAddress | None) -> str:
    """Return where `scraper` finds the worker's metrics, or "" if it cannot reach them."""
    address, location = parse_address(worker.describe().metrics_address), worker.location
    if address is None:
        return ""
    if not address.is_loopback or location.machine.is_same_as(scraper):
        return str(address)
    if location.metrics_on_every_interface and location.machine.runs_the_leader:
        return str(address._replace(host=str(leader_ip)))
    return ""
