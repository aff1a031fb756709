"""Decides which calls that arrive together may be merged, so that they share one copy.

Most of what a small call costs is paid once for the call, and not for each block. A decoding engine
makes hundreds of one-block stores at each step. So a run of similar calls is checked, indexed and
ordered in one pass, the workers get one command for it, and each sends one report.

Every call still has its own operation, result and error. To keep that true, calls are merged only
if they would all succeed or all fail together:

- All are valid. If one would be refused, the run is split until that call stands alone.
- They copy between the same two pools in memory. A disk can fail one block, and memory cannot.
- They do not conflict with each other, and their sources are not being written.
- If they are stores, the cache has room for all their blocks.
- They have one priority, and their deadlines are within `DEADLINE_TOLERANCE_S` of each other.

The exception is a cancel, which concerns one call. The copy is stopped only if every call is
cancelled. Otherwise it is finished at the highest priority, and the cancelled call succeeds.
"""

from collections.abc import Sequence

from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.transfer_pb2 import TransferRequest
from kvferry.v1.types_pb2 import POOL_KIND_DEVICE, POOL_KIND_HOST
from kvferry.validation import limits
from kvferry.validation.requests import check_priority, check_timeout
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.pool import Pool
from kvferry_leader.core.transfers.operation import Options

MergeableRequest = TransferRequest | CacheRequest

MAX_CALLS = 1024
DEADLINE_TOLERANCE_S = 0.05
# A larger request has about 50 blocks or more, which already share its fixed cost.
_MAX_REQUEST_BYTES = 1024
# This is the most that one rank copies. The first call's result waits for the last call's bytes.
_MAX_COPY_BYTES = 128 << 20


class CannotMerge(Exception):
    """Says that some calls must be submitted apart, though none of them need be refused."""


def merge_key(request: MergeableRequest) -> object:
    """Return a value that is equal for requests that may be merged, or None if this one may not."""
    if isinstance(request, TransferRequest):
        source, target = request.source, request.target
        shared: object = source.group, source.pool, target.group, target.pool, request.epoch
    else:
        store = request.store
        pool = store.pool  # This is empty for any other call than a store.
        if not pool or store.tail_tokens or store.replaces or store.retention:
            return None
        spec = request.spec.SerializeToString() if request.HasField("spec") else None
        shared = request.group, pool, spec
    if request.ByteSize() > _MAX_REQUEST_BYTES:
        return None
    return shared, request.priority, request.attachments[:]


def shared_options(requests: Sequence[MergeableRequest]) -> Options:
    """Return the priority and the timeout of the merged copy, which is the longest of them."""
    timeouts_s = [request.timeout_s or limits.DEFAULT_TIMEOUT_S for request in requests]
    longest_s = check_timeout(max(timeouts_s))
    shortest_allowed_s = max(longest_s - DEADLINE_TOLERANCE_S, DEADLINE_TOLERANCE_S)
    if not all(timeout_s >= shortest_allowed_s for timeout_s in timeouts_s):  # NaN fails this too.
        raise CannotMerge("the deadlines differ, or are too near")
    return Options(check_priority(requests[0].priority), longest_s)


def check_size_and_pools(group: Group, blocks: int, *pools: Pool) -> None:
    """Raise unless one merged copy may move this many blocks between these pools."""
    if blocks * max(group.block_bytes) > _MAX_COPY_BYTES:
        raise CannotMerge("the copy would be too large")
    if any(pool.kind not in (POOL_KIND_DEVICE, POOL_KIND_HOST) for pool in pools):
        raise CannotMerge("a pool is not in memory")
