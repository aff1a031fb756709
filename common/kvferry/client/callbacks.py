"""The thread on which a client runs its user's callbacks."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kvferry.client.os_resources import out_of_threads


class CallbackThread:
    """Runs the user's callbacks one at a time, in order.

    The client runs none of its own work here, because a user's callback may block.
    """

    def __init__(self) -> None:
        # Unlike a daemon thread, an executor finishes what is queued before the interpreter exits.
        self._executor = ThreadPoolExecutor(1, "kvferry-callbacks")
        self._started = False

    def start(self) -> None:
        """Start the thread now, while there is a caller to raise LimitExceeded to if that fails."""
        if not self._started:
            try:
                self._executor.submit(lambda: None)
            except RuntimeError as error:
                if "shutdown" not in str(error):
                    raise out_of_threads(error) from None
            self._started = True

    def submit(self, callback: Callable[[], None]) -> None:
        """Queue `callback`, or run it here if the client or the interpreter is shutting down."""
        try:
            self._executor.submit(callback)
        except RuntimeError:
            callback()

    def close(self) -> None:
        """Let the thread exit after the queued callbacks, without waiting for them."""
        self._executor.shutdown(wait=False)
