"""What the core asks of the world, in the order in which it must happen."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvferry.errors import KvferryError
from kvferry.v1.worker_pb2 import LocalBlocks, Order
from kvferry.validation import limits
from kvferry.validation.ids import ID, Index
from kvferry_leader.core.members import Member
from kvferry_leader.core.transfer import Transfer


class Send(NamedTuple):
    members: list[Member]
    order: Order


class Ended(NamedTuple):
    transfer: Transfer


class Settled(NamedTuple):
    """Only for a transfer that ended unsettled."""

    transfer: Transfer


class Dismissed(NamedTuple):
    """Close this member's link: with an error, or with none if it asked to leave."""

    member: Member
    error: KvferryError | None


class Warned(NamedTuple):
    """Log a warning for the operator. `facts` become fields of its line."""

    message: str
    facts: dict[str, object]


Effect = Send | Ended | Settled | Dismissed | Warned


def forget(members: Iterable[Member], pool: str, ids: Index) -> Iterator[Send]:
    holders = [member for member in members if pool in member.pools]
    page = limits.IDS_PER_TRANSFER.maximum
    for start in range(0, len(ids), page):
        blocks = LocalBlocks(pool=pool, ids=ids[start : start + page].astype(ID).tobytes())
        yield Send(holders, Order(forget=blocks))
