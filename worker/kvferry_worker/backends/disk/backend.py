"""Plans copies to, from and within the disk pool, and removals. It also opens that pool."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvferry.types.format import Format
from kvferry.v1.worker_pb2 import Hello
from kvferry_worker.backends.disk.header import Header
from kvferry_worker.backends.disk.pool import DiskPool
from kvferry_worker.backends.disk.removal import DeleteEarlierFormats, plan_removal
from kvferry_worker.backends.disk.storage import DiskStorage
from kvferry_worker.backends.interface import Backend, CopySpec, Plan, plan_whole_blocks
from kvferry_worker.memory.pools import MemoryPool

_CHUNK_BYTES = 256 << 10


class DiskBackend(Backend):
    """Copies whole blocks on the disk pool's own threads, so that a hung disk delays no others."""

    _storage: DiskStorage | None = None  # This stays None without --disk-dir.

    def accepts(self, copy: CopySpec) -> bool:
        source, target = copy.source, copy.target
        if copy.removal is not None:
            if target is None:
                return copy.removal.from_disk and self._storage is not None
            return isinstance(target.pool, DiskPool) and len(target.ids) > 0
        if source is None or target is None:
            return False
        pools = source.pool, target.pool
        uses_disk = any(isinstance(pool, DiskPool) for pool in pools)
        return uses_disk and all(isinstance(pool, DiskPool | MemoryPool) for pool in pools)

    def plan(self, copy: CopySpec) -> Plan:
        source, target, stamp = copy.source, copy.target, copy.stamp
        if copy.removal is not None:
            assert self._storage is not None
            if target is None:
                return DeleteEarlierFormats(self._storage)
            return plan_removal(target, overwrite=copy.removal.from_disk)
        assert source is not None
        assert target is not None
        disk = target.pool if isinstance(target.pool, DiskPool) else source.pool
        assert isinstance(disk, DiskPool)

        def copy_blocks(first: int, count: int) -> None:
            sources, targets = source.part(first, count), target.part(first, count)
            if target.pool is disk:
                disk.write_blocks(sources, targets.ids, stamp)
            else:
                disk.read_blocks(sources.ids, targets)

        blocks_per_chunk = max(_CHUNK_BYTES // disk.block_bytes, 1)
        return plan_whole_blocks(copy, copy_blocks, blocks_per_chunk, disk.scheduler)

    def open_storage(self, format: Format, block_bytes: int) -> DiskStorage | None:
        settings = self._settings
        if settings.disk_dir:
            configured = [name for name, value in vars(format).items() if value]
            wanted = Header(
                settings.group, settings.rank, settings.ranks, block_bytes, format, configured
            )
            self._storage = DiskStorage(
                settings.disk_dir,
                settings.disk_size,
                wanted,
                self._copier,
                reset=settings.disk_reset,
            )
        return self._storage

    def describe(self, hello: Hello) -> None:
        if self._storage:
            hello.disk_mode = self._storage.volume.mode

    def collect_metrics(self) -> Iterator[Metric]:
        storage = self._storage
        yield CounterMetricFamily(
            "kvferry_worker_disk_blocks_lost",
            "Disk blocks that were found damaged or unreadable, and emptied.",
            storage.pool.lost_blocks if storage and storage.pool else 0,
        )
        yield GaugeMetricFamily(
            "kvferry_worker_disk_wait_seconds",
            "How long the oldest unfinished call to the disk has taken so far.",
            storage.volume.longest_wait_s if storage else 0,
        )
