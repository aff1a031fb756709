"""Serves the `Session` RPC: one client's stream of calls, each answered when its operation ends."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable
from functools import partial

from kvferry.daemon.lifecycle import first_of
from kvferry.errors import Cancelled, KvferryError, LimitExceeded, encode_error
from kvferry.protocol.encoding import encode_item
from kvferry.protocol.streams import Outbox
from kvferry.v1.transfer_pb2 import Answer, Call, SessionRequest, SessionResponse
from kvferry.validation.requests import reject_unknown_fields
from kvferry_leader.core.transfers.operation import Operation
from kvferry_leader.driver import Driver
from kvferry_leader.rpc.decoding import decode, first_tag, split_batch
from kvferry_leader.rpc.handlers import Context
from kvferry_leader.rpc.pacing import Pacer

# Past either limit the leader stops reading the client's calls, until it has caught up.
_MAX_UNSENT_ANSWERS = 10_000
_MAX_UNANSWERED_CALLS = 200_000


class ClientSession:
    """Owns the calls of one stream, from their arrival until their answers have been sent.

    Calls are submitted in the order in which they were sent, and are answered in any order. The
    client gives each call a number, its tag, which the answer repeats.
    """

    def __init__(self, driver: Driver, pacer: Pacer, grpc_peer: str) -> None:
        """`grpc_peer` is gRPC's name for the client's connection."""
        self._driver, self._pacer, self._grpc_peer = driver, pacer, grpc_peer
        self._outbox = Outbox()
        self._unanswered = 0
        self._operations: dict[int, Operation] = {}  # These are the unanswered ones, by tag.
        self._held_tags: set[int] = set()
        self._answered = asyncio.Event()

    async def run(self, requests: AsyncIterable[bytes], context: Context) -> None:
        await context.write(SessionResponse(welcome=self._driver.core.welcome))
        with self._driver.heartbeats(self._outbox):
            await first_of(self._read(requests), self._outbox.send_all(context.write))

    async def _read(self, requests: AsyncIterable[bytes]) -> None:
        async for request in requests:
            for batch in split_batch(SessionRequest, request):
                await self._handle_batch(batch)
        await self._wait_for_unanswered_below(1)
        self._outbox.close()
        await asyncio.Future()  # The writer ends the session, once it has sent the last answers.

    async def _handle_batch(self, batch: bytes) -> None:
        await self._wait_for_room()
        try:
            calls = deque(decode(SessionRequest, batch).calls)
        except LimitExceeded as error:  # `split_batch` leaves only one call in a batch this large.
            self._refuse(first_tag(batch), error)
            return
        while calls:
            with self._driver.event() as now:
                self._handle_call(calls.popleft(), now)
                while calls and self._pacer.has_time():
                    self._handle_call(calls.popleft(), now)
            if calls:
                await self._wait_for_room()

    async def _wait_for_room(self) -> None:
        await self._outbox.wait_until_shorter_than(_MAX_UNSENT_ANSWERS)
        await self._wait_for_unanswered_below(_MAX_UNANSWERED_CALLS)
        await self._pacer.wait(self._grpc_peer)

    async def _wait_for_unanswered_below(self, count: int) -> None:
        while self._unanswered >= count:
            self._answered.clear()
            await self._answered.wait()

    def _handle_call(self, call: Call, now: float) -> None:
        core = self._driver.core
        try:
            reject_unknown_fields(call)
            kind = call.WhichOneof("request")
            if kind in ("transfer", "cache", "handoff"):
                self._track(call, self._driver.submit(getattr(call, kind), now, call.held))
                return
            # The other calls name an earlier call by its tag, and are answered at once.
            if kind == "cancel" and call.cancel in self._operations:
                core.stop(self._operations[call.cancel], Cancelled("the caller asked"), now)
            elif kind == "proceed" and call.proceed in self._held_tags:
                core.proceed(self._operations[call.proceed], now)
            self._outbox.put(encode_item(Answer(tag=call.tag)))
        except KvferryError as error:
            self._refuse(call.tag, error)

    def _track(self, call: Call, operation: Operation) -> None:
        """Answer a call when its operation has ended, which may be now."""
        tag = call.tag
        if call.held:
            self._held_tags.add(tag)
        else:
            self._held_tags.discard(tag)
        self._unanswered += 1
        self._operations[tag] = operation
        if operation.ended:
            self._answer(tag, operation)
        else:
            self._driver.watch(operation, partial(self._answer, tag, operation))

    def _refuse(self, tag: int, error: KvferryError) -> None:
        self._outbox.put(encode_item(Answer(tag=tag, error=encode_error(error))))

    def _answer(self, tag: int, operation: Operation) -> None:
        answer = Answer(tag=tag)
        operation.describe(self._driver.core.epoch, answer.result)
        if operation.error is not None:
            answer.error.CopyFrom(encode_error(operation.error))
        self._outbox.put(encode_item(answer))
        self._unanswered -= 1
        self._operations.pop(tag, None)
        self._held_tags.discard(tag)
        self._answered.set()
