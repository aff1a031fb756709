"""Works out at which addresses others can reach a worker's data port and metrics.

A worker that listens on every interface does not know which of its addresses others can use. The
leader takes the address that the worker's connection came from.
"""

from urllib.parse import unquote

from kvferry.daemon.network import UNKNOWN_MACHINE_ID, is_own_address, machine_id
from kvferry.types.addresses import HostPort, IpAddress, parse_ip
from kvferry.v1.worker_pb2 import Hello
from kvferry_leader.core.cluster.reachability import Location, Machine


def locate_worker(hello: Hello, grpc_peer: str, announced_machine_id: str) -> Location:
    """Replace the wildcards in `hello` by addresses that others can use, and say who can.

    `grpc_peer` names the worker's end of the stream. Older workers announce no machine id.
    """
    machine = identify_machine(_origin(grpc_peer), announced_machine_id, hello.hostname)
    metrics, port = parse_address(hello.metrics_address), parse_address(hello.data_port.address)
    hello.metrics_address = reachable_address(hello.metrics_address, grpc_peer)
    why_local_only = ""
    if port:
        # Only newer workers send a machine id, and they listen on both IP families.
        dual_stack = bool(announced_machine_id)
        port, why_local_only = _locate_data_port(port, machine, dual_stack)
    if hello.data_port.address:
        hello.data_port.address = str(port or "")
    return Location(
        machine,
        hello.data_port.address,
        why_local_only,
        data_port_is_on_leaders_host=bool(port and port.on_every_interface),
        metrics_on_every_interface=bool(metrics and metrics.on_every_interface),
    )


def reachable_address(announced: str, grpc_peer: str) -> str:
    """Return `announced` with a wildcard replaced by the worker's IP, or "" if it is malformed."""
    if (address := parse_address(announced)) is None:
        return ""
    if address.on_every_interface and (origin := _origin(grpc_peer)):
        address = address._replace(host=str(origin))
    return str(address)


def _locate_data_port(port: HostPort, machine: Machine, dual_stack: bool) -> tuple[HostPort, str]:
    """Return the address for tickets and, if other machines cannot use it, the reason and cure.

    An older worker's wildcard is not `dual_stack`: it accepts only the family that it is spelt in.
    """
    if port.is_loopback:
        return port, (
            f"its data port {port} is a loopback address. Start it with --peer-listen 0.0.0.0:PORT,"
            " and with no --peer-advertise or one that other machines can reach"
        )
    ip, origin = parse_ip(port.host), machine.origin
    if ip is None or not ip.is_unspecified:
        return port, ""
    on_loopback = port._replace(host="127.0.0.1" if dual_stack or ip.version == 4 else "::1")
    if origin is None or machine.is_behind_proxy:
        return on_loopback, (
            "its connection comes through a proxy, so the leader cannot tell where its data port"
            f" {port} is. Start it with --peer-advertise HOST:PORT"
        )
    if origin.is_loopback:  # The wildcard stays, and in a ticket it means the leader's machine.
        return port._replace(host=str(ip)), ""
    if not dual_stack and origin.version != ip.version:
        return on_loopback, (
            f"its data port {port} accepts only IPv{ip.version}, while it connects from"
            f" {origin}. Upgrade it, or start it with --peer-listen {HostPort(str(origin), 0)}"
        )
    return port._replace(host=str(origin)), ""


def identify_machine(
    origin: IpAddress | None, announced_id: str = "", hostname: str = ""
) -> Machine:
    """Describe the machine that a connection came from, and whether it is the leader's own."""
    known_id = "" if announced_id == UNKNOWN_MACHINE_ID else announced_id
    if known_id and machine_id() != UNKNOWN_MACHINE_ID:
        runs_the_leader = known_id == machine_id()
    else:
        runs_the_leader = origin is not None and is_own_address(origin)
    return Machine(known_id, origin, hostname, runs_the_leader)


def _origin(grpc_peer: str) -> IpAddress | None:
    """Return the IP address in gRPC's name for a peer, such as "ipv4:192.0.2.7:50000"."""
    address = parse_address(unquote(grpc_peer).partition(":")[2])
    return parse_ip(address.host) if address else None


def parse_address(address: str) -> HostPort | None:
    """Parse an address that a worker has announced. Return None if it is malformed."""
    try:
        return HostPort.parse(address)
    except ValueError:
        return None
