"""What a worker's connections to its peers share, and what each of them keeps."""

from dataclasses import dataclass

from kvferry import limits
from kvferry_worker.copying.copier import Copier
from kvferry_worker.peers.line import Line
from kvferry_worker.peers.nixl import Nixl
from kvferry_worker.peers.staging import Stage

IDLE_LIMIT_S = 30.0  # after which a receiver closes a connection; a sender waits twice that


@dataclass
class Transport:
    rank: int
    leader_host: str
    copier: Copier
    nixl: Nixl | None = None
    patience_s: float = limits.DEFAULT_SILENCE_LIMIT_S  # the leader's silence limit


class Connection:
    """It has no stage until it needs one, so a stranger's costs little."""

    def __init__(self, line: Line, transport: Transport) -> None:
        self.line = line
        self._transport = transport
        self._stage: Stage | None = None

    def stage(self, block_bytes: int) -> Stage:
        if self._stage is None:
            nixl, copier = self._transport.nixl, self._transport.copier
            self._stage = nixl.take_stage(block_bytes) if nixl else Stage(copier, block_bytes)
        return self._stage

    def close(self) -> None:
        self.line.close()
        if self._stage and self._transport.nixl:
            self._transport.nixl.give_back(self._stage)
