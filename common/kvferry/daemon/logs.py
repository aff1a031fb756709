"""Logging to standard error, as plain lines on a terminal and as JSON lines otherwise.

Values passed as `extra` become fields. Control characters are escaped, so text from a client cannot
forge a line. Logging never waits for the reader of standard error, except briefly before an exit.
"""

import atexit
import io
import json
import logging
import os
import sys
import threading
from collections import defaultdict
from datetime import UTC, datetime
from functools import cache, partial

from kvferry.daemon.stderr import QueuedStderr
from kvferry.throttle import Throttle

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_THROTTLE_S = 10.0


def configure_logging(level: str) -> None:
    """Send this process's logs, warnings and threads' tracebacks to standard error."""
    queue_stderr()
    if sys.stdout and os.path.sameopenfile(1, 2):
        sys.stdout = sys.stderr  # Otherwise the line that says "ready" could block on a full pipe.
    handler = _Handler()
    handler.setFormatter(_formatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("kvferry").setLevel(level.upper())
    logging.captureWarnings(True)
    threading.excepthook = _log_thread_failure


@cache
def queue_stderr() -> QueuedStderr:
    """Replace `sys.stderr`, once, by a stream that never blocks, and return its queue."""
    if sys.stderr is None:  # Standard error was closed before the process started.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    queue = QueuedStderr(partial(_describe_dropped_lines, _formatter()))
    sys.stderr = io.TextIOWrapper(queue, errors="backslashreplace", line_buffering=True)
    atexit.register(queue.drain)
    return queue


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    """Waits briefly for a critical line to be written, since `os._exit` may come right after it."""

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        if record.levelno >= logging.CRITICAL:
            queue_stderr().drain()


class ThrottledLog:
    """Wraps a logger so that it logs each message at most once in ten seconds.

    Messages are compared by their format string, so different arguments do not get past the limit.
    """

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._throttles: dict[str, Throttle] = defaultdict(partial(Throttle, _THROTTLE_S))

    def warning(self, message: str, *arguments: object) -> None:
        if self._throttles[message].allow():
            self._log.warning(message, *arguments)

    def exception(self, message: str, *arguments: object) -> None:
        if self._throttles[message].allow():
            self._log.exception(message, *arguments)


def _formatter() -> logging.Formatter:
    return PlainFormatter() if os.isatty(2) else JsonFormatter()


def _describe_dropped_lines(formatter: logging.Formatter, dropped: int) -> str:
    message = f"dropped {dropped} log lines, because standard error was not being read"
    fields = {"name": "kvferry", "levelname": "WARNING", "msg": message, "dropped_lines": dropped}
    return formatter.format(logging.makeLogRecord(fields))


def _log_thread_failure(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:
        name = failure.thread.name if failure.thread else "unknown"
        logging.getLogger("kvferry").error("thread %s failed", name, exc_info=failure.exc_value)


def printable(text: str) -> str:
    """Return `text` with its control characters escaped, so that a terminal cannot act on them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _extra_fields(record: logging.LogRecord) -> dict[str, object]:
    return {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON, for log collectors."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_extra_fields(record),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class PlainFormatter(logging.Formatter):
    """Formats a record as one line for a terminal, followed by its traceback if it has one."""

    def format(self, record: logging.LogRecord) -> str:
        start = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower():7} {record.name}"
        extras = "".join(f" {key}={value}" for key, value in _extra_fields(record).items())
        line = printable(f"{start}: {record.getMessage()}{extras}")
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line
