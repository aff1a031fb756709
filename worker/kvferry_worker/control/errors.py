"""Decides whether a worker should reconnect or exit when its stream to the leader ends."""

import grpc

from kvferry import errors
from kvferry.protocol.status import leader_error
from kvferry.validation import limits

# These errors say that the worker, as it was started, cannot be a member of its group.
_REFUSALS = (
    errors.BlockOutOfRange,
    errors.FormatMismatch,
    errors.InvalidRequest,
    errors.PoolExists,
    errors.RankTaken,
    errors.Unauthenticated,
    errors.Unsupported,
)
# These limits apply to a single worker. The others bound the leader's load, which may fall.
_PER_WORKER_LIMITS = (
    limits.BLOCKS_PER_POOL,
    limits.FORMAT_FIELD_BYTES,
    limits.LAYERS_PER_BLOCK,
    limits.POOLS_PER_WORKER,
    limits.RANKS,
    limits.WORKER_DESCRIPTION_BYTES,
)


def is_fatal(error: errors.KvferryError) -> bool:
    """Return whether the stream ended for a reason that reconnecting cannot fix."""
    if isinstance(error, errors.LimitExceeded):
        return any(limit.name == error.metadata.get("limit") for limit in _PER_WORKER_LIMITS)
    return isinstance(error, _REFUSALS)


def stream_error(status: grpc.RpcError) -> errors.KvferryError:
    """Return the error for a stream that failed: the leader's own, or else LeaderLost.

    A status without the leader's details is never a refusal. It comes from gRPC, for example when
    that sheds load, or from a proxy that has no leader behind it just now.
    """
    cause = f"the connection to the leader failed ({status.details()})"
    return leader_error(status) or errors.LeaderLost(cause)
