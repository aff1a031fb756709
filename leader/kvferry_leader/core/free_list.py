"""A free list that hands out and takes back many numbers in one call."""

import numpy as np

from kvferry.validation.ids import Index


class FreeList:
    """A stack of unused numbers, such as slots or a table's rows. It starts empty."""

    def __init__(self, capacity: int) -> None:
        self._stack = np.zeros(capacity, np.int32)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def pop(self, count: int) -> Index:
        """Remove and return the top `count` numbers. The list must hold that many."""
        assert count <= self._count
        self._count -= count
        return self._stack[self._count :][:count][::-1].astype(np.intp)

    def push(self, numbers: Index) -> None:
        """Add these numbers, so that the next `pop` returns them in the same order."""
        self._stack[self._count :][: len(numbers)] = numbers[::-1]
        self._count += len(numbers)

    def move_to_back(self, numbers: Index) -> None:
        """Make these numbers the last to be popped. Numbers that are not free are ignored."""
        stack = self._stack[: self._count]
        is_moved = np.isin(stack, numbers)
        stack[:] = np.concatenate([stack[is_moved], stack[~is_moved]])
