"""Keeps the connector's background threads going through errors that nobody expected."""

import contextlib
import logging
from collections.abc import Iterator

from kvferry import KvferryError

log = logging.getLogger("vllm.kvferry")


class Attempts:
    """Logs and swallows the errors of an action that its thread will try again."""

    def __init__(self, failure: str) -> None:
        """`failure` says what has not worked, and opens each line in the log."""
        self._failure = failure
        self._last_error = ""

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Run one attempt. An error that keeps coming is logged only the first time."""
        try:
            yield
        except Exception as error:
            if repr(error) != self._last_error:
                expected = isinstance(error, KvferryError)
                log.error("%s: %s", self._failure, error, exc_info=not expected)
            self._last_error = repr(error)
        else:
            self._last_error = ""
