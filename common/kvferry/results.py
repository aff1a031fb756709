"""The results of finished transfers, and what is needed to ask about a transfer later.

This module imports nothing from the package, because errors carry these values too.
"""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(slots=True)
class RankResult:
    """One rank's part of a transfer.

    `reason` is None if the rank copied every byte, and otherwise the `reason` of its error.
    `seconds` runs from the command's arrival at the worker until the worker stopped copying.
    """

    rank: int
    reason: str | None
    bytes: int
    seconds: float

    @property
    def ok(self) -> bool:
        """Whether this rank copied every byte."""
        return self.reason is None


@dataclass(slots=True)
class TransferResult:
    """The result of a finished transfer.

    `transfer_id` is its name in the logs. `settled` is true if no worker can touch its blocks any
    more. `seconds` runs from its acceptance by the leader to its end. `ranks` has one entry for
    each rank, or none if the transfer had no blocks.
    """

    transfer_id: str = ""
    settled: bool = True
    seconds: float = 0.0
    ranks: tuple[RankResult, ...] = ()

    @property
    def bytes(self) -> int:
        """The bytes copied, summed over all ranks."""
        return sum(rank.bytes for rank in self.ranks)


@dataclass(frozen=True, slots=True)
class Freed:
    """The sender's result of a handoff: the offered blocks may be reused.

    `taken` is true if a receiver copied them, and false if the offer was declined or empty.
    """

    taken: bool
    transfer: TransferResult


@dataclass(frozen=True, slots=True)
class Taken:
    """The receiver's result of a handoff.

    `prefilled` is true only if the KV has arrived. Otherwise the engine must run the prefill.
    """

    prefilled: bool
    transfer: TransferResult


class WorkerProcess(NamedTuple):
    """Identifies a worker's process, to tell it apart from a later one with the same rank."""

    rank: int
    hostname: str
    pid: int
    socket_path: str


@dataclass(frozen=True, slots=True)
class SettlementInfo:
    """What a client needs to ask whether a transfer has settled, even after a leader restart."""

    request_id: str
    epoch: int  # Identifies the leader process that the transfer was sent to.
    group: str
    pools: tuple[str, ...]
    # The client's own attachments that the transfer was bound to.
    attachment_ids: tuple[int, ...]
    # The group's workers when the transfer was sent, or none if the client did not know them.
    workers: frozenset[WorkerProcess]
