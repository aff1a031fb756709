"""Writes and reads: transfers whose one end is the caller, each on a stream of its own."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import numpy as np

from kvferry import limits
from kvferry.blocks import Blocks, write_blocks
from kvferry.checks import check_timeout, has_work
from kvferry.chunks import CHUNK_BYTES, seal, unseal
from kvferry.client.session import Session
from kvferry.errors import Cancelled, InvalidRequest, KvferryError, LeaderLost
from kvferry.results import Handle, TransferResult, decode_result
from kvferry.v1.transfer_pb2 import Call, ReadRequest, WriteRequest
from kvferry.v1.transfer_pb2_grpc import TransferServiceStub

Result = TypeVar("Result")


class Exchange(ABC, Generic[Result]):
    """Takes its place in the client's order when made, so `run` must follow."""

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
        self._turn = Call()
        self._our_turn: Future[TransferResult] = Future()
        self._cancelled = False
        self._call: Any = None
        if empty_result is None:
            session.send(self._turn, self._our_turn, timeout_s)

    def run(self) -> Result:
        if self._empty_result is not None:
            return self._empty_result
        try:
            self._our_turn.result()
            if self._cancelled:
                raise Cancelled("the caller asked")
            return self._exchange()
        finally:
            self._session.end_turn(self._turn)
            self.cancel()

    def cancel(self) -> None:
        """From any thread. No byte that the caller changes after this is sent."""
        self._cancelled = True
        if self._call is not None:
            self._call.cancel()

    def _exchange(self) -> Result:
        request, blocks = self._request, self._blocks
        connection = self._session.connection(self._deadline - time.monotonic())
        request.timeout_s = max(self._deadline - time.monotonic(), 1e-9)
        timeout_s = request.timeout_s + connection.patience_s
        try:
            with connection.calling() as stub:
                self._call = self._open(stub, timeout=timeout_s, metadata=connection.metadata)
                self._call.initial_metadata()
                self._session.end_turn(self._turn)
                return self._finish()
        except KvferryError as error:
            if isinstance(error, LeaderLost) and error.result is None:
                error.settled = False
            error._handle = Handle(
                request.request_id, connection.epoch, blocks.group, (blocks.pool,)
            )
            raise

    @abstractmethod
    def _open(self, stub: TransferServiceStub, **options: Any) -> Any: ...

    @abstractmethod
    def _finish(self) -> Result: ...


class Write(Exchange[TransferResult]):
    def __init__(
        self,
        session: Session,
        header: WriteRequest,
        target: Blocks,
        buffers: Sequence[Any],
        timeout_s: float,
    ) -> None:
        self._header, self._buffers = header, _as_bytes(buffers)
        limits.RANKS.check(len(self._buffers))
        header.sizes.extend([len(buffer) for buffer in self._buffers] or [0])
        write_blocks(header.target, target)
        work = any(header.sizes) or has_work(len(target), len(target))
        super().__init__(session, header, target, timeout_s, None if work else TransferResult())

    def _open(self, stub: TransferServiceStub, **options: Any) -> Any:
        return stub.Write.future(self._requests(), **options)

    def _finish(self) -> TransferResult:
        return decode_result(self._call.result())

    def _requests(self) -> Iterator[WriteRequest]:
        yield self._header
        for start in range(0, max(self._header.sizes), CHUNK_BYTES):
            for rank, buffer in enumerate(self._buffers):
                data = buffer[start : start + CHUNK_BYTES].tobytes()
                if self._cancelled:
                    return
                if data:
                    yield WriteRequest(chunks=[seal(rank, data)])


class Read(Exchange[list[bytes]]):
    def __init__(
        self, session: Session, request: ReadRequest, source: Blocks, timeout_s: float
    ) -> None:
        self._read = request
        write_blocks(request.source, source)
        work = has_work(len(source), len(source))
        super().__init__(session, request, source, timeout_s, None if work else [])

    def _open(self, stub: TransferServiceStub, **options: Any) -> Any:
        return stub.Read(self._read, **options)

    def _finish(self) -> list[bytes]:
        parts: dict[int, list[bytes]] = defaultdict(list)
        for response in self._call:
            if response.HasField("chunk"):
                parts[response.chunk.rank].append(unseal(response.chunk))
        return [b"".join(parts.pop(rank)) for rank in sorted(parts)]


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
