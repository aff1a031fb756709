"""Decides whether one group's workers can reach another group's data ports.

Between groups that are alike, each rank pulls from the same rank of the sender, so only those pairs
matter. Otherwise any rank may pull from any. Some problems follow from the addresses, such as a
loopback port on another machine, and such a transfer is refused. Others show only when a pull
fails. For a while after that, the cache takes no remote hits from that sender.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from kvferry.types.addresses import IpAddress

_AVOID_FAILED_SENDER_S = 30.0


@dataclass(frozen=True)
class Machine:
    """What the leader knows of the machine at the other end of a connection."""

    id: str = ""  # This is empty if the caller did not say, as older workers do not.
    origin: IpAddress | None = None  # The address that the connection came from.
    hostname: str = ""
    runs_the_leader: bool = True

    def is_same_as(self, other: Machine) -> bool:
        """Compare by machine id where both have one, and otherwise by their addresses."""
        if self.id and other.id:
            return self.id == other.id
        if self.origin == other.origin or (self.runs_the_leader and other.runs_the_leader):
            return True
        if self.runs_the_leader or other.runs_the_leader or not (self.origin and other.origin):
            return False
        # One machine has an address in each family, so those two cannot be compared.
        return self.origin.version != other.origin.version and self.hostname == other.hostname

    @property
    def is_behind_proxy(self) -> bool:
        """Whether it is another machine, whose connection a proxy beside the leader passed on."""
        return not self.runs_the_leader and self.origin is not None and self.origin.is_loopback


@dataclass(frozen=True)
class Location:
    """Where a worker runs, and who can use the addresses that it announced."""

    machine: Machine = Machine()
    data_address: str = ""
    # If only its own machine can use the data port, this says why, and what to do about it.
    why_local_only: str = ""
    # A receiver finds such a port at the host where it finds the leader.
    data_port_is_on_leaders_host: bool = False
    metrics_on_every_interface: bool = False

    def why_unreachable_from(self, receiver: Machine) -> str:
        """Return why `receiver` cannot reach this worker's data port, or "" if it may."""
        if self.why_local_only and not receiver.is_same_as(self.machine):
            return self.why_local_only
        if self.data_port_is_on_leaders_host and receiver.is_behind_proxy:
            return (
                f"its data port {self.data_address} is on the leader's machine, which the receiver"
                " knows only through a proxy. Start it with --peer-advertise HOST:PORT"
            )
        return ""


class Reachability:
    """The locations of one group's workers, by rank. A group makes a new one when they change.

    Answers are remembered for as long as the sender's instance lives, because the cache asks about
    every other group in every lookup.
    """

    def __init__(self, locations: Mapping[int, Location]) -> None:
        self._locations = locations
        self._reasons: WeakKeyDictionary[Reachability, dict[bool, str]] = WeakKeyDictionary()
        self.data_addresses = {location.data_address for location in locations.values()}
        # These are the senders that a worker of this group has lately failed to connect to, each
        # with the time until which it is avoided.
        self.failed_senders: WeakKeyDictionary[Reachability, float] = WeakKeyDictionary()

    def mark_failed(self, sender: Reachability, now: float) -> None:
        self.failed_senders.setdefault(sender, now + _AVOID_FAILED_SENDER_S)

    def expire_failures(self, now: float) -> None:
        if self.failed_senders:
            for sender in [sender for sender, until in self.failed_senders.items() if until <= now]:
                del self.failed_senders[sender]

    def why_unreachable(self, sender: Reachability, same_rank_only: bool) -> str:
        """Return why some rank of this group cannot reach a rank of `sender`, or ""."""
        known = self._reasons.setdefault(sender, {})
        if same_rank_only not in known:
            known[same_rank_only] = self._compare_ranks(sender, same_rank_only)
        return known[same_rank_only]

    def _compare_ranks(self, sender: Reachability, same_rank_only: bool) -> str:
        machines = {location.machine for location in self._locations.values()}
        for rank, theirs in sorted(sender._locations.items()):
            if same_rank_only:
                machines = {self._locations[rank].machine} if rank in self._locations else set()
            if why := max(map(theirs.why_unreachable_from, machines), default=""):
                return f"the sender's rank {rank} is on another machine, and {why}"
        return ""
