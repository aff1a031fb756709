"""What the sender, the receiver and all their connections share."""

import logging
from dataclasses import dataclass, field

from kvferry.daemon.logs import ThrottledLog
from kvferry.validation import limits
from kvferry_worker.backends.peer.nixl import NixlAgent
from kvferry_worker.backends.peer.staging import StagingBuffer
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.buffer_pool import BufferPool

# A receiver closes a connection that has been idle for this long. A sender waits twice as long.
IDLE_TIMEOUT_S = 30.0

throttled_log = ThrottledLog(logging.getLogger("kvferry.worker"))


@dataclass
class PeerContext:
    """This worker's settings and resources for copies between groups."""

    rank: int
    leader_host: str
    copier: Copier
    nixl: NixlAgent | None = None
    # How long to wait for a peer that makes no progress. It follows the leader's heartbeat timeout.
    timeout_s: float = limits.DEFAULT_HEARTBEAT_TIMEOUT_S
    staging_pool: BufferPool[StagingBuffer] = field(default_factory=BufferPool)
