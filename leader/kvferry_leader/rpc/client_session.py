"""Serves the `Session` RPC: one client's stream of calls, each answered when its operation ends."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable
from functools import partial
from typing import NamedTuple

from kvferry.daemon.lifecycle import first_of
from kvferry.errors import Cancelled, KvferryError, LimitExceeded, Unsupported, encode_error
from kvferry.protocol.encoding import encode_item
from kvferry.protocol.streams import Outbox
from kvferry.v1.transfer_pb2 import Answer, Call, SessionRequest, SessionResponse, TransferResult
from kvferry.validation.requests import reject_unknown_fields
from kvferry_leader.core.transfers.merging import MAX_CALLS, MergeableRequest, merge_key
from kvferry_leader.core.transfers.operation import Operation
from kvferry_leader.driver import Driver
from kvferry_leader.rpc.decoding import decode, first_tag, split_batch
from kvferry_leader.rpc.handlers import Context
from kvferry_leader.rpc.pacing import Pacer

# Past either limit the leader stops reading the client's calls, until it has caught up.
_MAX_UNSENT_ANSWERS = 10_000
_MAX_UNANSWERED_CALLS = 200_000
_SHORT_RUN_CALLS = 8


class _Run(NamedTuple):
    """Consecutive calls that may be merged, with their requests, or else any one call."""

    calls: list[Call]
    requests: list[MergeableRequest]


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
            runs = _split_into_runs(batch)
        except LimitExceeded as error:  # `split_batch` leaves only one call in a batch this large.
            self._refuse(first_tag(batch), error)
            return
        while runs:
            with self._driver.event() as now:
                self._handle_first_run(runs, now)
                while runs and self._pacer.has_time():
                    self._handle_first_run(runs, now)
            if runs:
                await self._wait_for_room()

    async def _wait_for_room(self) -> None:
        await self._outbox.wait_until_shorter_than(_MAX_UNSENT_ANSWERS)
        await self._wait_for_unanswered_below(_MAX_UNANSWERED_CALLS)
        await self._pacer.wait(self._grpc_peer)

    async def _wait_for_unanswered_below(self, count: int) -> None:
        while self._unanswered >= count:
            self._answered.clear()
            await self._answered.wait()

    def _handle_first_run(self, runs: deque[_Run], now: float) -> None:
        """Submit the first run as one, or else put it back in smaller runs."""
        calls, requests = runs.popleft()
        if len(calls) == 1:
            self._handle_call(calls[0], now)
        elif operations := self._driver.core.submit_merged(requests, now):
            self._track([call.tag for call in calls], operations)
        else:
            # Halving isolates a call that cannot be merged. A short run is not worth more tries.
            step = (len(calls) + 1) // 2 if len(calls) > _SHORT_RUN_CALLS else 1
            for start in reversed(range(0, len(calls), step)):
                part = slice(start, start + step)
                runs.appendleft(_Run(calls[part], requests[part]))

    def _handle_call(self, call: Call, now: float) -> None:
        core = self._driver.core
        try:
            reject_unknown_fields(call)
            kind = call.WhichOneof("request")
            if kind in ("transfer", "cache", "handoff"):
                operation = self._driver.submit(getattr(call, kind), now, call.held)
                self._track([call.tag], [operation], call.held)
                return
            # The other calls name an earlier call by its tag, and are answered at once.
            if kind == "cancel" and call.cancel in self._operations:
                core.stop(self._operations[call.cancel], Cancelled("the caller asked"), now)
            elif kind == "proceed" and call.proceed in self._held_tags:
                core.proceed(self._operations[call.proceed], now)
            self._outbox.put(encode_item(Answer(tag=call.tag)))
        except KvferryError as error:
            self._refuse(call.tag, error)

    def _track(self, tags: list[int], operations: list[Operation], held: bool = False) -> None:
        """Answer one call, or merged calls, when their operations have ended, which may be now."""
        calls = list(zip(tags, operations, strict=True))
        self._unanswered += len(calls)
        self._operations.update(calls)
        (self._held_tags.update if held else self._held_tags.difference_update)(tags)
        # Merged calls that have not ended share a copy, so they all end when the first does.
        if open_calls := [call for call in calls if not call[1].ended]:
            self._driver.watch(open_calls[0][1], partial(self._answer, open_calls))
        if len(open_calls) < len(calls):
            self._answer([call for call in calls if call[1].ended])

    def _refuse(self, tag: int, error: KvferryError) -> None:
        self._outbox.put(encode_item(Answer(tag=tag, error=encode_error(error))))

    def _answer(self, calls: list[tuple[int, Operation]]) -> None:
        """Send the answers of calls that have ended together, given their tags and operations."""
        # Merged calls with the same size and result differ only in their ids, so one message is
        # built for each such kind, and its ids are replaced for the others.
        answers: dict[tuple[int, int], tuple[Answer, TransferResult]] = {}
        for tag, operation in calls:
            kind = operation.merged_blocks, id(operation.result)
            if kind in answers:
                answer, result = answers[kind]
                operation.write_ids(result)
            else:
                answer = self._new_answer(operation)
                answers[kind] = answer, answer.result
            answer.tag = tag
            self._outbox.put(encode_item(answer))
            self._operations.pop(tag, None)
            self._held_tags.discard(tag)
        self._unanswered -= len(calls)
        self._answered.set()

    def _new_answer(self, operation: Operation) -> Answer:
        answer = Answer()
        operation.describe(self._driver.core.epoch, answer.result)
        if operation.error is not None:
            answer.error.CopyFrom(encode_error(operation.error))
        return answer


def _split_into_runs(batch: bytes) -> deque[_Run]:
    """Decode a batch of calls, and group the neighbours that have the same `merge_key`."""
    message = decode(SessionRequest, batch)
    if len(calls := message.calls[:]) == 1:
        return deque([_Run(calls, [])])
    try:
        reject_unknown_fields(message)
    except Unsupported:  # That has discarded the fields. Each call is checked for them again alone.
        return deque(_Run([call], []) for call in decode(SessionRequest, batch).calls)
    runs: deque[_Run] = deque()
    last_key = None
    for call in calls:
        request = call.transfer if call.HasField("transfer") else call.cache
        key = None if call.held else merge_key(request)
        if key is not None and key == last_key and len(runs[-1].calls) < MAX_CALLS:
            runs[-1].calls.append(call)
            runs[-1].requests.append(request)
        else:
            runs.append(_Run([call], [request]))
        last_key = key
    return runs
