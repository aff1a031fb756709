"""Starts the client's threads, and says what to do when the system has run out of something.

Whatever may wait for long gets a thread of its own. In a pool of fixed size, a few slow waits
would hold up all the others.
"""

import threading
from collections.abc import Callable

from kvferry.errors import LimitExceeded


def start_thread(target: Callable[[], object], name: str) -> threading.Thread:
    """Run `target` on a daemon thread, or raise LimitExceeded if the system has none to give."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise out_of_threads(error) from None
    return thread


def out_of_threads(error: RuntimeError) -> LimitExceeded:
    """The error for a thread that could not be started."""
    return LimitExceeded(
        f"the client cannot start a thread ({error}); raise this process's limit on threads"
        " (ulimit -u, or the container's pids limit)",
        limit="threads",
    )


def out_of_descriptors(error: OSError) -> LimitExceeded:
    """The error for a file or a socket that could not be opened."""
    return LimitExceeded(
        f"the client cannot open a descriptor ({error.strerror}); raise this process's limit on"
        " open files (ulimit -n)",
        limit="descriptors",
    )
