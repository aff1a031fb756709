"""Names LoRA adapters for keys, by the content of their files.

vLLM may read an adapter's files again at any time, unannounced, so they are checked when a request
arrives and again before its blocks are stored or offered. Only background threads touch the files:
a large adapter or a hung file system must not hold up the scheduler.
"""

import contextlib
import json
import logging
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvferry_vllm import weights

log = logging.getLogger("vllm.kvferry")

_MOST_ADAPTERS = 4096
_MOST_THREADS = 256
_PATIENCE_S = 2
_CONFIG = "adapter_config.json"

# Gets an adapter's name, which is empty for the base model, or None if it must not be cached.
Named = Callable[[str | None], None]


@dataclass(eq=False)
class _Check:
    """One look at an adapter's files. It starts after every call that waits for it."""

    give_up_at: float = field(default_factory=lambda: time.monotonic() + _PATIENCE_S)
    name: str | None = None
    done: bool = False


class Adapters:
    """The adapters that requests have used. Call it from the scheduler's thread alone."""

    def __init__(self) -> None:
        self._started_ns = time.time_ns()
        self._threads = threading.BoundedSemaphore(_MOST_THREADS)
        self._seen: dict[int, _Adapter] = {}  # by vLLM's number for it, least recently used first
        self._waiting: list[tuple[_Check, Named]] = []

    def check(self, lora: Any, then: Named) -> None:
        """Check the files of a LoRARequest, and have `poll` call `then` with the adapter's name.

        Without a LoRARequest, `then` is called at once.
        """
        if lora is None:
            then("")
            return
        adapter = self._seen.pop(lora.lora_int_id, None) or _Adapter(lora, self._started_ns)
        self._seen[lora.lora_int_id] = adapter
        if len(self._seen) > _MOST_ADAPTERS:
            del self._seen[next(iter(self._seen))]
        self._waiting.append((adapter.request_check(lora, self._threads), then))

    def poll(self) -> None:
        """Report, in the order they were asked for, the checks that are done or overdue."""
        waiting, self._waiting, now = self._waiting, [], time.monotonic()
        # Reading the newest first ensures that no check overtakes an earlier one of its adapter.
        over = [check.done or now >= check.give_up_at for check, _ in reversed(waiting)]
        for (check, then), is_over in zip(waiting, reversed(over), strict=True):
            if is_over:
                then(check.name)
            else:
                self._waiting.append((check, then))


class _Adapter:
    """One of vLLM's adapter numbers. At most one thread at a time reads its files.

    Once the files or their description have changed, it has no name for good, since vLLM may then
    hold either version.
    """

    def __init__(self, lora: Any, engine_started_ns: int) -> None:
        self._lora, self._engine_started_ns = lora, engine_started_ns
        self._name: str | None = None
        self._versions: list[tuple[int, int]] = []
        self._changed = self._reloaded = False
        self._lock = threading.Lock()
        self._next_check: _Check | None = None
        self._has_thread = False

    def request_check(self, lora: Any, threads: threading.BoundedSemaphore) -> _Check:
        if _describe(lora) != _describe(self._lora):
            self._changed = True
        self._reloaded |= lora.load_inplace
        with self._lock:
            if self._changed or not (self._has_thread or self._start_thread(threads)):
                return _Check(done=True)
            # While the files hang, callers share one overdue check, and so do not wait at all.
            self._next_check = self._next_check or _Check()
            return self._next_check

    def _start_thread(self, threads: threading.BoundedSemaphore) -> bool:
        if threads.acquire(blocking=False):
            thread = threading.Thread(
                target=self._run, args=(threads,), name="kvferry-adapter", daemon=True
            )
            try:
                thread.start()
                self._has_thread = True
            except RuntimeError:  # The process may not start any more threads.
                threads.release()
        return self._has_thread

    def _run(self, threads: threading.BoundedSemaphore) -> None:
        while check := self._take_next_check():
            try:
                check.name = self._read_name()
            except Exception:
                log.exception("LoRA adapter %r is not cached", self._lora.lora_name)
                self._changed = True
            check.done = True
        threads.release()

    def _take_next_check(self) -> _Check | None:
        with self._lock:
            check, self._next_check = self._next_check, None
            self._has_thread = check is not None
            return check

    def _read_name(self) -> str | None:
        path = Path(self._lora.lora_path).expanduser()
        if self._name is None:
            self._versions = _versions_of(path)
            parts = [self._lora.lora_name, self._content_of(path)]
            self._name = json.dumps([*parts, "3D"] if self._lora.is_3d_lora_weight else parts)
        # An adapter from the Hub has no files to watch, so any reload may have changed it.
        if _versions_of(path) != self._versions or (self._reloaded and not self._versions):
            self._changed = True
        return None if self._changed else self._name

    def _content_of(self, path: Path) -> str:
        """Only files that were in place before the engine started are surely those it has read."""
        times = [time_ns for _, time_ns in self._versions]
        # The folder's own time shows whether it has been moved here since.
        old = times and max(weights.changed_at_ns(path), *times) < self._engine_started_ns
        # A pool's threads would keep the process from exiting while the files hang.
        digest = weights.digest_of(path, _CONFIG, in_parallel=False) if old else None
        return digest or secrets.token_hex(16)


def _describe(lora: Any) -> tuple[object, ...]:
    return lora.lora_name, Path(lora.lora_path), lora.is_3d_lora_weight


def _versions_of(path: Path) -> list[tuple[int, int]]:
    """Each file's inode number and time of change."""
    with contextlib.suppress(OSError):
        files = weights.files_of(path, _CONFIG)
        return [(file.stat().st_ino, weights.changed_at_ns(file)) for file in files]
    return []
