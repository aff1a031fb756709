"""Pairs a connection to a peer with the staging buffer that its chunks pass through."""

from kvferry.daemon.settings import StartupError
from kvferry.errors import IoError, LimitExceeded
from kvferry_worker.backends.peer.connection import PeerConnection
from kvferry_worker.backends.peer.context import PeerContext, throttled_log
from kvferry_worker.backends.peer.nixl import NixlAgent
from kvferry_worker.backends.peer.staging import StagingBuffer


class StagedConnection:
    """A connection and its staging buffer, for one thread at a time.

    The buffer is allocated on first use, so a caller without a valid ticket costs no memory.
    """

    def __init__(self, connection: PeerConnection, context: PeerContext) -> None:
        self.connection = connection
        self.nixl: NixlAgent | None = None  # This is set while the buffer is registered with NIXL.
        self._context = context
        self._buffer: StagingBuffer | None = None

    def staging_buffer(self, block_bytes: int, for_nixl: bool = False) -> StagingBuffer:
        """Return the staging buffer. The first call decides whether the connection uses NIXL.

        If NIXL is stuck or has no buffer left, the connection carries the bytes itself, so that
        trouble with one peer does not stop the pulls of the others.
        """
        if self._buffer and self._buffer.block_bytes != block_bytes:
            # The peer may know the buffer through NIXL, so only a new connection can get a new one.
            raise ConnectionError("the worker has changed its format")
        nixl = self._context.nixl
        if self._buffer is None and nixl and for_nixl:
            try:
                self._buffer = nixl.acquire_buffer(block_bytes)
                self.nixl = nixl
            except (LimitExceeded, OSError, StartupError) as error:
                throttled_log.warning("a connection uses TCP instead of NIXL: %s", str(error))
        if self._buffer is None:
            try:
                self._buffer = StagingBuffer(self._context.copier, block_bytes)
            except StartupError as error:  # That is how a failed allocation is reported.
                throttled_log.warning("a peer's connection has no buffer: %s", str(error))
                raise IoError(f"a peer's connection has no buffer: {error}") from None
        return self._buffer

    def release_buffer(self) -> None:
        """Drop the staging buffer, or return it to NIXL for another connection to use."""
        if self._buffer and self.nixl:
            self.nixl.release_buffer(self._buffer)
        self._buffer = self.nixl = None
