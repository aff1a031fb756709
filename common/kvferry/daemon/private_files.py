"""The folder that only this user can enter, and the files in it that name private leaders.

An engine that starts a leader of its own writes that leader's address and token as a settings file,
so that its operator can run commands against it. The engine locks the file for as long as it runs.
"""

import contextlib
import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX, _SUFFIX = "engine-", ".toml"


def private_folder() -> Path:
    """Return the path of this user's private folder, which may not exist yet."""
    base = os.environ.get("XDG_RUNTIME_DIR", "")
    folder = Path(base if os.access(base, os.W_OK) else tempfile.gettempdir())
    return folder / f"kvferry-{os.getuid()}"


def is_private(folder: Path) -> bool:
    """Return whether only this user can enter a folder."""
    found = folder.lstat()
    return found.st_uid == os.getuid() and not found.st_mode & 0o077


def is_locked(path: Path) -> bool:
    """Return whether some process holds an exclusive lock on a file."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextlib.contextmanager
def publish_leader(address: str, token: str) -> Iterator[Path]:
    """Yield a settings file for a private leader, and delete it afterwards, or raise OSError."""
    folder = private_folder()
    folder.mkdir(0o700, exist_ok=True)
    if not is_private(folder):
        raise PermissionError(f"{folder} is not private to this user")
    prefix = f"{_PREFIX}{os.getpid()}-"
    with tempfile.NamedTemporaryFile("w", prefix=prefix, suffix=_SUFFIX, dir=folder) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(f"leader = {json.dumps(address)}\ntoken = {json.dumps(token)}\n")
        file.flush()
        yield Path(file.name)


def find_published_leaders() -> list[Path]:
    """Return the settings files of the private leaders whose engines are running."""
    folder = private_folder()
    if not (folder.is_dir() and is_private(folder)):
        return []
    return sorted(filter(is_locked, folder.glob(f"{_PREFIX}*{_SUFFIX}")))
