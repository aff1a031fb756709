"""Converts the protocol's result messages to the results and errors that callers receive."""

from kvferry.errors import KvferryError, decode_error, error_class
from kvferry.results import Freed, RankResult, Taken, TransferResult
from kvferry.v1 import transfer_pb2, types_pb2


def decode_result(result: transfer_pb2.TransferResult) -> TransferResult:
    """Return the result of a transfer."""
    ranks = [
        RankResult(r.rank, error_class(r.reason).reason if r.reason else None, r.bytes, r.seconds)
        for r in result.ranks[:]
    ]
    return TransferResult(result.transfer_id, result.settled, result.seconds, tuple(ranks))


def decode_freed(result: transfer_pb2.TransferResult) -> Freed:
    """Return the result of a handoff's offer."""
    return Freed(result.handoff.taken, decode_result(result))


def decode_taken(result: transfer_pb2.TransferResult) -> Taken:
    """Return the result of a handoff's take."""
    return Taken(result.handoff.prefilled, decode_result(result))


def failure(error: types_pb2.Error, result: transfer_pb2.TransferResult | None) -> KvferryError:
    """Return the exception for a failed request. `result` is None if it was never accepted."""
    exception = decode_error(error)
    if result is not None:
        exception.result = decode_result(result)
        exception.settled = result.settled
    return exception
