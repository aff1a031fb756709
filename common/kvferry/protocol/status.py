"""The one place where an error becomes a gRPC status, and a status an error."""

from typing import Any

import grpc
from google.protobuf import any_pb2
from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]

from kvferry import errors
from kvferry.errors import encode_error
from kvferry.types.results import failure
from kvferry.v1 import transfer_pb2, types_pb2

DOMAIN = "kvferry"
_DETAILS_KEY = "grpc-status-details-bin"

# What gRPC's own failures mean to a caller. Any other is a leader that could not be heard.
_TRANSPORT_ERRORS: dict[grpc.StatusCode, type[errors.KvferryError]] = {
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.LimitExceeded,
    grpc.StatusCode.UNIMPLEMENTED: errors.Unsupported,
}


def to_status(
    error: errors.KvferryError, result: transfer_pb2.TransferResult | None = None
) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes]]]:
    """Return the gRPC code, message and trailing metadata that report an error."""
    code, message = grpc.StatusCode[error.code], encode_error(error).message
    status = status_pb2.Status(code=code.value[0], message=message)
    info = error_details_pb2.ErrorInfo(domain=DOMAIN, reason=error.reason, metadata=error.metadata)
    status.details.add().Pack(info)
    if result is not None:
        status.details.add().Pack(result)
    return code, message, ((_DETAILS_KEY, status.SerializeToString()),)


def from_status(call: Any) -> errors.KvferryError:
    """The error for a `grpc.RpcError`, blocking or asyncio."""
    if error := leader_error(call):
        return error
    kind = _TRANSPORT_ERRORS.get(call.code(), errors.LeaderLost)
    return kind(f"the connection to the leader failed ({call.details()})")


def leader_error(call: Any) -> errors.KvferryError | None:
    """The error that the leader gave for a failed call, or None if gRPC itself failed it."""
    encoded = dict(tuple(call.trailing_metadata() or ())).get(_DETAILS_KEY, b"")
    details = status_pb2.Status.FromString(encoded).details
    info = _find(details, error_details_pb2.ErrorInfo())
    if info is None or info.domain != DOMAIN:
        return None
    number = dict(types_pb2.Reason.items()).get(
        f"REASON_{info.reason}", types_pb2.REASON_UNSUPPORTED
    )
    error = types_pb2.Error(reason=number, message=call.details(), metadata=info.metadata)
    return failure(error, _find(details, transfer_pb2.TransferResult()))


def _find(details: list[any_pb2.Any], message: Any) -> Any:
    return message if any(detail.Unpack(message) for detail in details) else None
