"""Parses and classifies network addresses of the form HOST:PORT."""

import re
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

IpAddress = IPv4Address | IPv6Address

_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_][a-z0-9_.-]*)):(\d{1,5})", re.I | re.A)


def parse_ip(host: str) -> IpAddress | None:
    """Return `host` as an IP address, or None if it is a name. No DNS lookup is made.

    Every spelling that a socket accepts is understood, so `127.1` and `::ffff:127.0.0.1` both
    give 127.0.0.1.
    """
    try:
        found = socket.getaddrinfo(host.encode(), None, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        return None
    ip = ip_address(found[0][4][0])
    return (ip.ipv4_mapped or ip) if isinstance(ip, IPv6Address) else ip


class HostPort(NamedTuple):
    """A host name or IP address, and a port. `host` has no brackets, even for IPv6."""

    host: str
    port: int

    @classmethod
    def parse(cls, address: str) -> "HostPort":
        """Parse text such as "example.com:7420" or "[::1]:7420", or raise ValueError."""
        match = _ADDRESS.fullmatch(address.strip())
        if match is None or int(match[3]) > 65535 or (match[1] and parse_ip(match[1]) is None):
            raise ValueError("expected HOST:PORT, such as 127.0.0.1:7420 or [::1]:7420")
        return cls(match[1] or match[2], int(match[3]))

    @property
    def on_every_interface(self) -> bool:
        """Whether the host is a wildcard, such as 0.0.0.0 or ::."""
        ip = parse_ip(self.host)
        return ip is not None and ip.is_unspecified

    @property
    def is_loopback(self) -> bool:
        """Whether the host is a loopback address, or a name under "localhost"."""
        ip = parse_ip(self.host)
        if ip is not None:
            return ip.is_loopback
        return self.host.lower().rstrip(".").rpartition(".")[2] == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
