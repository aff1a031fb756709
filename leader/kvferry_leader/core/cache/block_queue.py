"""A queue of blocks that names them by key, so that it stays right if they change tier."""

from collections import deque

import numpy as np

from kvferry_leader.core.cache.block_metadata import FIELDS, Metadata


class BlockQueue:
    """Holds blocks' metadata in order. It pins nothing, so a block may be gone when it is taken."""

    def __init__(self) -> None:
        self._runs: deque[Metadata] = deque()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def append(self, blocks: Metadata) -> None:
        if len(blocks):
            self._runs.append(blocks)
            self._length += len(blocks)

    def put_back(self, blocks: Metadata) -> None:
        """Return blocks to the front of the queue."""
        if len(blocks):
            self._runs.appendleft(blocks)
            self._length += len(blocks)

    def take(self, count: int) -> Metadata:
        """Remove and return up to this many blocks from the front."""
        taken = [np.zeros(0, FIELDS)]
        while count > 0 and self._runs:
            run = self._runs.popleft()
            self._length -= len(run)
            self.put_back(run[count:])
            taken.append(run[:count])
            count -= len(run)
        return np.concatenate(taken)
