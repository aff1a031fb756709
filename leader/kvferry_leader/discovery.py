"""Tells Prometheus where the workers' metrics are, so that a new worker needs no edit."""

import contextlib
import ipaddress
import json
from collections.abc import Iterable
from urllib.parse import unquote

from kvferry.addresses import HostPort
from kvferry.daemon.monitoring import Page
from kvferry_leader.core.groups import Group


def reachable_address(announced: str, peer: str, from_afar: bool = False) -> str:
    """A worker that listens on every interface is found where its link came from.

    Loopback is of no use `from_afar`. The address then stays, to mean the leader's machine.
    """
    try:
        address = HostPort.parse(announced)
    except ValueError:
        return ""
    if address.on_every_interface:
        with contextlib.suppress(ValueError):
            origin = HostPort.parse(unquote(peer).partition(":")[2])
            if not (from_afar and ipaddress.ip_address(origin.host).is_loopback):
                address = address._replace(host=origin.host)
    return str(address)


def targets_page(groups: Iterable[Group]) -> Page:
    """In the form of Prometheus's HTTP service discovery."""
    targets = [
        {"targets": [address], "labels": {"group": group.name, "rank": str(rank)}}
        for group in groups
        for rank, member in group.members.items()
        if (address := member.describe().metrics_address)
    ]
    return Page(json.dumps(targets).encode(), content_type="application/json")
