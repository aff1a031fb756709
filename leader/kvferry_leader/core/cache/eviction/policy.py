"""Which block goes first, among those of one retention priority."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvferry_leader.core.cache.index.key_table import Keys

Levels = NDArray[np.uint8]
Ages = NDArray[np.int64]


class Policy:
    """Least recently used, and the base of any other.

    A policy puts blocks on levels. Within a level the oldest goes first, and between levels the
    one of least worth. Ages are in ticks of `clock`, which counts the keys that were asked for.
    """

    usual_level = 0  # for a block of which nothing is known

    def __init__(self) -> None:
        self.clock = 0
        self.scattered: list[NDArray[Any]] = []  # see `Tree.scattered`

    def asked_for(self, keys: Keys) -> Levels:
        """A prompt was looked up, whether or not the cache has any of it. Answers as `levels`."""
        self.clock += len(keys)
        return self.levels(keys)

    def levels(self, keys: Keys) -> Levels:
        """For a run of a prompt's blocks that is being used."""
        return np.zeros(len(keys), np.uint8)

    def worth(self, level: int, ages: Ages) -> NDArray[np.float64]:
        """It must not grow with age."""
        return -ages.astype(np.float64)
