"""The callers' gRPC service. proto/kvferry/v1/transfer.proto says what each RPC does."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

from kvferry.daemon.lifecycle import first_of
from kvferry.errors import Cancelled, DeadlineExceeded, InvalidRequest, KvferryError
from kvferry.v1 import transfer_pb2 as pb
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.handoff_pb2 import HandoffRequest
from kvferry.validation import limits
from kvferry.validation.requests import check_timeout
from kvferry_leader.core.transfers.admission import AnyRequest
from kvferry_leader.core.transfers.operation import Operation
from kvferry_leader.driver import Driver
from kvferry_leader.rpc.client_session import ClientSession
from kvferry_leader.rpc.handlers import Context, set_error
from kvferry_leader.rpc.pacing import Pacer
from kvferry_leader.rpc.relay import Relay, Relays


class TransferService:
    """Has a method for each RPC. Most submit the request to the core, and wait for it to end."""

    def __init__(self, driver: Driver, relays: Relays, pacer: Pacer) -> None:
        self._driver, self._relays, self._pacer = driver, relays, pacer
        self._waiting_calls = 0
        # Workers that were running before this leader started have had time to join by then.
        self._all_joined_at = time.monotonic() + driver.core.heartbeat_timeout_s

    async def Transfer(self, request: pb.TransferRequest, context: Context) -> pb.TransferResult:
        request.no_retry |= not request.request_id
        return await self._submit_and_wait(request, context)

    async def Cache(self, request: CacheRequest, context: Context) -> pb.TransferResult:
        return await self._submit_and_wait(request, context)

    async def Handoff(self, request: HandoffRequest, context: Context) -> pb.TransferResult:
        return await self._submit_and_wait(request, context)

    async def Submit(self, request: pb.TransferRequest, context: Context) -> pb.TransferResult:
        with self._driver.event() as now:
            operation = self._driver.submit(request, now)
        return await self._respond(operation, context)

    async def Wait(self, request: pb.WaitRequest, context: Context) -> pb.TransferResult:
        timeout_s = check_timeout(request.timeout_s or limits.DEFAULT_TIMEOUT_S)
        operation = self._driver.core.find(request.request_id, request.epoch)
        with self._count_waiting_call(), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._driver.wait(operation, request.until_settled)
        return await self._respond(operation, context)

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        with self._driver.event() as now:
            operation = self._driver.core.cancel(request.request_id, request.epoch, now)
        state = operation.state if operation else pb.TRANSFER_STATE_UNSPECIFIED
        return pb.CancelResponse(state=state)

    async def Session(self, requests: AsyncIterator[bytes], context: Context) -> None:
        await ClientSession(self._driver, self._pacer, context.peer()).run(requests, context)

    async def Write(
        self, requests: AsyncIterator[pb.WriteRequest], context: Context
    ) -> pb.TransferResult:
        first = await anext(requests, None)
        if first is None:
            raise InvalidRequest("a write needs a first message that names its target")
        with self._relays.open(first) as relay:
            operation = relay.operation
            await context.send_initial_metadata(())
            if operation.copies:
                try:
                    await first_of(relay.take_write(first, requests), self._driver.wait(operation))
                except KvferryError as error:
                    self._driver.stop(operation, error)
                await self._driver.wait(operation)
            else:  # A write of no blocks is done already, but is refused if any bytes follow.
                await relay.take_write(first, requests)
        return await self._respond(operation, context)

    async def Read(self, request: pb.ReadRequest, context: Context) -> None:
        with self._relays.open(request) as relay:
            await context.send_initial_metadata(())
            await first_of(self._send_chunks(relay, context), self._finish_read(relay))
        result = await self._respond(relay.operation, context)
        if relay.operation.error is None:
            await context.write(pb.ReadResponse(result=result))

    async def GetState(self, request: pb.GetStateRequest, context: Context) -> pb.GetStateResponse:
        state = self._driver.core.describe(request.group)
        state.just_started = time.monotonic() < self._all_joined_at
        if not request.group:
            state.routes.extend(self._driver.metrics.describe_routes())
        return state

    async def ForgetGroup(
        self, request: pb.ForgetGroupRequest, context: Context
    ) -> pb.ForgetGroupResponse:
        with self._driver.event() as now:
            self._driver.core.forget_group(request.group, now)
        return pb.ForgetGroupResponse()

    async def _submit_and_wait(self, request: AnyRequest, context: Context) -> pb.TransferResult:
        """Run a request to its end. One with no request id is stopped if its RPC ends first.

        Nobody could ask for such a request's result later, so it takes its RPC's deadline too.
        """
        has_id = bool(request.request_id)
        if not has_id and not request.timeout_s and (left_s := context.time_remaining()):
            request.timeout_s = min(left_s, limits.TIMEOUT_S.maximum)
        with self._count_waiting_call():
            with self._driver.event() as now:
                operation = self._driver.submit(request, now)
            try:
                await self._driver.wait(operation)
            finally:
                if not has_id and not operation.ended:
                    self._driver.stop(operation, Cancelled("the caller has gone"))
        return await self._respond(operation, context)

    @contextlib.contextmanager
    def _count_waiting_call(self) -> Iterator[None]:
        """Count a unary call that may stay open for long, or refuse it if there are too many."""
        limits.WAITING_CALLS.check(self._waiting_calls + 1)
        self._waiting_calls += 1
        try:
            yield
        finally:
            self._waiting_calls -= 1

    async def _send_chunks(self, relay: Relay, context: Context) -> None:
        async for chunk in relay.chunks():
            await context.write(pb.ReadResponse(chunk=chunk))

    async def _finish_read(self, relay: Relay) -> None:
        """Mark the end of the chunks, and give the caller a bounded time to take the last ones."""
        await self._driver.wait(relay.operation)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._driver.core.heartbeat_timeout_s):
                await relay.put_read_chunk(None)
                await asyncio.Future()  # This is cancelled when `_send_chunks` has sent them all.
        if relay.operation.error is None:  # Otherwise the read ends with its own reason.
            raise DeadlineExceeded("the caller did not take the bytes of its read")

    async def _respond(self, operation: Operation, context: Context) -> pb.TransferResult:
        """Return the operation's result. If it has failed, the RPC will end with its error."""
        await self._pacer.wait(context.peer())  # Thousands of calls may have woken at once.
        result = pb.TransferResult()
        operation.describe(self._driver.core.epoch, result)
        if operation.error is not None:
            set_error(context, operation.error, result)
        return result
