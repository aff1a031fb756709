"""One caller's two-way stream: calls are taken in order, and answered as they end."""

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
from kvferry_leader.core.transfer import Transfer
from kvferry_leader.decoding import decode, first_tag, split_batch
from kvferry_leader.handlers import Context
from kvferry_leader.hub import Hub

# A caller that does not read its answers is not read from either.
_MAX_UNSENT_ANSWERS = 10_000
_MAX_UNANSWERED_CALLS = 200_000


class Session:
    """Owns the calls of one stream, from their arrival until their answers have been sent."""

    def __init__(self, hub: Hub, peer: str) -> None:
        self._hub = hub
        self._peer = peer
        self._outbox = Outbox()
        self._unanswered = 0
        self._open: dict[int, Transfer] = {}  # by tag
        self._held: set[int] = set()
        self._answered = asyncio.Event()

    async def run(self, requests: AsyncIterable[bytes], context: Context) -> None:
        await context.write(SessionResponse(welcome=self._hub.core.welcome))
        with self._hub.heartbeats(self._outbox):
            await first_of(self._read(requests), self._outbox.send_all(context.write))

    async def _read(self, requests: AsyncIterable[bytes]) -> None:
        async for request in requests:
            for batch in split_batch(SessionRequest, request):
                await self._take_batch(batch)
        await self._unanswered_below(1)
        self._outbox.close()
        await asyncio.Future()  # the writer ends the session, once it has sent the rest

    async def _take_batch(self, batch: bytes) -> None:
        await self._wait_for_room()
        try:
            calls = deque(decode(SessionRequest, batch).calls)
        except LimitExceeded as error:  # A batch so large holds only one call.
            self._refuse(first_tag(batch), error)
            return
        while calls:
            with self._hub.turn() as now:
                self._take(calls.popleft(), now)
                while calls and self._hub.pacer.has_time():
                    self._take(calls.popleft(), now)
            if calls:
                await self._wait_for_room()

    async def _wait_for_room(self) -> None:
        await self._outbox.wait_until_shorter_than(_MAX_UNSENT_ANSWERS)
        await self._unanswered_below(_MAX_UNANSWERED_CALLS)
        await self._hub.pacer.wait(self._peer)

    async def _unanswered_below(self, count: int) -> None:
        while self._unanswered >= count:
            self._answered.clear()
            await self._answered.wait()

    def _take(self, call: Call, now: float) -> None:
        try:
            reject_unknown_fields(call)
            if (kind := call.WhichOneof("request")) in ("transfer", "cache", "handoff"):
                transfer = self._hub.submit(getattr(call, kind), now, call.held)
                (self._held.add if call.held else self._held.discard)(call.tag)
                self._unanswered += 1
                self._open[call.tag] = transfer
                if transfer.ended:
                    self._answer(call.tag, transfer)
                else:
                    self._hub.watch(transfer, partial(self._answer, call.tag))
                return
            if kind == "cancel" and call.cancel in self._open:
                self._hub.core.stop(self._open[call.cancel], Cancelled("the caller asked"), now)
            if kind == "proceed" and call.proceed in self._held:
                self._hub.core.proceed(self._open[call.proceed], now)
            self._outbox.put(encode_item(Answer(tag=call.tag)))
        except KvferryError as error:
            self._refuse(call.tag, error)

    def _refuse(self, tag: int, error: KvferryError) -> None:
        self._outbox.put(encode_item(Answer(tag=tag, error=encode_error(error))))

    def _answer(self, tag: int, transfer: Transfer) -> None:
        answer = Answer(tag=tag)
        transfer.describe(self._hub.core.epoch, answer.result)
        if transfer.error is not None:
            answer.error.CopyFrom(encode_error(transfer.error))
        self._outbox.put(encode_item(answer))
        self._unanswered -= 1
        self._open.pop(tag, None)
        self._held.discard(tag)
        self._answered.set()
