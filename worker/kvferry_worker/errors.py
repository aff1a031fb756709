"""Converts whatever a copy raised into an error that can be reported to the leader."""

import logging

from kvferry.errors import IoError, KvferryError, clone_error

log = logging.getLogger("kvferry.worker")


def as_kvferry_error(failure: BaseException) -> KvferryError:
    """Return the error to report for a copy that raised `failure`, and log an unexpected one.

    The result is always a new object, because the traceback of `failure` keeps the copy's buffers
    alive.
    """
    if isinstance(failure, KvferryError):
        return clone_error(failure)
    log.error("a copy failed unexpectedly", exc_info=failure)
    return IoError(f"the copy failed: {failure!r}")
