"""Carries chunks through NIXL, from the sender's stage to the receiver's.

NIXL cannot abort a read, and a peer that may read a region may read all of it. So it never sees a
pool. A stage is never unmapped, and one whose read was given up is not used again until that ends.

The agent takes one call at a time. Nobody waits long for a turn, and giving something back needs
none, so a call that is stuck inside NIXL holds up only the thread that made it.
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
from kvferry.v1.peer_pb2 import Shelf
from kvferry.validation import limits
from kvferry_worker.backends.peer.staging import Stage
from kvferry_worker.copy.copier import Copier

log = ThrottledLog(logging.getLogger("kvferry.worker"))

_POLL_S, _IDLE_POLL_S = 50e-6, 0.1
_BUSY_FOR_S = 1.0
_LOCK_TIMEOUT_S = 1.0
_BACKEND = "UCX"


class Nixl:
    """Thread-safe. Its failures are ConnectionErrors, as a socket's would be."""

    def __init__(self, copier: Copier) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        os.environ.setdefault("UCX_LOG_FILE", "stderr")  # standard output has one line of JSON
        try:
            nixl = importlib.import_module("nixl")
            its_log = logging.getLogger("nixl")  # NIXL's own handler writes to standard output.
            its_log.handlers, its_log.propagate = [], True
            config = nixl.nixl_agent_config(enable_prog_thread=False, enable_listen_thread=False)
            self._agent = nixl.nixl_agent(f"kvferry-{secrets.token_hex(8)}", config)
        except ImportError as error:
            raise StartupError(f"--peer-transport nixl needs the extra nixl: {error}") from None
        except Exception as error:  # noqa: BLE001  (its errors share no base)
            raise StartupError(f"NIXL cannot start: {error}") from None
        if _BACKEND not in self._agent.backends:  # NIXL itself only warns, and fails every read.
            raise StartupError(
                f"--peer-transport nixl needs NIXL's {_BACKEND} plug-in, and NIXL found only"
                f" {', '.join(self._agent.plugin_list)}. Install the extra nixl again, point"
                " NIXL_PLUGIN_DIR at the plug-in, or use --peer-transport tcp"
            )
        self._copier = copier
        self._lock = threading.Lock()
        self._registered: dict[Stage, Any] = {}
        self._free: list[Stage] = []
        self._given_up: dict[Stage, tuple[Any, str]] = {}  # each with its read, and its sender
        self._orphans: set[Stage] = set()  # of those, the ones whose connection has closed
        self._users: Counter[str] = Counter()  # of each sender
        self._deferred: deque[Callable[[], None]] = deque()  # for the lock's next holder to run
        self._shelved = threading.Event()
        threading.Thread(target=self._answer_reads, name="nixl", daemon=True).start()

    def take_stage(self, block_bytes: int) -> Stage:
        with self._calling():
            self._reclaim()
            if self._free:
                return self._free.pop()
            limits.NIXL_STAGES.check(len(self._registered) + 1)
            stage = Stage(self._copier, block_bytes)
            place = stage.memory.ctypes.data, len(stage.memory), 0, ""
            self._registered[stage] = self._agent.register_memory([place], "DRAM")
            return stage

    def give_back(self, stage: Stage) -> None:
        self._deferred.append(partial(self._take_back, stage))

    def shelve(self, stage: Stage, introduce: bool) -> Shelf:
        self._shelved.set()
        shelf = Shelf(address=stage.memory.ctypes.data)
        if introduce:
            with self._calling():
                registered = self._registered[stage]
                shelf.metadata = self._agent.get_partial_agent_metadata(registered, True)
        return shelf

    def meet(self, metadata: bytes) -> str:
        """The sender's name, to `read` from until it is time to `part`."""
        with self._calling():
            self._users[name := self._agent.add_remote_agent(metadata)] += 1
            return name  # type: ignore[no-any-return]

    def part(self, sender: str) -> None:
        self._deferred.append(partial(self._part, sender))

    def read(
        self, sender: str, shelf: Shelf, stage: Stage, length: int, check: Callable[[], None]
    ) -> None:
        """`check` raises to give the read up."""
        with self._calling():
            ours, theirs = (
                self._agent.get_xfer_descs([(address, length, 0)], "DRAM")
                for address in (stage.memory.ctypes.data, shelf.address)
            )
            handle = self._agent.initialize_xfer("READ", ours, theirs, sender)
            self._users[sender] += 1
            self._given_up[stage] = handle, sender  # until it is seen to end
            state = self._agent.transfer(handle)
        while state == "PROC":
            check()
            time.sleep(_POLL_S)
            with self._calling():
                state = self._agent.check_xfer_state(handle)
        with self._calling():
            self._end_read(stage)
        if state != "DONE":
            raise ConnectionError("NIXL's read failed")

    def _answer_reads(self) -> None:
        """Without RDMA, a read needs its sender's help. NIXL's own thread for that never rests."""
        busy_until = 0.0
        while True:
            if self._shelved.wait(_POLL_S if time.monotonic() < busy_until else _IDLE_POLL_S):
                self._shelved.clear()
                busy_until = time.monotonic() + _BUSY_FOR_S
            try:
                with contextlib.suppress(ConnectionError), self._calling():
                    self._agent.get_new_notifs()
            except Exception:  # No read would be answered without this thread.
                log.exception("NIXL failed to make progress")

    def _take_back(self, stage: Stage) -> None:
        (self._orphans.add if stage in self._given_up else self._free.append)(stage)

    def _reclaim(self) -> None:
        for stage in list(self._orphans):
            with contextlib.suppress(Exception):  # it has failed, and so ended
                if self._agent.check_xfer_state(self._given_up[stage][0]) == "PROC":
                    continue
            self._end_read(stage)
            self._orphans.remove(stage)
            self._free.append(stage)

    def _end_read(self, stage: Stage) -> None:
        handle, sender = self._given_up.pop(stage)
        with contextlib.suppress(Exception):
            handle.release()
        self._part(sender)

    def _part(self, sender: str) -> None:
        self._users[sender] -= 1
        if not self._users[sender]:
            del self._users[sender]
            with contextlib.suppress(Exception):  # NIXL forgets a sender that has failed
                self._agent.remove_remote_agent(sender)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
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
