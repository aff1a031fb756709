"""The tokens, parent and namespace of each block of one index, as far as callers have sent them."""

from collections import Counter

import numpy as np

from kvferry.validation import limits
from kvferry.validation.ids import Index, first_indices
from kvferry_leader.core.cache.events.values import Namespace, TokenPage
from kvferry_leader.core.cache.index.key_table import Keys, KeyTable

# A page of blocks has at most this many blocks and this many tokens.
_MAX_PAGE_BLOCKS = 512
_MAX_PAGE_TOKENS = 1 << 15


class TokenTable:
    """Owns arrays that are indexed by the index's nodes. Its owner calls `forget` when one goes.

    The kernel gives the arrays memory only where they are written, and the index reuses its low
    nodes first. So the table's size follows the number of cached blocks.
    """

    def __init__(self, key_table: KeyTable, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.page_blocks = max(min(_MAX_PAGE_BLOCKS, _MAX_PAGE_TOKENS // block_tokens), 1)
        self.end = 1  # No node from here on has ever had tokens.
        self.count = 0  # This many nodes have tokens now.
        self.has_tokens = np.zeros(key_table.capacity + 1, bool)
        self._key_table = key_table

        self.rows = min(key_table.capacity, limits.TOKENS_KEPT_PER_CACHE // block_tokens) + 1
        self.keys: Keys = np.zeros((self.rows, 2), np.uint64)
        self._parents: Keys = np.zeros((self.rows, 2), np.uint64)
        self._tokens = np.zeros((self.rows, block_tokens), np.uint32)
        self._namespace_ids = np.zeros(self.rows, np.int32)
        self._namespaces = _Namespaces()

    def learn(self, page: TokenPage) -> Index:
        """Keep the tokens of the page's blocks that are in the index, and return their nodes.

        A block that has tokens already keeps them, and one beyond the table's limits is left out.
        """
        if page.tokens.shape[1] != self.block_tokens:  # The page is from before a reset.
            return np.zeros(0, np.intp)
        found = self._key_table.find(page.keys)
        new = self.lacking(found)
        if len(new) > 1:  # Merged calls and saved pages may name a block twice.
            new = new[first_indices(found[new])]
        if not len(new):
            return new
        ids = self._namespaces.acquire([page.namespaces[index] for index in new.tolist()])
        new, ids = new[ids != 0], ids[ids != 0]
        nodes: Index = found[new]
        self.keys[nodes], self._parents[nodes] = page.keys[new], page.parents[new]
        self._tokens[nodes], self._namespace_ids[nodes] = page.tokens[new], ids
        self.has_tokens[nodes] = True
        self.count += len(nodes)
        self.end = max(self.end, int(nodes.max(initial=0)) + 1)
        return nodes

    def forget(self, nodes: Index) -> None:
        """Drop the tokens of these nodes, which must be distinct and have tokens."""
        self._namespaces.release(self._namespace_ids[nodes].tolist())
        self.has_tokens[nodes] = False
        self.count -= len(nodes)

    def lacking(self, nodes: Index) -> Index:
        """Return the indices of those of `nodes` that have no tokens, and have room for them."""
        return np.flatnonzero((nodes != 0) & (nodes < self.rows) & ~self.has_tokens[nodes])

    def with_tokens(self, nodes: Index) -> Index:
        """Return those of `nodes` that have tokens."""
        return nodes[self.has_tokens[nodes]]

    def parent_nodes(self, nodes: Index) -> Index:
        """Return the node of each block's parent, or 0 if the parent has no tokens here."""
        parents = self._key_table.find(self._parents[nodes])
        return np.asarray(parents * self.has_tokens[parents])

    def page(self, nodes: Index) -> TokenPage:
        """Return a copy of these nodes' rows."""
        namespaces = self._namespaces.find(self._namespace_ids[nodes].tolist())
        return TokenPage(namespaces, self.keys[nodes], self._parents[nodes], self._tokens[nodes])


class _Namespaces:
    """Gives each namespace a number from 1, for as long as some block is in it."""

    def __init__(self) -> None:
        self._ids: dict[Namespace, int] = {}
        self._by_id: dict[int, Namespace] = {}
        self._block_counts: Counter[int] = Counter()
        self._free_ids: list[int] = []

    def find(self, ids: list[int]) -> list[Namespace]:
        return [self._by_id[each] for each in ids]

    def acquire(self, namespaces: list[Namespace]) -> Index:
        """Count a block in each namespace, and return their numbers, or 0 where none is left."""
        for namespace, blocks in Counter(namespaces).items():
            if namespace not in self._ids:
                if len(self._ids) >= limits.NAMESPACES_PER_CACHE:
                    continue
                new_id = self._free_ids.pop() if self._free_ids else len(self._ids) + 1
                self._ids[namespace], self._by_id[new_id] = new_id, namespace
            self._block_counts[self._ids[namespace]] += blocks
        return np.array([self._ids.get(namespace, 0) for namespace in namespaces], np.intp)

    def release(self, ids: list[int]) -> None:
        """Count one block less for each of these numbers."""
        for each, blocks in Counter(ids).items():
            self._block_counts[each] -= blocks
            if not self._block_counts[each]:
                del self._block_counts[each], self._ids[self._by_id.pop(each)]
                self._free_ids.append(each)
