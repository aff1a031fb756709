"""Transfers by their callers' names for them, which is what makes a retry safe.

A name is never forgotten early to make room: past the limit, new ones are refused.
"""

from collections import deque
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from kvferry.errors import Cancelled, InvalidRequest, RequestIdReused, UnknownTransfer
from kvferry.v1.transfer_pb2 import TransferRequest
from kvferry.validation import limits
from kvferry_leader.core.admission import AnyRequest
from kvferry_leader.core.transfer import Transfer


class _Entry(NamedTuple):
    transfer: Transfer | None  # None if the name was cancelled before any transfer bore it
    fingerprint: int | None  # None if it cannot be retried


class RequestTable:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._expiring: deque[tuple[float, str]] = deque()

    def __len__(self) -> int:
        return len(self._entries)

    def original_of(self, request: AnyRequest) -> Transfer | None:
        """The transfer that this request is a retry of; None if it is new, and there is room."""
        entry = self._entries.get(request.request_id)
        if entry is None:
            self._check_room(request.request_id, kept=_can_be_retried(request))
            return None
        if entry.transfer is None:
            raise Cancelled("the request was cancelled before it arrived")
        if entry.fingerprint is None or entry.fingerprint != _fingerprint(request):
            raise RequestIdReused(f"request id {request.request_id!r} names another transfer")
        return entry.transfer

    def add(self, request: AnyRequest, transfer: Transfer) -> None:
        transfer.request_id = request.request_id or transfer.id
        while transfer.request_id in self._entries:  # a caller has guessed the leader's next name
            transfer.request_id += "+"
        self._entries[transfer.request_id] = _Entry(transfer, _fingerprint(request))

    def find(self, request_id: str) -> Transfer:
        entry = self._entries.get(request_id)
        if entry is None or entry.transfer is None:
            raise UnknownTransfer(f"no transfer is known as {request_id!r:.140}")
        return entry.transfer

    def find_or_bar(self, request_id: str, now: float) -> Transfer | None:
        """The transfer of that name. If there is none, none will be accepted for a while."""
        if not request_id:
            raise InvalidRequest("name the transfer by its request_id")
        if request_id not in self._entries:
            self._check_room(request_id, kept=True)
            self._entries[request_id] = _Entry(None, None)
            self._expiring.append((now + limits.REQUEST_ID_RETENTION_S, request_id))
        return self._entries[request_id].transfer

    def settled(self, transfer: Transfer, now: float) -> None:
        if not transfer.request_id:  # the leader's own
            return
        if self._entries[transfer.request_id].fingerprint is None:
            del self._entries[transfer.request_id]
        else:
            self._expiring.append((now + limits.REQUEST_ID_RETENTION_S, transfer.request_id))

    def expire(self, now: float) -> None:
        while self._expiring and self._expiring[0][0] <= now:
            del self._entries[self._expiring.popleft()[1]]

    def _check_room(self, request_id: str, kept: bool) -> None:
        limits.REQUEST_ID_BYTES.check(len(request_id.encode()))
        if kept:
            limits.REQUEST_IDS.check(len(self._entries) + 1)


def _can_be_retried(request: AnyRequest) -> bool:
    return isinstance(request, TransferRequest) and not request.no_retry


def _fingerprint(request: AnyRequest) -> int | None:
    if not isinstance(request, TransferRequest) or request.no_retry:
        return None
    source = xxh3_64_intdigest(request.source.SerializeToString())
    return xxh3_64_intdigest(request.target.SerializeToString(), seed=source)
