"""An order to copy, checked against this worker's own pools. The leader's word is not enough."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import PoolDetached
from kvferry.memory.layout import Layout
from kvferry.types.state import route_name
from kvferry.v1.types_pb2 import POOL_KIND_HOST
from kvferry.v1.worker_pb2 import Copy, LocalBlocks
from kvferry.validation.ids import ID, Ids
from kvferry.validation.requests import check_range, has_work
from kvferry_worker.backends.disk.pool import DiskPool
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.pools import MemoryPool, Pool
from kvferry_worker.memory.region import Span


@dataclass(slots=True)
class End:
    pool: Pool
    ids: Ids

    @property
    def span(self) -> Span:
        assert isinstance(self.pool, MemoryPool)
        assert self.pool.region is not None
        return self.pool.region, self.ids

    @property
    def bytes(self) -> int:
        return len(self.ids) * self.pool.block_bytes

    def part(self, first: int, count: int) -> "End":
        return End(self.pool, self.ids[first : first + count])

    def lend(self, use: Callable[[Span], None]) -> None:
        assert isinstance(self.pool, MemoryPool)
        self.pool.lend(lambda region: use((region, self.ids)))


def scratch(
    copier: Copier, memory: NDArray[np.uint8], block_bytes: int, lasting: bool = True
) -> End:
    """Memory as blocks that lie back to back. Only what is `lasting` is worth page-locking."""
    layout = Layout.split(blocks := len(memory) // block_bytes, block_bytes)
    pool = MemoryPool("scratch", POOL_KIND_HOST, copier.region([memory], layout, lasting))
    return End(pool, np.arange(blocks, dtype=ID))


@dataclass(slots=True)
class Plan:
    """An end is None if it is the caller or, if the plan is `crossing`, another group."""

    stamp: int
    source: End | None
    target: End | None
    total_bytes: int
    priority: int
    deadline: float
    crossing: bool = False

    @property
    def route(self) -> str:
        source, target = self.source, self.target
        return route_name(
            source.pool.kind_name if source else None,
            target.pool.kind_name if target else None,
            self.crossing,
        )

    @property
    def disk(self) -> DiskPool | None:
        for end in (self.source, self.target):
            if end and isinstance(end.pool, DiskPool):
                return end.pool
        return None

    def touches(self, pool: Pool) -> bool:
        return any(end and end.pool is pool for end in (self.source, self.target))


def plan_copy(order: Copy, pools: Mapping[str, Pool]) -> Plan | None:
    """None if there is nothing to copy. Changes nothing."""
    source = order.source if order.HasField("source") else None
    target = order.target if order.HasField("target") else None
    source_ids = np.frombuffer((source or order.target).ids, ID)
    target_ids = np.frombuffer((target or order.source).ids, ID)
    if not has_work(len(source_ids), len(target_ids)):
        return None
    reads = _find(source, source_ids, pools) if source else None
    writes = _find(target, target_ids, pools) if target else None
    if reads:
        reads.pool.check_labels(reads.ids, order.source_stamps)
    either = reads or writes
    assert either is not None
    deadline, crossing = time.monotonic() + order.timeout_s, order.HasField("ticket")
    return Plan(order.stamp, reads, writes, either.bytes, order.priority, deadline, crossing)


def _find(blocks: LocalBlocks, ids: Ids, pools: Mapping[str, Pool]) -> End:
    # The leader names only pools that it was told of, so a missing one has gone since.
    if (pool := pools.get(blocks.pool)) is None:
        raise PoolDetached(f"pool {blocks.pool} has been detached")
    check_range(ids, pool.name, pool.capacity)
    return End(pool, ids)
