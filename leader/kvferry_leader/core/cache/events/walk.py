"""Visits all the blocks of a token table a page at a time, each after its parent.

A router that keeps a tree of blocks drops a block whose parent it has not heard of. Nodes are
reused in any order, so their numbers do not say which block comes first. A walk therefore has two
passes. The first finds each node's parent. The second goes through the nodes by number, and puts
each one's unvisited ancestors before it.
"""

import numpy as np

from kvferry.validation import limits
from kvferry.validation.ids import Index
from kvferry_leader.core.cache.events.token_table import TokenTable

_NODES_PER_STEP = 4096


class Walk:
    """Owns the progress of one visit. It holds no table, so an abandoned walk keeps none alive.

    The table may change between steps. Every block that has its tokens throughout is visited once.
    """

    def __init__(self, table: TokenTable, page_blocks: int) -> None:
        self._end, self._page_blocks = table.end, page_blocks
        self.max_pages = self._end // page_blocks + 1  # Only the last page is not full.
        self._parents = np.zeros(self._end, np.int32)
        self._visited = bytearray(self._end)
        self._visited[0] = True  # Node 0 stands for "no parent", and ends every chain.
        self._next_to_link = self._next_to_visit = 1
        self._waiting: Index = np.zeros(0, np.intp)  # These are in order, and not yet returned.

    @property
    def done(self) -> bool:
        return self._next_to_visit == self._end and not len(self._waiting)

    def step(self, table: TokenTable) -> Index:
        """Do a bounded amount of work, and return the next page of nodes, which may be empty."""
        if self._next_to_link < self._end:
            self._find_parents(table)
        if self._next_to_link == self._end and len(self._waiting) < self._page_blocks:
            self._put_in_order()
        if self._next_to_visit < self._end and len(self._waiting) < self._page_blocks:
            return self._waiting[:0]
        page, self._waiting = np.split(self._waiting, [self._page_blocks])
        return table.with_tokens(page)

    def _find_parents(self, table: TokenTable) -> None:
        end = min(self._next_to_link + _NODES_PER_STEP, self._end)
        nodes = table.with_tokens(np.arange(self._next_to_link, end))
        parents = table.parent_nodes(nodes)
        self._parents[nodes] = parents * (parents < self._end)
        self._next_to_link = end

    def _put_in_order(self) -> None:
        """Queue about a page of nodes, or more if that takes in a long chain of ancestors."""
        parents, visited, ordered = self._parents.data, self._visited, list[int]()
        end = min(self._next_to_visit + _NODES_PER_STEP, self._end)
        while self._next_to_visit < end and len(ordered) < self._page_blocks:
            node, chain = self._next_to_visit, list[int]()
            while not visited[node] and len(chain) < limits.BLOCKS_PER_CACHE_CALL.maximum:
                visited[node] = True
                chain.append(node)
                node = parents[node]
            ordered += reversed(chain)
            self._next_to_visit += 1
        self._waiting = np.concatenate([self._waiting, np.array(ordered, np.intp)])
