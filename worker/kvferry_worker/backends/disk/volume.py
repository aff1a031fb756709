"""A pool's two files as a whole: whether they are this worker's to use, and how large they are.

Together they never pass the size that was given. Files that are refused are left as they were.
"""

import shutil
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvferry.daemon.settings import StartupError, format_size
from kvferry.errors import IoError, KvferryError
from kvferry_worker.backends.disk.file import File
from kvferry_worker.backends.disk.header import HEADER_BYTES, MAGIC, Header

_CURE = "give another --disk-dir, or --disk-reset to erase it"


class Volume:
    """Owns the index file, the data file, and the header that both begin with."""

    def __init__(self, folder: Path, size: int, wanted: Header, reset: bool = False) -> None:
        """`wanted` is what the settings say. `header` adds what the files say."""
        self.room_bytes = size - 2 * HEADER_BYTES  # for slots and their records
        if self.room_bytes < 0:
            raise StartupError(f"--disk-size of {format_size(size)} is less than one block")
        self._sealing = threading.Lock()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.index = File(folder / f"{wanted.group}.{wanted.rank}.index")
            self.data = File(folder / f"{wanted.group}.{wanted.rank}.data")
            found = [] if reset else self._read_headers(wanted)
            for file in (self.index, self.data):
                file.make_private()
                if not found:
                    file.shorten(0)
            self.data.bypass_cache()
        except OSError as error:
            where = error.filename or folder
            raise StartupError(f"cannot keep a disk pool at {where}: {error.strerror}") from None
        self.header = replace(found[0], configured=wanted.configured) if found else wanted
        self._sealed = self.header if found == [self.header] * 2 else None

    @property
    def mode(self) -> str:
        direct, reserved = self.data.direct, self.data.reserved
        return f"{'direct' if direct else 'buffered'}, {'reserved' if reserved else 'sparse'}"

    @property
    def sealed(self) -> bool:
        return self._sealed is self.header

    @property
    def longest_wait_s(self) -> float:
        """How long the disk has left its oldest open call unanswered."""
        return max(self.data.longest_wait_s, self.index.longest_wait_s)

    def resize(self, data_bytes: int, index_bytes: int) -> None:
        """The sizes leave out the headers."""
        # The index is cut first, so that a kill leaves no record whose slot is gone.
        sizes = {self.index: HEADER_BYTES + index_bytes, self.data: HEADER_BYTES + data_bytes}
        needed, folder = sum(sizes.values()), self.data.path.parent
        try:
            room = shutil.disk_usage(folder).free + sum(file.allocated_bytes for file in sizes)
            if needed > room:
                raise IoError(
                    f"the disk pool needs {format_size(needed)}, but {folder} has room for only"
                    f" {format_size(room)}"
                )
            for file, size in sizes.items():
                file.shorten(size)
            for file, size in sizes.items():
                file.reserve(size)
        except OSError as error:
            cause = f"cannot reserve {format_size(needed)} in {folder}: {error.strerror}"
            raise IoError(cause) from None

    def describe(self, **fields: Any) -> None:
        """Change the header. It is written when the files are next sealed."""
        if (header := replace(self.header, **fields)) != self.header:
            self.header = header

    def seal(self) -> None:
        """Call it before writing a block. Files that never got one are tied to no format."""
        with self._sealing:
            if self._sealed is (header := self.header):
                return
            try:
                self.index.sync()  # no label from before may turn up under the new header
                for file in (self.index, self.data):
                    file.write_durably(0, header.encode())
            except OSError as error:
                raise IoError(
                    f"cannot write to {self.data.path.parent}: {error.strerror}"
                ) from None
            self._sealed = header

    def _read_headers(self, wanted: Header) -> list[Header]:
        """Those that are whole. Either stands in for the other."""
        found, starts = [], {file: _read_start(file) for file in (self.index, self.data)}
        for file, start in starts.items():
            try:
                if header := Header.decode(start):
                    header.check_serves(wanted)
                    found.append(header)
            except KvferryError as error:
                raise StartupError(f"cannot use {file.path}: {error}; {_CURE}") from None
        if starts[self.index].startswith(MAGIC):
            del starts[self.index]  # beside a blank data file, it was cut short in sealing
        if not found and (strangers := [file for file, start in starts.items() if any(start)]):
            raise StartupError(f"{strangers[0].path} is damaged, or is not a disk pool; {_CURE}")
        return found


def _read_start(file: File) -> bytes:
    try:
        return file.read(0, HEADER_BYTES)
    except OSError:
        return b"unreadable"
