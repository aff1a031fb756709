"""Blocks in the slots of the data file, each with a record in the index file.

A record is cleared before its slot is written, and set after: so whenever the worker is killed, a
block is whole or empty. Nothing is synced. What a power loss leaves is caught by the checksum.
The event loop touches only the copy of the records that is in memory, since a disk can hang.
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
from kvferry.validation.ids import ID, STAMP, Ids, distinct
from kvferry_worker.backends.disk.file import ALIGNMENT
from kvferry_worker.backends.disk.header import HEADER_BYTES
from kvferry_worker.backends.disk.volume import Volume
from kvferry_worker.memory.pools import Pool, count_blocks
from kvferry_worker.transfers.scheduler import Job, Scheduler

log = logging.getLogger("kvferry.worker")

_RECORD = np.dtype([("stamp", STAMP), ("checksum", "<u8"), ("note", BLOCK_METADATA)])
_RECORDS_PER_PAGE = ALIGNMENT // _RECORD.itemsize
# Enough requests under way to keep a disk busy, each of which may need a slot of memory.
_BYTES_UNDER_WAY = 64 << 20
_MIN_THREADS, _MAX_THREADS = 2, 16


class DiskPool(Pool):
    """`read`, `write` and `commit` are for the threads of `scheduler`. A slot is aligned memory."""

    def __init__(self, volume: Volume, block_bytes: int) -> None:
        self.slot_bytes = -(-block_bytes // ALIGNMENT) * ALIGNMENT
        # Slots that lie at multiples of their size straddle fewer of a disk's own large units.
        self._padding = -HEADER_BYTES % self.slot_bytes
        room = max(volume.room_bytes - self._padding, 0)
        capacity = count_blocks("disk", room, self.slot_bytes + _RECORD.itemsize)
        super().__init__("disk", POOL_KIND_DISK, capacity, block_bytes)
        threads = min(max(_BYTES_UNDER_WAY // self.slot_bytes, _MIN_THREADS), _MAX_THREADS)
        self.scheduler = Scheduler(threads, "disk")
        self.lost_blocks = 0
        self._volume = volume
        self._checksums = np.zeros(capacity, _RECORD["checksum"])
        self._recording = threading.Lock()
        self._stale_pages: set[int] = set()
        self._flush_is_queued = False
        self._load_records()
        volume.resize(self._padding + capacity * self.slot_bytes, capacity * _RECORD.itemsize)

    def read(self, block: int, slot: memoryview) -> None:
        if not (stamp := int(self._labels[block])):
            raise BlockEmpty(f"block {block} of pool disk holds nothing", pool="disk", id=block)
        try:
            whole = self._volume.data.read_into(self._offset(block), slot)
        except OSError as error:
            raise self._lose(block, IoError, f"cannot be read: {error.strerror}") from None
        if not whole or self._checksum(block, stamp, slot) != self._checksums[block]:
            raise self._lose(block, ChecksumMismatch, "is damaged")

    def write(self, block: int, slot: memoryview, stamp: int) -> None:
        """Forget the block first, and commit it afterwards."""
        self._seal()
        self._flush([block])
        self._checksums[block] = self._checksum(block, stamp, slot)
        try:
            self._volume.data.write(self._offset(block), slot)
        except OSError as error:
            cause = f"cannot write block {block} to {self._volume.data.path}: {error.strerror}"
            raise IoError(cause, pool="disk", id=block) from None

    def commit(self, ids: Ids, stamp: int) -> None:
        self.label(ids, stamp)
        self._mark_stale(ids)
        self._flush(ids)

    def forget(self, ids: Ids) -> None:
        super().forget(ids)
        self._mark_stale(ids)
        if not self._flush_is_queued:
            self._flush_is_queued = True
            self._run_first(self._flush_in_turn, self._flush_has_ended)

    def seal_soon(self, done: Callable[[KvferryError | None], object]) -> None:
        """Bring the headers up to date. `done` is called on another thread."""
        self._run_first(self._seal, done)

    def _run_first(
        self, task: Callable[[], None], done: Callable[[KvferryError | None], object]
    ) -> None:
        first = limits.MAX_PRIORITY + 1
        self.scheduler.submit(
            Job(lambda *_: task(), 1, 1, first, math.inf, lambda j: done(j.error))
        )

    def _seal(self) -> None:
        if not self._volume.sealed:
            self._flush(range(self.capacity))
            self._volume.seal()

    def _offset(self, block: int) -> int:
        return HEADER_BYTES + self._padding + block * self.slot_bytes

    def _checksum(self, block: int, stamp: int, slot: memoryview) -> int:
        seed = xxh3_64_intdigest(
            struct.pack("<QQ", block, stamp) + self.notes.rows[block].tobytes()
        )
        return xxh3_64_intdigest(slot[: self.block_bytes], seed)

    def _lose(self, block: int, kind: type[KvferryError], why: str) -> KvferryError:
        with self._recording:
            self.lost_blocks += bool(self._labels[block])
            self.forget(np.array([block], ID))
        return kind(f"block {block} of {self._volume.data.path} {why}", pool="disk", id=block)

    def _load_records(self) -> None:
        index = self._volume.index
        count = max(index.size - HEADER_BYTES, 0) // _RECORD.itemsize
        records = np.zeros(count, _RECORD)
        pages = records.view(np.uint8).data
        try:
            index.read_into(HEADER_BYTES, pages)
        except OSError:
            for start in range(0, len(pages), ALIGNMENT):
                with contextlib.suppress(OSError):  # its blocks are empty
                    index.read_into(HEADER_BYTES + start, pages[start : start + ALIGNMENT])
        self._check_cut_off(records[self.capacity :])
        self._labels[:count] = records["stamp"][: self.capacity]
        self._checksums[:count] = records["checksum"][: self.capacity]
        self.notes.put(slice(count), records["note"][: self.capacity].tobytes())

    def _check_cut_off(self, records: NDArray[np.void]) -> None:
        """Refuse a smaller size if it would lose blocks that were written by id.

        A block with a note is a cache's, which can do without it.
        """
        held, path = records["stamp"] != 0, self._volume.index.path
        if len(by_id := np.flatnonzero(held & (records["note"] == np.zeros(1, BLOCK_METADATA)))):
            slots_bytes = (self.capacity + by_id[-1] + 1) * (self.slot_bytes + _RECORD.itemsize)
            raise InvalidLayout(
                f"a smaller --disk-size would lose {len(by_id):,} blocks of {path} that were"
                f" written by id; give {2 * HEADER_BYTES + self._padding + slots_bytes} or more,"
                " or --disk-reset to erase the whole pool"
            )
        if count := np.count_nonzero(held):
            log.warning("the smaller --disk-size drops %d cached blocks of %s", count, path)

    def _mark_stale(self, ids: Ids) -> None:
        self._stale_pages.update(distinct(ids // _RECORDS_PER_PAGE).tolist())

    def _flush_in_turn(self) -> None:
        self._flush_is_queued = False
        self._flush([])

    def _flush_has_ended(self, error: KvferryError | None) -> None:
        if error:  # It may never have run, as when no thread could be started.
            self._flush_is_queued = False

    def _flush(self, needed: Iterable[int]) -> None:
        """Bring the index up to date. A page that cannot be written fails its own blocks alone."""
        failed = {}
        with self._recording:
            for page in sorted(self._stale_pages):
                self._stale_pages.remove(page)  # first, as it may change again meanwhile
                try:
                    self._write_page(page)
                except OSError as error:
                    self._stale_pages.add(page)
                    failed[page] = error.strerror
        for block in needed if failed else ():
            if (page := block // _RECORDS_PER_PAGE) in failed:
                cause = f"cannot write to {self._volume.index.path}: {failed[page]}"
                raise IoError(cause, pool="disk", id=block)

    def _write_page(self, page: int) -> None:
        blocks = slice(page * _RECORDS_PER_PAGE, (page + 1) * _RECORDS_PER_PAGE)
        records = np.empty(len(self._labels[blocks]), _RECORD)
        records["stamp"], records["checksum"] = self._labels[blocks], self._checksums[blocks]
        records["note"] = self.notes.rows[blocks]
        self._volume.index.write(HEADER_BYTES + page * ALIGNMENT, records.tobytes())
