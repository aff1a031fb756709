"""Every way a request can be refused or a transfer can fail.

Each reason has exactly one class and one gRPC code, in every process.
"""

from __future__ import annotations

from typing import ClassVar

from kvferry.results import Handle, TransferResult
from kvferry.v1 import types_pb2

# Errors quote callers' text, and gRPC drops a status that grows past 8 KB.
_MAX_MESSAGE_BYTES = 600
_CLASSES: dict[int, type[KvferryError]] = {}


class KvferryError(Exception):
    """The base of all kvferry errors.

    `settled` is false only if a worker may still touch the transfer's blocks: see
    `Client.wait_settled`. `result` has each rank's outcome if the transfer had been accepted.
    `metadata` holds the facts of the message, and `code` names its gRPC status.
    """

    reason: ClassVar[str]
    code: ClassVar[str]

    def __init_subclass__(cls, *, reason: str = "", code: str = "") -> None:
        if reason:
            cls.reason, cls.code = reason, code
            _CLASSES[reason_number(cls)] = cls

    def __init__(self, message: str, /, **metadata: object) -> None:
        super().__init__(message)
        self.metadata = {key: str(value) for key, value in metadata.items()}
        self.settled = True
        self.result: TransferResult | None = None
        self._handle: Handle | None = None  # set by the client, to ask after it

    @property
    def good_tokens(self) -> int:
        """Of a load: the length of the prefix that the engine can use all the same."""
        return int(self.metadata.get("good_tokens", 0))


def reason_number(error: KvferryError | type[KvferryError]) -> types_pb2.Reason.ValueType:
    return types_pb2.Reason.Value(f"REASON_{error.reason}")


def error_class(number: int) -> type[KvferryError]:
    """The class for a reason on the wire; one from a newer version reads as Unsupported."""
    return _CLASSES.get(number, Unsupported)


def encode_error(error: KvferryError) -> types_pb2.Error:
    message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    return types_pb2.Error(reason=reason_number(error), message=message, metadata=error.metadata)


def decode_error(error: types_pb2.Error) -> KvferryError:
    return error_class(error.reason)(error.message, **error.metadata)


def clone_error(error: KvferryError, message: str = "", **more: object) -> KvferryError:
    """A new error of the same reason, with no traceback to keep anything alive."""
    return type(error)(message or str(error), **error.metadata | more)


class InvalidRequest(KvferryError, reason="INVALID_REQUEST", code="INVALID_ARGUMENT"):
    """An argument is missing or malformed."""


class CountMismatch(KvferryError, reason="COUNT_MISMATCH", code="INVALID_ARGUMENT"):
    """Source and target differ in length."""

    @property
    def source_count(self) -> int:
        return int(self.metadata["source_count"])

    @property
    def target_count(self) -> int:
        return int(self.metadata["target_count"])


class BlockOutOfRange(KvferryError, reason="BLOCK_OUT_OF_RANGE", code="OUT_OF_RANGE"):
    """An id lies outside its pool."""


class DuplicateTarget(KvferryError, reason="DUPLICATE_TARGET", code="INVALID_ARGUMENT"):
    """A target is named twice."""


class OverlappingBlocks(KvferryError, reason="OVERLAPPING_BLOCKS", code="INVALID_ARGUMENT"):
    """A block is both a source and a target."""


class SizeMismatch(KvferryError, reason="SIZE_MISMATCH", code="INVALID_ARGUMENT"):
    """The bytes of a write do not fill its blocks exactly."""


class InvalidLayout(KvferryError, reason="INVALID_LAYOUT", code="INVALID_ARGUMENT"):
    """Memory cannot be attached as described."""


class UnknownGroup(KvferryError, reason="UNKNOWN_GROUP", code="NOT_FOUND"):
    """No worker of that group has joined."""


class UnknownPool(KvferryError, reason="UNKNOWN_POOL", code="NOT_FOUND"):
    """Some rank has no pool of that name."""


class UnknownTransfer(KvferryError, reason="UNKNOWN_TRANSFER", code="NOT_FOUND"):
    """The request id was never used, or has been forgotten."""


class GroupNotReady(KvferryError, reason="GROUP_NOT_READY", code="UNAVAILABLE"):
    """A rank is missing, or is shutting down."""


class BlockEmpty(KvferryError, reason="BLOCK_EMPTY", code="FAILED_PRECONDITION"):
    """A source holds nothing, and no accepted transfer will fill it."""


class LimitExceeded(KvferryError, reason="LIMIT_EXCEEDED", code="RESOURCE_EXHAUSTED"):
    """The request would pass the limit that `metadata["limit"]` names."""


class FormatMismatch(KvferryError, reason="FORMAT_MISMATCH", code="FAILED_PRECONDITION"):
    """The bytes would mean something else there; `metadata["field"]` says why."""


class RequestIdReused(KvferryError, reason="REQUEST_ID_REUSED", code="ALREADY_EXISTS"):
    """The request id names a different transfer, or the handoff id has been used."""


class PoolExists(KvferryError, reason="POOL_EXISTS", code="ALREADY_EXISTS"):
    """A pool of that name exists."""


class RankTaken(KvferryError, reason="RANK_TAKEN", code="ALREADY_EXISTS"):
    """Another live process holds that rank."""


class WorkerLost(KvferryError, reason="WORKER_LOST", code="UNAVAILABLE"):
    """A worker died, fell silent or left."""


class LeaderLost(KvferryError, reason="LEADER_LOST", code="UNAVAILABLE"):
    """The leader is gone. If the error is not settled, the transfer's outcome is unknown."""


class PoolDetached(KvferryError, reason="POOL_DETACHED", code="ABORTED"):
    """An engine took its memory back."""


class DeadlineExceeded(KvferryError, reason="DEADLINE_EXCEEDED", code="DEADLINE_EXCEEDED"):
    """The transfer's time ran out."""


class Cancelled(KvferryError, reason="CANCELLED", code="CANCELLED"):
    """The caller asked."""


class ChecksumMismatch(KvferryError, reason="CHECKSUM_MISMATCH", code="DATA_LOSS"):
    """Bytes were damaged."""


class IoError(KvferryError, reason="IO_ERROR", code="INTERNAL"):
    """A worker could not move the bytes."""


class DependencyFailed(KvferryError, reason="DEPENDENCY_FAILED", code="ABORTED"):
    """The transfer that was to fill a source failed."""


class Unsupported(KvferryError, reason="UNSUPPORTED", code="UNIMPLEMENTED"):
    """This version, or a worker as it was started, cannot do that."""


class Unauthenticated(KvferryError, reason="UNAUTHENTICATED", code="UNAUTHENTICATED"):
    """The leader's token was not given."""


class BlockInCache(KvferryError, reason="BLOCK_IN_CACHE", code="FAILED_PRECONDITION"):
    """The block has been handed to the group's cache."""


class CacheNotOpen(KvferryError, reason="CACHE_NOT_OPEN", code="FAILED_PRECONDITION"):
    """The group has no cache."""


class LeaseEnded(KvferryError, reason="LEASE_ENDED", code="FAILED_PRECONDITION"):
    """The lease was released, ran out, or ended with a reset or a restart."""


class UnknownHandoff(KvferryError, reason="UNKNOWN_HANDOFF", code="NOT_FOUND"):
    """Nothing is on offer under that id: it never came, is over, or has another taker."""
