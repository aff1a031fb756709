"""Finding out that a transfer which ended unsettled can no longer touch its blocks."""

import contextlib
import time
from collections import deque
from typing import Any, NamedTuple

from kvferry.client.connection import Connection, worker_processes
from kvferry.client.session import Session
from kvferry.errors import KvferryError, LeaderLost, UnknownTransfer
from kvferry.protocol.retry import POLL_DELAYS_S, Retry
from kvferry.types.results import Handle
from kvferry.v1.transfer_pb2 import CancelRequest, GroupState, WaitRequest
from kvferry.validation import limits
from kvferry.validation.arguments import check_kind, check_wait

_REMEMBERED_ATTACHMENTS = 4096


class Place(NamedTuple):
    """Where memory was attached."""

    group: str
    pool: str
    rank: int


class ReleasedAttachments:
    """Knows which of a client's attachments their workers have let go of. Thread-safe."""

    def __init__(self) -> None:
        self._latest: deque[tuple[int, Place]] = deque(maxlen=_REMEMBERED_ATTACHMENTS)
        self._held: dict[int, tuple[Place, str]] = {}  # with the path of the worker's socket

    def hold(self, attachment_id: int, place: Place, socket_path: str) -> None:
        self._held[attachment_id] = place, socket_path

    def release(self, attachment_id: int) -> None:
        if held := self._held.pop(attachment_id, None):
            self._latest.append((attachment_id, held[0]))

    def held_by_former_worker(self, attachment_ids: tuple[int, ...], group: GroupState) -> bool:
        """Whether a worker that is no longer in `group` still has one of these attachments."""
        sockets = {worker.socket_path for worker in group.workers}
        held = filter(None, map(self._held.get, attachment_ids))
        return any(place.group == group.name and path not in sockets for place, path in held)

    def places_of(self, attachment_ids: tuple[int, ...]) -> set[Place]:
        return {place for released, place in self._latest.copy() if released in attachment_ids}


def wait_settled(
    session: Session, released: ReleasedAttachments, error: KvferryError, timeout_s: float
) -> bool:
    check_kind(error, KvferryError, "give the error that a transfer raised")
    timeout_s = check_wait(timeout_s)
    if error.settled or (handle := error._handle) is None or session.inherited:
        return error.settled
    for left_s in Retry(POLL_DELAYS_S, timeout_s=timeout_s):
        with contextlib.suppress(LeaderLost):
            connection = session.connection(left_s)
            if connection.epoch == handle.epoch:
                settled = _ask_its_own_leader(connection, handle, left_s)
            else:
                settled = _ask_a_later_leader(connection, handle, released, left_s)
            if settled:
                return True
    return False


def _ask_its_own_leader(connection: Connection, handle: Handle, timeout_s: float) -> bool:
    """Ask once. The leader holds the question for up to `timeout_s`."""
    options: dict[str, Any] = {"timeout": timeout_s, "metadata": connection.metadata}
    try:
        with connection.calling() as stub:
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


def _ask_a_later_leader(
    connection: Connection, handle: Handle, released: ReleasedAttachments, timeout_s: float
) -> bool:
    """Ask once. Workers stop all work before they join a new leader, or report it as unsettled."""
    try:
        groups = connection.get_state(handle.group, timeout_s).groups
    except KvferryError:
        return False
    taken_for_dead = time.monotonic() - connection.dialled_at >= limits.ABSENCE_LIMIT_S
    return any(
        group.ready
        and not group.unsettled
        and not released.held_by_former_worker(handle.attachment_ids, group)
        and (taken_for_dead or _no_former_worker_has_the_memory(group, handle, released))
        for group in groups
    )


def _no_former_worker_has_the_memory(
    group: GroupState, handle: Handle, released: ReleasedAttachments
) -> bool:
    """Whether it is proved that no worker which was replaced can still reach the transfer's pools.

    A replaced worker may only be frozen, with an engine's memory mapped. An engine attaches again
    only once its former worker has let go, so a pool that is there is safe. For one that is gone,
    each rank needs other proof: its worker was not replaced, or this client saw it let go.
    """
    gone = set(handle.pools) - {pool.name for pool in group.pools}
    let_go = released.places_of(handle.attachment_ids)
    return all(
        Place(group.name, pool, successor.rank) in let_go
        for successor in worker_processes(group) - handle.workers
        for pool in gone
    )
