"""Raises a daemon's limit on file descriptors, and logs when it has run out of them.

gRPC logs nothing when it cannot accept or connect for lack of a descriptor, so the daemon polls.
"""

import asyncio
import contextlib
import errno
import logging
import math
import os
import resource
import time

from kvferry.throttle import Throttle

log = logging.getLogger("kvferry.daemon")

_CHECK_INTERVAL_S = 0.25
_shortage_reports = Throttle(interval_s=60)


def raise_limit() -> None:
    """Raise the soft limit to the hard limit. It is low only to protect users of select()."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # A sandbox may forbid it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def is_shortage(error: BaseException) -> bool:
    """Return whether `error` means that the process or the system is out of descriptors."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def describe_shortage() -> str:
    """Return the problem and its cure, as text to follow a subject such as "this process"."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (
        f"is out of file descriptors (too many open files; its limit is {limit:,}), so it cannot"
        " take new connections: raise the limit with ulimit -n, LimitNOFILE= or --ulimit nofile="
    )


def report_shortage() -> None:
    """Log the shortage, unless that was done in the last minute."""
    if _shortage_reports.allow():
        log.error("this process %s", describe_shortage())


async def watch() -> None:
    """Log when descriptors run out and when they are available again, until cancelled."""
    last_short_at = recovered_at = -math.inf
    while True:
        await asyncio.sleep(_CHECK_INTERVAL_S)
        if _is_exhausted():
            report_shortage()
            last_short_at = time.monotonic()
        elif recovered_at < _shortage_reports.last_allowed_at <= last_short_at:
            # Recovery is logged once for each shortage that was logged.
            recovered_at = time.monotonic()
            log.warning("this process has free file descriptors again")


def _is_exhausted() -> bool:
    try:
        os.close(os.open("/", os.O_PATH))
    except OSError as error:
        return is_shortage(error)
    return False
