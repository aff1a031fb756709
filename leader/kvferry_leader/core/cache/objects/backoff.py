"""Keeps a cache from using an object store that has just failed, for longer after each failure."""

_FIRST_PAUSE_S = 5.0
_LONGEST_PAUSE_S = 300.0


class Backoff:
    """Tracks whether one kind of request works. `problem` is the last failure, until a success."""

    def __init__(self) -> None:
        self.problem = ""
        self.is_paused = False
        self._pause_s = 0.0
        self._resume_at = 0.0

    def on_success(self) -> None:
        if not self.is_paused:
            self.problem, self._pause_s = "", 0.0

    def on_failure(self, problem: str, now: float) -> None:
        """Begin a pause. Requests that were under way and fail during it do not lengthen it."""
        if not self.is_paused:
            self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S) or _FIRST_PAUSE_S
            self.problem, self.is_paused, self._resume_at = problem, True, now + self._pause_s

    def tick(self, now: float) -> None:
        self.is_paused &= now < self._resume_at
