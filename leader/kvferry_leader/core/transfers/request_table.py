"""Finds operations by request id, so that a retry gets the first try's result and runs nothing."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

from kvferry.errors import Cancelled, InvalidRequest, RequestIdReused, UnknownTransfer
from kvferry.v1.transfer_pb2 import TransferRequest
from kvferry.validation import limits
from kvferry.validation.ids import transfer_id
from kvferry_leader.core.transfers.admission import AnyRequest
from kvferry_leader.core.transfers.operation import Operation


@dataclass(slots=True)
class _Entry:
    operation: Operation | None  # None is a tombstone: the id was cancelled before it arrived.
    fingerprint: int | None  # This is a hash of the blocks, or None if retries are not allowed.


class RequestTable:
    """Owns the request ids in use, and remembers a retryable one for a while after it settles.

    An id is never forgotten early to make room, because its retry would then run a second time.
    Past the limit, new ids are refused instead.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._expiring: deque[tuple[float, str]] = deque()

    def __len__(self) -> int:
        return len(self._entries)

    def find_original(self, request: AnyRequest) -> Operation | None:
        """Return the operation that this request is a retry of, or None if the request is new."""
        entry = self._entries.get(request.request_id)
        if entry is None:
            self._check_room(request.request_id, remembered=_can_be_retried(request))
            return None
        if entry.operation is None:
            raise Cancelled("the request was cancelled before it arrived")
        if entry.fingerprint is None or entry.fingerprint != _fingerprint(request):
            raise RequestIdReused(f"request id {request.request_id!r} names another transfer")
        return entry.operation

    def are_all_new(self, requests: Sequence[AnyRequest]) -> bool:
        """Whether `find_original` would return None for each of these, if they came one by one."""
        ids = [request_id for request in requests if (request_id := request.request_id)]
        return (
            len(set(ids)) == len(ids)
            and self._entries.keys().isdisjoint(ids)
            and max(map(len, map(str.encode, ids)), default=0) <= limits.REQUEST_ID_BYTES.maximum
            and len(self._entries) + len(requests) <= limits.REQUEST_IDS.maximum
        )

    def add(self, request: AnyRequest, operation: Operation) -> None:
        """Record an operation under its request id, or its transfer id if the request has none."""
        request_id = request.request_id or transfer_id(operation.stamp)
        while request_id in self._entries:  # A caller has guessed the leader's next id.
            request_id += "+"
        operation.request_id = request_id
        self._entries[request_id] = _Entry(operation, _fingerprint(request))

    def find(self, request_id: str) -> Operation:
        entry = self._entries.get(request_id)
        if entry is None or entry.operation is None:
            raise UnknownTransfer(f"no transfer is known as {request_id!r:.140}")
        return entry.operation

    def find_or_tombstone(self, request_id: str, now: float) -> Operation | None:
        """Return the operation to cancel. If it has not arrived yet, it will be refused."""
        if not request_id:
            raise InvalidRequest("name the transfer by its request_id")
        if request_id not in self._entries:
            self._check_room(request_id, remembered=True)
            self._entries[request_id] = _Entry(None, None)
            self._expiring.append((now + limits.REQUEST_ID_TTL_S, request_id))
        return self._entries[request_id].operation

    def on_settled(self, operation: Operation, now: float) -> None:
        """Forget an operation's id: at once, or later if it may still be retried."""
        if self._entries[operation.request_id].fingerprint is None:
            del self._entries[operation.request_id]
        else:
            self._expiring.append((now + limits.REQUEST_ID_TTL_S, operation.request_id))

    def expire(self, now: float) -> None:
        while self._expiring and self._expiring[0][0] <= now:
            del self._entries[self._expiring.popleft()[1]]

    def _check_room(self, request_id: str, remembered: bool) -> None:
        limits.REQUEST_ID_BYTES.check(len(request_id.encode()))
        if remembered:
            limits.REQUEST_IDS.check(len(self._entries) + 1)


def _can_be_retried(request: AnyRequest) -> bool:
    return isinstance(request, TransferRequest) and not request.no_retry


def _fingerprint(request: AnyRequest) -> int | None:
    if not isinstance(request, TransferRequest) or request.no_retry:
        return None
    source = xxh3_64_intdigest(request.source.SerializeToString())
    return xxh3_64_intdigest(request.target.SerializeToString(), seed=source)
