"""A worker as the leader sees it, from its first message until its stream closes."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from kvferry.errors import InvalidRequest
from kvferry.protocol.streams import HeartbeatTimer
from kvferry.types.block_metadata import BLOCK_METADATA, BlockMetadataArray
from kvferry.types.format import Format, check_format_text, decode_format
from kvferry.types.shards import Shard, check_replicas, decode_shards
from kvferry.v1 import types_pb2
from kvferry.v1.transfer_pb2 import WorkerState
from kvferry.v1.worker_pb2 import Copy, Hello, Holdings, LabelPage, LocalBlocks, PoolSpec
from kvferry.validation import limits
from kvferry.validation.ids import ID, STAMP, Index, Stamps
from kvferry.validation.requests import check_name, check_range
from kvferry_leader.core.cluster.reachability import Location


class Labels(NamedTuple):
    """What one worker reports of a pool: each block's stamp and its metadata."""

    stamps: Stamps
    metadata: BlockMetadataArray


class WorkerSession:
    """Owns what one worker has told the leader over one stream: its identity, pools and health.

    A worker first sends `Hello`, then its labels and its stuck copies, and then asks to join its
    group. A worker that reconnects gets a new session. `incarnation` identifies the process, so it
    tells a worker that has reconnected from one that has been restarted.
    """

    def __init__(self, hello: Hello, heartbeat: HeartbeatTimer) -> None:
        """Check the worker's first message, and raise a KvferryError if it is not valid."""
        self.group_name = check_name(hello.group, "group")
        limits.RANKS.check(hello.ranks)
        if hello.rank >= hello.ranks:
            raise InvalidRequest(f"a group of {hello.ranks} ranks has no rank {hello.rank}")
        self.rank, self.ranks, self.incarnation = hello.rank, hello.ranks, hello.incarnation
        domain = hello.sharing_domain
        self.sharing_domain = domain and check_name(domain, "sharing domain")
        self.group_metadata = hello.memo  # An earlier leader gave it this to keep.
        self.data_port, self.supports_long_pulls = hello.data_port, hello.long_pulls
        self.local_port, self.object_store = hello.local_port, hello.object_store
        self.location = Location()  # The gRPC service fills this in before the worker joins.
        # The service also fills in what the worker's settings leave to its engines: "model_id",
        # "format", both or "none". It stays empty for a worker that is too old to say.
        self.from_engines: Collection[str] = ()
        self.heartbeat = heartbeat
        self.joined = False  # This is true from joining the group until the stream closes.
        self.leaving = False  # The worker is shutting down, and finishes its copies first.
        self.disk_stalled = False
        self.copies_reported = 0
        self.copy_seconds = 0.0
        self.format = Format()
        self.block_bytes = 0
        self.shards: tuple[Shard, ...] = ()
        self.stripe_ranks: tuple[int, ...] = ()
        self.pools: dict[str, PoolSpec] = {}
        # These two are collected before the worker joins, and are emptied by joining.
        self.labels: dict[str, Labels] = {}  # by pool
        self.stuck_copies: dict[int, Copy] = {}  # by stamp
        self._description = WorkerState(
            rank=hello.rank,
            hostname=hello.hostname,
            pid=hello.pid,
            socket_path=hello.socket_path,
            metrics_address=hello.metrics_address,
            copy_path=hello.copy_path,
            disk_mode=hello.disk_mode,
            peer_address=hello.data_port.address,
            peer_transport=hello.peer_transport,
        )
        check_format_text(self.object_store, "an object store's URL")
        limits.WORKER_DESCRIPTION_BYTES.check(
            self._description.ByteSize() + self.data_port.ByteSize() + self.local_port.ByteSize()
        )
        self.check_new_pools(hello.holdings)
        self.add_pools(hello.holdings)

    def __str__(self) -> str:
        return f"rank {self.rank} of group {self.group_name}"

    def check_new_pools(self, added: Holdings) -> None:
        """Raise unless the worker may add these pools. `Holdings` is a format and some pools."""
        limits.POOLS_PER_WORKER.check(len(self.pools) + len(added.pools))
        decode_shards(added.shards, added.block_bytes)
        stripe_ranks = check_replicas(added.stripe_ranks, self.rank, self.ranks)
        if list(stripe_ranks) != list(added.stripe_ranks) or len(stripe_ranks) > added.block_bytes:
            raise InvalidRequest(
                f"stripe_ranks must ascend, and leave each rank a byte or more, but {self} gave"
                f" {list(added.stripe_ranks)!s:.100} for blocks of {added.block_bytes} bytes"
            )
        names = set(self.pools)
        for spec in added.pools:
            limits.BLOCKS_PER_POOL.check(spec.capacity)
            limits.LAYER_GROUPS.check(len(spec.layer_groups))
            check_format_text(spec.identity, "an identity")
            known_kind = spec.kind and spec.kind in types_pb2.PoolKind.values()
            usable = known_kind and spec.capacity and added.block_bytes
            if check_name(spec.name, "pool") in names or not usable:
                raise InvalidRequest(f"pool {spec.name} is repeated, or lacks a kind or a size")
            names.add(spec.name)

    def add_pools(self, added: Holdings) -> None:
        self.format = decode_format(added.format)
        self.block_bytes, self._page_locked = added.block_bytes, added.page_locked
        self.shards = decode_shards(added.shards, added.block_bytes)
        self.stripe_ranks = tuple(added.stripe_ranks)
        self.pools.update({spec.name: spec for spec in added.pools})

    def add_labels(self, page: LabelPage) -> None:
        """Record the labels of a run of blocks. The protocol calls block metadata `notes`."""
        spec = self.pools.get(page.pool)
        count, extra_bytes = divmod(len(page.stamps), STAMP.itemsize)
        complete = not extra_bytes and len(page.notes) in (0, count * BLOCK_METADATA.itemsize)
        if spec is None or spec.memory_id or not complete or page.first_id + count > spec.capacity:
            raise InvalidRequest("a page of labels fits no pool that the worker owns")
        if page.pool not in self.labels:
            stamps, metadata = np.zeros(spec.capacity, STAMP), BlockMetadataArray(spec.capacity)
            self.labels[page.pool] = Labels(stamps, metadata)
        labels, blocks = self.labels[page.pool], slice(page.first_id, page.first_id + count)
        labels.stamps[blocks] = np.frombuffer(page.stamps, STAMP)
        labels.metadata.put(blocks, page.notes)

    def add_stuck_copy(self, command: Copy) -> None:
        """Record a copy from before this stream that the worker cannot stop, as on a hung disk."""
        limits.TRANSFERS_IN_FLIGHT.check(len(self.stuck_copies) + 1)
        for blocks in (command.source, command.target):
            if blocks.ids:
                self.decode_ids(blocks)
        self.stuck_copies[command.stamp] = command

    def decode_ids(self, blocks: LocalBlocks) -> Index:
        """Return the block ids that the worker has sent, checked against its pools."""
        if blocks.pool not in self.pools or len(blocks.ids) % ID.itemsize:
            raise InvalidRequest("a list of ids fits no pool that the worker has")
        ids = np.frombuffer(blocks.ids, ID).astype(np.intp)
        check_range(ids, blocks.pool, self.pools[blocks.pool].capacity)
        return ids

    def memory_kind(self, pool: str) -> str:
        """Return the word with which `kvferry status` describes a pool's memory."""
        spec = self.pools[pool]
        if spec.kind == types_pb2.POOL_KIND_DISK:
            return "file"
        if spec.on_gpu:
            return "cuda"
        return "page-locked" if self._page_locked and not spec.memory_id else "ordinary"

    def describe(self) -> WorkerState:
        state = WorkerState(
            block_bytes=self.block_bytes,
            copies=self.copies_reported,
            copy_seconds=self.copy_seconds,
            silent_seconds=self.heartbeat.silent_s,
            accepts_identity=bool(self.from_engines),
            stripe_width=len(self.stripe_ranks) or 1,
            object_store=self.object_store,
        )
        state.MergeFrom(self._description)
        return state
