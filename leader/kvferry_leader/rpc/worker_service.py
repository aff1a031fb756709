"""The workers' gRPC service. proto/kvferry/v1/worker.proto says what each RPC does."""

import logging
from collections.abc import AsyncIterator, Sequence

from kvferry.daemon.lifecycle import first_of
from kvferry.daemon.network import MACHINE_ID_HEADER
from kvferry.errors import InvalidRequest, KvferryError
from kvferry.protocol.upgrades import FROM_ENGINES_HEADER
from kvferry.v1 import worker_pb2 as pb
from kvferry_leader.addresses import locate_worker
from kvferry_leader.core.cluster.worker_session import WorkerSession
from kvferry_leader.driver import Driver, WorkerStream
from kvferry_leader.rpc.handlers import Context
from kvferry_leader.rpc.relay import Relays

log = logging.getLogger("kvferry.leader")


class WorkerService:
    """Passes workers' messages to the core, and relays the bytes of callers' reads and writes."""

    def __init__(self, driver: Driver, relays: Relays) -> None:
        self._driver = driver
        self._relays = relays

    async def Link(self, requests: AsyncIterator[pb.LinkRequest], context: Context) -> None:
        """Serve a worker's control stream, on which it gets commands and sends its reports."""
        driver = self._driver
        first = await anext(requests, pb.LinkRequest())
        if not first.notices or not first.notices[0].HasField("hello"):
            raise InvalidRequest("a worker's first notice must be Hello")
        hello = first.notices[0].hello
        headers = dict(context.invocation_metadata() or ())
        location = locate_worker(hello, context.peer(), str(headers.get(MACHINE_ID_HEADER, "")))
        await context.send_initial_metadata(())
        with driver.event() as now:
            worker = driver.core.on_connect(hello, now)
            worker.location = location
            if from_engines := headers.get(FROM_ENGINES_HEADER):
                worker.from_engines = str(from_engines).split(",")
        stream = driver.worker_streams[worker] = WorkerStream()
        fields = {"group": worker.group_name, "rank": worker.rank}
        try:
            self._on_message(worker, first.notices[1:])
            with driver.heartbeats(stream.outbox):
                await first_of(
                    self._read_messages(worker, requests),
                    stream.outbox.send_all(context.write),
                    stream.raise_when_closed_with_error(),
                )
        except KvferryError as error:
            log.warning("disconnecting a worker: %s", error, extra=fields)
            raise
        finally:
            if worker.leaving:
                log.info("a worker left", extra=fields)
            elif worker.joined:
                log.warning("a worker is lost", extra=fields)
            with driver.event() as now:
                driver.core.on_disconnect(worker, "lost its connection", now)
            del driver.worker_streams[worker]

    async def Fetch(self, request: pb.FetchRequest, context: Context) -> None:
        """Send one rank its bytes of a caller's write."""
        relay = self._relays.find(request.stamp, is_write=True)

        async def send() -> None:
            async for chunk in relay.chunks(request.rank):
                await context.write(chunk)

        await context.send_initial_metadata(())
        await first_of(send(), relay.raise_when_closed())

    async def Deliver(
        self, requests: AsyncIterator[pb.DeliverRequest], context: Context
    ) -> pb.DeliverResponse:
        """Receive one rank's bytes of a caller's read."""
        first = await anext(requests, pb.DeliverRequest())
        relay = self._relays.find(first.stamp, is_write=False)

        async def receive() -> None:
            await relay.put_read_chunk(first.chunk)
            async for request in requests:
                await relay.put_read_chunk(request.chunk)

        await first_of(receive(), relay.raise_when_closed())
        return pb.DeliverResponse()

    async def _read_messages(
        self, worker: WorkerSession, requests: AsyncIterator[pb.LinkRequest]
    ) -> None:
        async for request in requests:
            self._on_message(worker, request.notices[:])

    def _on_message(self, worker: WorkerSession, notices: Sequence[pb.Notice]) -> None:
        had_joined = worker.joined
        with self._driver.event() as now:
            self._driver.core.on_message(worker, notices, now)
        if worker.joined and not had_joined:
            log.info("a worker joined", extra={"group": worker.group_name, "rank": worker.rank})
