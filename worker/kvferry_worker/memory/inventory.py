"""The pools that a worker has, and the format that they all share.

Memory and disk space are taken at start. They are cut into blocks once their size is known: from
the settings, the disk pool's files, or else the first engine that attaches.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import FormatMismatch, KvferryError, PoolExists, clone_error
from kvferry.memory.layout import Layout
from kvferry.types.format import Format, check_same_format, encode_format, merge_formats, mismatch
from kvferry.types.state import kind_name
from kvferry.v1.types_pb2 import POOL_KIND_DEVICE, PoolKind
from kvferry.v1.worker_pb2 import Holdings
from kvferry.validation import limits
from kvferry_worker.backends.disk.pool import DiskPool
from kvferry_worker.backends.disk.volume import Volume
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.gpu import GpuMemory, lock
from kvferry_worker.memory.pools import MemoryPool, Pool, count_blocks


@dataclass(frozen=True)
class Addition:
    """A change to the inventory that has been checked, and not yet made."""

    format: Format
    block_bytes: int
    pools: list[Pool]
    page_locked: bool

    def describe(self) -> Holdings:
        specs = [pool.spec for pool in self.pools]
        return Holdings(
            format=encode_format(self.format),
            block_bytes=self.block_bytes,
            pools=specs,
            page_locked=self.page_locked,
        )


class Inventory:
    def __init__(
        self,
        copier: Copier,
        format: Format,
        memory: dict[PoolKind.ValueType, NDArray[np.uint8] | GpuMemory],
        volume: Volume | None = None,
    ) -> None:
        self.format = self._configured = format
        self.block_bytes = 0
        self.pools: dict[str, Pool] = {}
        self._copier = copier
        self._memory = memory
        self._page_locked = False
        self.volume = volume
        self.memo = bytes.fromhex(volume.header.memo) if volume else b""

    def prepare(
        self, format: Format, block_bytes: int, attached: Sequence[Pool] = (), segments: int = 1
    ) -> Addition:
        """The first call may wait for the disk, so keep it off the event loop."""
        try:
            merged = self._merge(format, block_bytes)
        except FormatMismatch as error:
            if self.volume is None or not self.volume.sealed:
                raise
            cause = f"{error}; so says {self.volume.index.path}, which --disk-reset erases"
            raise clone_error(error, cause) from None
        pools: list[Pool] = []
        if not self.block_bytes:
            pools += [self._cut(kind, block_bytes, segments) for kind in self._memory]
            pools += [DiskPool(self.volume, block_bytes)] if self.volume else []
        for pool in attached:
            if pool.name in [*self.pools, *(other.name for other in pools)]:
                raise PoolExists(f"the worker already has a pool {pool.name}")
            pools.append(pool)
        limits.POOLS_PER_WORKER.check(len(self.pools) + len(pools))
        for pool in attached:
            if pool.gpu is not None:
                self.page_lock(pool.gpu)
        return Addition(merged, block_bytes, pools, self._page_locked)

    def page_lock(self, gpu: int) -> None:
        """Now, so that no transfer pays for it. It may take a second for each few GiB."""
        for memory in self._memory.values():
            if not isinstance(memory, GpuMemory):
                lock(gpu, memory)
        self._page_locked = True

    def add(self, addition: Addition) -> None:
        self.format, self.block_bytes = addition.format, addition.block_bytes
        self.pools.update({pool.name: pool for pool in addition.pools})
        if self.volume:
            self.volume.describe(format=self.format, block_bytes=self.block_bytes)

    def keep(self, memo: bytes, done: Callable[[KvferryError | None], object]) -> None:
        """`done` is called once the memo would survive what the blocks do."""
        self.memo = memo
        if self.volume and isinstance(disk := self.pools.get("disk"), DiskPool):
            self.volume.describe(memo=memo.hex())
            loop = asyncio.get_running_loop()
            disk.seal_soon(lambda error: loop.call_soon_threadsafe(done, error))
        else:
            done(None)

    def describe(self) -> Holdings:
        pools = list(self.pools.values())
        return Addition(self.format, self.block_bytes, pools, self._page_locked).describe()

    def _merge(self, format: Format, block_bytes: int) -> Format:
        merged = merge_formats(self.format, format)
        if any(pool.attached or pool.used for pool in list(self.pools.values())):
            # What is here was made under the format as it stood: no more stated, and no less.
            check_same_format(self.format, merge_formats(self._configured, format))
        if self.block_bytes not in (0, block_bytes):
            raise mismatch("block_bytes", self.block_bytes, block_bytes)
        return merged

    def _cut(self, kind: PoolKind.ValueType, block_bytes: int, segments: int) -> Pool:
        name, memory = kind_name(kind), self._memory[kind]
        blocks = count_blocks(name, len(memory), block_bytes)
        layout = Layout.split(blocks, block_bytes, segments if kind == POOL_KIND_DEVICE else 1)
        lockable = not isinstance(memory, GpuMemory)
        return MemoryPool(name, kind, self._copier.region([memory], layout, lockable))
