"""Finding out that a transfer which ended unsettled can no longer touch its blocks."""

from typing import Any

from kvferry.client.session import Connection
from kvferry.errors import KvferryError, UnknownTransfer
from kvferry.results import Handle
from kvferry.v1.transfer_pb2 import CancelRequest, GetStateRequest, WaitRequest


def has_settled(connection: Connection, handle: Handle, timeout_s: float) -> bool:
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
