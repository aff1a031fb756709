"""The Unix socket that engines attach through."""

import contextlib
import os
import re
import secrets
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kvferry.daemon.settings import StartupError
from kvferry.frames import socket_address


@contextlib.contextmanager
def listen(folder: Path | None, name: str, mode: int) -> Iterator[tuple[socket.socket, Path]]:
    """Listen under a name that no other process has, and clear away what dead ones left."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            folder = folder.absolute() if folder else _private_folder()
            folder.mkdir(parents=True, exist_ok=True)
            _remove_dead(folder)
            path = folder / f"{name}.{secrets.token_hex(4)}.kvferry"
            _bind(listener, path, mode)
        except OSError as error:
            raise StartupError(f"cannot make a socket in {folder}: {error.strerror}") from None
        try:
            yield listener, path
        finally:
            path.unlink(missing_ok=True)


def _bind(listener: socket.socket, path: Path, mode: int) -> None:
    # It takes its name only when it is locked down and listening, or it might be taken for dead.
    unfinished = path.with_suffix(".new")
    with socket_address(unfinished) as address:
        listener.bind(address)
    unfinished.chmod(mode)
    listener.listen()
    listener.setblocking(False)
    unfinished.rename(path)


def _private_folder() -> Path:
    base = os.environ.get("XDG_RUNTIME_DIR", "")
    folder = Path(base if os.access(base, os.W_OK) else tempfile.gettempdir())
    folder /= f"kvferry-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise StartupError(f"{folder} is not this user's alone; remove it, or give --socket-dir")
    return folder


def _remove_dead(folder: Path) -> None:
    for path in folder.iterdir():
        if re.search(r"\.[0-9a-f]{8}\.kvferry$", path.name) and path.is_socket():
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                try:
                    with socket_address(path) as address:
                        probe.connect(address)
                except ConnectionRefusedError:
                    path.unlink()
