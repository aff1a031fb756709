"""The disk pool: each block has a slot in the data file and a record in the index file.

A record holds the block's label and its checksum. It is cleared before the slot is written and set
afterwards, so a block is either whole or empty whenever the worker is killed. Blocks are not
synced: the checksum catches whatever a power loss leaves behind.

The records are also kept in memory. The event loop touches only that copy, because a disk can hang,
and the pool's threads write the changed (dirty) pages of it to the index file.
"""

import contextlib
import logging
import math
import struct
import threading
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvferry.errors import BlockEmpty, ChecksumMismatch, InvalidLayout, IoError, KvferryError
from kvferry.types.block_metadata import BLOCK_METADATA
from kvferry.v1.types_pb2 import POOL_KIND_DISK
from kvferry.validation import limits
from kvferry.validation.ids import ID, Ids, distinct
from kvferry_worker.backends.disk.file import ALIGNMENT
from kvferry_worker.backends.disk.geometry import RECORD, Geometry
from kvferry_worker.backends.disk.header import HEADER_BYTES
from kvferry_worker.backends.disk.staging import StagingBuffers, views_in_place
from kvferry_worker.backends.disk.volume import Volume
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.pools import PoolBlocks, count_blocks
from kvferry_worker.memory.storage import StoragePool
from kvferry_worker.threads.scheduler import Job, Scheduler

log = logging.getLogger("kvferry.worker")

_RECORDS_PER_PAGE = ALIGNMENT // RECORD.itemsize
_MAX_PAGES_PER_WRITE = 256
# There are enough threads to keep this many bytes in flight, which keeps a disk busy. More would
# waste memory, since each thread may need a staging buffer.
_BYTES_IN_FLIGHT = 64 << 20
_MIN_THREADS, _MAX_THREADS = 2, 16


class DiskPool(StoragePool):
    """Owns the slots and records of a volume, and the threads (`scheduler`) that do its I/O.

    A slot is written only after its old record has been cleared in the index file.
    """

    def __init__(self, volume: Volume, block_bytes: int, copier: Copier) -> None:
        """Load the records, and resize the files to fit a whole number of blocks. This blocks."""
        self._geometry = geometry = Geometry(block_bytes)
        self._slot_bytes = slot_bytes = geometry.slot_bytes
        usable_bytes = max(volume.usable_bytes - geometry.data_bytes(0), 0)
        capacity = count_blocks("disk", usable_bytes, geometry.bytes_per_block)
        super().__init__("disk", POOL_KIND_DISK, capacity, block_bytes)
        threads = min(max(_BYTES_IN_FLIGHT // slot_bytes, _MIN_THREADS), _MAX_THREADS)
        self.scheduler = Scheduler(threads, "disk")
        self.lost_blocks = 0
        self._volume = volume
        self._staging = StagingBuffers(copier, block_bytes, slot_bytes)
        self._checksums = np.zeros(capacity, RECORD["checksum"])
        self._index_lock = threading.Lock()
        self._dirty_pages: set[int] = set()
        self._flush_is_queued = False
        self._load_records()
        blocks_in_use = self._count_up_to_last_block()
        needed = geometry.data_bytes(blocks_in_use) if blocks_in_use else 0
        volume.resize(geometry.data_bytes(capacity), geometry.index_bytes(capacity), needed)

    def read_blocks(self, ids: Ids, target: PoolBlocks) -> None:
        if views := views_in_place(target, self._slot_bytes):
            for block, view in zip(ids.tolist(), views, strict=True):
                self._read_slot(block, view)
            return
        staged = self._staging.view()
        for position, block in enumerate(ids.tolist()):
            self._read_slot(block, staged)
            self._staging.copy_to(target.part(position, 1))

    def write_blocks(self, source: PoolBlocks, ids: Ids, stamp: int) -> None:
        if views := views_in_place(source, self._slot_bytes):
            for block, view in zip(ids.tolist(), views, strict=True):
                self._write_slot(block, view, stamp)
            return
        staged = self._staging.view()
        for position, block in enumerate(ids.tolist()):
            if source.pool is self:
                self._read_slot(int(source.ids[position]), staged)
            else:
                self._staging.copy_from(source.part(position, 1))
            self._write_slot(block, staged, stamp)

    def commit(self, ids: Ids, stamp: int) -> None:
        self.set_stamps(ids, stamp)
        self._mark_dirty(ids)
        self._flush_index(ids)

    def remove_blocks(self, ids: Ids, overwrite: bool) -> None:
        """Durably erase the records of blocks that have no label, and with `overwrite` their slots.

        The ids must ascend.
        """
        volume = self._volume
        self._checksums[ids] = 0
        self._mark_dirty(ids)
        self._flush_index(ids.tolist())
        try:
            volume.index.sync()
            if overwrite:
                for run in np.split(ids, np.flatnonzero(np.diff(ids) != 1) + 1):
                    volume.data.zero(self._slot_offset(int(run[0])), len(run) * self._slot_bytes)
                volume.data.sync()
        except OSError as error:
            raise IoError(f"cannot erase blocks in {volume.folder}: {error.strerror}") from None

    def clear_stamps(self, ids: Ids) -> None:
        """Mark these blocks as empty now, and clear their records on disk in the background."""
        super().clear_stamps(ids)
        self._mark_dirty(ids)
        if not self._flush_is_queued:
            self._flush_is_queued = True
            self._run_before_copies(self._run_queued_flush, self._on_queued_flush_done)

    def save_group_metadata(
        self, metadata: bytes, on_done: Callable[[KvferryError | None], object]
    ) -> None:
        self._volume.update_header(memo=metadata.hex())
        self._run_before_copies(self._write_header_if_changed, on_done)

    def finish(self) -> None:
        """Save all the labels, and cut the files off after the last block. No copy may follow."""
        self._flush_index(range(self.capacity))
        self._write_header_if_changed()
        blocks, volume = self._count_up_to_last_block(), self._volume
        with self._index_lock:
            volume.index.truncate_to(HEADER_BYTES + self._geometry.index_bytes(blocks))
        volume.data.truncate_to(self._slot_offset(blocks))

    def _count_up_to_last_block(self) -> int:
        """Return how many slots lie before the end of the last block that is not empty."""
        filled = np.flatnonzero(self._stamps)
        return int(filled[-1]) + 1 if len(filled) else 0

    def _read_slot(self, block: int, buffer: memoryview) -> None:
        """Read one block into aligned memory, and verify it. A bad block is marked as empty."""
        stamp = int(self._stamps[block])
        if not stamp:
            raise BlockEmpty(f"block {block} of pool disk holds nothing", pool="disk", id=block)
        try:
            complete = self._volume.data.read_into(self._slot_offset(block), buffer)
        except OSError as error:
            raise self._mark_damaged(block, IoError, f"cannot be read: {error.strerror}") from None
        if not complete or self._checksum(block, stamp, buffer) != self._checksums[block]:
            raise self._mark_damaged(block, ChecksumMismatch, "is damaged")

    def _write_slot(self, block: int, buffer: memoryview, stamp: int) -> None:
        """Write one block from aligned memory. Its stamp must have been cleared."""
        self._write_header_if_changed()
        self._volume.grow(self._geometry.data_bytes(block + 1))
        self._flush_index([block])  # The old record must be gone before the slot changes.
        self._checksums[block] = self._checksum(block, stamp, buffer)
        try:
            self._volume.data.write(self._slot_offset(block), buffer)
        except OSError as error:
            cause = f"cannot write block {block} to {self._volume.data.path}: {error.strerror}"
            raise IoError(cause, pool="disk", id=block) from None

    def _run_before_copies(
        self, task: Callable[[], None], on_done: Callable[[KvferryError | None], object]
    ) -> None:
        """Run `task` on one of the pool's threads, ahead of every queued copy."""
        job = Job(
            run_chunk=lambda *_: task(),
            total_bytes=1,
            chunk_bytes=1,
            priority=limits.MAX_PRIORITY + 1,
            deadline=math.inf,
            on_ended=lambda job: on_done(job.error),
        )
        self.scheduler.submit(job)

    def _write_header_if_changed(self) -> None:
        if not self._volume.header_is_written:
            # Cleared records go first, or old blocks could be found under the new header.
            self._flush_index(range(self.capacity))
            self._volume.write_header()

    def _slot_offset(self, block: int) -> int:
        return HEADER_BYTES + self._geometry.data_bytes(block)

    def _checksum(self, block: int, stamp: int, buffer: memoryview) -> int:
        """Hash a block together with its id and label, so that a misplaced block fails too."""
        identity = struct.pack("<QQ", block, stamp) + self.block_metadata.rows[block].tobytes()
        return xxh3_64_intdigest(buffer[: self.block_bytes], xxh3_64_intdigest(identity))

    def _mark_damaged(
        self, block: int, error_class: type[KvferryError], cause: str
    ) -> KvferryError:
        """Count a bad block and mark it as empty. Return the error to raise."""
        with self._index_lock:
            self.lost_blocks += bool(self._stamps[block])
            self.clear_stamps(np.array([block], ID))
        message = f"block {block} of {self._volume.data.path} {cause}"
        return error_class(message, pool="disk", id=block)

    def _load_records(self) -> None:
        """Read the index file into memory. Records that cannot be read count as empty."""
        index = self._volume.index
        count = max(index.size - HEADER_BYTES, 0) // RECORD.itemsize
        records = np.zeros(count, RECORD)
        pages = records.view(np.uint8).data
        try:
            index.read_into(HEADER_BYTES, pages)
        except OSError:
            # Read page by page, so that an unreadable page empties only its own blocks.
            for start in range(0, len(pages), ALIGNMENT):
                with contextlib.suppress(OSError):
                    index.read_into(HEADER_BYTES + start, pages[start : start + ALIGNMENT])
        self._check_shrinking(records[self.capacity :])
        kept = records[: self.capacity]
        self._stamps[:count] = kept["stamp"]
        self._checksums[:count] = kept["checksum"]
        self.block_metadata.put(slice(count), kept["metadata"].tobytes())

    def _check_shrinking(self, dropped: NDArray[np.void]) -> None:
        """Refuse a smaller --disk-size if the dropped records include blocks written by id.

        A block with metadata belongs to the prefix cache, which can do without it.
        """
        path = self._volume.index.path
        in_use = dropped["stamp"] != 0
        has_no_metadata = dropped["metadata"] == np.zeros(1, BLOCK_METADATA)
        by_id = np.flatnonzero(in_use & has_no_metadata)
        if len(by_id):
            blocks = self.capacity + int(by_id[-1]) + 1
            size = self._slot_offset(blocks) + HEADER_BYTES + self._geometry.index_bytes(blocks)
            raise InvalidLayout(
                f"a smaller --disk-size would lose {len(by_id):,} blocks of {path} that were"
                f" written by id; give {size} or more,"
                " or --disk-reset to erase the whole pool"
            )
        if count := np.count_nonzero(in_use):
            log.warning("the smaller --disk-size drops %d cached blocks of %s", count, path)

    def _mark_dirty(self, ids: Ids) -> None:
        self._dirty_pages.update(distinct(ids // _RECORDS_PER_PAGE).tolist())

    def _run_queued_flush(self) -> None:
        self._flush_is_queued = False
        self._flush_index([])

    def _on_queued_flush_done(self, error: KvferryError | None) -> None:
        if error:  # The flush may never have run, as when no thread could be started.
            self._flush_is_queued = False

    def _flush_index(self, needed_blocks: Iterable[int]) -> None:
        """Write every dirty page of the index.

        Raise IoError only if a page that failed has the record of one of `needed_blocks`, so that
        a bad sector affects no other blocks.
        """
        failures: dict[int, str | None] = {}  # The cause, by page.
        with self._index_lock:
            runs = _consecutive_runs(sorted(self._dirty_pages))
            while runs:
                pages = runs.pop()
                # The pages are marked clean first, because they may change again during the write.
                self._dirty_pages.difference_update(pages)
                try:
                    self._write_index_pages(pages)
                except OSError as error:
                    self._dirty_pages.update(pages)
                    if len(pages) == 1:
                        failures[pages[0]] = error.strerror
                    else:
                        runs += [range(page, page + 1) for page in pages]
        if not failures:
            return
        for block in needed_blocks:
            page = block // _RECORDS_PER_PAGE
            if page in failures:
                cause = f"cannot write to {self._volume.index.path}: {failures[page]}"
                raise IoError(cause, pool="disk", id=block)

    def _write_index_pages(self, pages: range) -> None:
        blocks = slice(pages.start * _RECORDS_PER_PAGE, pages.stop * _RECORDS_PER_PAGE)
        records = np.empty(len(self._stamps[blocks]), RECORD)
        records["stamp"] = self._stamps[blocks]
        records["checksum"] = self._checksums[blocks]
        records["metadata"] = self.block_metadata.rows[blocks]
        self._volume.index.write(HEADER_BYTES + pages.start * ALIGNMENT, records.tobytes())


def _consecutive_runs(pages: list[int]) -> list[range]:
    """Group rising page numbers into runs that can each be written with one call."""
    runs: list[range] = []
    for page in pages:
        if runs and runs[-1].stop == page and len(runs[-1]) < _MAX_PAGES_PER_WRITE:
            runs[-1] = range(runs[-1].start, page + 1)
        else:
            runs.append(range(page, page + 1))
    return runs
