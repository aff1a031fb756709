"""The worker's membership: one stream to the leader, made again whenever it breaks.

Between two streams all work stops, so joining tells the leader that nothing old is still running,
but for what it names as stuck.
"""

import asyncio
import contextlib
import logging
import time
from functools import partial
from typing import Any, TypeAlias

import grpc
import numpy as np

from kvferry.daemon.lifecycle import first_of
from kvferry.daemon.settings import StartupError
from kvferry.errors import KvferryError, LeaderLost, clone_error, decode_error, encode_error
from kvferry.protocol.channels import Endpoint, retry_delays
from kvferry.protocol.encoding import encode_item
from kvferry.protocol.streams import HEARTBEATS_PER_TIMEOUT, HeartbeatTimer, Outbox
from kvferry.v1.worker_pb2 import Hello, Join, Leave, LinkResponse, Notice, Order, Report, Verdict
from kvferry.v1.worker_pb2_grpc import WorkerServiceStub
from kvferry.validation import limits
from kvferry.validation.ids import ID
from kvferry.validation.requests import reject_unknown_fields
from kvferry_worker.backends.disk.watchdog import DiskWatch
from kvferry_worker.backends.relay.backend import Relay
from kvferry_worker.control.errors import is_final, link_error
from kvferry_worker.control.stream_reader import listen
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.inventory import Addition, Inventory
from kvferry_worker.transfers.executor import Copies

log = logging.getLogger("kvferry.worker")

Stream: TypeAlias = "grpc.aio.StreamStreamCall[Any, LinkResponse]"
_PATH = "/kvferry.v1.WorkerService/Link"
_TICK_S = 0.05


class Link:
    """Owns the stream to the leader. It passes on orders, and sends notices and heartbeats."""

    def __init__(
        self, leader: Endpoint, hello: Hello, inventory: Inventory, copies: Copies, copier: Copier
    ) -> None:
        self.joined = False
        self.has_joined = asyncio.Event()
        self._leader = leader
        self._hello = hello
        self._inventory = inventory
        self._copies = copies
        self._copier = copier
        self._outbox = Outbox()
        self._silence = HeartbeatTimer(limits.DEFAULT_HEARTBEAT_TIMEOUT_S, time.monotonic())
        self._proposal: tuple[Addition, asyncio.Future[Verdict]] | None = None
        self._disk_watch = DiskWatch(inventory.volume) if inventory.volume else None
        self._said_disk_stalled = False  # on this stream
        self._awake_at = 0.0
        self._leaving = False

    async def run(self) -> None:
        """Returns after `leave`. Raises StartupError if the leader will not have this worker."""
        # gRPC shuts down when its last channel closes, and aborts the process if it has no
        # descriptors to start again with. This channel carries no call, so it never connects.
        async with grpc.aio.insecure_channel(self._leader.address):
            await self._keep_dialling()

    async def _keep_dialling(self) -> None:
        delays, last_complaint = retry_delays(), ""
        while not self._leaving:
            error = await self._stay_linked()
            if self.joined:
                delays, self.joined = retry_delays(), False
            await self._copies.stop_all(LeaderLost("the worker lost its leader"))
            if is_final(error):
                raise StartupError(
                    f"the leader at {self._leader.address} refuses this worker: {error}"
                )
            if str(error) != last_complaint and not self._leaving:
                log.warning("no link to the leader at %s: %s", self._leader.address, error)
            last_complaint = str(error)
            await asyncio.sleep(next(delays))

    def leave(self) -> None:
        self._leaving = True
        self._send(Notice(leave=Leave()))

    async def add(self, addition: Addition) -> None:
        """Add pools to the inventory, if the leader agrees. One call at a time."""
        if not self.joined or self._leaving:
            raise LeaderLost("the worker is not a member of its group just now")
        answer: asyncio.Future[Verdict] = asyncio.Future()
        self._proposal = addition, answer
        self._send(Notice(add_pools=addition.describe()))
        if (verdict := await asyncio.shield(answer)).HasField("error"):
            raise decode_error(verdict.error)

    def drop(self, pool: str) -> None:
        del self._inventory.pools[pool]
        self._send(Notice(drop_pool=pool))

    async def _stay_linked(self) -> KvferryError:
        """One stream, from start to end. Returns why it ended."""
        self._outbox = Outbox()  # what was queued for the last leader means nothing to this one
        self._said_disk_stalled = False
        self._introduce()
        self._awake_at = time.monotonic()
        self._silence.reset(self._awake_at)
        error: KvferryError = LeaderLost("the leader ended the stream")
        try:
            async with self._leader.dial_async() as channel:
                link = channel.stream_stream(_PATH, bytes, LinkResponse.FromString)
                call: Stream = link(metadata=self._leader.metadata)
                relay = Relay(
                    WorkerServiceStub(channel),
                    self._leader.metadata,
                    self._hello.rank,
                    self._copier,
                )
                await first_of(self._obey(call, relay), self._speak(call), self._keep_time())
        except KvferryError as failure:
            error = clone_error(failure)
        self._take_verdict(Verdict(error=encode_error(LeaderLost("the worker lost its leader"))))
        return error

    def _send(self, notice: Notice) -> None:
        self._outbox.put(encode_item(notice))

    def _introduce(self) -> None:
        self._hello.holdings.CopyFrom(self._inventory.describe())
        self._hello.memo = self._inventory.memo
        self._send(Notice(hello=self._hello))
        for pool in self._inventory.pools.values():
            for page in pool.label_pages():
                self._send(Notice(labels=page))
        for order in self._copies.still_running():
            self._send(Notice(stuck=order))
        self._send(Notice(join=Join()))

    async def _speak(self, call: Stream) -> None:
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            await self._outbox.send_all(call.write)
        await asyncio.Future()  # the stream has ended, and its reader will say why

    async def _obey(self, call: Stream, relay: Relay) -> None:
        def take(response: LinkResponse | None) -> None:
            if response is None:
                raise LeaderLost("the leader sent what is not a LinkResponse")
            self._check_awake(now := time.monotonic())
            self._silence.reset(now)
            for order in response.orders:
                self._carry_out(order, relay)

        try:
            await listen(call, take)
        except grpc.RpcError as error:
            raise link_error(error) from None

    def _carry_out(self, order: Order, relay: Relay) -> None:
        if (kind := order.WhichOneof("kind")) != "welcome":
            reject_unknown_fields(order)
        match kind:
            case "copy":
                self._copies.start(order.copy, relay, self._send)
            case "stop":
                self._copies.stop(order.stop.stamp)
            case "hurry":
                self._copies.hurry(order.hurry.stamp, order.hurry.priority)
            case "forget":
                pool = self._inventory.pools[order.forget.pool]
                ids = np.frombuffer(order.forget.ids, ID)
                pool.forget(ids[ids < pool.capacity])  # other ranks' pools may be larger
            case "keep":
                self._inventory.keep(order.keep.memo, partial(self._report, order.keep.stamp))
            case "verdict":
                self._take_verdict(order.verdict)
            case "welcome":
                self._silence.timeout_s = order.welcome.silence_limit_s
                self._copies.bear_silence(order.welcome.silence_limit_s)
                self.joined = True
                self.has_joined.set()
                log.info("joined", extra={"group": self._hello.group, "rank": self._hello.rank})

    def _report(self, stamp: int, error: KvferryError | None) -> None:
        if self.joined:
            self._send(
                Notice(report=Report(stamp=stamp, error=encode_error(error) if error else None))
            )

    def _take_verdict(self, verdict: Verdict) -> None:
        if self._proposal is None:
            return
        (addition, answer), self._proposal = self._proposal, None
        if not verdict.HasField("error"):
            self._inventory.add(addition)  # here and now: the next order may name these pools
        answer.set_result(verdict)

    async def _keep_time(self) -> None:
        beaten_at = time.monotonic()
        while not self._silence.expired(now := time.monotonic()):
            self._check_awake(now)
            self._awake_at = now
            self._report_disk()
            if now - beaten_at >= self._silence.timeout_s / HEARTBEATS_PER_TIMEOUT:
                self._outbox.send_heartbeat()
                beaten_at = now
            await asyncio.sleep(_TICK_S)
        raise LeaderLost(f"the leader was silent for {self._silence.timeout_s:g} s")

    def _report_disk(self) -> None:
        stalled = bool(self._disk_watch and self._disk_watch.check(self._silence.timeout_s))
        if stalled != self._said_disk_stalled:
            self._said_disk_stalled = stalled
            self._send(Notice(disk_stalled=stalled))

    def _check_awake(self, now: float) -> None:
        """After a long pause the leader has given up on this worker, and on the orders unread."""
        if now - self._awake_at > self._silence.timeout_s:
            raise LeaderLost("this process was paused for too long")
