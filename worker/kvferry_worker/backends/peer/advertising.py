"""Chooses the address that a worker announces for its data port, and refuses a useless one."""

from kvferry.daemon.network import is_own_address, resolve
from kvferry.daemon.settings import StartupError
from kvferry.types.addresses import HostPort, parse_ip


def advertised_address(bound: HostPort, peer_advertise: str | None) -> HostPort:
    """Return the address that peers should connect to, for a data port that listens on `bound`.

    That is `peer_advertise` if it is given, with the port of `bound` in place of port 0. An address
    with a port of its own is never refused: it may be a proxy's, so only a pull can prove it wrong.
    """
    if peer_advertise is None:
        return bound
    wanted = HostPort.parse(peer_advertise)
    if wanted.port == 0 and not _may_reach(wanted, bound):
        raise StartupError(
            f"--peer-advertise {wanted} sends peers to an address that the data port is not"
            f" on, since --peer-listen has {bound.host} alone. Give --peer-listen 0.0.0.0:PORT,"
            " or leave out --peer-advertise"
        )
    return wanted._replace(port=wanted.port or bound.port)


def _may_reach(wanted: HostPort, bound: HostPort) -> bool:
    """Return whether a connection to the host of `wanted` could arrive at `bound`."""
    if bound.on_every_interface or set(resolve(wanted.host)) & set(resolve(bound.host)):
        return True
    if bound.is_loopback or wanted.is_loopback:
        return False
    # Any address may be translated (NAT) to this one, except another address of this machine.
    ip = parse_ip(wanted.host)
    return ip is None or ip.is_unspecified or not is_own_address(ip)
