"""Moves chunks through NIXL, from the sender's staging buffer to the receiver's.

NIXL cannot abort a read, and a peer that may read part of a registered region may read all of it.
So pools are never registered with it, only staging buffers. A registered buffer is never unmapped,
and after an abandoned read it is not reused until that read has ended.

NIXL's agent takes one call at a time, under a lock. Nobody waits long for that lock, and releasing
something does not need it, so a call that is stuck inside NIXL blocks only the thread that made it.
"""

import contextlib
import importlib
import logging
import os
import secrets
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kvferry.daemon.logs import ThrottledLog
from kvferry.daemon.settings import StartupError
from kvferry.v1.peer_pb2 import Shelf  # The protocol's name for a sender's staging buffer.
from kvferry.validation import limits
from kvferry_worker.backends.peer.staging import StagingBuffer
from kvferry_worker.copy.copier import Copier

log = ThrottledLog(logging.getLogger("kvferry.worker"))

_BUSY_POLL_INTERVAL_S = 50e-6
_IDLE_POLL_INTERVAL_S = 0.1
# A sender polls at the busy interval for this long after it last published a chunk.
_BUSY_FOR_S = 1.0
_LOCK_TIMEOUT_S = 1.0
_NIXL_PLUGIN = "UCX"


class NixlAgent:
    """Owns this worker's NIXL agent, and the staging buffers that are registered with it.

    It is thread-safe. NIXL's failures are raised as ConnectionError, as a socket's would be.
    """

    def __init__(self, copier: Copier) -> None:
        # Standard output is reserved for the worker's one line of JSON.
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        os.environ.setdefault("UCX_LOG_FILE", "stderr")
        try:
            nixl = importlib.import_module("nixl")
            nixl_log = logging.getLogger("nixl")  # NIXL's own handler writes to standard output.
            nixl_log.handlers, nixl_log.propagate = [], True
            config = nixl.nixl_agent_config(enable_prog_thread=False, enable_listen_thread=False)
            self._agent = nixl.nixl_agent(f"kvferry-{secrets.token_hex(8)}", config)
        except ImportError as error:
            raise StartupError(
                f"--peer-transport nixl needs `pip install 'kvferry[nixl]'`: {error}"
            ) from None
        except Exception as error:  # noqa: BLE001 - NIXL's errors have no common base class
            raise StartupError(f"NIXL cannot start: {error}") from None
        if _NIXL_PLUGIN not in self._agent.backends:  # NIXL only warns, and then fails every read.
            raise StartupError(
                f"--peer-transport nixl needs NIXL's {_NIXL_PLUGIN} plug-in, and NIXL found only"
                f" {', '.join(self._agent.plugin_list)}. Install kvferry[nixl] again, point"
                " NIXL_PLUGIN_DIR at the plug-in, or use --peer-transport tcp"
            )
        self._copier = copier
        self._lock = threading.Lock()
        self._registrations: dict[StagingBuffer, Any] = {}
        self._free_buffers: list[StagingBuffer] = []
        # Reads that have not been seen to end: NIXL's handle and the sender's name, by buffer.
        self._unfinished_reads: dict[StagingBuffer, tuple[Any, str]] = {}
        # Buffers that were released while their read was unfinished.
        self._quarantined_buffers: set[StagingBuffer] = set()
        # The number of connections and unfinished reads that use each sender, by name.
        self._sender_references: Counter[str] = Counter()
        # Releases that the lock's next holder will carry out.
        self._deferred: deque[Callable[[], None]] = deque()
        self._chunk_published = threading.Event()
        threading.Thread(target=self._make_progress, name="nixl", daemon=True).start()

    def acquire_buffer(self, block_bytes: int) -> StagingBuffer:
        """Return a registered staging buffer. Raise LimitExceeded if too many are in use."""
        with self._locked():
            self._reclaim_buffers()
            for buffer in reversed(self._free_buffers):
                if buffer.block_bytes == block_bytes:  # Others are from an earlier format.
                    self._free_buffers.remove(buffer)
                    return buffer
            limits.NIXL_STAGES.check(len(self._registrations) + 1)
            buffer = StagingBuffer(self._copier, block_bytes)
            region = buffer.memory.ctypes.data, len(buffer.memory), 0, ""
            self._registrations[buffer] = self._agent.register_memory([region], "DRAM")
            return buffer

    def release_buffer(self, buffer: StagingBuffer) -> None:
        """Return a buffer from `acquire_buffer`. This never blocks."""
        self._deferred.append(partial(self._release_buffer, buffer))

    def publish(self, buffer: StagingBuffer, with_metadata: bool) -> Shelf:
        """Return the message that lets a receiver read the chunk in `buffer`.

        A receiver needs the metadata of this agent and buffer once for each connection.
        """
        self._chunk_published.set()
        remote = Shelf(address=buffer.memory.ctypes.data)
        if with_metadata:
            with self._locked():
                registration = self._registrations[buffer]
                remote.metadata = self._agent.get_partial_agent_metadata(registration, True)
        return remote

    def add_sender(self, metadata: bytes) -> str:
        """Load a sender's metadata, and return its name for `read` and `remove_sender`."""
        with self._locked():
            name: str = self._agent.add_remote_agent(metadata)
            self._sender_references[name] += 1
            return name

    def remove_sender(self, sender: str) -> None:
        """Undo one call of `add_sender`. This never blocks."""
        self._deferred.append(partial(self._drop_sender_reference, sender))

    def read(
        self,
        sender: str,
        remote: Shelf,
        buffer: StagingBuffer,
        length: int,
        check_abandoned: Callable[[], None],
    ) -> None:
        """Read a published chunk into `buffer`. `check_abandoned` may raise to stop the wait."""
        with self._locked():
            target = self._agent.get_xfer_descs([(buffer.memory.ctypes.data, length, 0)], "DRAM")
            source = self._agent.get_xfer_descs([(remote.address, length, 0)], "DRAM")
            handle = self._agent.initialize_xfer("READ", target, source, sender)
            self._sender_references[sender] += 1
            self._unfinished_reads[buffer] = handle, sender
            state = self._agent.transfer(handle)
        while state == "PROC":  # This is NIXL's word for "in progress".
            check_abandoned()
            time.sleep(_BUSY_POLL_INTERVAL_S)
            with self._locked():
                state = self._agent.check_xfer_state(handle)
        with self._locked():
            self._finish_read(buffer)
        if state != "DONE":
            raise ConnectionError("NIXL's read failed")

    def _make_progress(self) -> None:
        """Poll the agent for ever, because without RDMA a read needs the sender's help.

        NIXL's own progress thread would do this too, but it keeps a core busy even when idle.
        """
        busy_until = 0.0
        while True:
            is_busy = time.monotonic() < busy_until
            interval_s = _BUSY_POLL_INTERVAL_S if is_busy else _IDLE_POLL_INTERVAL_S
            if self._chunk_published.wait(interval_s):
                self._chunk_published.clear()
                busy_until = time.monotonic() + _BUSY_FOR_S
            try:
                with contextlib.suppress(ConnectionError), self._locked():
                    self._agent.get_new_notifs()
            except Exception:  # No read would be answered if this thread died.
                log.exception("NIXL failed to make progress")

    def _release_buffer(self, buffer: StagingBuffer) -> None:
        if buffer in self._unfinished_reads:
            self._quarantined_buffers.add(buffer)
        else:
            self._free_buffers.append(buffer)

    def _reclaim_buffers(self) -> None:
        """Free the quarantined buffers whose reads have ended by now."""
        for buffer in list(self._quarantined_buffers):
            handle, _ = self._unfinished_reads[buffer]
            with contextlib.suppress(Exception):  # NIXL raises if the read has ended in failure.
                if self._agent.check_xfer_state(handle) == "PROC":
                    continue
            self._finish_read(buffer)
            self._quarantined_buffers.remove(buffer)
            self._free_buffers.append(buffer)

    def _finish_read(self, buffer: StagingBuffer) -> None:
        handle, sender = self._unfinished_reads.pop(buffer)
        with contextlib.suppress(Exception):
            handle.release()
        self._drop_sender_reference(sender)

    def _drop_sender_reference(self, sender: str) -> None:
        self._sender_references[sender] -= 1
        if not self._sender_references[sender]:
            del self._sender_references[sender]
            with contextlib.suppress(Exception):  # NIXL has already removed a sender that failed.
                self._agent.remove_remote_agent(sender)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Take the lock, run the deferred releases, and turn NIXL's errors into ConnectionError."""
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT_S):
            raise ConnectionError(f"NIXL has been busy with another call for {_LOCK_TIMEOUT_S:g} s")
        try:
            while self._deferred:
                self._deferred.popleft()()
            yield
        except Exception as error:
            if type(error).__name__.startswith("nixl"):
                raise ConnectionError(f"NIXL failed: {error}") from None
            raise
        finally:
            self._lock.release()
