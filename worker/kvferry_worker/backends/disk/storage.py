"""Presents the disk pool's files to the inventory as storage."""

import contextlib
import threading
from pathlib import Path

from kvferry.errors import FormatMismatch
from kvferry.types.format import Format, without_model_id
from kvferry_worker.backends.disk.header import Header
from kvferry_worker.backends.disk.pool import DiskPool
from kvferry_worker.backends.disk.set_aside import SetAsidePool
from kvferry_worker.backends.disk.volume import Volume
from kvferry_worker.backends.disk.watchdog import DiskWatchdog
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.storage import Storage, WantedBlocks


class DiskStorage(Storage):
    """Owns the opened volume, and the pool on it once the size of a block is known."""

    pool: DiskPool | None

    def __init__(
        self, folder: Path, size: int, configured: Header, copier: Copier, *, reset: bool
    ) -> None:
        """Open the files. `configured` is the header according to the settings."""
        self._folder, self._size, self._configured = folder, size, configured
        self._copier = copier
        # A deletion that has been stopped goes on in its thread, and a format change waits for it.
        self._set_aside_lock = threading.Lock()
        self._open(reset)

    def create_pool(self, block_bytes: int) -> DiskPool:
        self.pool = DiskPool(self.volume, block_bytes, self._copier)
        return self.pool

    def reserve(self) -> None:
        self.volume.resize(self.volume.usable_bytes, 0)

    def set_format(
        self, format: Format, block_bytes: int, stripe_ranks: tuple[int, ...] = ()
    ) -> None:
        self.volume.update_header(format=format, block_bytes=block_bytes, stripe_ranks=stripe_ranks)

    def set_aside(self, name: str) -> None:
        with self._set_aside_lock:
            if self.pool and self.pool.used:
                self.pool.finish()
                self.volume.set_aside.add(name)
                self.volume.close()
            else:
                self.volume.close()
                # The index goes first, so that no record outlives its header.
                self.volume.index.path.unlink()
                self.volume.data.path.unlink()
            self._open()

    def delete_set_aside(self) -> None:
        """Delete the files of all earlier formats. It blocks, and any thread may call it."""
        with self._set_aside_lock:
            self.volume.delete_set_aside()

    def has_set_aside(self, wanted: WantedBlocks) -> bool:
        return self._find_set_aside(wanted) is not None

    def bring_back(self, wanted: WantedBlocks) -> None:
        with self._set_aside_lock:
            if pool := self._find_set_aside(wanted):
                self.volume.set_aside.bring_back(pool)
                self.volume.close()
                self._open()

    def describe_recorded_format(self) -> str | None:
        if not self.volume.header_is_written:
            return None
        return f"the format is recorded in {self.volume.index.path}, which --disk-reset erases"

    def check_stalled(self, heartbeat_timeout_s: float) -> bool:
        return self._watchdog.check_stalled(heartbeat_timeout_s)

    def _open(self, reset: bool = False) -> None:
        self.volume = volume = Volume(self._folder, self._size, self._configured, reset)
        self.pool = None
        self.format = volume.header.format
        self.block_bytes = volume.header.block_bytes
        self.stripe_ranks = volume.header.stripe_ranks
        self.has_recorded_format = volume.header is not self._configured
        self.group_metadata = bytes.fromhex(volume.header.memo)
        self._watchdog = DiskWatchdog(volume)

    def _find_set_aside(self, wanted: WantedBlocks) -> SetAsidePool | None:
        """Return the newest set-aside pool that has these blocks, and that the settings allow."""
        for pool in reversed(self.volume.set_aside.pools):
            header = pool.header
            if (
                pool.name.startswith(wanted.name)
                and without_model_id(header.format) == without_model_id(wanted.format)
                and header.block_bytes == wanted.block_bytes
                and wanted.model_id in (None, header.format.model_id)
            ):
                with contextlib.suppress(FormatMismatch):
                    header.check_compatible(self._configured)
                    return pool
        return None
