"""The socket through which the ranks of one group on one machine pull each other's stripes.

It is an abstract Unix socket, which has no file, and which the same processes can reach as a port
on loopback. Like the data port, it serves only the blocks of a live ticket.
"""

import secrets
import socket

_PREFIX = "@"


def listen() -> tuple[socket.socket, str]:
    """Return a new listening socket, and the address for tickets."""
    address = f"{_PREFIX}kvferry-{secrets.token_hex(8)}"
    return socket.create_server(_name_of(address), family=socket.AF_UNIX), address


def is_local(address: str) -> bool:
    return address.startswith(_PREFIX)


def connect(address: str, timeout_s: float) -> socket.socket:
    """Connect to a local port, or raise OSError."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(timeout_s)
        sock.connect(_name_of(address))
    except OSError:
        sock.close()
        raise
    return sock


def _name_of(address: str) -> str:
    return "\0" + address.removeprefix(_PREFIX)
