"""Presents the disk pool's files to the inventory as storage."""

from kvferry.types.format import Format
from kvferry_worker.backends.disk.pool import DiskPool
from kvferry_worker.backends.disk.volume import Volume
from kvferry_worker.backends.disk.watchdog import DiskWatchdog
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.storage import Storage


class DiskStorage(Storage):
    """Owns the opened volume, and the pool on it once the size of a block is known."""

    def __init__(self, volume: Volume, copier: Copier) -> None:
        self.volume = volume
        self.pool: DiskPool | None = None
        self.format = volume.header.format
        self.block_bytes = volume.header.block_bytes
        self.group_metadata = bytes.fromhex(volume.header.memo)
        self._copier = copier
        self._watchdog = DiskWatchdog(volume)

    def create_pool(self, block_bytes: int) -> DiskPool:
        self.pool = DiskPool(self.volume, block_bytes, self._copier)
        return self.pool

    def reserve(self) -> None:
        self.volume.resize(self.volume.usable_bytes, 0)

    def set_format(self, format: Format, block_bytes: int) -> None:
        self.volume.update_header(format=format, block_bytes=block_bytes)

    def describe_recorded_format(self) -> str | None:
        if not self.volume.header_is_written:
            return None
        return f"the format is recorded in {self.volume.index.path}, which --disk-reset erases"

    def check_stalled(self, heartbeat_timeout_s: float) -> bool:
        return self._watchdog.check_stalled(heartbeat_timeout_s)
