"""The thread on which a client runs its user's callbacks."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kvferry.client.resources import out_of_threads


class Callbacks:
    """Runs callbacks in turn. The client itself never uses it, since a callback may block."""

    def __init__(self) -> None:
        # An executor's thread finishes what is queued before the interpreter exits.
        self._thread = ThreadPoolExecutor(1, "kvferry-callbacks")
        self._started = False

    def start(self) -> None:
        """Start the thread now, while there is a caller to tell if that fails."""
        if not self._started:
            try:
                self._thread.submit(lambda: None)
            except RuntimeError as error:
                if "shutdown" not in str(error):
                    raise out_of_threads(error) from None
            self._started = True

    def run(self, callback: Callable[[], None]) -> None:
        try:
            self._thread.submit(callback)
        except RuntimeError:  # the client or the interpreter is shutting down
            callback()

    def close(self) -> None:
        self._thread.shutdown(wait=False)
