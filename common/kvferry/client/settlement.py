"""Waits until a failed transfer has settled: until no worker can touch its blocks any more.

An error is unsettled if a process was lost or its I/O is stuck. Its `SettlementInfo` describes the
transfer. If the leader that got the transfer is still running, that leader is asked. A restarted
leader knows nothing of the transfer, so the answer is inferred from the group's state.
"""

import contextlib
import time
from typing import Any

from kvferry.client.attachment_history import AttachmentHistory, PoolLocation
from kvferry.client.connection import Connection, worker_processes
from kvferry.client.session import Session
from kvferry.errors import KvferryError, LeaderLost, UnknownTransfer
from kvferry.protocol.retry import POLL_DELAYS_S, Retry
from kvferry.results import SettlementInfo
from kvferry.v1.transfer_pb2 import CancelRequest, GroupState, WaitRequest
from kvferry.validation import limits
from kvferry.validation.arguments import check_type, check_wait


def wait_settled(
    session: Session, history: AttachmentHistory, error: KvferryError, timeout_s: float
) -> bool:
    """Return whether the transfer that raised `error` settles within `timeout_s`."""
    check_type(error, KvferryError, "error must be the KvferryError that a transfer raised")
    timeout_s = check_wait(timeout_s)
    info = error._settlement_info
    if error.settled or info is None or session.inherited:
        return error.settled
    for time_left_s in Retry(POLL_DELAYS_S, timeout_s=timeout_s):
        with contextlib.suppress(LeaderLost):
            connection = session.connection(time_left_s)
            if connection.epoch == info.epoch:
                settled = _settled_on_same_leader(connection, info, time_left_s)
            else:
                settled = _settled_on_new_leader(connection, info, history, time_left_s)
            if settled:
                return True
    return False


def _settled_on_same_leader(connection: Connection, info: SettlementInfo, timeout_s: float) -> bool:
    """Cancel the transfer, and ask the leader to wait up to `timeout_s` for it to settle."""
    options: dict[str, Any] = {"timeout": timeout_s, "metadata": connection.metadata}
    try:
        with connection.rpc() as stub:
            # The request may still be running, or may lie unread in a stream that broke.
            stub.Cancel(CancelRequest(request_id=info.request_id), **options)
            wait = WaitRequest(request_id=info.request_id, timeout_s=timeout_s, until_settled=True)
            return stub.Wait(wait, **options).settled
    except UnknownTransfer:
        return True  # The leader forgets only transfers that have settled.
    except KvferryError as error:
        # An error with a result is the transfer's own. Any other is a failure of this query.
        return error.result is not None and error.settled


def _settled_on_new_leader(
    connection: Connection, info: SettlementInfo, history: AttachmentHistory, timeout_s: float
) -> bool:
    """Check once whether the group's state proves that the transfer has settled.

    A worker stops all its copies before it joins a new leader, and reports those that are stuck as
    unsettled. In a ready group with nothing unsettled, only a replaced worker could still write.
    """
    try:
        groups = connection.get_state(info.group, timeout_s).groups
    except KvferryError:
        return False
    # Like the leader, the client presumes a worker dead once it has been absent for this long.
    presumed_dead = time.monotonic() - connection.opened_at >= limits.PRESUMED_DEAD_AFTER_S
    return any(
        group.ready
        and not group.unsettled
        and not history.held_by_former_worker(info.attachment_ids, group)
        and (presumed_dead or _former_workers_are_fenced(group, info, history))
        for group in groups
    )


def _former_workers_are_fenced(
    group: GroupState, info: SettlementInfo, history: AttachmentHistory
) -> bool:
    """Return whether there is proof that no replaced worker can reach the transfer's pools.

    A replaced worker may only be frozen, with an engine's memory still mapped. An engine attaches
    again only after its former worker has released the memory, so a pool that is present is safe.
    For a pool that is missing, each rank needs other proof: either its worker was not replaced, or
    this client saw the worker release the memory.
    """
    missing_pools = set(info.pools) - {pool.name for pool in group.pools}
    released = history.released_locations(info.attachment_ids)
    new_workers = worker_processes(group) - info.workers
    return all(
        PoolLocation(group.name, pool, worker.rank) in released
        for worker in new_workers
        for pool in missing_pools
    )
