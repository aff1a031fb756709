"""A queue of an index's nodes, which cannot outgrow the index however late it is read."""

from collections import deque

import numpy as np

from kvferry.validation.ids import Index, first_indices


class NodeQueue:
    """Keeps nodes in the order in which they were added, each at most once."""

    def __init__(self, node_count: int) -> None:
        self._is_queued = np.zeros(node_count, bool)
        self._chunks: deque[Index] = deque()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, nodes: Index) -> None:
        """Append nodes, which may repeat. A node that is queued already keeps its place."""
        new = nodes[~self._is_queued[nodes]]
        if len(new) > 1:
            new = new[first_indices(new)]
        if len(new):
            self._is_queued[new] = True
            self._chunks.append(new)
            self._length += len(new)

    def take(self, count: int) -> Index:
        """Remove and return up to `count` nodes from the front."""
        taken = [np.zeros(0, np.intp)]
        while count and self._chunks:
            chunk = self._chunks.popleft()
            if len(chunk) > count:
                self._chunks.appendleft(chunk[count:])
            taken.append(chunk[:count])
            count -= len(taken[-1])
        nodes = np.concatenate(taken)
        self._is_queued[nodes] = False
        self._length -= len(nodes)
        return nodes
