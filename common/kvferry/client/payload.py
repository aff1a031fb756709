"""Writes and reads: transfers whose one end is the caller, each on a stream of its own."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import grpc
import numpy as np

from kvferry.client.base_future import BaseFuture
from kvferry.client.resources import out_of_threads, start_thread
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
from kvferry.protocol.chunks import CHUNK_BYTES, decode_chunk, encode_chunk
from kvferry.protocol.encoding import write_blocks
from kvferry.types.blocks import Blocks
from kvferry.types.results import Handle, TransferResult, decode_result
from kvferry.v1.transfer_pb2 import TRANSFER_STATE_DONE, ReadRequest, WriteRequest
from kvferry.v1.transfer_pb2_grpc import TransferServiceStub
from kvferry.validation import limits
from kvferry.validation.requests import check_timeout, has_work

Result = TypeVar("Result")


class Exchange(ABC, Generic[Result]):
    """Takes its place in the client's order when made, so `run` or `start` must follow."""

    def __init__(
        self,
        session: Session,
        request: WriteRequest | ReadRequest,
        blocks: Blocks,
        timeout_s: float,
        empty_result: Result | None,
    ) -> None:
        """`empty_result` is given if there is nothing to ask the leader."""
        self._deadline = time.monotonic() + (timeout_s := check_timeout(timeout_s))
        limits.IDS_PER_TRANSFER.check(len(blocks))
        self._session, self._request, self._blocks = session, request, blocks
        self._empty_result = empty_result
        self._our_turn: BaseFuture[TransferResult] = BaseFuture()
        self._cancelled = False
        self._call: Any = None
        if empty_result is None:
            self._turn = session.begin_turn(self._our_turn, timeout_s)

    def run(self) -> Result:
        """Wait for its turn, and move the bytes on this thread."""
        if self._empty_result is not None:
            return self._empty_result
        try:
            self._our_turn.result()
            if self._cancelled:
                raise Cancelled("the caller asked")
            return self._exchange()
        finally:
            self._leave()

    def start(self) -> BaseFuture[Result]:
        """Run in the background. It takes a thread only once its turn has come.

        Turns come one at a time, so the leader's limit on reads and writes bounds the threads.
        """
        outcome: BaseFuture[Result] = BaseFuture()
        run = partial(outcome._end_with, self.run)

        def take_turn() -> None:
            if self._cancelled or self._our_turn.exception():
                run()  # It fails without waiting.
                return
            try:
                start_thread(run, "kvferry-payload")
            except LimitExceeded as error:
                self._leave()
                outcome.set_exception(clone_error(error))

        if self._empty_result is None:
            self._our_turn._when_done(take_turn)
        else:
            run()
        return outcome

    def cancel(self) -> None:
        """From any thread. No byte that the caller changes after this is sent."""
        self._cancelled = True
        if (call := self._call) is not None:
            call.cancel()

    def _leave(self) -> None:
        self._session.end_turn(self._turn)
        self.cancel()
        # The error's traceback holds this object for as long as the caller keeps the error.
        self._call = None
        self._drop_bytes()

    def _exchange(self) -> Result:
        request, blocks = self._request, self._blocks
        connection = self._session.connection(self._deadline - time.monotonic())
        workers = connection.workers_of(blocks.group)
        request.timeout_s = max(self._deadline - time.monotonic(), 1e-9)
        timeout_s = request.timeout_s + connection.patience_s
        try:
            with connection.calling(touches_blocks=True) as stub:
                try:
                    self._call = self._open(stub, timeout=timeout_s, metadata=connection.metadata)
                except RuntimeError as error:
                    raise out_of_threads(error) from None
                if self._cancelled:  # `cancel` may have come while there was no call yet.
                    self._call.cancel()
                self._call.initial_metadata()
                self._session.end_turn(self._turn)
                return self._finish()
        except KvferryError as error:
            error._handle = Handle(
                request.request_id,
                connection.epoch,
                blocks.group,
                (blocks.pool,),
                tuple(request.attachments),
                workers or connection.workers_of(blocks.group),
            )
            raise

    @abstractmethod
    def _open(self, stub: TransferServiceStub, **options: Any) -> Any: ...

    @abstractmethod
    def _finish(self) -> Result: ...

    @abstractmethod
    def _drop_bytes(self) -> None: ...


class Write(Exchange[TransferResult]):
    """Sends a caller's buffers to the leader in chunks, and lets go of them when it ends."""

    def __init__(
        self,
        session: Session,
        header: WriteRequest,
        target: Blocks,
        buffers: Sequence[Any],
        timeout_s: float,
    ) -> None:
        self._header, self._buffers = header, _as_bytes(buffers)
        self._sending_failure = ""
        limits.RANKS.check(len(self._buffers))
        header.sizes.extend([len(buffer) for buffer in self._buffers] or [0])
        write_blocks(header.target, target)
        work = any(header.sizes) or has_work(len(target), len(target))
        super().__init__(session, header, target, timeout_s, None if work else TransferResult())

    def _open(self, stub: TransferServiceStub, **options: Any) -> Any:
        return stub.Write.future(self._requests(), **options)

    def _finish(self) -> TransferResult:
        try:
            return decode_result(self._call.result())
        except grpc.FutureCancelledError:
            raise _unsettled(Cancelled("the caller asked")) from None

    def _exchange(self) -> TransferResult:
        try:
            return super()._exchange()
        except SizeMismatch as error:
            if not self._sending_failure:
                raise
            # The leader knows only that the bytes stopped coming.
            raise _with_outcome_of(error, IoError(self._sending_failure)) from None

    def _drop_bytes(self) -> None:
        self._buffers.clear()

    def _requests(self) -> Iterator[WriteRequest]:
        yield self._header
        try:
            yield from self._chunks()
        except Exception as error:  # noqa: BLE001 - gRPC would hide it behind an error of its own
            self._sending_failure = f"the client could not send the write's bytes: {error!r}"

    def _chunks(self) -> Iterator[WriteRequest]:
        for start in range(0, max(self._header.sizes), CHUNK_BYTES):
            for rank, buffer in enumerate(self._buffers):
                data = buffer[start : start + CHUNK_BYTES].tobytes()
                if self._cancelled:
                    return
                if data:
                    yield WriteRequest(chunks=[encode_chunk(rank, data)])


class Read(Exchange[list[bytes]]):
    def __init__(
        self, session: Session, request: ReadRequest, source: Blocks, timeout_s: float
    ) -> None:
        self._read = request
        self._parts: dict[int, list[bytes]] = defaultdict(list)  # by rank
        write_blocks(request.source, source)
        work = has_work(len(source), len(source))
        super().__init__(session, request, source, timeout_s, None if work else [])

    def _open(self, stub: TransferServiceStub, **options: Any) -> Any:
        return stub.Read(self._read, **options)

    def _finish(self) -> list[bytes]:
        done = False
        for response in self._call:
            if response.HasField("chunk"):
                try:
                    self._parts[response.chunk.rank].append(decode_chunk(response.chunk))
                except ChecksumMismatch as error:
                    raise _unsettled(clone_error(error)) from None
            done = response.result.state == TRANSFER_STATE_DONE
        if not done:
            raise _unsettled(LeaderLost("the leader ended the read before its last bytes"))
        return [b"".join(self._parts.pop(rank)) for rank in sorted(self._parts)]

    def _drop_bytes(self) -> None:
        self._parts.clear()


def _unsettled(error: KvferryError) -> KvferryError:
    """Mark an error that the client found by itself, while the workers may still be copying."""
    error.settled = False
    return error


def _with_outcome_of(reported: KvferryError, error: KvferryError) -> KvferryError:
    error.settled, error.result, error._handle = reported.settled, reported.result, reported._handle
    return error


def _as_bytes(buffers: Sequence[Any]) -> list[memoryview]:
    """Each rank's buffer as flat bytes."""
    if not isinstance(buffers, list | tuple):
        raise InvalidRequest(
            f"give a list with a buffer for each rank, not {type(buffers).__name__}"
        )
    try:
        views = [memoryview(buffer) for buffer in buffers]
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"each rank's data must be bytes or an array: {error}") from None
    return [np.frombuffer(v if v.c_contiguous else v.tobytes(), np.uint8).data for v in views]
