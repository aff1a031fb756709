"""The metrics that describe a worker's current state."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvferry_worker.backends.interface import Backend
from kvferry_worker.control.leader_connection import LeaderConnection
from kvferry_worker.memory.inventory import Inventory
from kvferry_worker.transfers.executor import CopyExecutor


class WorkerCollector(Collector):
    """Reads the worker's state each time that Prometheus scrapes it."""

    def __init__(
        self,
        inventory: Inventory,
        backends: Sequence[Backend],
        executor: CopyExecutor,
        leader: LeaderConnection,
    ) -> None:
        self._inventory = inventory
        self._backends = backends
        self._executor = executor
        self._leader = leader

    def collect(self) -> Iterator[Metric]:
        pools = self._inventory.pools.values()
        capacity = _gauge_by_pool("pool_capacity_blocks", "Blocks in a pool that the worker owns.")
        used = _gauge_by_pool("pool_used_blocks", "Blocks that hold something.")
        for pool in pools:
            # Engines choose the names of attached pools, which would make the labels unbounded.
            if not pool.attached:
                capacity.add_metric([pool.name], pool.capacity)
                used.add_metric([pool.name], pool.used)
        yield capacity
        yield used
        for backend in self._backends:
            yield from backend.collect_metrics()
        attached = sum(pool.attached for pool in pools)
        yield _gauge("attached_pools", "Pools that engines have attached.", attached)
        yield _gauge("transfers_in_flight", "Copies queued or running.", len(self._executor))
        yield _gauge("joined", "1 while the worker is a member of its group.", self._leader.joined)


def _gauge(name: str, help_text: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"kvferry_worker_{name}", help_text, value)


def _gauge_by_pool(name: str, help_text: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"kvferry_worker_{name}", help_text, labels=["pool"])
