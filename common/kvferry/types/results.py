"""What a caller learns of a transfer that has ended."""

from dataclasses import dataclass
from typing import NamedTuple

from kvferry.errors import KvferryError, decode_error, error_class
from kvferry.v1 import transfer_pb2, types_pb2


@dataclass(slots=True)
class RankResult:
    """One rank's part. `reason` is None if it copied every byte."""

    rank: int
    reason: str | None
    bytes: int
    seconds: float

    @property
    def ok(self) -> bool:
        return self.reason is None


@dataclass(slots=True)
class TransferResult:
    """A transfer that has ended. An empty one has no ranks."""

    transfer_id: str = ""
    settled: bool = True
    seconds: float = 0.0
    ranks: tuple[RankResult, ...] = ()

    @property
    def bytes(self) -> int:
        return sum(rank.bytes for rank in self.ranks)


@dataclass(frozen=True, slots=True)
class Freed:
    """An offer whose blocks are free again. It was `taken`, or else declined or empty."""

    taken: bool
    transfer: TransferResult


@dataclass(frozen=True, slots=True)
class Taken:
    """`prefilled` is set only when KV has arrived. Without it, the request takes the usual path."""

    prefilled: bool
    transfer: TransferResult


class WorkerProcess(NamedTuple):
    """What tells a rank's worker from another process that has taken its place."""

    rank: int
    hostname: str
    pid: int
    socket_path: str


@dataclass(frozen=True, slots=True)
class Handle:
    """What it takes to ask after a transfer, of its own leader or of a later one."""

    request_id: str
    epoch: int
    group: str
    pools: tuple[str, ...]
    attachment_ids: tuple[int, ...]  # those of the client's own attachments that it was bound to
    workers: frozenset[WorkerProcess]  # the group's when it was sent; empty if they were not known


def decode_result(result: transfer_pb2.TransferResult) -> TransferResult:
    ranks = [
        RankResult(r.rank, error_class(r.reason).reason if r.reason else None, r.bytes, r.seconds)
        for r in result.ranks
    ]
    return TransferResult(result.transfer_id, result.settled, result.seconds, tuple(ranks))


def decode_freed(result: transfer_pb2.TransferResult) -> Freed:
    return Freed(result.handoff.taken, decode_result(result))


def decode_taken(result: transfer_pb2.TransferResult) -> Taken:
    return Taken(result.handoff.prefilled, decode_result(result))


def failure(error: types_pb2.Error, result: transfer_pb2.TransferResult | None) -> KvferryError:
    """The exception for a refusal, or for a failure with its result."""
    exception = decode_error(error)
    if result is not None:
        exception.result = decode_result(result)
        exception.settled = result.settled
    return exception
