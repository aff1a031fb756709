"""The time during which one leader may serve."""

import math
from dataclasses import dataclass


@dataclass
class Term:
    """One spell as the leader. The defaults are those of a leader that is not elected.

    `deadline` is on the clock of `time.monotonic`. The election moves it forward with each renewal,
    but never once it has passed.
    """

    number: int = 0
    deadline: float = math.inf
