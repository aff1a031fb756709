"""The limits on everything that a client or a worker can make grow, and related defaults.

A limit's `name` is released: errors carry it, and docs/concepts.md lists it.
"""

from dataclasses import dataclass
from decimal import Decimal

from kvferry.errors import LimitExceeded


@dataclass(frozen=True)
class Limit:
    """A named, inclusive upper bound."""

    name: str
    maximum: int

    def check(self, wanted: float) -> None:
        """Raise LimitExceeded if `wanted` is above the maximum."""
        if wanted > self.maximum:
            # Decimal can format both an infinity and an integer that is too large for a float.
            raise LimitExceeded(
                f"{Decimal(str(wanted)):,.0f} exceeds the limit {self.name} ({self.maximum:,})",
                limit=self.name,
                maximum=self.maximum,
            )


# Transfers

# Block ids on each side of one transfer.
IDS_PER_TRANSFER = Limit("ids_per_transfer", 2_000_000)
# Block ids on both sides of all of a leader's open transfers.
IDS_IN_FLIGHT = Limit("ids_in_flight", 16_000_000)
# Open transfers on a leader, and in one client.
TRANSFERS_IN_FLIGHT = Limit("transfers_in_flight", 100_000)
# Reads and writes whose bytes a leader is relaying between a client and workers.
READS_AND_WRITES_IN_FLIGHT = Limit("reads_and_writes_in_flight", 256)
# Coroutines of one AsyncClient that wait at once, apart from reads and writes.
ASYNC_WAITS = Limit("async_waits", 4096)
# Distinct CUDA events that one client's transfers are waiting for.
EVENTS_IN_FLIGHT = Limit("events_in_flight", 1024)
# Request ids that a leader remembers, so that a retry does not run twice.
REQUEST_IDS = Limit("request_ids", 200_000)
# The length of a request id or a handoff id, in UTF-8.
REQUEST_ID_BYTES = Limit("request_id_bytes", 128)
# Handoff ids that a leader remembers, whether open or recently finished.
HANDOFF_IDS = Limit("handoff_ids", 200_000)
# Connections from peers to one worker's data port.
PEER_CONNECTIONS = Limit("peer_connections", 512)
# Staging buffers that one worker has registered with NIXL. Further connections use TCP.
NIXL_STAGES = Limit("nixl_stages", 1024)
# The timeout of a transfer, and the duration of a lease.
TIMEOUT_S = Limit("timeout_s", 3600)

# Messages

# One chunk of a read or a write.
CHUNK_BYTES = Limit("chunk_bytes", 4 << 20)
# One message. It fits the command for the largest transfer: two ids and a stamp for each block.
MESSAGE_BYTES = Limit("message_bytes", 40 << 20)
# Protobuf fields in one request, at any depth. A list of ids counts as one field.
FIELDS_PER_REQUEST = Limit("fields_per_request", 65_536)
# Any one string in a request.
TEXT_FIELD_BYTES = Limit("text_field_bytes", 65_536)
# Attachment ids that one request is bound to. It fits every pool of every rank of two groups.
ATTACHMENTS_PER_REQUEST = Limit("attachments_per_request", 8192)
# Open Transfer, Cache, Handoff and Wait calls on a leader. Streams are not counted.
WAITING_CALLS = Limit("waiting_calls", 20_000)

# The cluster. These keep its state within one response, and a result within one gRPC status.

# Groups that one leader knows.
GROUPS = Limit("groups", 256)
# Workers connected to one leader, over all groups.
WORKERS = Limit("workers", 2048)
# Workers in one group.
RANKS = Limit("ranks", 128)
# A worker's pools, both its own and attached ones.
POOLS_PER_WORKER = Limit("pools_per_worker", 128)
# Pools on one leader. Each group counts with the worker that has most.
POOLS = Limit("pools", 8192)
# Each text field of a Format, in UTF-8.
FORMAT_FIELD_BYTES = Limit("format_field_bytes", 256)
# A worker's host name, socket path and addresses together.
WORKER_DESCRIPTION_BYTES = Limit("worker_description_bytes", 1000)

# Pools and their layouts

# Blocks in one pool.
BLOCKS_PER_POOL = Limit("blocks_per_pool", 1 << 26)
# Separate pieces of memory that make up one block.
SEGMENTS_PER_BLOCK = Limit("segments_per_block", 65_536)
# Layers in one rank's shards, summed over the shards.
LAYERS_PER_BLOCK = Limit("layers_per_block", 1024)
# Shared-memory files or CUDA allocations behind one attached pool.
BUFFERS_PER_POOL = Limit("buffers_per_pool", 1024)
# One request on the attach socket, whose decoding holds the worker's GIL. It fits a request with
# the most segments and CUDA handles.
ATTACH_REQUEST_BYTES = Limit("attach_request_bytes", 4 << 20)
# Blocks times segments, in a layout whose overlap check must list every piece.
INTERLEAVED_PIECES = Limit("interleaved_pieces", 4_000_000)

# The prefix cache

# Keys times layer groups in one call. The leader does nothing else while it handles a call.
BLOCKS_PER_CACHE_CALL = Limit("blocks_per_cache_call", 65_536)
# Layer groups in one cache.
LAYER_GROUPS = Limit("layer_groups", 32)
# Tokens in one block of a cache.
BLOCK_TOKENS = Limit("block_tokens", 65_535)
# Retention ranges in one call.
RETENTION_RANGES = Limit("retention_ranges", 64)
# The duration of a retention.
RETENTION_S = Limit("retention_s", 1_000_000_000)
# Partial blocks that one lookup considers. The protocol calls them tails.
TAILS = Limit("tails", 256)
# Open leases in one cache.
LEASES = Limit("leases", 16_384)
# Positions times layer groups times tiers, summed over one cache's leases.
LEASED_BLOCKS = Limit("leased_blocks", 16_000_000)
# Tenants whose resets one cache records. One more counts as a reset of all, for remote hits only.
RESET_TENANTS = 128
# Blocks that one lookup or locate searches, summed over all groups' caches. The search stops there,
# with no error.
BLOCKS_SEARCHED_PER_CALL = 1 << 20

# The object store

# Blocks in one upload, or in any other copy that the cache makes in the background.
BLOCKS_PER_BATCH = 4096
# Blocks and batches of one model and format that a leader indexes. It forgets the oldest.
OBJECT_STORE_BLOCKS = 1 << 22
OBJECT_STORE_BATCHES = 1 << 18
# An upload that takes longer than this is given up.
UPLOAD_TIMEOUT_S = 60.0

# KV events

# Token ids in one store or lookup.
TOKENS_PER_CACHE_CALL = Limit("tokens_per_cache_call", 1 << 20)
# The cache salt or the LoRA name that is sent with tokens, in UTF-8.
ROUTER_NAME_BYTES = Limit("router_name_bytes", 256)
# Token ids that a leader keeps for one cache. Further blocks are cached, but not published.
TOKENS_KEPT_PER_CACHE = 1 << 29
# Distinct pairs of a cache salt and a LoRA name among one cache's published blocks.
NAMESPACES_PER_CACHE = 1 << 18
# Batches of one group, and their bytes, that are kept for replay. An earlier gap gets a snapshot.
REPLAY_BUFFER_BATCHES = 10_000
REPLAY_BUFFER_BYTES = 8 << 20
# Replays of one group that are under way. A further one displaces the one that has stalled longest.
REPLAYS_PER_GROUP = 32
# Batches that are queued for one subscriber. It misses later ones, and must ask for a replay.
BATCHES_QUEUED_PER_SUBSCRIBER = 128

# Ranges and defaults

# A block's retention priority runs from 0 to the maximum. The lowest is evicted first.
MAX_RETENTION = 100
DEFAULT_RETENTION = 35
# How long a lookup's lease pins its blocks, unless the caller gives a duration.
DEFAULT_LEASE_S = 30.0
# How long a drain may take, unless the caller gives a time limit.
DEFAULT_DRAIN_S = 60.0
# A transfer's priority runs from -MAX_PRIORITY to MAX_PRIORITY.
MAX_PRIORITY = 100
# A transfer's timeout, unless the caller gives one.
DEFAULT_TIMEOUT_S = 60.0
# How long the leader remembers a request id or a handoff id after its transfer has settled.
REQUEST_ID_TTL_S = 60.0
# How long a process may send nothing before it counts as lost. The flag is --silence-limit.
DEFAULT_HEARTBEAT_TIMEOUT_S = 5.0
# A worker that has been lost for this long is presumed dead, and so unable to touch any block.
PRESUMED_DEAD_AFTER_S = 600.0
