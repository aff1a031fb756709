"""One call on the session, from its submission until its future is completed."""

import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Any, TypeVar

from kvferry.client.connection import Connection
from kvferry.errors import IoError, KvferryError, clone_error
from kvferry.protocol.results import failure
from kvferry.results import SettlementInfo, WorkerProcess
from kvferry.v1 import transfer_pb2
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.handoff_pb2 import HandoffRequest
from kvferry.v1.transfer_pb2 import Answer, Call, TransferRequest

log = logging.getLogger("kvferry")

T = TypeVar("T")
Request = TransferRequest | CacheRequest | HandoffRequest
# Turns the leader's answer into a future's result. It returns None instead if it has sent a
# follow-up call that will complete the same future.
ResultDecoder = Callable[[transfer_pb2.TransferResult], T | None]


@dataclass(slots=True)
class PendingCall:
    """A call that has not been answered yet.

    Either `complete` or `abandon` ends its future, and neither of them raises.
    """

    call: Call
    future: Future[Any]
    deadline: float
    decode: ResultDecoder[Any]
    # The request inside the call, or None for a cancel, a proceed or a barrier.
    request: Request | None = None
    # The group, and those of its pools, whose blocks the call may touch.
    group: str = ""
    pools: tuple[str, ...] = ()
    # The session sets this, and the call's own tag, when it queues the call.
    tag: int = 0
    # Whether later calls must wait for it; see `CallQueue`.
    is_barrier: bool = False
    # Whether its deadline passed behind a barrier, so that it must never be sent.
    expired: bool = False
    # The connection that it was sent on, and the group's workers as they were known then.
    sent_on: Connection | None = None
    workers: frozenset[WorkerProcess] = frozenset()

    @property
    def frees_resources(self) -> bool:
        """Whether the call helps others to end, so that the limit on calls must not prevent it."""
        is_control = self.call.WhichOneof("request") in ("cancel", "proceed")
        return is_control or self.call.cache.HasField("release")

    def complete(self, answer: Answer) -> None:
        """End the future with the leader's answer."""
        try:
            if answer.HasField("error"):
                result = answer.result if answer.HasField("result") else None
                self._fail(failure(answer.error, result))
            elif (value := self.decode(answer.result)) is not None:
                self.future.set_result(value)
        except KvferryError as error:
            self._fail(clone_error(error))
        except Exception as error:
            self.abandon(IoError(f"the client could not decode the leader's answer: {error!r}"))
            log.exception("the client could not decode an answer from the leader")

    def abandon(self, cause: KvferryError) -> None:
        """Fail the future without an answer from the leader.

        The error is unsettled if the call was sent and touches blocks, since it may still be
        running.
        """
        error = clone_error(cause)
        error.settled = not (self.sent_on and self.pools)
        self._fail(error)

    def _fail(self, error: KvferryError) -> None:
        if connection := self.sent_on:
            if not error.settled and (request := self.request):
                # `wait_settled` will need these facts to ask about the call.
                error._settlement_info = SettlementInfo(
                    request.request_id,
                    connection.epoch,
                    self.group,
                    self.pools,
                    tuple(request.attachments),
                    self.workers or connection.workers_of(self.group),
                )
            if error.reason in ("WORKER_LOST", "GROUP_NOT_READY"):
                connection.forget_workers(self.group)
        with contextlib.suppress(InvalidStateError):  # The user may have completed the future.
            self.future.set_exception(error)
