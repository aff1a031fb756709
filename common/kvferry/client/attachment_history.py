"""Records which workers have, or had, the memory of a client's attachments."""

from collections import deque
from typing import NamedTuple

from kvferry.v1.transfer_pb2 import GroupState

_MAX_RELEASED = 4096


class PoolLocation(NamedTuple):
    """Where memory was attached: one rank's part of a pool."""

    group: str
    pool: str
    rank: int


class _Held(NamedTuple):
    location: PoolLocation
    socket_path: str  # It identifies the worker process.


class AttachmentHistory:
    """The attachments that workers still hold, and the latest that they have released.

    Attachments write to it, and `settlement` reads it for proof that a replaced worker can no
    longer touch an engine's memory. It is thread-safe without a lock, because each access is one
    atomic operation on a dict or a deque.
    """

    def __init__(self) -> None:
        self._held: dict[int, _Held] = {}
        self._released: deque[tuple[int, PoolLocation]] = deque(maxlen=_MAX_RELEASED)

    def record_held(self, attachment_id: int, location: PoolLocation, socket_path: str) -> None:
        """Record that the worker at `socket_path` may have the memory from now on."""
        self._held[attachment_id] = _Held(location, socket_path)

    def record_released(self, attachment_id: int) -> None:
        """Record that the worker has released the memory, or has died."""
        if held := self._held.pop(attachment_id, None):
            self._released.append((attachment_id, held.location))

    def held_by_former_worker(self, attachment_ids: tuple[int, ...], group: GroupState) -> bool:
        """Return whether a worker that has left `group` still holds one of these attachments."""
        current_sockets = {worker.socket_path for worker in group.workers}
        for attachment_id in attachment_ids:
            held = self._held.get(attachment_id)
            if held is None or held.location.group != group.name:
                continue
            if held.socket_path not in current_sockets:
                return True
        return False

    def released_locations(self, attachment_ids: tuple[int, ...]) -> set[PoolLocation]:
        """Return the locations of those of these attachments that have been released."""
        return {
            location
            for attachment_id, location in self._released.copy()
            if attachment_id in attachment_ids
        }
