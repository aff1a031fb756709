"""A worker as the leader sees it, from its first word on a link until that link ends."""

from typing import NamedTuple

import numpy as np

from kvferry.errors import InvalidRequest
from kvferry.protocol.streams import HeartbeatTimer
from kvferry.types.block_metadata import BLOCK_METADATA, BlockMetadataArray
from kvferry.types.format import Format, decode_format
from kvferry.v1 import types_pb2
from kvferry.v1.transfer_pb2 import WorkerState
from kvferry.v1.worker_pb2 import Copy, Hello, Holdings, LabelPage, LocalBlocks, PoolSpec
from kvferry.validation import limits
from kvferry.validation.ids import ID, STAMP, Index, Stamps
from kvferry.validation.requests import check_name, check_range
from kvferry_leader.core.reachability import Location


class Labels(NamedTuple):
    stamps: Stamps
    notes: BlockMetadataArray


class Member:
    """One worker's identity, pools and heartbeat, for as long as one link lasts."""

    def __init__(self, hello: Hello, silence: HeartbeatTimer) -> None:
        self.group_name = check_name(hello.group, "group")
        limits.RANKS.check(hello.ranks)
        if hello.rank >= hello.ranks:
            raise InvalidRequest(f"a group of {hello.ranks} ranks has no rank {hello.rank}")
        self.rank, self.ranks, self.incarnation = hello.rank, hello.ranks, hello.incarnation
        domain = hello.sharing_domain
        self.sharing_domain = domain and check_name(domain, "sharing domain")
        self.memo, self.data_port = hello.memo, hello.data_port
        self.location = Location()  # The service fills this in from the link, before it joins.
        self.silence = silence
        self.present = False  # from joining until it is lost
        self.leaving = False
        self.disk_stalled = False
        self.copies = 0
        self.copy_seconds = 0.0
        self.format = Format()
        self.block_bytes = 0
        self.pools: dict[str, PoolSpec] = {}
        self.labels: dict[str, Labels] = {}  # only until it has joined
        self.stuck: dict[int, Copy] = {}  # likewise; by stamp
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
        limits.WORKER_DESCRIPTION_BYTES.check(
            self._description.ByteSize() + self.data_port.ByteSize()
        )
        self.check(hello.holdings)
        self.add(hello.holdings)

    def __str__(self) -> str:
        return f"rank {self.rank} of group {self.group_name}"

    def check(self, holdings: Holdings) -> None:
        limits.POOLS_PER_WORKER.check(len(self.pools) + len(holdings.pools))
        names = set(self.pools)
        for spec in holdings.pools:
            limits.BLOCKS_PER_POOL.check(spec.capacity)
            known_kind = spec.kind and spec.kind in types_pb2.PoolKind.values()
            usable = known_kind and spec.capacity and holdings.block_bytes
            if check_name(spec.name, "pool") in names or not usable:
                raise InvalidRequest(f"pool {spec.name} is repeated, or lacks a kind or a size")
            names.add(spec.name)

    def add(self, holdings: Holdings) -> None:
        self.format = decode_format(holdings.format)
        self.block_bytes, self._page_locked = holdings.block_bytes, holdings.page_locked
        self.pools.update({spec.name: spec for spec in holdings.pools})

    def take_labels(self, page: LabelPage) -> None:
        spec = self.pools.get(page.pool)
        count, rest = divmod(len(page.stamps), STAMP.itemsize)
        whole = not rest and len(page.notes) in (0, count * BLOCK_METADATA.itemsize)
        if spec is None or spec.memory_id or not whole or page.first_id + count > spec.capacity:
            raise InvalidRequest("a page of labels fits no pool that the worker owns")
        if page.pool not in self.labels:
            self.labels[page.pool] = Labels(
                np.zeros(spec.capacity, STAMP), BlockMetadataArray(spec.capacity)
            )
        labels, blocks = self.labels[page.pool], slice(page.first_id, page.first_id + count)
        labels.stamps[blocks] = np.frombuffer(page.stamps, STAMP)
        labels.notes.put(blocks, page.notes)

    def take_stuck(self, copy: Copy) -> None:
        limits.TRANSFERS_IN_FLIGHT.check(len(self.stuck) + 1)
        for blocks in (copy.source, copy.target):
            if blocks.ids:
                self.read_ids(blocks)
        self.stuck[copy.stamp] = copy

    def read_ids(self, blocks: LocalBlocks) -> Index:
        if blocks.pool not in self.pools or len(blocks.ids) % ID.itemsize:
            raise InvalidRequest("a list of ids fits no pool that the worker has")
        ids = np.frombuffer(blocks.ids, ID).astype(np.intp)
        check_range(ids, blocks.pool, self.pools[blocks.pool].capacity)
        return ids

    def memory_of(self, pool: str) -> str:
        if (spec := self.pools[pool]).kind == types_pb2.POOL_KIND_DISK:
            return "file"
        if spec.on_gpu:
            return "cuda"
        return "page-locked" if self._page_locked and not spec.memory_id else "ordinary"

    def describe(self) -> WorkerState:
        state = WorkerState(
            block_bytes=self.block_bytes,
            copies=self.copies,
            copy_seconds=self.copy_seconds,
            silent_seconds=self.silence.silent_s,
        )
        state.MergeFrom(self._description)
        return state
