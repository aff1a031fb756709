"""Starts the client's threads, and builds the errors for running out of threads or descriptors.

Anything that may wait for a long time gets its own thread. In a thread pool of fixed size, a few
slow waits would block all the others.
"""

import threading
from collections.abc import Callable

from kvferry.errors import LimitExceeded


def start_thread(target: Callable[[], object], name: str) -> threading.Thread:
    """Run `target` on a new daemon thread. Raise LimitExceeded if the system refuses the thread."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise out_of_threads(error) from None
    return thread


def out_of_threads(error: RuntimeError) -> LimitExceeded:
    """Return the error for a thread that could not be started."""
    return LimitExceeded(
        f"the client cannot start a thread ({error}); raise this process's limit on threads"
        " (ulimit -u, or the container's pids limit)",
        limit="threads",
    )


def out_of_descriptors(error: OSError) -> LimitExceeded:
    """Return the error for a file or a socket that could not be opened."""
    return LimitExceeded(
        f"the client cannot open a descriptor ({error.strerror}); raise this process's limit on"
        " open files (ulimit -n)",
        limit="descriptors",
    )
