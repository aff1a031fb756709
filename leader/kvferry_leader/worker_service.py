"""The workers' gRPC service; proto/kvferry/v1/worker.proto says what each call does."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence

from kvferry.daemon.lifecycle import first_of
from kvferry.daemon.network import MACHINE_ID_HEADER
from kvferry.errors import InvalidRequest, KvferryError
from kvferry.v1 import worker_pb2 as pb
from kvferry_leader.core.members import Member
from kvferry_leader.discovery import locate_worker
from kvferry_leader.handlers import Context
from kvferry_leader.hub import Hub, WorkerLink
from kvferry_leader.relay import Relays

log = logging.getLogger("kvferry.leader")

_AVOID_UNREACHABLE_SENDER_S = 30.0


class WorkerService:
    """Passes workers' notices to the core, and relays the bytes of callers' reads and writes."""

    def __init__(self, hub: Hub, relays: Relays) -> None:
        self._hub = hub
        self._relays = relays

    async def Link(self, requests: AsyncIterator[pb.LinkRequest], context: Context) -> None:
        hub = self._hub
        first = await anext(requests, pb.LinkRequest())
        if not first.notices or not first.notices[0].HasField("hello"):
            raise InvalidRequest("a worker's first notice must be Hello")
        hello = first.notices[0].hello
        headers = dict(context.invocation_metadata() or ())
        location = locate_worker(hello, context.peer(), str(headers.get(MACHINE_ID_HEADER, "")))
        await context.send_initial_metadata(())
        with hub.turn() as now:
            member = hub.core.greet(hello, now)
            member.location = location
        link = hub.links[member] = WorkerLink()
        facts = {"group": member.group_name, "rank": member.rank}
        try:
            self._hear(member, first.notices[1:])
            with hub.heartbeats(link.outbox):
                await first_of(
                    self._read(member, requests),
                    link.outbox.send_all(context.write),
                    link.raise_when_dismissed(),
                )
        except KvferryError as error:
            log.warning("ending a worker's link: %s", error, extra=facts)
            raise
        finally:
            if member.present or member.leaving:
                level = logging.INFO if member.leaving else logging.WARNING
                log.log(level, "a worker %s", "left" if member.leaving else "is lost", extra=facts)
            with hub.turn() as now:
                hub.core.lose(member, "lost its link", now)
            del hub.links[member]

    async def Fetch(self, request: pb.FetchRequest, context: Context) -> None:
        relay = self._relays.find(request.stamp, writing=True)

        async def send() -> None:
            async for chunk in relay.chunks(request.rank):
                await context.write(chunk)

        await context.send_initial_metadata(())
        await first_of(send(), relay.raise_when_over())

    async def Deliver(
        self, requests: AsyncIterator[pb.DeliverRequest], context: Context
    ) -> pb.DeliverResponse:
        first = await anext(requests, pb.DeliverRequest())
        relay = self._relays.find(first.stamp, writing=False)

        async def take() -> None:
            await relay.deliver(first.chunk)
            async for request in requests:
                await relay.deliver(request.chunk)

        await first_of(take(), relay.raise_when_over())
        return pb.DeliverResponse()

    async def _read(self, member: Member, requests: AsyncIterator[pb.LinkRequest]) -> None:
        async for request in requests:
            self._hear(member, request.notices)

    def _hear(self, member: Member, notices: Sequence[pb.Notice]) -> None:
        was_present = member.present
        with self._hub.turn() as now:
            self._hub.core.hear(member, notices, now)
            for notice in notices if member.present else ():
                if notice.report.HasField("error"):
                    self._avoid_sender(member, notice.report.error.metadata.get("unreachable"))
        if member.present and not was_present:
            log.info("a worker joined", extra={"group": member.group_name, "rank": member.rank})

    def _avoid_sender(self, receiver: Member, unreachable_address: str | None) -> None:
        """Keep the receiver's cache from borrowing through that data port for a while."""
        if not unreachable_address:
            return
        groups = self._hub.core.groups
        failed = groups[receiver.group_name].reachability.failed_senders
        for sender in (group.reachability for group in groups.values()):
            if unreachable_address in sender.data_addresses and sender not in failed:
                failed.add(sender)
                loop = asyncio.get_running_loop()
                loop.call_later(_AVOID_UNREACHABLE_SENDER_S, failed.discard, sender)
