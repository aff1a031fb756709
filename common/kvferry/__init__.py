"""Moves the KV-cache blocks of LLM engines: right bytes or an error, never a hang.

The names exported here are the whole public API. Start with `Client`, which copies `Blocks` between
pools, and `Client.open_cache`, which returns a prefix `Cache`.

The subpackages are internal. Each imports only from those on the lines below it:

    client, daemon    the clients; the process plumbing of the leader and the worker
    protocol          gRPC channels, streams and framing
    memory            where a block's bytes lie, and how processes share them
    types             the values that callers pass and receive
    validation        the checks and limits that client, leader and worker share
    errors            one exception class for each reason
    results, throttle, v1 (generated from proto/)
"""

from kvferry.client.asynchronous import AsyncAttachment, AsyncClient
from kvferry.client.attachment import Attachment
from kvferry.client.block_tables import PLACEHOLDER
from kvferry.client.blocking import Client
from kvferry.client.cache import Cache, Lease, Loaded, Stored
from kvferry.client.future import TransferFuture
from kvferry.client.sequence import TrackedSequence
from kvferry.errors import (
    BlockEmpty,
    BlockInCache,
    BlockOutOfRange,
    CacheNotOpen,
    Cancelled,
    ChecksumMismatch,
    CountMismatch,
    DeadlineExceeded,
    DependencyFailed,
    DuplicateTarget,
    FormatMismatch,
    GroupNotReady,
    InvalidLayout,
    InvalidRequest,
    IoError,
    KvferryError,
    LeaderLost,
    LeaseEnded,
    LimitExceeded,
    OverlappingBlocks,
    PoolDetached,
    PoolExists,
    RankTaken,
    RequestIdReused,
    SizeMismatch,
    Unauthenticated,
    UnknownGroup,
    UnknownHandoff,
    UnknownPool,
    UnknownTransfer,
    Unsupported,
    WorkerLost,
)
from kvferry.memory.shared import shared_array
from kvferry.protocol.tls import Tls
from kvferry.results import Freed, RankResult, Taken, TransferResult
from kvferry.types.blocks import Blocks
from kvferry.types.format import Format
from kvferry.types.layers import FullAttention, RecurrentState, Retention, SlidingWindow
from kvferry.types.prompt import Media, Prompt
from kvferry.types.shards import Shard
from kvferry.types.state import (
    CacheState,
    ClusterState,
    DrainState,
    GroupState,
    ObjectStoreState,
    PoolState,
    RouteTotals,
    SourceTotals,
    TierState,
    WorkerState,
)

__version__ = "0.2.0"

__all__ = [
    "PLACEHOLDER",
    "AsyncAttachment",
    "AsyncClient",
    "Attachment",
    "BlockEmpty",
    "BlockInCache",
    "BlockOutOfRange",
    "Blocks",
    "Cache",
    "CacheNotOpen",
    "CacheState",
    "Cancelled",
    "ChecksumMismatch",
    "Client",
    "ClusterState",
    "CountMismatch",
    "DeadlineExceeded",
    "DependencyFailed",
    "DrainState",
    "DuplicateTarget",
    "Format",
    "FormatMismatch",
    "Freed",
    "FullAttention",
    "GroupNotReady",
    "GroupState",
    "InvalidLayout",
    "InvalidRequest",
    "IoError",
    "KvferryError",
    "LeaderLost",
    "Lease",
    "LeaseEnded",
    "LimitExceeded",
    "Loaded",
    "Media",
    "ObjectStoreState",
    "OverlappingBlocks",
    "PoolDetached",
    "PoolExists",
    "PoolState",
    "Prompt",
    "RankResult",
    "RankTaken",
    "RecurrentState",
    "RequestIdReused",
    "Retention",
    "RouteTotals",
    "Shard",
    "SizeMismatch",
    "SlidingWindow",
    "SourceTotals",
    "Stored",
    "Taken",
    "TierState",
    "Tls",
    "TrackedSequence",
    "TransferFuture",
    "TransferResult",
    "Unauthenticated",
    "UnknownGroup",
    "UnknownHandoff",
    "UnknownPool",
    "UnknownTransfer",
    "Unsupported",
    "WorkerLost",
    "WorkerState",
    "shared_array",
]
