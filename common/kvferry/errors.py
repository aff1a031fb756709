"""The exceptions for every way in which a request can be refused or a transfer can fail.

Each `Reason` of the protocol has exactly one class and one gRPC code, so an error that is raised in
a worker reaches the caller as the same class.
"""

from __future__ import annotations

from typing import ClassVar

from kvferry.results import SettlementInfo, TransferResult
from kvferry.v1 import types_pb2

# Messages are truncated because they quote callers' text, and gRPC drops a status above 8 KB.
_MAX_MESSAGE_BYTES = 600
_CLASSES: dict[int, type[KvferryError]] = {}


class KvferryError(Exception):
    """The base class of all kvferry errors.

    `settled` is false only if a worker may still touch the transfer's blocks. In that case, call
    `Client.wait_settled` before reusing them. `result` has each rank's outcome, or is None if the
    transfer was never accepted. `metadata` holds the values that the message mentions, for
    programs. `reason` names the error in the protocol, and `code` names its gRPC status code.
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
        # The client sets this, so that `wait_settled` can ask the leader about the transfer.
        self._settlement_info: SettlementInfo | None = None

    @property
    def good_tokens(self) -> int:
        """For a failed load, the number of leading tokens whose KV the engine can still use."""
        return int(self.metadata.get("good_tokens", 0))


def reason_number(error: KvferryError | type[KvferryError]) -> types_pb2.Reason.ValueType:
    """Return the protocol's `Reason` value for an error or its class."""
    return types_pb2.Reason.Value(f"REASON_{error.reason}")


def error_class(number: int) -> type[KvferryError]:
    """Return the class for a `Reason` value, or Unsupported for one from a newer version."""
    return _CLASSES.get(number, Unsupported)


def encode_error(error: KvferryError) -> types_pb2.Error:
    """Return the protobuf form of an error, with its message truncated."""
    message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    return types_pb2.Error(reason=reason_number(error), message=message, metadata=error.metadata)


def decode_error(error: types_pb2.Error) -> KvferryError:
    """Return the exception that a protobuf error describes."""
    return error_class(error.reason)(error.message, **error.metadata)


def clone_error(error: KvferryError, message: str = "", **more: object) -> KvferryError:
    """Return a new error of the same class, optionally with a new message and more metadata.

    It does not keep `settled` or `result`, so the clone of an unsettled error is a settled one. It
    has no traceback, so storing it keeps no frames or buffers alive.
    """
    return type(error)(message or str(error), **error.metadata | more)


class InvalidRequest(KvferryError, reason="INVALID_REQUEST", code="INVALID_ARGUMENT"):
    """An argument is missing or malformed."""


class CountMismatch(KvferryError, reason="COUNT_MISMATCH", code="INVALID_ARGUMENT"):
    """The source and the target have different numbers of blocks."""

    @property
    def source_count(self) -> int:
        return int(self.metadata["source_count"])

    @property
    def target_count(self) -> int:
        return int(self.metadata["target_count"])


class BlockOutOfRange(KvferryError, reason="BLOCK_OUT_OF_RANGE", code="OUT_OF_RANGE"):
    """A block id is outside its pool's range."""


class DuplicateTarget(KvferryError, reason="DUPLICATE_TARGET", code="INVALID_ARGUMENT"):
    """A block appears twice among the targets."""


class OverlappingBlocks(KvferryError, reason="OVERLAPPING_BLOCKS", code="INVALID_ARGUMENT"):
    """A block is both a source and a target."""


class SizeMismatch(KvferryError, reason="SIZE_MISMATCH", code="INVALID_ARGUMENT"):
    """The bytes of a write do not fill its blocks exactly."""


class InvalidLayout(KvferryError, reason="INVALID_LAYOUT", code="INVALID_ARGUMENT"):
    """Memory cannot be attached as described."""


class UnknownGroup(KvferryError, reason="UNKNOWN_GROUP", code="NOT_FOUND"):
    """No worker of the named group has joined the leader."""


class UnknownPool(KvferryError, reason="UNKNOWN_POOL", code="NOT_FOUND"):
    """At least one rank of the group has no pool with the given name."""


class UnknownTransfer(KvferryError, reason="UNKNOWN_TRANSFER", code="NOT_FOUND"):
    """The request id was never used, or has been forgotten."""


class GroupNotReady(KvferryError, reason="GROUP_NOT_READY", code="UNAVAILABLE"):
    """A rank is missing or is shutting down, or the group is changing its format."""


class BlockEmpty(KvferryError, reason="BLOCK_EMPTY", code="FAILED_PRECONDITION"):
    """A source block holds no data, and no accepted transfer will fill it."""


class LimitExceeded(KvferryError, reason="LIMIT_EXCEEDED", code="RESOURCE_EXHAUSTED"):
    """The request would exceed the limit that `metadata["limit"]` names."""


class FormatMismatch(KvferryError, reason="FORMAT_MISMATCH", code="FAILED_PRECONDITION"):
    """Two formats, cache settings or sharing domains differ, so the bytes would be misread.

    `metadata["field"]` names the field that differs.
    """


class RequestIdReused(KvferryError, reason="REQUEST_ID_REUSED", code="ALREADY_EXISTS"):
    """The request id names a different transfer, or the handoff id has been used."""


class PoolExists(KvferryError, reason="POOL_EXISTS", code="ALREADY_EXISTS"):
    """A pool with the given name already exists."""


class RankTaken(KvferryError, reason="RANK_TAKEN", code="ALREADY_EXISTS"):
    """Another live worker already has this rank in the group."""


class WorkerLost(KvferryError, reason="WORKER_LOST", code="UNAVAILABLE"):
    """A worker died, missed its heartbeats or shut down."""


class LeaderLost(KvferryError, reason="LEADER_LOST", code="UNAVAILABLE"):
    """The leader is unreachable. If `settled` is false, the transfer's outcome is unknown."""


class PoolDetached(KvferryError, reason="POOL_DETACHED", code="ABORTED"):
    """An engine detached a pool that the transfer uses."""


class DeadlineExceeded(KvferryError, reason="DEADLINE_EXCEEDED", code="DEADLINE_EXCEEDED"):
    """The transfer did not finish within its timeout."""


class Cancelled(KvferryError, reason="CANCELLED", code="CANCELLED"):
    """The caller cancelled the transfer."""


class ChecksumMismatch(KvferryError, reason="CHECKSUM_MISMATCH", code="DATA_LOSS"):
    """Data was corrupted: it does not match its checksum."""


class IoError(KvferryError, reason="IO_ERROR", code="INTERNAL"):
    """A worker could not copy the data, for example because of a disk or GPU error."""


class DependencyFailed(KvferryError, reason="DEPENDENCY_FAILED", code="ABORTED"):
    """An earlier transfer that was to fill a source block failed."""


class Unsupported(KvferryError, reason="UNSUPPORTED", code="UNIMPLEMENTED"):
    """The request needs a feature that this version, or a worker's settings, do not provide."""


class Unauthenticated(KvferryError, reason="UNAUTHENTICATED", code="UNAUTHENTICATED"):
    """The leader requires a token, and it was missing or wrong."""


class BlockInCache(KvferryError, reason="BLOCK_IN_CACHE", code="FAILED_PRECONDITION"):
    """The block belongs to the group's prefix cache, so it cannot be written or stored from."""


class CacheNotOpen(KvferryError, reason="CACHE_NOT_OPEN", code="FAILED_PRECONDITION"):
    """No prefix cache has been opened on the group."""


class LeaseEnded(KvferryError, reason="LEASE_ENDED", code="FAILED_PRECONDITION"):
    """The lease was released, expired, or was ended by a cache reset or a restart."""


class UnknownHandoff(KvferryError, reason="UNKNOWN_HANDOFF", code="NOT_FOUND"):
    """The handoff id has no offer: it never arrived, has ended, or has another receiver."""
