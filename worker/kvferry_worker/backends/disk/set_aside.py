"""Keeps the disk pools of a worker's earlier formats, for as long as there is room for them.

When a group changes its format, the pool's files `GROUP.RANK.index` and `GROUP.RANK.data` are
renamed to `GROUP.RANK@SERIAL-NAME.index` and `.data`. They keep their header, so their blocks can
only ever be read in their own format. The pool in use takes their space as it fills, from their
ends. A mistaken start thus costs about as many old blocks as it writes new ones.

A pool is set aside by renaming first its index and then its data, is brought back in the opposite
order, and is erased index first. So after a kill, an index without its data belongs with the data
file in use, and a data file without its index is waste.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from kvferry_worker.backends.disk.file import File
from kvferry_worker.backends.disk.geometry import Geometry
from kvferry_worker.backends.disk.header import HEADER_BYTES, Header

log = logging.getLogger("kvferry.worker")

_MAX_POOLS = 8


@dataclass(eq=False)
class SetAsidePool:
    """The two files of one earlier format. `size` is the bytes that they take together."""

    serial: int
    name: str  # The leader chose it, and finds the pool again by it.
    header: Header
    index: Path
    size: int

    @property
    def data(self) -> Path:
        return self.index.with_suffix(".data")


class SetAsidePools:
    """Owns one worker's set-aside files. `pools` lists them, oldest first.

    Only `pools` and `size` may be read on the event loop. The methods block, raise OSError, and
    must not run at the same time as each other.
    """

    def __init__(self, index: Path) -> None:
        """Repair a move that a kill has interrupted. `index` is that of the pool in use."""
        self.pools: list[SetAsidePool] = []
        self._index, self._data = index, index.with_suffix(".data")
        for path, _, _ in self._find_files(".index"):
            if not (path.with_suffix(".data").exists() or index.exists()):
                with closing(File(self._data)):  # This fails if a live worker is making the move.
                    path.rename(index)

    @property
    def size(self) -> int:
        return sum(pool.size for pool in self.pools)

    def load(self) -> None:
        """Find the pools, and erase files that are not whole. The files in use must be locked."""
        pools = []
        for index, serial, name in self._find_files(".index"):
            data = index.with_suffix(".data")
            if data.exists() and (header := _read_header(index) or _read_header(data)):
                size = index.stat().st_size + data.stat().st_size
                pools.append(SetAsidePool(serial, name, header, index, size))
            else:
                index.unlink()
        for data, _, _ in self._find_files(".data"):
            if not data.with_suffix(".index").exists():
                data.unlink()
        self.pools = sorted(pools, key=lambda pool: pool.serial)

    def erase_all(self) -> None:
        """Erase all the files, whatever they hold."""
        for suffix in (".index", ".data"):
            for path, _, _ in self._find_files(suffix):
                path.unlink()
        self.pools = []

    def add(self, name: str) -> None:
        """Set the files in use aside, which leaves none in use."""
        if len(self.pools) >= _MAX_POOLS:
            self._erase(min(self.pools, key=lambda pool: pool.size))
        serial = self.pools[-1].serial + 1 if self.pools else 1
        index = self._index.with_name(f"{self._index.stem}@{serial}-{name}.index")
        _move(self._index, index)
        _move(self._data, index.with_suffix(".data"))

    def bring_back(self, pool: SetAsidePool) -> None:
        """Put a pool in the place of the files in use, which must hold nothing."""
        self._index.unlink()
        _move(pool.data, self._data)
        _move(pool.index, self._index)

    def shrink_to(self, size: int) -> None:
        """Drop blocks, from the oldest pool on, until all the files take at most `size` bytes."""
        while self.pools and self.size > size:
            pool = self.pools[0]
            geometry = Geometry(pool.header.stored_bytes)
            room = pool.size - (self.size - size) - 2 * HEADER_BYTES - geometry.data_bytes(0)
            blocks = room // geometry.bytes_per_block
            if blocks <= 0:
                self._erase(pool)
                continue
            # The index is truncated first, so that a kill leaves no record whose slot is gone.
            ends = {
                pool.index: geometry.index_bytes(blocks),
                pool.data: geometry.data_bytes(blocks),
            }
            for path, end in ends.items():
                with closing(File(path)) as file:
                    file.truncate_to(HEADER_BYTES + end)
            pool.size = sum(path.stat().st_size for path in ends)

    def _erase(self, pool: SetAsidePool) -> None:
        pool.index.unlink(missing_ok=True)
        pool.data.unlink(missing_ok=True)
        self.pools = [other for other in self.pools if other is not pool]
        log.info("the last blocks of an earlier format are gone", extra={"file": str(pool.data)})

    def _find_files(self, suffix: str) -> Iterator[tuple[Path, int, str]]:
        """Yield the path, the serial number and the name of each set-aside file of one kind."""
        for path in sorted(self._index.parent.glob(f"{self._index.stem}@*{suffix}")):
            if match := re.fullmatch(r".*@(\d+)-(\w+)", path.stem):
                yield path, int(match[1]), match[2]


def _read_header(path: Path) -> Header | None:
    with closing(File(path)) as file:
        return Header.decode(file.read(0, HEADER_BYTES))


def _move(source: Path, target: Path) -> None:
    """Rename a file, and sync its folder, so that the renames survive a power loss in order."""
    source.rename(target)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
