"""Finding out that a transfer which ended unsettled can no longer touch its blocks."""

import contextlib
from typing import Any

from kvferry.arguments import check_kind, check_wait
from kvferry.channels import tries
from kvferry.client.session import Connection, Session
from kvferry.errors import KvferryError, LeaderLost, UnknownTransfer
from kvferry.results import Handle
from kvferry.v1.transfer_pb2 import CancelRequest, GetStateRequest, WaitRequest


def wait_settled(session: Session, error: KvferryError, timeout_s: float) -> bool:
    check_kind(error, KvferryError, "give the error that a transfer raised")
    timeout_s = check_wait(timeout_s)
    if error.settled or error._handle is None:
        return error.settled
    for left_s in tries(timeout_s):
        with contextlib.suppress(LeaderLost):
            if _has_settled(session.connection(left_s), error._handle, left_s):
                return True
    return False


def _has_settled(connection: Connection, handle: Handle, timeout_s: float) -> bool:
    """Ask once. The transfer's own leader holds the question for up to `timeout_s`."""
    options: dict[str, Any] = {"timeout": timeout_s, "metadata": connection.metadata}
    try:
        with connection.calling() as stub:
            if connection.epoch != handle.epoch:
                # Workers stop all work before they join a new leader, or report it as unsettled.
                # An engine attaches again only once its former worker has let go.
                state = stub.GetState(GetStateRequest(group=handle.group), **options)
                return any(
                    group.ready
                    and not group.unsettled
                    and {pool.name for pool in group.pools} >= set(handle.pools)
                    for group in state.groups
                )
            # The request may be running still, or lie unread in a stream that broke.
            stub.Cancel(CancelRequest(request_id=handle.request_id), **options)
            wait = WaitRequest(
                request_id=handle.request_id, timeout_s=timeout_s, until_settled=True
            )
            return stub.Wait(wait, **options).settled
    except UnknownTransfer:  # the leader forgets only what has settled
        return True
    except KvferryError as error:
        return error.result is not None and error.settled
