"""The bound on everything that a caller or a worker can make grow."""

from dataclasses import dataclass
from decimal import Decimal

from kvferry.errors import LimitExceeded


@dataclass(frozen=True)
class Limit:
    name: str
    maximum: int

    def check(self, wanted: float) -> None:
        if wanted > self.maximum:
            raise LimitExceeded(
                f"{Decimal(str(wanted)):,.0f} is past the limit {self.name} of {self.maximum:,}",
                limit=self.name,
                maximum=self.maximum,
            )


IDS_PER_TRANSFER = Limit("ids_per_transfer", 2_000_000)
IDS_IN_FLIGHT = Limit("ids_in_flight", 16_000_000)
TRANSFERS_IN_FLIGHT = Limit("transfers_in_flight", 100_000)
READS_AND_WRITES_IN_FLIGHT = Limit("reads_and_writes_in_flight", 256)
ASYNC_WAITS = Limit("async_waits", 4096)
EVENTS_IN_FLIGHT = Limit("events_in_flight", 1024)
REQUEST_IDS = Limit("request_ids", 200_000)
REQUEST_ID_BYTES = Limit("request_id_bytes", 128)
HANDOFF_IDS = Limit("handoff_ids", 200_000)
PEER_CONNECTIONS = Limit("peer_connections", 512)
NIXL_STAGES = Limit("nixl_stages", 1024)
TIMEOUT_S = Limit("timeout_s", 3600)
CHUNK_BYTES = Limit("chunk_bytes", 4 << 20)
# Holds an order for the most ids: a source, a target and a stamp for each.
MESSAGE_BYTES = Limit("message_bytes", 40 << 20)
FIELDS_PER_REQUEST = Limit("fields_per_request", 65_536)
TEXT_FIELD_BYTES = Limit("text_field_bytes", 65_536)
# Every pool of every rank of two groups.
ATTACHMENTS_PER_REQUEST = Limit("attachments_per_request", 8192)
WAITING_CALLS = Limit("waiting_calls", 20_000)

# These keep the cluster's state within one answer, and a result within one gRPC status.
GROUPS = Limit("groups", 256)
WORKERS = Limit("workers", 2048)
RANKS = Limit("ranks", 128)
POOLS_PER_WORKER = Limit("pools_per_worker", 32)
FORMAT_FIELD_BYTES = Limit("format_field_bytes", 256)
WORKER_DESCRIPTION_BYTES = Limit("worker_description_bytes", 1000)

BLOCKS_PER_POOL = Limit("blocks_per_pool", 1 << 26)
SEGMENTS_PER_BLOCK = Limit("segments_per_block", 65_536)
BUFFERS_PER_POOL = Limit("buffers_per_pool", 1024)
# A request with the most segments and handles is smaller than this. Decoding holds the GIL.
ATTACH_REQUEST_BYTES = Limit("attach_request_bytes", 4 << 20)
INTERLEAVED_PIECES = Limit("interleaved_pieces", 4_000_000)

# Keys times layer groups. One call is one turn of the leader's loop.
BLOCKS_PER_CACHE_CALL = Limit("blocks_per_cache_call", 65_536)
LAYER_GROUPS = Limit("layer_groups", 32)
BLOCK_TOKENS = Limit("block_tokens", 65_535)
RETENTION_RANGES = Limit("retention_ranges", 64)
RETENTION_S = Limit("retention_s", 1_000_000_000)
TAILS = Limit("tails", 256)
LEASES = Limit("leases", 16_384)
LEASED_BLOCKS = Limit("leased_blocks", 16_000_000)

# One lookup or locate searches at most so many blocks, summed over all groups' caches.
BLOCKS_SEARCHED_PER_CALL = 1 << 20
MAX_RETENTION, DEFAULT_RETENTION = 100, 35
DEFAULT_LEASE_S = 30.0
MAX_PRIORITY = 100
DEFAULT_TIMEOUT_S = 60.0
REQUEST_ID_RETENTION_S = 60.0
DEFAULT_HEARTBEAT_TIMEOUT_S = 5.0
# A worker that has been lost for this long is taken for dead.
ABSENCE_LIMIT_S = 600.0
