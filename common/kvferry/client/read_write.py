"""Reads and writes: transfers between blocks and the caller's own bytes, through the leader.

Each has its own gRPC stream. A barrier keeps it in order with the session's calls; see
`call_queue`.
"""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import grpc
import numpy as np

from kvferry.client.base_future import BaseFuture
from kvferry.client.os_resources import out_of_threads, start_thread
from kvferry.client.session import Session
from kvferry.errors import (
    Cancelled,
    ChecksumMismatch,
    InvalidRequest,
    IoError,
    KvferryError,
    LeaderLost,
    LimitExceeded,
    SizeMismatch,
    clone_error,
)
from kvferry.protocol.chunks import SEND_CHUNK_BYTES, decode_chunk, encode_chunk
from kvferry.protocol.encoding import write_blocks
from kvferry.protocol.results import decode_result
from kvferry.results import SettlementInfo, TransferResult
from kvferry.types.blocks import Blocks
from kvferry.v1.transfer_pb2 import TRANSFER_STATE_DONE, ReadRequest, WriteRequest
from kvferry.v1.transfer_pb2_grpc import TransferServiceStub
from kvferry.validation import limits
from kvferry.validation.requests import check_timeout, warn_if_empty

Result = TypeVar("Result")


class StreamingTransfer(ABC, Generic[Result]):
    """One read or write, which owns its barrier, its RPC and its buffers.

    Creating it adds a barrier that blocks the client's later calls, so `run` or `start` must
    follow. One thread runs it, and any thread may cancel it.
    """

    def __init__(
        self,
        session: Session,
        request: WriteRequest | ReadRequest,
        blocks: Blocks,
        timeout_s: float,
        empty_result: Result | None,
    ) -> None:
        """`empty_result` is given if there is nothing to move. The leader is then not called."""
        timeout_s = check_timeout(timeout_s)
        self._deadline = time.monotonic() + timeout_s
        limits.IDS_PER_TRANSFER.check(len(blocks))
        self._session, self._request, self._blocks = session, request, blocks
        self._empty_result = empty_result
        self._barrier_reached: BaseFuture[TransferResult] = BaseFuture()
        self._cancelled = False
        self._rpc: Any = None
        if empty_result is None:
            self._barrier = session.add_barrier(self._barrier_reached, timeout_s)

    def run(self) -> Result:
        """Wait until the leader has all earlier calls, then move the bytes on this thread."""
        if self._empty_result is not None:
            return self._empty_result
        try:
            self._barrier_reached.result()
            if self._cancelled:
                raise Cancelled("the caller cancelled the transfer")
            return self._run_rpc()
        finally:
            self._clean_up()

    def start(self) -> BaseFuture[Result]:
        """Run in the background, on a thread that is started only once the barrier is reached.

        Barriers are reached one at a time, so the leader's limit on reads and writes also bounds
        the number of threads.
        """
        future: BaseFuture[Result] = BaseFuture()
        run = partial(future._complete_with, self.run)

        def on_barrier_reached() -> None:
            if self._cancelled or self._barrier_reached.exception():
                run()  # This fails without blocking, so it needs no thread.
                return
            try:
                start_thread(run, "kvferry-read-write")
            except LimitExceeded as error:
                self._clean_up()
                future.set_exception(clone_error(error))

        if self._empty_result is None:
            self._barrier_reached._when_done(on_barrier_reached)
        else:
            run()
        return future

    def cancel(self) -> None:
        """Stop the transfer. No byte that the caller changes after this returns will be sent."""
        self._cancelled = True
        rpc = self._rpc  # The running thread may clear the attribute at any moment.
        if rpc is not None:
            rpc.cancel()

    def _clean_up(self) -> None:
        self._session.lift_barrier(self._barrier)
        self.cancel()
        # An error's traceback keeps this object alive for as long as the caller keeps the error.
        self._rpc = None
        self._release_buffers()

    def _run_rpc(self) -> Result:
        request, blocks = self._request, self._blocks
        connection = self._session.connection(self._deadline - time.monotonic())
        workers = connection.workers_of(blocks.group)
        # The leader would take a timeout of zero to mean the default.
        request.timeout_s = max(self._deadline - time.monotonic(), 1e-9)
        rpc_timeout_s = request.timeout_s + connection.answer_grace_s
        try:
            with connection.rpc(touches_blocks=True) as stub:
                try:
                    self._rpc = self._open(
                        stub, timeout=rpc_timeout_s, metadata=connection.metadata
                    )
                except RuntimeError as error:
                    raise out_of_threads(error) from None
                if self._cancelled:  # `cancel` may have run before there was an RPC to cancel.
                    self._rpc.cancel()
                # The leader sends the response's headers once it has accepted the transfer.
                self._rpc.initial_metadata()
                self._session.lift_barrier(self._barrier)
                return self._finish()
        except KvferryError as error:
            # `wait_settled` will need these facts to ask about the transfer.
            error._settlement_info = SettlementInfo(
                request.request_id,
                connection.epoch,
                blocks.group,
                (blocks.pool,),
                tuple(request.attachments),
                workers or connection.workers_of(blocks.group),
            )
            raise

    @abstractmethod
    def _open(self, stub: TransferServiceStub, **options: Any) -> Any:
        """Start the RPC, and return gRPC's object for it."""

    @abstractmethod
    def _finish(self) -> Result:
        """Wait for the RPC to end, and return the transfer's result."""

    @abstractmethod
    def _release_buffers(self) -> None:
        """Drop every reference to the transfer's bytes."""


class Write(StreamingTransfer[TransferResult]):
    """Sends the caller's buffers to the leader in chunks."""

    def __init__(
        self,
        session: Session,
        header: WriteRequest,
        target: Blocks,
        buffers: Sequence[Any],
        timeout_s: float,
    ) -> None:
        self._header, self._buffers = header, _as_byte_views(buffers)
        self._send_failure = ""
        limits.RANKS.check(len(self._buffers))
        # With no sizes at all, the leader would not check them before it accepts the write.
        header.sizes.extend([len(buffer) for buffer in self._buffers] or [0])
        write_blocks(header.target, target)
        limits.IDS_PER_TRANSFER.check(len(target))
        needs_leader = any(header.sizes) or not warn_if_empty(len(target))
        empty_result = None if needs_leader else TransferResult()
        super().__init__(session, header, target, timeout_s, empty_result)

    def _open(self, stub: TransferServiceStub, **options: Any) -> Any:
        return stub.Write.future(self._requests(), **options)

    def _finish(self) -> TransferResult:
        try:
            return decode_result(self._rpc.result())
        except grpc.FutureCancelledError:
            raise _unsettled(Cancelled("the caller cancelled the write")) from None

    def _run_rpc(self) -> TransferResult:
        try:
            return super()._run_rpc()
        except SizeMismatch as error:
            if not self._send_failure:
                raise
            # The leader saw only that the bytes stopped early. The client knows why.
            raise _with_outcome_of(error, IoError(self._send_failure)) from None

    def _release_buffers(self) -> None:
        self._buffers.clear()

    def _requests(self) -> Iterator[WriteRequest]:
        """Yield the header and then the chunks, on gRPC's sender thread."""
        yield self._header
        try:
            yield from self._chunks()
        except Exception as error:  # noqa: BLE001 - gRPC would hide it behind an error of its own
            self._send_failure = f"the client could not send the write's bytes: {error!r}"

    def _chunks(self) -> Iterator[WriteRequest]:
        for start in range(0, max(self._header.sizes), SEND_CHUNK_BYTES):
            for rank, buffer in enumerate(self._buffers):
                data = buffer[start : start + SEND_CHUNK_BYTES].tobytes()
                # The check follows the copy, so bytes that changed after a cancel are not sent.
                if self._cancelled:
                    return
                if data:
                    yield WriteRequest(chunks=[encode_chunk(rank, data)])


class Read(StreamingTransfer[list[bytes]]):
    """Receives chunks from the leader, and joins them into each rank's bytes."""

    def __init__(
        self, session: Session, request: ReadRequest, source: Blocks, timeout_s: float
    ) -> None:
        self._read_request = request
        self._chunks_by_rank: dict[int, list[bytes]] = defaultdict(list)
        write_blocks(request.source, source)
        limits.IDS_PER_TRANSFER.check(len(source))
        needs_leader = not warn_if_empty(len(source))
        super().__init__(session, request, source, timeout_s, None if needs_leader else [])

    def _open(self, stub: TransferServiceStub, **options: Any) -> Any:
        return stub.Read(self._read_request, **options)

    def _finish(self) -> list[bytes]:
        done, chunks = False, self._chunks_by_rank
        for response in self._rpc:
            if response.HasField("chunk"):
                try:
                    chunks[response.chunk.rank].append(decode_chunk(response.chunk))
                except ChecksumMismatch as error:
                    raise _unsettled(clone_error(error)) from None
            done = response.result.state == TRANSFER_STATE_DONE
        if not done:
            raise _unsettled(LeaderLost("the leader ended the read before sending all its bytes"))
        return [b"".join(chunks.pop(rank)) for rank in sorted(chunks)]

    def _release_buffers(self) -> None:
        self._chunks_by_rank.clear()


def _unsettled(error: KvferryError) -> KvferryError:
    """Mark an error that the client detected by itself, while workers may still be copying."""
    error.settled = False
    return error


def _with_outcome_of(reported: KvferryError, error: KvferryError) -> KvferryError:
    """Give `error` what the leader's `reported` error says about the transfer, and return it."""
    error.settled, error.result, error._settlement_info = (
        reported.settled,
        reported.result,
        reported._settlement_info,
    )
    return error


def _as_byte_views(buffers: Sequence[Any]) -> list[memoryview]:
    """Return each rank's buffer as flat bytes. Only a buffer that is not contiguous is copied."""
    if not isinstance(buffers, list | tuple):
        raise InvalidRequest(
            f"buffers must be a list with a buffer for each rank, not {type(buffers).__name__}"
        )
    try:
        views = [memoryview(buffer) for buffer in buffers]
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"each rank's buffer must be bytes or an array: {error}") from None
    contiguous = (view if view.c_contiguous else view.tobytes() for view in views)
    return [np.frombuffer(buffer, np.uint8).data for buffer in contiguous]
