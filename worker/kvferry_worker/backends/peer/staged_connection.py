"""Gives a connection to a peer the staging buffer that the chunks of a pull pass through."""

from contextlib import AbstractContextManager, nullcontext

from kvferry.daemon.settings import StartupError
from kvferry.errors import IoError, LimitExceeded
from kvferry_worker.backends.peer.connection import PeerConnection
from kvferry_worker.backends.peer.context import PeerContext, throttled_log
from kvferry_worker.backends.peer.nixl import NixlAgent
from kvferry_worker.backends.peer.staging import StagingBuffer


class StagedConnection:
    """A connection and its access to staging buffers, for one thread at a time.

    A connection borrows a buffer for each pull, so an idle one costs no memory. With NIXL it keeps
    one buffer for good, because its peer knows that buffer's address.
    """

    def __init__(self, connection: PeerConnection, context: PeerContext) -> None:
        self.connection = connection
        self.nixl: NixlAgent | None = None  # This is set while there is a buffer for NIXL.
        self._context = context
        self._nixl_buffer: StagingBuffer | None = None
        self._is_unused = True

    def staging_buffer(
        self, block_bytes: int, for_nixl: bool
    ) -> AbstractContextManager[StagingBuffer]:
        """Borrow a buffer for one pull. The first call decides whether the connection uses NIXL."""
        if self._is_unused and for_nixl:
            self._acquire_nixl_buffer(block_bytes)
        self._is_unused = False
        if self._nixl_buffer is None:
            return self._context.staging_pool.borrow(block_bytes, self._allocate)
        if self._nixl_buffer.block_bytes != block_bytes:
            raise ConnectionError("the worker has changed its format")
        return nullcontext(self._nixl_buffer)

    def release_nixl_buffer(self) -> None:
        """Return the buffer to NIXL, if there is one, for another connection to use."""
        if self._nixl_buffer and self.nixl:
            self.nixl.release_buffer(self._nixl_buffer)
        self._nixl_buffer = self.nixl = None

    def _acquire_nixl_buffer(self, block_bytes: int) -> None:
        """Take one of NIXL's buffers.

        If NIXL is stuck or has no buffer left, the connection carries the bytes itself, so that
        trouble with one peer does not stop the pulls of the others.
        """
        if nixl := self._context.nixl:
            try:
                self._nixl_buffer = nixl.acquire_buffer(block_bytes)
                self.nixl = nixl
            except (LimitExceeded, OSError, StartupError) as error:
                throttled_log.warning("a connection uses TCP instead of NIXL: %s", str(error))

    def _allocate(self, block_bytes: int) -> StagingBuffer:
        try:
            return StagingBuffer(self._context.copier, block_bytes)
        except StartupError as error:  # That is how a failed allocation is reported.
            throttled_log.warning("a peer's connection has no buffer: %s", str(error))
            raise IoError(f"a peer's connection has no buffer: {error}") from None
