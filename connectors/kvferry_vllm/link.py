"""The scheduler's hold on the cache. While there is none, requests do without."""

import logging
import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from kvferry import Cache, Client, KvferryError, UnknownPool
from kvferry_vllm.retrying import Attempts

if TYPE_CHECKING:
    from kvferry_vllm.messages import Greeting

log = logging.getLogger("vllm.kvferry")

_RETRY_AFTER_S = 0.1
_PASSING = {"LEADER_LOST", "WORKER_LOST", "GROUP_NOT_READY", "UNKNOWN_GROUP"}
_TIMEOUT_S = 5
_UNDELIVERED = {"LEADER_LOST", "DEADLINE_EXCEEDED", "LIMIT_EXCEEDED"}
_MOST_UNDELIVERED_DECLINES = 4096


class Link:
    """Owns the scheduler's client, and the thread that opens the cache again after a failure."""

    def __init__(self, client: Client, group: str, greeting: "Greeting", **spec: Any) -> None:
        """Raises if the cache is refused at once."""
        self.client, self.group = client, group
        self.era = 0
        self._greeting, self._spec = greeting, spec
        self._cache: Cache | None = None
        self._undelivered_declines: deque[str] = deque(maxlen=_MOST_UNDELIVERED_DECLINES)
        self._wanted = threading.Event()
        self._closed = False
        if error := self._open():
            raise type(error)(f"kvferry's group {group} cannot be this engine's cache: {error}")
        self._wanted.set()
        threading.Thread(target=self._run, name="kvferry-link", daemon=True).start()

    @property
    def cache(self) -> Cache | None:
        """Only once every rank has been seen to lend its memory in this era."""
        cache = self._cache
        return cache if cache and cache.pool == self._greeting.pool_in(self.era) else None

    def failed(self, error: BaseException) -> None:
        if getattr(error, "reason", "") in (*_PASSING, UnknownPool.reason) or isinstance(
            error, TimeoutError
        ):
            if self._cache:
                log.warning("serving without kvferry for now: %s", error)
            self._cache = None
            self._wanted.set()
        else:
            log.warning("a call to kvferry failed: %s", error)

    def decline(self, handoff_id: str) -> None:
        """Free the sender of a handoff, from any thread. It is repeated until the leader hears."""

        def repeat_if_undelivered(error: BaseException | None) -> None:
            if getattr(error, "reason", "") in _UNDELIVERED:
                self._undelivered_declines.append(handoff_id)
                self._wanted.set()

        try:
            declined = self.client.decline(handoff_id)
        except KvferryError as error:
            repeat_if_undelivered(error)
        else:
            declined.add_done_callback(lambda ended: repeat_if_undelivered(ended.exception()))

    def next_era(self) -> None:
        self.era += 1
        self._wanted.set()

    def close(self) -> None:
        self._closed = True
        self._wanted.set()
        self.client.close()

    def _run(self) -> None:
        attempts = Attempts("kvferry's cache cannot be opened")
        while self._wanted.wait() and not self._closed:
            self._wanted.clear()
            while (self.cache is None or self._undelivered_declines) and not self._closed:
                time.sleep(_RETRY_AFTER_S)
                with attempts.attempt():
                    for _ in range(len(self._undelivered_declines)):
                        self.decline(self._undelivered_declines.popleft())
                    if self.cache is None:
                        self._reopen()

    def _reopen(self) -> None:
        if error := self._open():
            raise error
        if self.cache:
            log.info("kvferry is in use again")

    def _open(self) -> KvferryError | None:
        """Returns a refusal that waiting will not mend."""
        pool = self._greeting.pool_in(self.era)
        try:
            state = self.client.state().groups.get(self.group)
            if state and state.ready and pool in state.pools:
                opening = self.client.open_cache(
                    self.group, pool=pool, timeout=_TIMEOUT_S, **self._spec
                )
                self._cache = opening.result()
        except KvferryError as error:
            passing = error.reason in (*_PASSING, "DEADLINE_EXCEEDED")
            return None if passing or self._closed else error
        return None
