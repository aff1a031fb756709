"""Keeps a worker from obeying an elected leader that has since been replaced."""

from kvferry.errors import LeaderLost


class TermFence:
    """Remembers the highest term of any leader that has welcomed this process."""

    def __init__(self) -> None:
        self._highest = 0

    def check(self, term: int) -> None:
        """Raise LeaderLost if a leader of this term has been replaced.

        A leader that was not elected has the term zero, and is always accepted. The operator has
        then turned the election off, and runs only one leader.
        """
        if 0 < term < self._highest:
            raise LeaderLost(
                f"this leader has the term {term}, and was replaced by one with {self._highest}"
            )
        self._highest = max(self._highest, term)
