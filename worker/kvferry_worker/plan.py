"""An order to copy, checked against this worker's own pools. The leader's word is not enough."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from kvferry.checks import check_range, has_work
from kvferry.errors import PoolDetached
from kvferry.ids import ID, Ids
from kvferry.state import route_name
from kvferry.v1.worker_pb2 import Copy, LocalBlocks
from kvferry_worker.copying.copier import Span
from kvferry_worker.disk.pool import DiskPool
from kvferry_worker.pools import MemoryPool, Pool


@dataclass(slots=True)
class End:
    pool: Pool
    ids: Ids

    @property
    def span(self) -> Span:
        assert isinstance(self.pool, MemoryPool)
        return self.pool.region, self.ids

    def lend_block(self, index: int, use: Callable[[Span], None]) -> None:
        assert isinstance(self.pool, MemoryPool)
        self.pool.lend(lambda region: use((region, self.ids[index : index + 1])))


@dataclass(slots=True)
class Plan:
    """An end is None if it is the caller."""

    stamp: int
    source: End | None
    target: End | None
    total_bytes: int
    priority: int
    deadline: float

    @property
    def route(self) -> str:
        source, target = self.source, self.target
        return route_name(
            source.pool.kind_name if source else None, target.pool.kind_name if target else None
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
    total_bytes = len(either.ids) * either.pool.block_bytes
    deadline = time.monotonic() + order.timeout_s
    return Plan(order.stamp, reads, writes, total_bytes, order.priority, deadline)


def _find(blocks: LocalBlocks, ids: Ids, pools: Mapping[str, Pool]) -> End:
    # The leader names only pools that it was told of, so a missing one has gone since.
    if (pool := pools.get(blocks.pool)) is None:
        raise PoolDetached(f"pool {blocks.pool} has been detached")
    check_range(ids, pool.name, pool.capacity)
    return End(pool, ids)
