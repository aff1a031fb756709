"""The calls of a session that have not been answered yet."""

import contextlib
import heapq
import logging
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Any, TypeVar

from kvferry.client.connection import Connection
from kvferry.errors import IoError, KvferryError, clone_error
from kvferry.types.results import Handle, WorkerProcess, failure
from kvferry.v1 import transfer_pb2
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.handoff_pb2 import HandoffRequest
from kvferry.v1.transfer_pb2 import Answer, Call, TransferRequest

log = logging.getLogger("kvferry")

T = TypeVar("T")
Reader = Callable[[transfer_pb2.TransferResult], T | None]


@dataclass(slots=True)
class Pending:
    """One call. Its future ends by `deliver` or by `abandon`, and neither of them raises."""

    call: Call
    future: Future[Any]
    deadline: float
    read: Reader[Any]
    group: str = ""
    pools: tuple[str, ...] = ()
    is_turn: bool = False  # whether it holds back the calls after it
    expired: bool = False  # whether its time ran out before it was sent
    sent_on: Connection | None = None
    workers: frozenset[WorkerProcess] = frozenset()  # the group's, as known when it was sent

    @property
    def request(self) -> TransferRequest | CacheRequest | HandoffRequest | None:
        kind = self.call.WhichOneof("request")
        return getattr(self.call, kind) if kind in ("transfer", "cache", "handoff") else None

    def deliver(self, answer: Answer) -> None:
        try:
            if answer.HasField("error"):
                result = answer.result if answer.HasField("result") else None
                self._fail(failure(answer.error, result))
            elif (value := self.read(answer.result)) is not None:
                self.future.set_result(value)
        except KvferryError as error:
            self._fail(clone_error(error))
        except Exception as error:
            self.abandon(IoError(f"the client could not take the leader's answer: {error!r}"))
            log.exception("the client could not take an answer from the leader")

    def abandon(self, cause: KvferryError) -> None:
        """End the future without the leader's word. What was sent may still be running."""
        error = clone_error(cause)
        error.settled = not (self.sent_on and self.pools)
        self._fail(error)

    def _fail(self, error: KvferryError) -> None:
        if connection := self.sent_on:
            if not error.settled and (request := self.request):
                error._handle = Handle(
                    request.request_id,
                    connection.epoch,
                    self.group,
                    self.pools,
                    tuple(request.attachments),
                    self.workers or connection.workers_of(self.group),
                )
            if error.reason in ("WORKER_LOST", "GROUP_NOT_READY"):
                connection.forget_workers(self.group)
        with contextlib.suppress(InvalidStateError):  # Its owner has ended it.
            self.future.set_exception(error)


class PendingCalls:
    """Calls by tag, and their earliest deadline without a scan. It is not thread-safe."""

    def __init__(self) -> None:
        self._calls: dict[int, Pending] = {}
        self._deadlines: list[tuple[float, int]] = []  # a heap, with answered calls left in it

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, pending: Pending) -> None:
        if len(self._deadlines) > 2 * len(self._calls) + 1024:
            self._deadlines = [(p.deadline, tag) for tag, p in self._calls.items()]
            heapq.heapify(self._deadlines)
        self._calls[pending.call.tag] = pending
        heapq.heappush(self._deadlines, (pending.deadline, pending.call.tag))

    def pop(self, tag: int) -> Pending | None:
        return self._calls.pop(tag, None)

    def all(self) -> list[Pending]:
        return list(self._calls.values())

    def earliest_deadline(self) -> float | None:
        while self._deadlines and self._deadlines[0][1] not in self._calls:
            heapq.heappop(self._deadlines)
        return self._deadlines[0][0] if self._deadlines else None

    def pop_due(self, at: float) -> list[Pending]:
        """Remove and return the calls whose deadlines come before `at`."""
        due = []
        while (deadline := self.earliest_deadline()) is not None and deadline < at:
            due.append(self._calls.pop(self._deadlines[0][1]))
        return due
