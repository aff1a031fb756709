"""A daemon's supply of file descriptors: raising its limit, and saying when it has run out.

gRPC says nothing when it cannot accept or dial for lack of a descriptor, so a daemon looks itself.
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
    """Raise the soft limit to the hard one. It is low only for programs that call select."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # A sandbox may forbid it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def is_shortage(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def describe_shortage() -> str:
    """Return the fault and its cure, as a sentence that lacks its subject."""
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
    """Log when descriptors run out, and when there are some again. Runs until it is cancelled."""
    short_at = recovered_at = -math.inf
    while True:
        await asyncio.sleep(_CHECK_INTERVAL_S)
        if _none_left():
            report_shortage()
            short_at = time.monotonic()
        elif recovered_at < _shortage_reports.last_allowed_at <= short_at:
            # Recovery is logged once for each shortage that was logged.
            recovered_at = time.monotonic()
            log.warning("this process has free file descriptors again")


def _none_left() -> bool:
    try:
        os.close(os.open("/", os.O_PATH))
    except OSError as error:
        return is_shortage(error)
    return False
