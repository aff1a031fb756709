"""The callers' gRPC service; proto/kvferry/v1/transfer.proto says what each call does."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from kvferry.daemon.lifecycle import first_of
from kvferry.errors import Cancelled, DeadlineExceeded, InvalidRequest, KvferryError
from kvferry.v1 import transfer_pb2 as pb
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.handoff_pb2 import HandoffRequest
from kvferry.validation import limits
from kvferry.validation.requests import check_timeout
from kvferry_leader.core import transfer as core
from kvferry_leader.core.admission import AnyRequest
from kvferry_leader.handlers import Context, set_error
from kvferry_leader.hub import Hub
from kvferry_leader.relay import Relay, Relays
from kvferry_leader.session import Session


class TransferService:
    """Has a method for each RPC. It submits the request to the core, and waits for its end."""

    def __init__(self, hub: Hub, relays: Relays) -> None:
        self._hub = hub
        self._relays = relays
        self._waiting_calls = 0

    async def Transfer(self, request: pb.TransferRequest, context: Context) -> pb.TransferResult:
        request.no_retry |= not request.request_id
        return await self._see_through(request, context)

    async def Cache(self, request: CacheRequest, context: Context) -> pb.TransferResult:
        return await self._see_through(request, context)

    async def Handoff(self, request: HandoffRequest, context: Context) -> pb.TransferResult:
        return await self._see_through(request, context)

    async def Submit(self, request: pb.TransferRequest, context: Context) -> pb.TransferResult:
        with self._hub.turn() as now:
            transfer = self._hub.submit(request, now)
        return await self._verdict(transfer, context)

    async def Wait(self, request: pb.WaitRequest, context: Context) -> pb.TransferResult:
        timeout_s = check_timeout(request.timeout_s or limits.DEFAULT_TIMEOUT_S)
        transfer = self._hub.core.find(request.request_id, request.epoch)
        with self._waiting(), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._hub.wait(transfer, request.until_settled)
        return await self._verdict(transfer, context)

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        with self._hub.turn() as now:
            transfer = self._hub.core.cancel(request.request_id, request.epoch, now)
        return pb.CancelResponse(
            state=transfer.state if transfer else pb.TRANSFER_STATE_UNSPECIFIED
        )

    async def Session(self, requests: AsyncIterator[bytes], context: Context) -> None:
        await Session(self._hub, context.peer()).run(requests, context)

    async def Write(
        self, requests: AsyncIterator[pb.WriteRequest], context: Context
    ) -> pb.TransferResult:
        if (first := await anext(requests, None)) is None:
            raise InvalidRequest("a write needs a first message that names its target")
        with self._relays.open(first) as relay:
            transfer = relay.transfer
            await context.send_initial_metadata(())
            try:
                if transfer.group is None:  # already done, but any bytes for it are a mistake
                    await relay.feed(first, requests)
                else:
                    await first_of(relay.feed(first, requests), self._hub.wait(transfer))
            except KvferryError as error:
                if transfer.group is None:
                    raise
                self._hub.stop(transfer, error)
            await self._hub.wait(transfer)
        return await self._verdict(transfer, context)

    async def Read(self, request: pb.ReadRequest, context: Context) -> None:
        with self._relays.open(request) as relay:
            transfer = relay.transfer
            await context.send_initial_metadata(())
            await first_of(self._send_chunks(relay, context), self._finish_read(relay))
        result = await self._verdict(transfer, context)
        if transfer.error is None:
            await context.write(pb.ReadResponse(result=result))

    async def GetState(self, request: pb.GetStateRequest, context: Context) -> pb.GetStateResponse:
        state = self._hub.core.describe(request.group)
        if not request.group:
            state.routes.extend(self._hub.outcomes.describe_routes())
        return state

    async def _see_through(self, request: AnyRequest, context: Context) -> pb.TransferResult:
        """What has no name cannot be asked after, so it lasts no longer than its call."""
        nameless = not request.request_id
        if nameless and not request.timeout_s and (left_s := context.time_remaining()):
            request.timeout_s = min(left_s, limits.TIMEOUT_S.maximum)
        with self._waiting():
            with self._hub.turn() as now:
                transfer = self._hub.submit(request, now)
            try:
                await self._hub.wait(transfer)
            finally:
                if nameless and not transfer.ended:
                    self._hub.stop(transfer, Cancelled("the caller has gone"))
        return await self._verdict(transfer, context)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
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
        await self._hub.wait(relay.transfer)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._hub.core.welcome.silence_limit_s):
                await relay.deliver(None)
                await asyncio.Future()
        if relay.transfer.error is None:  # Otherwise the read ends with its own reason.
            raise DeadlineExceeded("the caller did not take the bytes of its read")

    async def _verdict(self, transfer: core.Transfer, context: Context) -> pb.TransferResult:
        """Return the transfer's result. If it has failed, the call will end with its error."""
        await self._hub.pacer.wait(context.peer())  # Thousands of calls may have woken at once.
        result = self._hub.result(transfer)
        if transfer.ended and transfer.error is not None:
            set_error(context, transfer.error, result)
        return result
