"""The folder in which a leader keeps the tokens and ports of KV events for its successor.

Nothing in it is needed to serve a hit, so it is never flushed to disk, and losing it is safe.
"""

import asyncio
import fcntl
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from kvferry.daemon.private_files import is_private
from kvferry.daemon.settings import StartupError

T = TypeVar("T")


def default_path(port: int) -> Path:
    """Return a folder in memory that the next leader with this --kv-events port will also find."""
    runtime_dir = os.environ.get("XDG_RUNTIME_DIR", "")
    base = runtime_dir if os.access(runtime_dir, os.W_OK) else "/dev/shm"
    return Path(base) / f"kvferry-events-{os.getuid()}-{port}"


class Folder:
    """Owns the folder's lock, and a thread that does its I/O in order.

    A disk that hangs therefore delays only those who await these methods. They raise OSError.
    """

    def __init__(self, path: Path, must_be_private: bool) -> None:
        """Create and lock the folder. One with a name that others can predict must be private."""
        self.path = path
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            if must_be_private and not is_private(path):
                raise StartupError(
                    f"{path} is not private to this user; remove it, or give --kv-events-dir"
                )
            # The lock lasts as long as the process, whose thread may be writing until it ends.
            fcntl.flock(_open(path / "lock", os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(
                f"another leader is using {path}. Give each its own --kv-events-dir"
            ) from None
        except OSError as error:
            raise StartupError(
                f"cannot keep tokens in {path}: {error.strerror}. Give another --kv-events-dir"
            ) from None
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        # An executor's threads are joined at exit, which a hung disk would then prevent.
        threading.Thread(target=self._work, name="kv-events-files", daemon=True).start()

    def read_now(self, name: str, offset: int, length: int) -> bytes:
        """Return up to `length` bytes of a file, on this thread. A missing file is empty."""
        try:
            with (self.path / name).open("rb") as file:
                file.seek(offset)
                return file.read(length)
        except FileNotFoundError:
            return b""

    async def read(self, name: str, offset: int, length: int) -> bytes:
        return await asyncio.wrap_future(self._submit(partial(self.read_now, name, offset, length)))

    async def append(self, name: str, data: bytes) -> None:
        await asyncio.wrap_future(self._submit(partial(self._append, name, data)))

    async def rename(self, name: str, new_name: str) -> None:
        source, target = self.path / name, self.path / new_name
        await asyncio.wrap_future(self._submit(partial(source.replace, target)))

    def delete_soon(self, name: str) -> None:
        """Delete a file if it can be, before any I/O that is asked for later."""
        self._submit((self.path / name).unlink)

    def _append(self, name: str, data: bytes) -> None:
        with open(self.path / name, "ab", opener=_open) as file:
            file.write(data)

    def _submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def _work(self) -> None:
        while True:
            job, future = self._jobs.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except OSError as error:
                    future.set_exception(error.with_traceback(None))
            del job, future  # They hold a page of tokens.


def _open(path: str | Path, flags: int) -> int:
    """Open a file so that, if it is new, only this user can read it."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
