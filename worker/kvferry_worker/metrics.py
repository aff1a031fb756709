"""A worker's gauges, read when Prometheus asks."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvferry_worker.backends.disk.pool import DiskPool
from kvferry_worker.control.leader_connection import Link
from kvferry_worker.memory.inventory import Inventory
from kvferry_worker.transfers.executor import Copies


class WorkerGauges(Collector):
    def __init__(self, inventory: Inventory, copies: Copies, link: Link) -> None:
        self._inventory = inventory
        self._copies = copies
        self._link = link

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, value: float | None = None) -> GaugeMetricFamily:
            labels = ["pool"] if value is None else None
            return GaugeMetricFamily(f"kvferry_worker_{name}", text, value, labels)

        pools = self._inventory.pools.values()
        capacity = gauge("pool_capacity_blocks", "Blocks in a pool that the worker owns.")
        used = gauge("pool_used_blocks", "Blocks that hold something.")
        for pool in pools:
            if not pool.attached:  # engines name those
                capacity.add_metric([pool.name], pool.capacity)
                used.add_metric([pool.name], pool.used)
        yield capacity
        yield used
        yield CounterMetricFamily(
            "kvferry_worker_disk_blocks_lost",
            "Disk blocks that were found damaged or unreadable, and emptied.",
            sum(pool.lost_blocks for pool in pools if isinstance(pool, DiskPool)),
        )
        waited_s = volume.longest_wait_s if (volume := self._inventory.volume) else 0
        yield gauge("disk_wait_seconds", "The age of the oldest open call to the disk.", waited_s)
        yield gauge("attached_pools", "Pools lent by engines.", sum(p.attached for p in pools))
        yield gauge("transfers_in_flight", "Copies queued or under way.", len(self._copies))
        yield gauge("joined", "1 while the worker is a member of its group.", self._link.joined)
