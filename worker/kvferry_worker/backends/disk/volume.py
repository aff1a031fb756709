"""A volume: the disk pool's index file and data file, opened, checked and sized together.

The two files, and those that have been set aside, never exceed --disk-size together. Files that
belong to another worker or another model are refused, and left unchanged.
"""

import shutil
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvferry.daemon.settings import StartupError, format_size
from kvferry.errors import FormatMismatch, IoError, KvferryError
from kvferry_worker.backends.disk.file import File
from kvferry_worker.backends.disk.header import HEADER_BYTES, MAGIC, Header
from kvferry_worker.backends.disk.set_aside import SetAsidePools

_CURE = "give another --group or --disk-dir, or --disk-reset to erase it"
# The data file takes the space of set-aside pools in about this many steps.
_GROWTH_STEPS = 1024


class Volume:
    """Owns the index file, the data file, and the header that both begin with.

    The header is written only when something is first stored, so files that were never used are
    tied to no format.
    """

    def __init__(self, folder: Path, size: int, wanted: Header, reset: bool = False) -> None:
        """Open or create the files, or raise StartupError. With `reset`, erase them.

        `wanted` is the header according to the settings. `self.header` becomes the files' own, if
        they have one that is compatible with it.
        """
        self.folder = folder
        self.usable_bytes = size - 2 * HEADER_BYTES  # This is left for slots and their records.
        if self.usable_bytes < 0:
            raise StartupError(
                f"--disk-size of {format_size(size)} is less than one block; give a larger size"
            )
        self._header_lock = threading.Lock()
        self._growth_lock = threading.Lock()
        self._full_sizes = 0, 0  # These are the data and index bytes that `resize` was asked for.
        self._data_bytes = 0  # The data file has this much room after its header.
        try:
            folder.mkdir(parents=True, exist_ok=True)
            index = folder / f"{wanted.group}.{wanted.rank}.index"
            self.set_aside = SetAsidePools(index)
            self.index, self.data = File(index), File(index.with_suffix(".data"))
            found = [] if reset else self._read_headers(wanted)
            if reset:
                self.set_aside.erase_all()
            self.set_aside.load()
            for file in (self.index, self.data):
                file.make_private()
                if not found:
                    file.truncate_to(0)
            self.data.try_direct_io()
        except OSError as error:
            where = error.filename or folder
            raise StartupError(f"cannot keep a disk pool at {where}: {error.strerror}") from None
        self.header = replace(found[0], configured=wanted.configured) if found else wanted
        both_up_to_date = found == [self.header, self.header]
        self._written_header = self.header if both_up_to_date else None

    @property
    def mode(self) -> str:
        """How the data file is used, for `kvferry status`: for example "direct, reserved"."""
        direct, reserved = self.data.direct, self.data.reserved
        return f"{'direct' if direct else 'buffered'}, {'reserved' if reserved else 'sparse'}"

    @property
    def header_is_written(self) -> bool:
        """Whether both files begin with the current `header`."""
        return self._written_header is self.header

    @property
    def longest_wait_s(self) -> float:
        """How long the oldest unfinished call to either file has taken so far."""
        return max(self.data.longest_wait_s, self.index.longest_wait_s)

    def resize(self, data_bytes: int, index_bytes: int, needed_data_bytes: int = 0) -> None:
        """Reserve this many bytes after each file's header, and drop whatever lies beyond.

        Set-aside pools give up their space only for the index and for `needed_data_bytes`, so the
        data file may be left shorter. `grow` lengthens it.
        """
        self._full_sizes, folder = (data_bytes, index_bytes), self.folder
        needed = 2 * HEADER_BYTES + index_bytes + data_bytes
        try:
            self.set_aside.shrink_to(self.usable_bytes - index_bytes - needed_data_bytes)
            data_bytes = min(data_bytes, self.usable_bytes - index_bytes - self.set_aside.size)
            # The index is truncated first, so that a kill leaves no record whose slot is gone.
            sizes = {self.index: HEADER_BYTES + index_bytes, self.data: HEADER_BYTES + data_bytes}
            needed = sum(sizes.values())
            room = shutil.disk_usage(folder).free + sum(file.allocated_bytes for file in sizes)
            if needed > room:
                raise IoError(
                    f"the disk pool needs {format_size(needed)}, but {folder} has room for only"
                    f" {format_size(room)}; make room there, or give a smaller --disk-size"
                )
            for file, size in sizes.items():
                file.truncate_to(size)
            for file, size in sizes.items():
                file.reserve(size)
        except OSError as error:
            cause = f"cannot reserve {format_size(needed)} in {folder}: {error.strerror}"
            raise IoError(cause) from None
        self._data_bytes = data_bytes

    def grow(self, needed_data_bytes: int) -> None:
        """Make sure that the data file has this much room after its header. Any thread may call."""
        if needed_data_bytes <= self._data_bytes:
            return
        with self._growth_lock:
            if needed_data_bytes > self._data_bytes:
                data_bytes, index_bytes = self._full_sizes
                with_spare = min(needed_data_bytes + data_bytes // _GROWTH_STEPS, data_bytes)
                self.resize(data_bytes, index_bytes, with_spare)

    def delete_set_aside(self) -> None:
        """Delete the files of all earlier formats. Any thread may call it."""
        with self._growth_lock:
            try:
                self.set_aside.erase_all()
            except OSError as error:
                raise IoError(f"cannot delete {error.filename}: {error.strerror}") from None

    def close(self) -> None:
        """Release the files. Whatever still tries to use them fails."""
        self.index.close()
        self.data.close()

    def update_header(self, **fields: Any) -> None:
        """Change fields of the header in memory. The next `write_header` stores them."""
        header = replace(self.header, **fields)
        if header != self.header:
            self.header = header

    def write_header(self) -> None:
        """Write and sync the header of both files, if it has changed. Do so before any block."""
        with self._header_lock:
            header = self.header  # The event loop may replace it meanwhile.
            if self._written_header is header:
                return
            try:
                # After a power loss, no cleared record may reappear under the new header.
                self.index.sync()
                for file in (self.index, self.data):
                    file.write_durably(0, header.encode())
            except OSError as error:
                raise IoError(f"cannot write to {self.folder}: {error.strerror}") from None
            self._written_header = header

    def _read_headers(self, wanted: Header) -> list[Header]:
        """Return the headers that are intact. One is enough, since both files have the same.

        Raise StartupError if a header does not fit `wanted`, or if there is none and the files
        hold something else.
        """
        found = []
        starts = {file: _read_start(file) for file in (self.index, self.data)}
        for file, start in starts.items():
            try:
                if header := Header.decode(start):
                    header.check_compatible(wanted)
                    found.append(header)
            except FormatMismatch as error:
                cure = f"start the worker with the settings that it had, or {_CURE}"
                raise StartupError(f"cannot use {file.path}: {error}; {cure}") from None
            except KvferryError as error:
                raise StartupError(f"cannot use {file.path}: {error}; {_CURE}") from None
        if starts[self.index].startswith(MAGIC):
            # If the data file is blank, the worker died while it wrote its very first header.
            del starts[self.index]
        unrecognized = [file for file, start in starts.items() if any(start)]
        if unrecognized and not found:
            raise StartupError(f"{unrecognized[0].path} is damaged, or is not a disk pool; {_CURE}")
        return found


def _read_start(file: File) -> bytes:
    """Return the bytes where the header belongs. Unreadable ones count as a damaged header."""
    try:
        return file.read(0, HEADER_BYTES)
    except OSError:
        return b"unreadable"
