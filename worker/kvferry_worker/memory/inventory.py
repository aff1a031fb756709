"""All the pools of a worker, and the format that they share.

Memory and storage are claimed at startup, but can be divided into blocks only once the size of a
block is known. That comes from the settings, from the disk pool's files, or else from the first
engine that attaches. The leader may later have the worker give that format up, for another's.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import FormatMismatch, KvferryError, PoolExists, clone_error
from kvferry.memory.layout import Layout
from kvferry.types.format import Format, check_same_format, encode_format, merge_formats, mismatch
from kvferry.types.shards import Shard, encode_shards, stripe_of
from kvferry.types.state import kind_name
from kvferry.v1.types_pb2 import POOL_KIND_DEVICE, PoolKind
from kvferry.v1.worker_pb2 import Holdings
from kvferry.validation import limits
from kvferry_worker.memory.gpu import GpuMemory, page_lock
from kvferry_worker.memory.pools import MemoryPool, Pool, count_blocks
from kvferry_worker.memory.region import MakeRegion
from kvferry_worker.memory.storage import Storage, StoragePool, WantedBlocks
from kvferry_worker.threads.spawn import run_in_new_thread

OnSaved = Callable[[KvferryError | None], object]


@dataclass(frozen=True)
class NewPools:
    """Pools that have been checked against the inventory, but not yet added to it."""

    format: Format
    block_bytes: int
    pools: list[Pool]
    page_locked: bool
    shards: tuple[Shard, ...]
    stripe_ranks: tuple[int, ...]

    def describe(self) -> Holdings:
        """Return the message that describes these pools to the leader."""
        return Holdings(
            format=encode_format(self.format),
            block_bytes=self.block_bytes,
            pools=[pool.spec for pool in self.pools],
            page_locked=self.page_locked,
            shards=encode_shards(self.shards),
            stripe_ranks=self.stripe_ranks,
        )


class Inventory:
    """Owns the worker's pools by name, and keeps them all in one format and block size.

    Pools are added in two steps, so that the leader can refuse them in between. `prepare` checks
    and builds them, off the event loop. `add` puts them to use, on the event loop. Hold
    `changing` from the first step to the second, and while the format changes.
    """

    def __init__(
        self,
        make_region: MakeRegion,
        format: Format,
        memory: dict[PoolKind.ValueType, NDArray[np.uint8] | GpuMemory],
        storages: Sequence[Storage] = (),
        rank: int = 0,
    ) -> None:
        """`format` is what the settings state. `memory` is for the worker's own pools, by kind."""
        self.format = self._configured_format = format
        self.block_bytes = 0
        self.shards: tuple[Shard, ...] = ()
        self.stripe_ranks: tuple[int, ...] = ()
        self.pools: dict[str, Pool] = {}
        self.storages = storages
        self.changing = asyncio.Lock()
        self.group_metadata = storages[0].group_metadata if storages else b""
        self._make_region = make_region
        self._memory = memory
        self._page_locked = False
        self._rank = rank
        # Shards that are not an engine's follow from --model.
        self._shards_are_from_engine = False

    def prepare(
        self,
        format: Format,
        block_bytes: int,
        attached: Sequence[Pool] = (),
        segments: int = 1,
        shards: tuple[Shard, ...] = (),
        stripe_ranks: tuple[int, ...] = (),
    ) -> NewPools:
        """Check that `attached` can be added with this format, and return what to `add`.

        If the inventory has no block size yet, this also builds the worker's own pools, and only
        then do `segments` and `stripe_ranks` count. Building those may wait for a disk, so do not
        call this on the event loop.
        """
        try:
            merged_format = self._merge_format(format, block_bytes)
        except FormatMismatch as error:
            for storage in self.storages:
                if origin := storage.describe_recorded_format():
                    raise clone_error(error, f"{error}; {origin}") from None
            raise
        shards, pools = self._merge_shards(shards), []
        if self.block_bytes:
            stripe_ranks = self.stripe_ranks
        else:
            pools = self._create_pools(block_bytes, segments, stripe_ranks)
        for pool in attached:
            if pool.name in self.pools or any(pool.name == other.name for other in pools):
                raise PoolExists(f"the worker already has a pool {pool.name}")
            pools.append(pool)
        limits.POOLS_PER_WORKER.check(len(self.pools) + len(pools))
        return NewPools(merged_format, block_bytes, pools, self._page_locked, shards, stripe_ranks)

    def add(self, new: NewPools) -> None:
        """Put pools from `prepare` to use, and adopt their format."""
        self.format, self.block_bytes = new.format, new.block_bytes
        self.shards, self.stripe_ranks = new.shards, new.stripe_ranks
        self._shards_are_from_engine = any(pool.attached for pool in new.pools)
        self.pools.update({pool.name: pool for pool in new.pools})
        for storage in self.storages:
            storage.set_format(self.format, self.block_bytes, self.stripe_ranks)

    async def set_aside(self, name: str) -> None:
        """Give up the format and all the pools. Storage keeps its blocks under `name`.

        No engine may be attached, and no copy may be running.
        """
        self.format, self.block_bytes = self._configured_format, 0
        self.shards, self.stripe_ranks = (), ()
        self.pools, self.group_metadata = {}, b""
        for storage in self.storages:
            await run_in_new_thread(partial(storage.set_aside, name))

    def can_bring_back(self, wanted: WantedBlocks) -> bool:
        """Return whether the worker has no format, and has such blocks set aside."""
        return not self.block_bytes and any(each.has_set_aside(wanted) for each in self.storages)

    async def bring_back(self, wanted: WantedBlocks) -> None:
        """Take set-aside blocks into use again, with their format and their group metadata."""
        if not self.can_bring_back(wanted):
            return
        for storage in self.storages:
            await run_in_new_thread(partial(storage.bring_back, wanted))
        found = next(storage for storage in self.storages if storage.block_bytes)
        self.group_metadata = found.group_metadata
        prepare = partial(
            self.prepare, found.format, found.block_bytes, stripe_ranks=found.stripe_ranks
        )
        self.add(await run_in_new_thread(prepare))

    def page_lock(self, gpu: int) -> None:
        """Page-lock the worker's own host memory now, so that no transfer pays for it.

        This may take a second for every few GiB.
        """
        for memory in self._memory.values():
            if not isinstance(memory, GpuMemory):
                page_lock(gpu, memory)
        self._page_locked = True

    def save_group_metadata(self, metadata: bytes, on_saved: OnSaved) -> None:
        """Keep the group metadata for later leaders, in storage too if the worker has any.

        `on_saved` is called on the event loop, once the metadata is as durable as the blocks are.
        """
        self.group_metadata = metadata
        pools = [pool for pool in self.pools.values() if isinstance(pool, StoragePool)]
        _save_in_each(pools, metadata, on_saved, None)

    def describe(self) -> Holdings:
        """Return the message that describes all the pools to the leader."""
        pools = list(self.pools.values())
        return NewPools(
            self.format, self.block_bytes, pools, self._page_locked, self.shards, self.stripe_ranks
        ).describe()

    def _is_in_use(self) -> bool:
        """Return whether an engine is attached, or any block holds something."""
        # The list is a snapshot, because the event loop may drop a pool meanwhile.
        return any(pool.attached or pool.used for pool in list(self.pools.values()))

    def _merge_format(self, format: Format, block_bytes: int) -> Format:
        merged = merge_formats(self.format, format)
        if self._is_in_use():
            # Existing blocks were written under the current format, so a newcomer must state
            # exactly the same fields: no more and no fewer.
            check_same_format(self.format, merge_formats(self._configured_format, format))
        if self.block_bytes not in (0, block_bytes):
            raise mismatch("block_bytes", self.block_bytes, block_bytes)
        return merged

    def _merge_shards(self, stated: tuple[Shard, ...]) -> tuple[Shard, ...]:
        """Return the worker's shards once a newcomer has stated these, or none.

        An engine's shards hold for every engine of its format. Those of --model do not: an engine
        that states none may have its bytes in any order.
        """
        if self._shards_are_from_engine and self._is_in_use() and self.shards:
            if stated and stated != self.shards:
                raise FormatMismatch(
                    "the shards differ from those of the blocks that the worker has, though the"
                    " format is the same. A format's split must change whenever the shards do",
                    field="shards",
                )
            return self.shards
        return stated

    def _create_pools(
        self, block_bytes: int, segments: int, stripe_ranks: tuple[int, ...]
    ) -> list[Pool]:
        """Build the worker's own pools. All but the device pool hold only this rank's stripe."""
        stripe = stripe_of(block_bytes, stripe_ranks, self._rank)
        pools = [
            self._create_pool(kind, block_bytes, segments)
            if kind == POOL_KIND_DEVICE
            else self._create_pool(kind, len(stripe), 1)
            for kind in self._memory
        ]
        pools += [storage.create_pool(len(stripe)) for storage in self.storages]
        for pool in pools:
            if stripe_ranks and pool.spec.kind != POOL_KIND_DEVICE:
                pool.stripe = stripe
        return pools

    def _create_pool(self, kind: PoolKind.ValueType, block_bytes: int, segments: int) -> Pool:
        name, memory = kind_name(kind), self._memory[kind]
        blocks = count_blocks(name, len(memory), block_bytes)
        layout = Layout.split(blocks, block_bytes, segments)
        page_lockable = not isinstance(memory, GpuMemory)
        return MemoryPool(name, kind, self._make_region([memory], layout, page_lockable))


def _save_in_each(
    pools: list[StoragePool], metadata: bytes, on_saved: OnSaved, error: KvferryError | None
) -> None:
    """Save the metadata in one pool after another. `error` is the previous pool's result."""
    if error is not None or not pools:
        on_saved(error)
        return
    loop = asyncio.get_running_loop()
    save_in_rest = partial(_save_in_each, pools[1:], metadata, on_saved)
    pools[0].save_group_metadata(
        metadata, lambda result: loop.call_soon_threadsafe(save_in_rest, result)
    )
