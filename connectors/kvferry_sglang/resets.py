"""Repeats a reset of the cache until it succeeds, since kvferry may be down when SGLang asks."""

import threading
from concurrent.futures import wait

from kvferry import TransferFuture, TransferResult
from kvferry_sglang.pool_cache import PoolCache

# SGLang's scheduler asks for a reset, and serves nothing while it waits.
_WAIT_S = 1.0


class PendingReset:
    """Owns the reset that has been asked for, until it has succeeded. Any thread may call it."""

    def __init__(self, cache: PoolCache) -> None:
        self._cache = cache
        self._is_wanted = False
        self._attempt: TransferFuture[TransferResult] | None = None
        self._lock = threading.Lock()

    def request(self) -> bool:
        """Start a reset, wait a moment, and return whether it is done."""
        with self._lock:
            self._is_wanted = True
            self._attempt = attempt = self._cache.start_reset()
        wait([attempt] if attempt else [], _WAIT_S)
        return self.poll()

    def poll(self) -> bool:
        """Return whether no reset is outstanding. Send one again if it has failed."""
        with self._lock:
            attempt = self._attempt
            if self._is_wanted and (attempt is None or attempt.done()):
                self._is_wanted = attempt is None or attempt.exception() is not None
                self._attempt = self._cache.start_reset() if self._is_wanted else None
            return not self._is_wanted
