"""An operation, which is what a caller waits for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvferry.errors import KvferryError
from kvferry.v1 import transfer_pb2
from kvferry.v1.cache_pb2 import CacheResult
from kvferry.v1.handoff_pb2 import HandoffResult
from kvferry.validation import limits
from kvferry.validation.ids import transfer_id
from kvferry_leader.core.transfers.copy import HELD, RUNNING, Copy, RankResult


class Options(NamedTuple):
    """How urgent an operation's copies are, and how long they may take."""

    priority: int
    timeout_s: float


# The cache's own copies yield to every caller's, and take as long as they must.
BACKGROUND = Options(priority=-limits.MAX_PRIORITY, timeout_s=limits.PRESUMED_DEAD_AFTER_S)


@dataclass(eq=False, slots=True)
class Operation:
    """One accepted request, with the copies that carry it out and its result.

    It ends when all its copies have ended, and fails if any of them has failed. It is settled when
    all its copies are. An operation with no copies, such as a lookup, ends as soon as it starts.
    """

    copies: Sequence[Copy]
    options: Options
    result: CacheResult | HandoffResult | None = None  # The caller gets this on success.
    context: object = None  # Whoever made the operation gets this back when it ends.
    merged_blocks: int = 0  # If its copy is shared with other calls, this many blocks are its own.
    is_offer: bool = False  # Callers see an offer as running while it waits for its receiver.

    stamp: int = 0
    request_id: str = ""  # This is empty if the leader started the operation itself.
    accepted_at: float = 0.0
    ended: bool = False
    settled: bool = False
    error: KvferryError | None = None
    seconds: float = 0.0

    @property
    def deadline(self) -> float:
        return self.accepted_at + self.options.timeout_s

    @property
    def state(self) -> transfer_pb2.TransferState.ValueType:
        """The state that callers see."""
        if self.ended:
            failed = self.error is not None
            return (
                transfer_pb2.TRANSFER_STATE_FAILED if failed else transfer_pb2.TRANSFER_STATE_DONE
            )
        if self.is_offer or any(copy.state >= RUNNING for copy in self.copies):
            return transfer_pb2.TRANSFER_STATE_RUNNING
        return transfer_pb2.TRANSFER_STATE_WAITING

    def hold(self) -> None:
        """Keep the copies from running until `TransferManager.proceed`. Call before starting."""
        for copy in self.copies:
            copy.state = HELD

    def rank_results(self) -> dict[int, RankResult]:
        """Return, by rank, the first failure, all bytes and the longest time among the copies."""
        if self.merged_blocks and (merged := self.copies[0].merged):
            return {
                rank: result._replace(bytes=result.bytes * self.merged_blocks // merged.blocks)
                for rank, result in self.copies[0].rank_results.items()
            }
        if len(self.copies) == 1:
            return self.copies[0].rank_results
        totals: dict[int, RankResult] = {}
        for copy in self.copies:
            for rank, result in copy.rank_results.items():
                if earlier := totals.get(rank):
                    result = RankResult(
                        earlier.reason or result.reason,
                        earlier.bytes + result.bytes,
                        max(earlier.seconds, result.seconds),
                    )
                totals[rank] = result
        return totals

    def write_ids(self, message: transfer_pb2.TransferResult) -> None:
        message.transfer_id, message.request_id = transfer_id(self.stamp), self.request_id

    def describe(self, epoch: int, message: transfer_pb2.TransferResult) -> None:
        """Fill in the answer to the caller. `epoch` identifies this leader process."""
        self.write_ids(message)
        message.epoch, message.state = epoch, self.state
        message.settled, message.seconds = self.settled, self.seconds
        if not self.ended:
            return
        if self.result is not None and self.error is None:
            if isinstance(self.result, CacheResult):
                message.cache.CopyFrom(self.result)
            else:
                message.handoff.CopyFrom(self.result)
        for rank, (reason, nbytes, seconds) in sorted(self.rank_results().items()):
            message.ranks.add(rank=rank, reason=reason, bytes=nbytes, seconds=seconds)
