"""A rate limit for log lines about problems that can recur as fast as requests arrive."""

import math
import time
from collections import deque


class Throttle:
    """Allows at most `count` events in any period of `interval_s` seconds.

    It takes no lock. Threads that race may each be allowed an event, which costs one more log line.
    """

    def __init__(self, interval_s: float, count: int = 1) -> None:
        self._interval_s = interval_s
        self._allowed_at = deque([-math.inf] * count, maxlen=count)  # The oldest comes first.

    @property
    def last_allowed_at(self) -> float:
        """The monotonic time of the last event that was allowed, or minus infinity."""
        return self._allowed_at[-1]

    def allow(self) -> bool:
        """Return whether an event may happen now, and count it if so."""
        now = time.monotonic()
        if now - self._allowed_at[0] < self._interval_s:
            return False
        self._allowed_at.append(now)
        return True
