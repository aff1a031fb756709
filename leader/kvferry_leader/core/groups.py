"""The workers that together hold one model replica's KV, and the pools they have in common.

The members present always agree on the format and on what kind of pool each name is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import reduce
from typing import TYPE_CHECKING

from kvferry.errors import (
    FormatMismatch,
    GroupNotReady,
    PoolExists,
    UnknownPool,
    Unsupported,
    clone_error,
)
from kvferry.types.format import Format, check_same_format, encode_format, merge_formats, mismatch
from kvferry.v1 import transfer_pb2
from kvferry.v1.worker_pb2 import PoolSpec
from kvferry.validation.ids import Index
from kvferry_leader.core.members import Member
from kvferry_leader.core.pools import Pool
from kvferry_leader.core.reachability import Reachability

if TYPE_CHECKING:
    from kvferry_leader.core.transfer import Transfer


class Group:
    """One group: its members by rank, its pools, and the transfers that are open on it."""

    def __init__(self, name: str, ranks: int, sharing_domain: str) -> None:
        self.name = name
        self.ranks = ranks
        self.sharing_domain = sharing_domain
        self.senders_warned_about: set[str] = set()
        self.members: dict[int, Member] = {}
        self.transfers: dict[int, Transfer] = {}  # by stamp, until nothing is left of them
        self.format = Format()  # of the members present, or else of the last
        self.block_bytes: list[int] = []  # by rank, when it last had them all
        self.memo = b""  # what its workers are to keep for later leaders
        self.ready = False
        self.has_data_ports = False
        self.reachability = Reachability({})
        self.offers = 0
        self.handoffs: Counter[str] = Counter()
        self.last_present_at = 0.0
        self.pools: dict[str, Pool] = {}  # that any rank has
        self.attachment_ids: set[int] = set()
        self._common: dict[str, Pool] = {}

    @property
    def tiers(self) -> list[Pool]:
        """The pools that a cache can have, the faster first."""
        pools = (self._common.get(name) for name in ("host", "disk"))
        return [pool for pool in pools if pool and not pool.attached]

    @property
    def disk_stalled(self) -> bool:
        return any(member.disk_stalled for member in self.members.values())

    def check_ready(self) -> None:
        if not self.ready:
            absent = sorted(set(range(self.ranks)) - set(self.members))
            why = f"lacks ranks {absent}" if absent else "is shutting down"
            raise GroupNotReady(f"group {self.name} {why}", group=self.name)

    def pool(self, name: str) -> Pool:
        self.check_ready()
        if name not in self._common:
            rank = min(rank for rank, member in self.members.items() if name not in member.pools)
            has = ", ".join(self.members[rank].pools) or "none"
            raise UnknownPool(
                f"rank {rank} of group {self.name} has no pool {name!r:.60}; it has: {has}",
                rank=rank,
            )
        return self._common[name]

    def holds_the_same_as(self, other: Group) -> bool:
        """Whether a block of one group means the same in the other, as far as can be known."""
        ours = self.sharing_domain, self.format, self.block_bytes
        return ours == (other.sharing_domain, other.format, other.block_bytes)

    def can_pull_from(self, sender: Group) -> bool:
        """Whether a pull from `sender` is expected to work, so that a cache may promise it."""
        return (
            sender.ready
            and sender.has_data_ports
            and self.holds_the_same_as(sender)
            and not self.reachability.obstacle(sender.reachability)
            and sender.reachability not in self.reachability.failed_senders
        )

    def check_can_pull_from(self, sender: Group) -> None:
        """Raise unless a pull from `sender` may be tried. One that failed before may be retried.

        Formats are compared more strictly than among ranks, because otherwise any two could meet
        by way of a group that states less.
        """
        sender.check_ready()
        if self.can_pull_from(sender):
            return
        if self.sharing_domain != sender.sharing_domain:
            raise self._other_domain(f"group {sender.name}", sender.sharing_domain)
        try:
            check_same_format(self.format, sender.format)
            for field in ("ranks", "block_bytes"):
                if getattr(self, field) != getattr(sender, field):
                    raise mismatch(field, getattr(self, field), getattr(sender, field))
        except FormatMismatch as error:
            raise clone_error(
                error, f"group {self.name} cannot pull from {sender.name}: {error}"
            ) from None
        for member in sender.members.values():
            if not member.data_port.address:
                raise Unsupported(
                    f"{member} has no data port to pull from; start it with --peer-listen"
                )
        if obstacle := self.reachability.obstacle(sender.reachability):
            raise Unsupported(f"group {self.name} cannot pull from {sender.name}: {obstacle}")

    def check_same_model(self, member: Member) -> None:
        if member.ranks != self.ranks:
            raise mismatch("ranks", self.ranks, member.ranks)
        merge_formats(self.format, member.format)
        if member.sharing_domain != self.sharing_domain:
            raise self._other_domain(f"its rank {member.rank}", member.sharing_domain)

    def check_fit(self, format: Format, specs: Iterable[PoolSpec]) -> None:
        merge_formats(self.format, format)
        for spec in specs:
            if self._holders(spec.name) and not self.pools[spec.name].matches(spec):
                raise PoolExists(f"another rank has a pool {spec.name} of another kind")

    def take_in(self, member: Member, specs: Iterable[PoolSpec]) -> dict[str, Index]:
        """Add a member or more of its pools. Returns, by pool, the labels for all to forget."""
        self.members[member.rank] = member
        stale = {}
        for spec in specs:
            labels = member.labels.pop(spec.name, None)
            if spec.name not in self.pools or not self.pools[spec.name].matches(spec):
                self.pools[spec.name] = Pool(spec, labels)
            stale[spec.name] = self.pools[spec.name].take_in(member.rank, spec, labels)
        self.refresh()
        return stale

    def refresh(self) -> None:
        """Call after any change to the members."""
        if self.members:
            self.format = reduce(merge_formats, (m.format for m in self.members.values()))
        complete = len(self.members) == self.ranks
        self.ready = complete and not any(member.leaving for member in self.members.values())
        if complete:
            self.block_bytes = [self.members[rank].block_bytes for rank in sorted(self.members)]
        self.has_data_ports = all(member.data_port.address for member in self.members.values())
        self.reachability = Reachability({rank: m.location for rank, m in self.members.items()})
        self.attachment_ids = {
            spec.attachment_id for member in self.members.values() for spec in member.pools.values()
        }
        self._common = {}
        for name, pool in list(self.pools.items()):
            holders = self._holders(name)
            if holders and len(holders) == len(self.members):
                pool.capacity = min(spec.capacity for spec in holders)
                self._common[name] = pool
            elif not holders and (pool.attached or complete):
                # An owned pool outlasts its ranks' absence: a write that failed meanwhile must
                # not leave the old content in place when they return.
                del self.pools[name]

    def describe(self) -> transfer_pb2.GroupState:
        states = Counter(t.state for t in self.transfers.values() if not t.settled)
        waiting = states.pop(transfer_pb2.TRANSFER_STATE_WAITING, 0)
        running = states.pop(transfer_pb2.TRANSFER_STATE_RUNNING, 0)
        pools = [pool.describe() for pool in self._common.values()]
        for pool in pools:
            pool.memory = "+".join(sorted({m.memory_of(pool.name) for m in self.members.values()}))
        return transfer_pb2.GroupState(
            name=self.name,
            ready=self.ready,
            ranks=self.ranks,
            format=encode_format(self.format),
            workers=[self.members[rank].describe() for rank in sorted(self.members)],
            pools=pools,
            waiting=waiting - self.offers,
            running=running,
            unsettled=states.total(),
            offers=self.offers,
            handoffs=self.handoffs,
            sharing_domain=self.sharing_domain,
        )

    def _other_domain(self, whose: str, domain: str) -> FormatMismatch:
        ours, theirs = (repr(name) if name else "none" for name in (self.sharing_domain, domain))
        return FormatMismatch(
            f"group {self.name} has the sharing domain {ours}, and {whose} has {theirs}. If they"
            " serve the same weights, start their workers with the same --sharing-domain",
            field="sharing_domain",
        )

    def _holders(self, name: str) -> list[PoolSpec]:
        return [member.pools[name] for member in self.members.values() if name in member.pools]
