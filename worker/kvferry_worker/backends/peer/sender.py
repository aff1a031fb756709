"""The data port. It serves the blocks that a live ticket names, and nothing else."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from kvferry.daemon.connections import AcceptedConnection, ConnectionServer
from kvferry.daemon.network import listen
from kvferry.errors import (
    IoError,
    KvferryError,
    LimitExceeded,
    UnknownTransfer,
    clone_error,
    encode_error,
)
from kvferry.types.addresses import HostPort
from kvferry.v1.peer_pb2 import Pull, Reply
from kvferry.validation import limits
from kvferry_worker.backends.peer import staging
from kvferry_worker.backends.peer.connection import Line, TlsLine
from kvferry_worker.backends.peer.framing import encode_frame
from kvferry_worker.backends.peer.tls import Identity
from kvferry_worker.backends.peer.transport import IDLE_LIMIT_S, Connection, Transport
from kvferry_worker.backends.plan import End, Plan
from kvferry_worker.transfers.work import Finish, Work

log = logging.getLogger("kvferry.worker")

_WAIT_FOR_TICKET_S = 0.5  # a receiver's order may arrive before the sender's


class _Serving:
    """One ticket. It is finished when it has been stopped, and no thread reads its blocks."""

    def __init__(self, plan: Plan, finish: Finish) -> None:
        assert plan.source is not None
        self._source, self._deadline, self._finish = plan.source, plan.deadline, finish
        self.reads_disk = plan.disk is not None
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._readers: set[Line] = set()
        self._sent_bytes = 0
        self._error: KvferryError | None = None

    def stop(self, error: KvferryError) -> None:
        with self._lock:
            if self._error is None:
                self._error = clone_error(error)  # Its traceback may hold this object.
                for line in self._readers:
                    line.interrupt()
                self._finish_if_stopped()

    def hurry(self, priority: int) -> None:
        """The receiver picks what comes next."""

    @contextlib.contextmanager
    def reading(self, pull: Pull, line: Line) -> Iterator[End]:
        """Raises on leaving too, unless the ticket is still live."""
        most = staging.blocks_per_chunk(self._source.pool.block_bytes)
        if not 0 < pull.count <= min(most, len(self._source.ids) - pull.first):
            raise IoError("the ticket does not name those blocks, or not so many at once")
        with self._lock:
            self._check_live()
            self._readers.add(line)
        failure = None
        try:
            yield (end := self._source.part(pull.first, pull.count))
        except KvferryError as error:
            failure = clone_error(error)
            raise
        except OSError:
            raise  # Only this connection has failed, and the receiver may make another.
        except Exception as error:
            log.exception("a chunk could not be sent")
            failure = IoError(f"a chunk could not be sent: {error!r}")
            raise clone_error(failure) from None
        finally:
            with self._lock:
                self._readers.remove(line)
                self._finish_if_stopped()
            if failure:
                self.stop(failure)
        with self._lock:
            self._check_live()
            self._sent_bytes += end.bytes

    def _check_live(self) -> None:
        if self._error or time.monotonic() > self._deadline:
            raise UnknownTransfer("the ticket has ended")

    def _finish_if_stopped(self) -> None:
        if self._error and not self._readers:
            total = self._source.bytes
            error = self._error if self._sent_bytes < total else None
            self._loop.call_soon_threadsafe(self._finish, error, min(self._sent_bytes, total))


class _Guest(Connection):
    introduced = False  # to the NIXL of this worker, and to its stage


class Sender:
    """Owns the listening socket, and the tickets of the copies that may be pulled from it."""

    def __init__(self, address: str, identity: Identity | None, transport: Transport) -> None:
        self._listener, self.address = listen(HostPort.parse(address))
        self._identity, self._transport = identity, transport
        self._tickets: dict[bytes, _Serving] = {}
        self._ticket_came = threading.Condition()
        self._disk_readers = threading.Semaphore(limits.PEER_CONNECTIONS.maximum // 2)

    def start(self, plan: Plan, code: bytes, finish: Finish) -> Work:
        def retire(error: KvferryError | None, sent_bytes: int) -> None:
            del self._tickets[code]
            finish(error, sent_bytes)

        with self._ticket_came:
            serving = self._tickets[code] = _Serving(plan, retire)
            self._ticket_came.notify_all()
        return serving

    async def run(self) -> None:
        limit = limits.PEER_CONNECTIONS
        all_busy = LimitExceeded(
            f"all {limit.maximum} connections of its data port are busy",
            limit=limit.name,
            maximum=limit.maximum,
        )
        refusal = encode_frame(Reply(error=encode_error(all_busy)))
        server = ConnectionServer(self._listener, "data port", limit.maximum, self._attend, refusal)
        with contextlib.closing(server):
            await asyncio.Future()

    def _attend(self, caller: AcceptedConnection) -> None:
        if self._identity:
            caller.connection = self._identity.wrap(caller.connection)
        line = (TlsLine if self._identity else Line)(caller.connection)
        guest = _Guest(line, self._transport)
        try:
            line.bear_silence(self._transport.patience_s)
            if isinstance(line, TlsLine):
                line.shake_hands()
            while self._answer(guest, caller):
                # A receiver may still be reading the stage through NIXL, until its patience ends.
                caller.mark_idle(self._transport.patience_s if guest.nixl else 0)
                line.bear_silence(max(2 * IDLE_LIMIT_S, self._transport.patience_s))
        finally:
            guest.release_stage()

    def _answer(self, guest: _Guest, caller: AcceptedConnection) -> bool:
        """Answer one pull. Return False after a refusal, which ends the connection."""
        try:
            serving = self._find(pull := guest.line.read(Pull))
            with self._disk_share(serving), serving.reading(pull, guest.line) as blocks:
                caller.mark_busy()
                checksum = self._send(guest, blocks, pull.by_nixl)
        except KvferryError as error:
            guest.line.send(encode_frame(Reply(error=encode_error(error))))
            return False
        guest.line.send(encode_frame(Reply(checksum=checksum)))
        return True

    @contextlib.contextmanager
    def _disk_share(self, serving: _Serving) -> Iterator[None]:
        """Let disk reads have half of the connections at most, since a hung disk keeps them all."""
        if serving.reads_disk and not self._disk_readers.acquire(blocking=False):
            raise LimitExceeded(
                "half of the connections of its data port are waiting for its disk",
                limit=limits.PEER_CONNECTIONS.name,
            )
        try:
            yield
        finally:
            if serving.reads_disk:
                self._disk_readers.release()

    def _find(self, pull: Pull) -> _Serving:
        with self._ticket_came:
            find = self._ticket_came.wait_for
            serving = find(lambda: self._tickets.get(pull.ticket), _WAIT_FOR_TICKET_S)
        if serving is None:
            raise UnknownTransfer("it has no such ticket")
        if pull.rank != (rank := self._transport.rank):
            raise IoError(f"it is rank {rank}, not {pull.rank}; is --peer-advertise wrong?")
        return serving

    def _send(self, guest: _Guest, blocks: End, by_nixl: bool) -> int:
        reply, stage = Reply(length=blocks.bytes), guest.stage(blocks.pool.block_bytes, by_nixl)
        checksum = staging.checksum([content := stage.fill(blocks)])
        if by_nixl and guest.nixl:
            reply.shelf.CopyFrom(guest.nixl.shelve(stage, introduce=not guest.introduced))
            guest.line.send(encode_frame(reply))
            guest.introduced = True
        else:
            guest.line.send_file(encode_frame(reply), stage.file, content)
        return checksum
