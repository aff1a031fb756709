"""The one retry mechanism: pauses between attempts, and logging a repeated error only once.

Try something until it works or the time runs out::

    for time_left_s in Retry(timeout_s=5):
        if try_it(time_left_s):
            break

Keep a connection up until an event is set::

    retry = Retry(wait=closed.wait)
    for _ in retry:
        if connect_and_serve():
            retry.reset()

A loop that pauses at some other point calls `pause` itself, or `pause_async` on an event loop.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence

from kvferry.errors import KvferryError
from kvferry.validation import limits

# The pauses for reaching another process. They stay short, so that a restart is noticed quickly.
BACKOFF_DELAYS_S = (0.02, 0.05, 0.1, 0.1, 0.2, 0.25)
# The pauses for polling a condition that a caller is blocked on.
POLL_DELAYS_S = (0.02, 0.05)

# An attempt gets at least this long, so that even a timeout of zero allows one real call.
_MIN_ATTEMPT_S = 0.1


class Retry:
    """The pacing of one retry loop. It belongs to the thread or task that runs the loop.

    `delays_s` are the successive pauses, and the last one repeats. `timeout_s` counts from now.
    `wait` sleeps for the given seconds and returns true to end the loop, as `Event.wait` does.
    """

    def __init__(
        self,
        delays_s: Sequence[float] = BACKOFF_DELAYS_S,
        *,
        timeout_s: float = math.inf,
        wait: Callable[[float], bool | None] | None = None,
    ) -> None:
        self._delays_s = delays_s
        self._timeout_s = timeout_s
        self._wait = wait
        self._started_at = time.monotonic()
        self._pauses = 0

    def __iter__(self) -> Iterator[float]:
        """Yield a timeout for each attempt, pausing between them. There is always one attempt."""
        while True:
            yield min(max(self.time_left_s, _MIN_ATTEMPT_S), limits.TIMEOUT_S.maximum)
            if not self.pause():
                return

    @property
    def elapsed_s(self) -> float:
        """The seconds since this object was made."""
        return time.monotonic() - self._started_at

    @property
    def time_left_s(self) -> float:
        """The seconds until the timeout, which are negative once it has passed."""
        return self._timeout_s - self.elapsed_s

    @property
    def next_delay_s(self) -> float:
        """The length of the next pause."""
        return self._delays_s[min(self._pauses, len(self._delays_s) - 1)]

    def reset(self) -> None:
        """Go back to the shortest pause, after a success."""
        self._pauses = 0

    def pause(self) -> bool:
        """Wait before the next attempt. Return False if the time is up or `wait` ended the loop."""
        if self.time_left_s <= 0:
            return False
        wait = self._wait or time.sleep
        return not wait(self._take_delay())

    async def pause_async(self) -> bool:
        """Do as `pause` does on an event loop. `wait` is not used: cancel the task to stop it."""
        if self.time_left_s <= 0:
            return False
        await asyncio.sleep(self._take_delay())
        return True

    def _take_delay(self) -> float:
        delay_s = self.next_delay_s
        self._pauses += 1
        return delay_s


class RepeatedErrors:
    """Remembers the last error of a retried action, so that a lasting failure is logged once.

    It keeps only the error's text, because the error itself would keep its stack frames alive.
    """

    def __init__(self) -> None:
        self._last = ""

    def is_new(self, error: BaseException) -> bool:
        """Record `error`, and return whether it differs from the previous one."""
        previous, self._last = self._last, repr(error)
        return self._last != previous

    def reset(self) -> None:
        """Forget the last error, after a success."""
        self._last = ""

    @contextlib.contextmanager
    def log_and_suppress(self, log: logging.Logger, failure: str) -> Iterator[None]:
        """Run one attempt of a background thread that must outlive any exception.

        A new error is logged after the words `failure`, with a traceback unless it is a
        KvferryError. An attempt that raises nothing counts as a success.
        """
        try:
            yield
        except Exception as error:
            if self.is_new(error):
                log.error("%s: %s", failure, error, exc_info=not isinstance(error, KvferryError))
        else:
            self.reset()
