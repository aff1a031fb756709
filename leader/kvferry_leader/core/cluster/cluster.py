"""The table of all groups and all connected workers."""

from kvferry.errors import UnknownGroup
from kvferry.validation import limits
from kvferry.validation.requests import DEFAULT_GROUP
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.worker_session import WorkerSession


class Cluster:
    """Owns the groups and the workers' sessions, and keeps both within their limits."""

    def __init__(self) -> None:
        self.groups: dict[str, Group] = {}
        # Every worker that has a stream open, whether or not it has joined its group yet. This
        # is a dict because a set's order would differ between two runs of the simulator.
        self.workers: dict[WorkerSession, None] = {}

    def find_group(self, name: str) -> Group:
        """Return the group that a request names. An empty name means the default group."""
        name = name or DEFAULT_GROUP
        if name not in self.groups:
            known = ", ".join(sorted(self.groups)) or "none"
            raise UnknownGroup(f"no worker of group {name!r:.60} has joined; groups: {known:.200}")
        return self.groups[name]

    def group_of(self, worker: WorkerSession) -> Group:
        """Return the group of a worker that has joined."""
        return self.groups[worker.group_name]

    def add_group(self, first_worker: WorkerSession) -> Group:
        """Create the group that a worker names, with no workers in it yet."""
        limits.GROUPS.check(len(self.groups) + 1)
        group = Group(first_worker.group_name, first_worker.ranks, first_worker.sharing_domain)
        self.groups[group.name] = group
        return group

    def on_data_port_unreachable(self, receiver: Group, address: str, now: float) -> None:
        """For a while, promise `receiver` no remote hits from the group that has this data port."""
        for sender in self.groups.values():
            if address in sender.reachability.data_addresses:
                receiver.reachability.mark_failed(sender.reachability, now)

    def remove_group(self, group: Group) -> None:
        del self.groups[group.name]
        for other in self.groups.values():
            other.senders_warned_about.discard(group.name)
