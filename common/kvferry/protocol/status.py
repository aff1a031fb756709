"""Converts kvferry errors to gRPC statuses and back.

An error travels in gRPC's standard rich error model. The status has an `ErrorInfo` detail with the
error's reason and metadata, and a `TransferResult` detail if the transfer had been accepted.
"""

from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]
from grpc_status import rpc_status

from kvferry import errors
from kvferry.errors import encode_error
from kvferry.protocol.results import failure
from kvferry.v1 import transfer_pb2, types_pb2

DOMAIN = "kvferry"

# The errors for failures that come from gRPC itself. Every other code becomes LeaderLost.
_TRANSPORT_ERRORS: dict[grpc.StatusCode, type[errors.KvferryError]] = {
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.LimitExceeded,
    grpc.StatusCode.UNIMPLEMENTED: errors.Unsupported,
}


def to_status(
    error: errors.KvferryError, result: transfer_pb2.TransferResult | None = None
) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes]]]:
    """Return the gRPC code, message and trailing metadata that report an error."""
    code_number = grpc.StatusCode[error.code].value[0]
    status = status_pb2.Status(code=code_number, message=encode_error(error).message)
    info = error_details_pb2.ErrorInfo(domain=DOMAIN, reason=error.reason, metadata=error.metadata)
    status.details.add().Pack(info)
    if result is not None:
        status.details.add().Pack(result)
    grpc_status: Any = rpc_status.to_status(status)
    return grpc_status.code, grpc_status.details, grpc_status.trailing_metadata


def from_status(call: Any) -> errors.KvferryError:
    """Return the kvferry error for a failed call: a `grpc.RpcError`, blocking or asyncio."""
    if error := leader_error(call):
        return error
    error_type = _TRANSPORT_ERRORS.get(call.code(), errors.LeaderLost)
    return error_type(f"the connection to the leader failed ({call.details()})")


def leader_error(call: Any) -> errors.KvferryError | None:
    """Return the error that the leader sent for a failed call, or None if gRPC itself failed it."""
    try:
        status = rpc_status.from_call(call)
    except ValueError:
        # The call's code or message contradicts its details, so something else has replaced them.
        return None
    if status is None:
        return None
    info = _unpack_detail(status, error_details_pb2.ErrorInfo())
    if info is None or info.domain != DOMAIN:
        return None
    # A reason that this version does not know comes from a later one.
    reason_numbers = dict(types_pb2.Reason.items())
    reason = reason_numbers.get(f"REASON_{info.reason}", types_pb2.REASON_UNSUPPORTED)
    error = types_pb2.Error(reason=reason, message=status.message, metadata=info.metadata)
    return failure(error, _unpack_detail(status, transfer_pb2.TransferResult()))


def _unpack_detail(status: status_pb2.Status, message: Any) -> Any:
    """Fill `message` from the status's detail of the same type and return it, or return None."""
    return message if any(detail.Unpack(message) for detail in status.details) else None
