"""What a worker's connections to its peers share, and what each of them keeps."""

import logging
from dataclasses import dataclass

from kvferry.daemon.logs import ThrottledLog
from kvferry.errors import IoError, LimitExceeded
from kvferry.validation import limits
from kvferry_worker.backends.peer.connection import Line
from kvferry_worker.backends.peer.nixl import Nixl
from kvferry_worker.backends.peer.staging import Stage
from kvferry_worker.copy.copier import Copier

IDLE_LIMIT_S = 30.0  # after which a receiver closes a connection; a sender waits twice that

throttled_log = ThrottledLog(logging.getLogger("kvferry.worker"))


@dataclass
class Transport:
    rank: int
    leader_host: str
    copier: Copier
    nixl: Nixl | None = None
    patience_s: float = limits.DEFAULT_HEARTBEAT_TIMEOUT_S  # the leader's silence limit


class Connection:
    """A line to a peer, and its stage. The stage is made on first use, so a stranger has none."""

    def __init__(self, line: Line, transport: Transport) -> None:
        self.line = line
        self.nixl: Nixl | None = None  # This is set while the stage is one of NIXL's.
        self._transport = transport
        self._stage: Stage | None = None

    def stage(self, block_bytes: int, for_nixl: bool = False) -> Stage:
        """Return the stage. The first call decides whether the connection uses NIXL.

        If NIXL is stuck or has no stage left, the connection carries the bytes itself, so that
        trouble with one peer does not stop the pulls of the others.
        """
        nixl = self._transport.nixl
        if self._stage is None and nixl and for_nixl:
            try:
                self._stage, self.nixl = nixl.take_stage(block_bytes), nixl
            except (LimitExceeded, OSError) as error:
                throttled_log.warning("a connection uses TCP instead of NIXL: %s", str(error))
        if self._stage is None:
            try:
                self._stage = Stage(self._transport.copier, block_bytes)
            except OSError as error:  # The caller would take an OSError for the network's.
                throttled_log.warning("cannot allocate a buffer for a peer: %s", error.strerror)
                raise IoError(f"cannot allocate a buffer for a peer: {error.strerror}") from None
        return self._stage

    def release_stage(self) -> None:
        if self._stage and self.nixl:
            self.nixl.give_back(self._stage)
        self._stage = self.nixl = None
