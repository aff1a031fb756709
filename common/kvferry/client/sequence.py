"""Follows one of an engine's sequences from step to step, and stores its blocks as they fill."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

from kvferry.client.block_tables import PLACEHOLDER, Change, Entry, read_change
from kvferry.client.future import TransferFuture
from kvferry.client.stream_gate import Synchronizes, as_event
from kvferry.errors import InvalidRequest
from kvferry.types.layers import FullAttention, Retentions, SlidingWindow, as_retentions
from kvferry.types.prompt import Prompt, as_tokens
from kvferry.validation.arguments import check_kind, check_whole

if TYPE_CHECKING:
    from kvferry.client.cache import Cache, Stored


class TrackedSequence:
    """Made by `Cache.sequence`. A store's blocks must stay as they are until it has settled."""

    def __init__(self, cache: Cache, prompt: Prompt, reused: int, retention: Retentions) -> None:
        check_kind(prompt, Prompt, "a sequence starts from a Prompt")
        reused = check_whole(reused, "the count of reused tokens", most=len(prompt))
        self.prompt = prompt.copy()
        self.computed = reused  # the tokens whose KV is in the tables
        self.tables: list[list[Entry]] = [[] for _ in cache.layer_groups]
        self._cache, self._retention = cache, as_retentions(retention)
        self._kept = reused  # the tokens that the cache has been given, or gave
        self._stores: deque[tuple[int, TransferFuture[Stored]]] = deque()  # each with its start
        self._retry_from: int | None = None  # the first block of a store that must go again
        self._let_go = [0] * len(self.tables)
        self._in_pieces = False

    def step(
        self,
        computed: int,
        new_blocks: Change = None,
        *,
        new_tokens: Iterable[int] = (),
        resumed: bool = False,
        after: Synchronizes | None = None,
    ) -> TransferFuture[Stored] | None:
        """Say that the first `computed` tokens have their KV. Sends nothing unless a block filled.

        `new_blocks` has, for each layer group, what its table has gained, or None. If the sequence
        has `resumed` after losing its blocks, they are its whole tables. A step that is refused
        with InvalidRequest changes nothing.
        """
        after = as_event(after)
        tokens, parts = as_tokens(new_tokens), read_change(new_blocks, len(self.tables), resumed)
        length = len(self.prompt) + len(tokens)
        computed = check_whole(computed, "the count of computed tokens", most=length)
        before: list[list[Entry]] = [[] for _ in parts] if resumed else self.tables
        entries = min(len(table) + len(part) for table, part in zip(before, parts, strict=True))
        if entries * self.prompt.block_tokens < computed:
            raise InvalidRequest(f"a table of {entries} blocks cannot hold {computed} tokens")

        self.prompt.extend(tokens)
        self.tables, self.computed = before, computed
        for table, part in zip(self.tables, parts, strict=True):
            table += part
        if resumed:  # what earlier stores left out may not be in the new blocks
            self._stores.clear()
            self._retry_from = None
            self._let_go = [0] * len(self.tables)
        future = self._store(computed - computed % self.prompt.block_tokens, after)
        self._let_go_of_old_blocks()
        return future

    def pause(self, *, after: Synchronizes | None = None) -> TransferFuture[Stored] | None:
        """Store the partly filled last block too. It is replaced when it has grown."""
        return self._store(self.computed, after)

    def finish(self) -> None:
        """Mark the whole sequence as just used, or its head would be the first to be evicted."""
        if self._in_pieces:
            self._cache.refresh(self.prompt, max_tokens=self.computed)
            self._in_pieces = False

    def _store(self, tokens: int, after: Synchronizes | None) -> TransferFuture[Stored] | None:
        if (tokens := self._cache._within_reach(tokens)) <= self._kept:
            return None
        first = self._first_left_out()
        future = self._cache.store(
            self.prompt,
            self.tables,
            first_block=first,
            max_tokens=tokens,
            partial_block=True,
            replaces=self._kept,
            retention=self._retention,
            after=after,
        )
        self._stores.append((first, future))
        self._retry_from = None
        self._kept, self._in_pieces = tokens, self._in_pieces or first > 0
        return future

    def _first_left_out(self) -> int:
        """A hole would make all after it useless, so what failed or was declined goes again."""
        kept = self._kept // self.prompt.block_tokens
        first = kept if self._retry_from is None else self._retry_from
        while self._stores and self._stores[0][1].done():
            start, store = self._stores.popleft()
            if store.exception() or store.result().declined:
                first = self._retry_from = min(first, start)
        return first

    def _let_go_of_old_blocks(self) -> None:
        for index, group in enumerate(self._cache.layer_groups):
            if not isinstance(group, FullAttention):
                held = group.tokens if isinstance(group, SlidingWindow) else 0
                first, end = self._let_go[index], (self.computed - held) // self.prompt.block_tokens
                if end > first:
                    self.tables[index][first:end] = [PLACEHOLDER] * (end - first)
                    self._let_go[index] = end
