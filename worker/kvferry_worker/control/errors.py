"""Tells the leader's refusals of a worker from failures that trying again can mend."""

import grpc

from kvferry import errors
from kvferry.protocol.status import leader_error
from kvferry.validation import limits

# These say that the worker, as it was started, cannot be a member of its group.
_REFUSALS = (
    errors.BlockOutOfRange,
    errors.FormatMismatch,
    errors.InvalidRequest,
    errors.PoolExists,
    errors.RankTaken,
    errors.Unauthenticated,
    errors.Unsupported,
)
# These limits bound one worker. The others bound a leader's load, which changes.
_LIMITS_ON_A_WORKER = (
    limits.BLOCKS_PER_POOL,
    limits.FORMAT_FIELD_BYTES,
    limits.POOLS_PER_WORKER,
    limits.RANKS,
    limits.WORKER_DESCRIPTION_BYTES,
)


def is_final(error: errors.KvferryError) -> bool:
    """Whether the link to the leader ended for a reason that waiting cannot mend."""
    if isinstance(error, errors.LimitExceeded):
        return any(limit.name == error.metadata.get("limit") for limit in _LIMITS_ON_A_WORKER)
    return isinstance(error, _REFUSALS)


def link_error(status: grpc.RpcError) -> errors.KvferryError:
    """Return the error for a link that failed. Only one that the leader stated can be a refusal.

    Any other comes from gRPC, as when it turns a call away for load, or from a proxy that has no
    leader behind it just now.
    """
    cause = f"the connection to the leader failed ({status.details()})"
    return leader_error(status) or errors.LeaderLost(cause)
