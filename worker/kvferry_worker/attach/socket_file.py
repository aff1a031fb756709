"""Creates the Unix socket that engines attach through, and keeps its file in place."""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import socket
from collections.abc import Callable
from pathlib import Path

from kvferry.daemon import descriptors
from kvferry.daemon.lifecycle import first_of
from kvferry.daemon.private_files import is_private, private_folder
from kvferry.daemon.settings import StartupError
from kvferry.protocol.frames import socket_address

log = logging.getLogger("kvferry.worker")

_CHECK_INTERVAL_S = 1.0
_RETRY_DELAY_S = 0.25


class SocketFile:
    """Owns a listening Unix socket, at a path that no other process uses.

    Programs that clean up temporary files may remove its file or its folder. The socket is then
    created again at the same path, because the leader has given that path to engines. `reachable`
    is false until that succeeds.
    """

    def __init__(self, folder: Path | None, name: str, mode: int) -> None:
        """Start to listen, and remove the sockets that dead workers left in the folder.

        Without a folder, use one that only this user can enter.
        """
        self._private = folder is None
        self._mode = mode
        try:
            folder = folder.absolute() if folder else private_folder()
            self.path = folder / f"{name}.{secrets.token_hex(4)}.kvferry"
            self._make_folder()
            _remove_stale_sockets(folder)
            self._listen()
        except OSError as error:
            raise StartupError(f"cannot make a socket in {folder}: {error.strerror}") from None
        self.reachable = True

    async def serve(self, on_connection: Callable[[socket.socket], object]) -> None:
        """Accept connections, and keep the file in place, until this is cancelled."""
        while True:
            await first_of(self._accept(on_connection), self._wait_until_removed())
            self.reachable = False
            self._listener.close()
            log.warning("the attach socket %s was removed or replaced; recreating it", self.path)
            await self._listen_again()
            self.reachable = True

    def close(self) -> None:
        """Stop listening, and remove the file."""
        self._listener.close()
        with contextlib.suppress(OSError):
            self.path.unlink()

    async def _accept(self, on_connection: Callable[[socket.socket], object]) -> None:
        while True:
            await wait_readable(self._listener)
            try:
                on_connection(self._listener.accept()[0])
            except OSError as error:
                if descriptors.is_shortage(error):
                    descriptors.report_shortage()
                else:
                    log.warning("cannot accept an engine: %s", error)
                await asyncio.sleep(_RETRY_DELAY_S)

    async def _wait_until_removed(self) -> None:
        # The file system may be slow, so `lstat` does not run on the event loop.
        with contextlib.suppress(OSError):
            while os.path.samestat(await asyncio.to_thread(self.path.lstat), self._file_identity):
                await asyncio.sleep(_CHECK_INTERVAL_S)

    async def _listen_again(self) -> None:
        last_cause = ""
        while True:
            try:
                await asyncio.to_thread(self._listen)
            except (OSError, StartupError) as error:
                cause = getattr(error, "strerror", None) or str(error)
                if cause != last_cause:
                    log.warning("not ready: cannot make the attach socket %s: %s", self.path, cause)
                last_cause = cause
                await asyncio.sleep(_RETRY_DELAY_S)
            else:
                log.info("the attach socket is back", extra={"path": self.path})
                return

    def _make_folder(self) -> None:
        self.path.parent.mkdir(0o700 if self._private else 0o777, parents=True, exist_ok=True)
        if self._private and not is_private(self.path.parent):
            raise StartupError(
                f"{self.path.parent} is not private to this user; remove it, or give --socket-dir"
            )

    def _listen(self) -> None:
        self._make_folder()
        # The socket gets its real name only once it has its permissions and is listening. Before
        # that, another worker that starts could mistake it for a stale one and remove it.
        temporary = self.path.with_suffix(".new")
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            on_failure.callback(temporary.unlink, missing_ok=True)
            with socket_address(temporary) as address:
                listener.bind(address)
            temporary.chmod(self._mode)
            listener.listen()
            listener.setblocking(False)
            file = temporary.lstat()
            temporary.rename(self.path)
            on_failure.pop_all()
        self._listener, self._file_identity = listener, file


async def wait_readable(connection: socket.socket) -> None:
    """Wait until the socket has data, a pending connection or an end-of-file to read."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(connection.fileno())


def _remove_stale_sockets(folder: Path) -> None:
    """Remove the workers' sockets in `folder` that nobody listens on any more."""
    for path in folder.iterdir():
        if re.search(r"\.[0-9a-f]{8}\.kvferry$", path.name) and path.is_socket():
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                try:
                    with socket_address(path) as address:
                        probe.connect(address)
                except ConnectionRefusedError:
                    path.unlink()
