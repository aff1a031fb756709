"""Identifies LoRA adapters by the content of their files, for use in keys.

An engine may read an adapter's files again at any time without saying so. A connector therefore
checks the files when a request arrives, and again before it stores or offers the request's blocks.
Only background threads touch the files, because a large adapter or a hung file system must not
hold up the scheduler.
"""

import contextlib
import json
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from kvferry import InvalidRequest
from kvferry_engine.identity import weights
from kvferry_engine.logs import log

_MAX_ADAPTERS = 4096
_MAX_THREADS = 256
_CHECK_TIMEOUT_S = 2
ADAPTER_CONFIG_FILE = "adapter_config.json"

# Receives an adapter's identity: the text that stands for it in keys. The identity is empty for the
# base model, and None if the adapter's KV must not be cached.
IdentityCallback = Callable[[str | None], None]


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, as one request describes it."""

    # The engine's own id for the adapter, under which it keeps the loaded weights.
    id: int
    name: str
    path: Path
    # Flags that change how the engine applies the files. They go into the keys.
    options: tuple[str, ...] = ()
    # Whether this request makes the engine load the adapter again.
    reload: bool = field(default=False, compare=False)


@dataclass(eq=False)
class _Check:
    """One check of an adapter's files, which several callers may share.

    It reads the files only after all those calls were made, so no caller gets a stale answer.
    """

    deadline: float = field(default_factory=lambda: time.monotonic() + _CHECK_TIMEOUT_S)
    identity: str | None = None
    done: bool = False


class AdapterIdentities:
    """Finds the identity of each adapter that requests use, without blocking the caller.

    It owns a watcher for each recently used adapter, and the callbacks that wait for their checks.
    Make it when the engine starts, and call it from the scheduler's thread only.
    """

    def __init__(self) -> None:
        self._engine_started_ns = time.time_ns()
        self._thread_slots = threading.BoundedSemaphore(_MAX_THREADS)
        # By the adapter's id, with the least recently used first.
        self._watchers: dict[int, _AdapterWatcher] = {}
        self._waiting: list[tuple[_Check, IdentityCallback]] = []

    def check(self, adapter: Adapter | None, callback: IdentityCallback) -> None:
        """Start a check of the adapter's files. A later `poll` gives `callback` the identity.

        With no adapter, `callback` gets the base model's identity at once.
        """
        if adapter is None:
            callback("")
            return
        watcher = self._watchers.pop(adapter.id, None)
        if watcher is None:
            watcher = _AdapterWatcher(adapter, self._engine_started_ns, self._thread_slots)
        self._watchers[adapter.id] = watcher
        if len(self._watchers) > _MAX_ADAPTERS:
            del self._watchers[next(iter(self._watchers))]
        self._waiting.append((watcher.request_check(adapter), callback))

    def poll(self) -> None:
        """Run the callbacks of the checks that are done or overdue, in the order of the calls."""
        waiting, self._waiting = self._waiting, []
        now = time.monotonic()
        # Checks finish while this runs. Reading the newest first ensures that no check is seen as
        # done unless every earlier check of its adapter is too.
        ended = [check.done or now >= check.deadline for check, _ in reversed(waiting)]
        for (check, callback), has_ended in zip(waiting, reversed(ended), strict=True):
            if has_ended:
                callback(check.identity)
            else:
                self._waiting.append((check, callback))


class _AdapterWatcher:
    """Checks the files behind one adapter id, on at most one thread at a time.

    Once the files or their description have changed, the adapter has no identity from then on,
    because the engine may hold either version.
    """

    def __init__(
        self, adapter: Adapter, engine_started_ns: int, thread_slots: threading.BoundedSemaphore
    ) -> None:
        self._adapter = adapter
        self._engine_started_ns = engine_started_ns
        self._thread_slots = thread_slots
        self._identity: str | None = None
        self._file_versions: list[tuple[int, int]] = []
        self._changed = False
        self._reloaded = False
        # The lock guards the two fields below it.
        self._lock = threading.Lock()
        self._next_check: _Check | None = None
        self._has_thread = False

    def request_check(self, adapter: Adapter) -> _Check:
        """Return a check that has not started yet, or one that has already failed."""
        if adapter != self._adapter:
            self._changed = True
        self._reloaded |= adapter.reload
        with self._lock:
            if self._changed or not (self._has_thread or self._start_thread()):
                return _Check(done=True)
            # While the file system hangs, callers share one overdue check, and so do not wait.
            self._next_check = self._next_check or _Check()
            return self._next_check

    def _start_thread(self) -> bool:
        """Start the thread that runs the checks, and return whether that was possible."""
        if self._thread_slots.acquire(blocking=False):
            thread = threading.Thread(target=self._run_checks, name="kvferry-adapter", daemon=True)
            try:
                thread.start()
                self._has_thread = True
            except RuntimeError:  # The process may not start any more threads.
                self._thread_slots.release()
        return self._has_thread

    def _run_checks(self) -> None:
        while check := self._take_next_check():
            try:
                check.identity = self._read_identity()
            except Exception:  # noqa: BLE001 - Any error is logged, and only stops the caching.
                log.exception(
                    "kvferry could not check the files of LoRA adapter %r, so it is not cached",
                    self._adapter.name,
                )
                self._changed = True
            check.done = True
        self._thread_slots.release()

    def _take_next_check(self) -> _Check | None:
        """Return the waiting check. If there is none, record that the thread is ending."""
        with self._lock:
            check, self._next_check = self._next_check, None
            self._has_thread = check is not None
            return check

    def _read_identity(self) -> str | None:
        """Digest the files on the first call. Return None if they have changed since."""
        adapter = self._adapter
        path = adapter.path.expanduser()
        if self._identity is None:
            self._file_versions = _file_versions(path)
            self._identity = _identity_of(adapter.name, self._digest(path), *adapter.options)
        files_changed = _file_versions(path) != self._file_versions
        # An adapter from the Hugging Face Hub has no files to watch, so any reload may change it.
        if files_changed or (self._reloaded and not self._file_versions):
            self._changed = True
        return None if self._changed else self._identity

    def _digest(self, path: Path) -> str:
        """Return a digest of the files, or a random one if the engine may have read others.

        Only files that were in place before the engine started are certainly those that it read.
        """
        digest = None
        if self._file_versions:
            file_times = (changed_ns for _, changed_ns in self._file_versions)
            # The folder's own time shows whether it has been moved here since.
            if max(weights.changed_at_ns(path), *file_times) < self._engine_started_ns:
                # A thread pool would keep the process from exiting while the file system hangs.
                digest = weights.digest_of(path, ADAPTER_CONFIG_FILE, in_parallel=False)
        return digest or secrets.token_hex(16)


def adapter_identity(name: str, path: str | Path) -> str:
    """Return the identity that engines give the LoRA adapter in `path`, if they load it as `name`.

    It reads all of the adapter's weights, so keep the result.
    """
    digest = weights.digest_of(Path(path).expanduser(), ADAPTER_CONFIG_FILE)
    if digest is None:
        raise InvalidRequest(f"there are no files of a LoRA adapter in {path}")
    return _identity_of(name, digest)


def _identity_of(name: str, digest: str, *options: str) -> str:
    """Return the text that stands for an adapter in keys. Stored blocks depend on its form."""
    return json.dumps([name, digest, *options])


def _file_versions(path: Path) -> list[tuple[int, int]]:
    """Return the inode number and the time of the last change of each of an adapter's files."""
    with contextlib.suppress(OSError):
        files = weights.list_files(path, ADAPTER_CONFIG_FILE)
        return [(file.stat().st_ino, weights.changed_at_ns(file)) for file in files]
    return []
