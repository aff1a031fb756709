"""Identifies this machine, resolves host names and opens listening sockets.

A "machine" is a network namespace here, because that is how far a loopback address reaches. A
container with a network of its own is another machine.
"""

import os
import socket
from functools import cache
from pathlib import Path

from kvferry.daemon.settings import StartupError
from kvferry.types.addresses import HostPort, IpAddress, parse_ip

# This is a gRPC header and not a field of Hello, because an older leader refuses a field that it
# does not know but ignores a header.
MACHINE_ID_HEADER = "kvferry-machine-id"
UNKNOWN_MACHINE_ID = "unknown"


@cache
def machine_id() -> str:
    """Return an id that two processes share exactly when they share a loopback interface."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id}/{Path('/proc/self/ns/net').stat().st_ino}"
    except OSError:  # Some sandboxes hide these files. The leader then compares addresses.
        return UNKNOWN_MACHINE_ID


def is_own_address(ip: IpAddress) -> bool:
    """Return whether `ip` belongs to this machine, by the routing table. No packet is sent."""
    family = socket.AF_INET if ip.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((str(ip), 1))
            return ip.is_loopback or parse_ip(probe.getsockname()[0]) == ip
    except OSError:
        return False


def resolve(host: str) -> list[IpAddress]:
    """Return the addresses of `host`, IPv4 first. The list is empty if there is no such host."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    addresses = (parse_ip(str(address[0])) for *_, address in found)
    return sorted(filter(None, addresses), key=lambda ip: ip.version)


def listen(address: HostPort, purpose: str = "listen") -> tuple[socket.socket, HostPort]:
    """Open a listening socket, and return it with the address to advertise.

    Both 0.0.0.0 and [::] accept IPv4 and IPv6, as they do on the leader's gRPC port. For a
    wildcard, the leader gives others the IP address from which this process connected to it, and
    that may be of either family.

    `purpose` completes "cannot ... on ADDRESS" in the StartupError.
    """
    candidates = resolve(address.host)
    if not candidates:
        raise StartupError(f"cannot {purpose} on {address}: no such host")
    ip = next(filter(is_own_address, candidates), candidates[0])
    host, dual_stack = str(ip), False
    if ip.is_unspecified:
        dual_stack = socket.has_dualstack_ipv6()
        host = "::" if dual_stack else "0.0.0.0"
    try:
        listener = socket.create_server(
            (host, address.port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=dual_stack,
        )
    except OSError as error:
        raise StartupError(
            f"cannot {purpose} on {address}: {os.strerror(error.errno or 0)}"
        ) from None
    # A name that means loopback or a wildcard here may mean something else on another machine.
    advertised = str(ip) if ip.is_loopback or ip.is_unspecified else address.host
    return listener, HostPort(advertised, listener.getsockname()[1])
