"""The worker's stream to the leader, which is opened again whenever it breaks.

On each new stream the worker sends a hello, all its labels, any copies that are stuck, and a
request to join. The leader answers with a welcome. From then on the leader sends commands (`Order`
in the protocol), the worker sends reports and other notices, and both send heartbeats.

All copies are stopped between two streams. So by joining, a worker tells the leader that nothing
from an earlier stream is still running, except for the copies that it lists as stuck.

The worker's format also changes only between two streams, since labels are sent only at the start
of one. The leader's `core/format_changes.py` describes the steps.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import grpc
import numpy as np

from kvferry.daemon.lifecycle import first_of
from kvferry.daemon.settings import StartupError
from kvferry.errors import (
    KvferryError,
    LeaderLost,
    Unsupported,
    clone_error,
    decode_error,
    encode_error,
)
from kvferry.protocol.channels import Endpoint
from kvferry.protocol.encoding import encode_item
from kvferry.protocol.retry import RepeatedErrors, Retry
from kvferry.protocol.streams import HEARTBEATS_PER_TIMEOUT, HeartbeatTimer, Outbox, idle_tick_s
from kvferry.protocol.terms import TermFence
from kvferry.protocol.upgrades import SET_ASIDE_AS
from kvferry.v1.types_pb2 import Welcome
from kvferry.v1.worker_pb2 import (
    FormatRequest,
    Hello,
    Join,
    Leave,
    LinkResponse,
    Notice,
    Order,
    Report,
    StripeRequest,
    Verdict,
)
from kvferry.v1.worker_pb2_grpc import WorkerServiceStub
from kvferry.validation import limits
from kvferry.validation.ids import ID
from kvferry.validation.requests import reject_unknown_fields
from kvferry_worker.backends.interface import LeaderChannel
from kvferry_worker.control.errors import is_fatal, stream_error
from kvferry_worker.control.stream_reader import read_stream
from kvferry_worker.memory.inventory import Inventory, NewPools
from kvferry_worker.memory.storage import WantedBlocks
from kvferry_worker.transfers.executor import CopyExecutor

log = logging.getLogger("kvferry.worker")

_Stream: TypeAlias = "grpc.aio.StreamStreamCall[Any, LinkResponse]"
_STREAM_METHOD = "/kvferry.v1.WorkerService/Link"
_TICK_WHILE_JOINING_S = 0.05  # The heartbeat timeout is not known until the welcome.


class LeaderConnection:
    """Owns the stream to the leader. It carries out commands, and sends notices and heartbeats.

    It lives on the event loop. `joined` says whether the leader has welcomed the current stream,
    and `has_joined` is set the first time that happens.
    """

    def __init__(
        self, leader: Endpoint, hello: Hello, inventory: Inventory, executor: CopyExecutor
    ) -> None:
        self.joined = False
        self.has_joined = asyncio.Event()
        self._leader = leader
        self._hello = hello
        self._inventory = inventory
        self._executor = executor
        self._outbox = Outbox()
        self._terms = TermFence()
        self._heartbeats = HeartbeatTimer(limits.DEFAULT_HEARTBEAT_TIMEOUT_S, time.monotonic())
        # For the open question: any pools that the leader is to accept, and the future answer.
        self._question: tuple[NewPools | None, asyncio.Future[Verdict]] | None = None
        self._leader_accepts_identity = False
        self._to_bring_back: WantedBlocks | None = None  # Setting this ends the stream.
        self._reported_disk_stalled = False  # This is what the current stream was last told.
        self._last_tick_at = 0.0
        self._leaving = False

    async def run(self) -> None:
        """Stay connected. Return when the stream ends after `leave`.

        Raise StartupError if the leader refuses this worker for a reason that retrying cannot fix.
        """
        # gRPC shuts down when its last channel closes, and aborts the process if it has no
        # descriptors to start again with. This channel keeps it running, and never connects.
        async with grpc.aio.insecure_channel(self._leader.address):
            await self._reconnect_until_leaving()

    def leave(self) -> None:
        """Ask the leader to drain this worker's group, and then to end the stream."""
        self._leaving = True
        self._send(Notice(leave=Leave()))

    async def add_pools(self, pools: NewPools) -> None:
        """Add pools to the inventory if the leader accepts them, and else raise its error.

        Only one call of this or of the two `request_` methods may be in progress at a time.
        """
        await self._ask(Notice(add_pools=pools.describe()), pools)

    async def request_format(self, request: FormatRequest) -> Verdict:
        """Return the leader's consent to an engine's format, or raise its error."""
        if self.joined and not self._leader_accepts_identity:
            raise Unsupported("the leader is too old for an engine with an identity; upgrade it")
        return await self._ask(Notice(request_format=request), None)

    async def request_stripes(self, replicas: Sequence[int]) -> tuple[int, ...]:
        """Return those of this rank's replicas with which it is to share one copy of each block."""
        verdict = await self._ask(Notice(request_stripes=StripeRequest(replicas=replicas)), None)
        return tuple(verdict.stripe_ranks)

    def rejoin_with(self, wanted: WantedBlocks) -> None:
        """End the stream soon, and start the next with these set-aside blocks brought back."""
        self._to_bring_back = wanted

    def drop_pool(self, name: str) -> None:
        """Remove an attached pool from the inventory, and tell the leader."""
        del self._inventory.pools[name]
        self._send(Notice(drop_pool=name))

    async def _ask(self, notice: Notice, pools: NewPools | None) -> Verdict:
        """Send a notice, and return the leader's verdict or raise its error."""
        if not self.joined or self._leaving or self._to_bring_back:
            raise LeaderLost("the worker is not a member of its group just now")
        answer: asyncio.Future[Verdict] = asyncio.Future()
        self._question = pools, answer
        self._send(notice)
        verdict = await asyncio.shield(answer)
        if verdict.HasField("error"):
            raise decode_error(verdict.error)
        return verdict

    async def _reconnect_until_leaving(self) -> None:
        retry, errors, address = Retry(), RepeatedErrors(), self._leader.address
        while not self._leaving:
            error = await self._run_stream()
            if self.joined:
                self.joined = False
                retry.reset()
            await self._executor.on_leader_lost()
            wanted, self._to_bring_back = self._to_bring_back, None
            if name := error.metadata.get(SET_ASIDE_AS):
                log.warning("giving up the format, and setting any disk blocks aside: %s", error)
                await self._change_format(partial(self._inventory.set_aside, name))
            elif is_fatal(error):
                raise StartupError(f"the leader at {address} refuses this worker: {error}")
            elif wanted:
                log.info("bringing back the disk blocks of an earlier format")
                await self._change_format(partial(self._inventory.bring_back, wanted))
            elif errors.is_new(error) and not self._leaving:
                log.warning("not connected to the leader at %s: %s", address, error)
            await retry.pause_async()

    async def _change_format(self, change: Callable[[], Awaitable[None]]) -> None:
        """Replace the inventory's pools, once no attach and no copy can use them any more."""
        async with self._inventory.changing:
            await self._executor.wait_until_idle()
            try:
                await change()
            except (KvferryError, OSError) as error:
                # A new process starts again from whatever state the files are in.
                raise StartupError(f"the worker cannot change its format: {error}") from None

    async def _run_stream(self) -> KvferryError:
        """Run one stream from start to end, and return the reason why it ended."""
        self._last_tick_at = time.monotonic()
        self._heartbeats.reset(self._last_tick_at)
        error: KvferryError = LeaderLost("the leader ended the stream")
        try:
            async with self._leader.connect_async() as channel:
                # Requests are sent as bytes, because the outbox has already encoded them.
                method = channel.stream_stream(_STREAM_METHOD, bytes, LinkResponse.FromString)
                call: _Stream = method(metadata=self._leader.metadata)
                leader = LeaderChannel(WorkerServiceStub(channel), self._leader.metadata)
                await first_of(
                    self._receive_commands(call, leader), self._send_notices(call), self._tick()
                )
        except KvferryError as failure:
            error = clone_error(failure)
        self._on_verdict(Verdict(error=encode_error(LeaderLost("the worker lost its leader"))))
        return error

    def _send(self, notice: Notice) -> None:
        self._outbox.put(encode_item(notice))

    def _queue_join(self) -> None:
        """Queue the notices that open a stream, from which the leader learns this rank's state."""
        self._outbox = Outbox()  # What was queued for the last leader means nothing to this one.
        self._reported_disk_stalled = False
        self._hello.holdings.CopyFrom(self._inventory.describe())
        self._hello.memo = self._inventory.group_metadata  # The protocol calls this a memo.
        self._send(Notice(hello=self._hello))
        for pool in self._inventory.pools.values():
            for page in pool.label_pages():
                self._send(Notice(labels=page))
        for command in self._executor.stuck_commands():
            self._send(Notice(stuck=command))
        self._send(Notice(join=Join()))
        self._last_tick_at = time.monotonic()  # Encoding many labels is no pause of the process.

    async def _send_notices(self, call: _Stream) -> None:
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            # The labels may be gigabytes, so they are encoded only once a leader is there.
            await call.wait_for_connection()
            self._queue_join()
            await self._outbox.send_all(call.write)
        await asyncio.Future()  # The stream has ended, and `_receive_commands` will raise why.

    async def _receive_commands(self, call: _Stream, leader: LeaderChannel) -> None:
        def on_response(response: LinkResponse | None) -> None:
            if response is None:  # gRPC gives None for a message that it could not parse.
                raise LeaderLost("the leader sent a message that is not a LinkResponse")
            now = time.monotonic()
            self._check_not_paused(now)
            self._heartbeats.reset(now)
            for command in response.orders[:]:
                self._run_command(command, leader)

        try:
            await read_stream(call, on_response)
        except grpc.RpcError as error:
            raise stream_error(error) from None

    def _run_command(self, command: Order, leader: LeaderChannel) -> None:
        """Carry out one command. The names of the cases are the protocol's."""
        kind = command.WhichOneof("kind")
        if kind != "welcome":  # A later leader may add fields to its welcome.
            reject_unknown_fields(command)
        match kind:
            case "copy":
                self._executor.start(command.copy, leader, self._send)
            case "stop":
                self._executor.stop(command.stop.stamp)
            case "hurry":
                self._executor.raise_priority(command.hurry.stamp, command.hurry.priority)
            case "forget":
                pool = self._inventory.pools[command.forget.pool]
                ids = np.frombuffer(command.forget.ids, ID)
                pool.clear_stamps(ids[ids < pool.capacity])  # Other ranks' pools may be larger.
            case "keep":
                on_saved = partial(self._send_report, command.keep.stamp)
                self._inventory.save_group_metadata(command.keep.memo, on_saved)
            case "verdict":
                self._on_verdict(command.verdict)
            case "welcome":
                self._on_welcome(command.welcome)
            case _:
                self._executor.pass_to_backends(command, self._send)

    def _on_welcome(self, welcome: Welcome) -> None:
        self._terms.check(welcome.term)  # The welcome comes before any other command.
        self._heartbeats.timeout_s = welcome.silence_limit_s
        self._executor.set_heartbeat_timeout(welcome.silence_limit_s)
        self._leader_accepts_identity = welcome.accepts_identity
        self.joined = True
        self.has_joined.set()
        log.info("joined", extra={"group": self._hello.group, "rank": self._hello.rank})

    def _on_verdict(self, verdict: Verdict) -> None:
        """Handle the leader's answer to the open question, if there is one."""
        if self._question is None:
            return
        pools, answer = self._question
        self._question = None
        if pools and not verdict.HasField("error"):
            # This cannot wait until `add_pools` resumes: the very next command may name the pools.
            self._inventory.add(pools)
        answer.set_result(verdict)

    def _send_report(self, stamp: int, error: KvferryError | None) -> None:
        if self.joined:
            report = Report(stamp=stamp, error=encode_error(error) if error else None)
            self._send(Notice(report=report))

    async def _tick(self) -> None:
        """Send heartbeats and watch the disk. Raise LeaderLost at the heartbeat timeout."""
        last_heartbeat_at = time.monotonic()
        while not self._heartbeats.expired(now := time.monotonic()):
            self._check_not_paused(now)
            if self._to_bring_back:
                raise LeaderLost("the worker is bringing back an earlier format")
            self._last_tick_at = now
            self._report_disk_stall()
            if now - last_heartbeat_at >= self._heartbeats.timeout_s / HEARTBEATS_PER_TIMEOUT:
                self._outbox.send_heartbeat()
                last_heartbeat_at = now
            tick_s = idle_tick_s(self._heartbeats.timeout_s)
            await asyncio.sleep(tick_s if self.joined else _TICK_WHILE_JOINING_S)
        raise LeaderLost(f"the leader was silent for {self._heartbeats.timeout_s:g} s")

    def _report_disk_stall(self) -> None:
        """Tell the leader when storage has stopped answering, and when it answers again."""
        stalled = False
        for storage in self._inventory.storages:
            stalled |= storage.check_stalled(self._heartbeats.timeout_s)
        if stalled != self._reported_disk_stalled:
            self._reported_disk_stalled = stalled
            self._send(Notice(disk_stalled=stalled))

    def _check_not_paused(self, now: float) -> None:
        """Raise LeaderLost if this process was paused for longer than the heartbeat timeout.

        The leader has given up on the worker by then, so the unread commands must not be run.
        """
        if now - self._last_tick_at > self._heartbeats.timeout_s:
            raise LeaderLost("this process was paused for too long")
