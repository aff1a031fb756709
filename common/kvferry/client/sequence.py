"""Follows one of an engine's sequences from step to step, and stores its blocks as they fill."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from kvferry.client.block_tables import PLACEHOLDER, Entry, NewBlocks, Table, parse_new_blocks
from kvferry.client.cuda_gate import Synchronizes, as_event
from kvferry.client.future import TransferFuture
from kvferry.client.store_progress import StoreProgress
from kvferry.errors import InvalidRequest
from kvferry.types.layers import (
    FullAttention,
    LayerGroup,
    Retentions,
    SlidingWindow,
    as_retentions,
)
from kvferry.types.prompt import Prompt, as_tokens
from kvferry.validation.arguments import check_int, check_type

# The result of a store is `kvferry.Stored`, which is defined in a module that imports this one.
Stored = Any


class _Cache(Protocol):
    """The part of `Cache` that a sequence uses."""

    @property
    def layer_groups(self) -> Sequence[LayerGroup]: ...

    def store(
        self,
        prompt: Prompt,
        tables: Sequence[Table],
        *,
        first_block: int,
        max_tokens: int,
        partial_block: bool,
        replaces: int,
        retention: Retentions,
        after: Synchronizes | None,
    ) -> TransferFuture[Stored]: ...

    def refresh(self, prompt: Prompt, *, max_tokens: int) -> object: ...

    def _clip_to_call_limit(self, tokens: int) -> int: ...


class _PendingStore(NamedTuple):
    """A store whose outcome the sequence has not yet recorded."""

    first_block: int
    tokens: int
    future: TransferFuture[Stored]


class TrackedSequence:
    """Made by `Cache.sequence`, to follow one running sequence and store its blocks as they fill.

    It owns a copy of the sequence's prompt and of its block tables, which `step` updates. The
    engine must leave the blocks of a store unchanged until that store has settled. It is not
    thread-safe.
    """

    def __init__(self, cache: _Cache, prompt: Prompt, reused: int, retention: Retentions) -> None:
        check_type(prompt, Prompt, "a sequence must start from a Prompt")
        reused = check_int(reused, "the count of reused tokens", maximum=len(prompt))
        self.prompt = prompt.copy()
        # The number of tokens whose KV is in the blocks that the tables name.
        self.computed = reused
        self.tables: list[list[Entry]] = [[] for _ in cache.layer_groups]
        self._cache = cache
        self._retention = as_retentions(retention)
        self._progress = StoreProgress(prompt.block_tokens, reused)
        self._pending_stores: deque[_PendingStore] = deque()
        # For each layer group, how many leading entries have been replaced by placeholders.
        self._dropped_entries = [0] * len(self.tables)

    def step(
        self,
        computed: int,
        new_blocks: NewBlocks = None,
        *,
        new_tokens: Iterable[int] = (),
        resumed: bool = False,
        after: Synchronizes | None = None,
    ) -> TransferFuture[Stored] | None:
        """Record that the first `computed` tokens have their KV, and store the blocks that filled.

        Return the store's future, or None if no block filled, in which case nothing is sent.
        `new_blocks` has, for each layer group, the entries that its table has gained, or None. If
        the sequence has `resumed` after a preemption, `new_blocks` has its whole tables instead.
        A step that raises InvalidRequest changes nothing.
        """
        after = as_event(after)
        tokens = as_tokens(new_tokens)
        additions = parse_new_blocks(new_blocks, len(self.tables), resumed)
        length = len(self.prompt) + len(tokens)
        computed = check_int(computed, "the count of computed tokens", maximum=length)
        tables: list[list[Entry]] = [[] for _ in additions] if resumed else self.tables
        entries = min(len(old) + len(new) for old, new in zip(tables, additions, strict=True))
        if entries * self.prompt.block_tokens < computed:
            raise InvalidRequest(
                f"a table of {entries} blocks cannot hold {computed} tokens. Give every layer"
                " group's new blocks in new_blocks"
            )

        self.prompt.extend(tokens)
        self.tables, self.computed = tables, computed
        for table, addition in zip(self.tables, additions, strict=True):
            table += addition
        if resumed:
            # The new blocks may not hold what earlier stores left out, so those are not retried.
            self._pending_stores.clear()
            self._progress.abandon_retries()
            self._dropped_entries = [0] * len(self.tables)
        future = self._store(computed - computed % self.prompt.block_tokens, after)
        self._drop_unneeded_entries()
        return future

    def pause(self, *, after: Synchronizes | None = None) -> TransferFuture[Stored] | None:
        """Store everything that has been computed, including a partial last block.

        Call it when the sequence is preempted or ends a turn. Nothing is paused: `step` may follow,
        and a later store replaces the partial block once it has grown.
        """
        return self._store(self.computed, after)

    def finish(self) -> None:
        """Mark the whole sequence as just used, so that its first blocks are not evicted first."""
        if self._progress.needs_refresh:
            self._cache.refresh(self.prompt, max_tokens=self.computed)
            self._progress.needs_refresh = False

    def _store(self, tokens: int, after: Synchronizes | None) -> TransferFuture[Stored] | None:
        """Store whatever the cache lacks of the first `tokens`, if they include any new ones."""
        tokens = self._cache._clip_to_call_limit(tokens)
        if not self._progress.is_due(tokens):
            return None
        self._record_ended_stores()
        first_block = self._progress.next_block
        future = self._cache.store(
            self.prompt,
            self.tables,
            first_block=first_block,
            max_tokens=tokens,
            partial_block=True,
            replaces=self._progress.last_stored_tokens,
            retention=self._retention,
            after=after,
        )
        self._progress.on_store_started(tokens)
        self._pending_stores.append(_PendingStore(first_block, tokens, future))
        return future

    def _record_ended_stores(self) -> None:
        while self._pending_stores and self._pending_stores[0].future.done():
            first_block, tokens, future = self._pending_stores.popleft()
            complete = not (future.exception() or future.result().declined)
            self._progress.on_store_ended(first_block, tokens, complete=complete)

    def _drop_unneeded_entries(self) -> None:
        """Put placeholders where a sliding window or a recurrent state no longer needs a block."""
        for index, group in enumerate(self._cache.layer_groups):
            if isinstance(group, FullAttention):
                continue
            needed_tokens = group.tokens if isinstance(group, SlidingWindow) else 0
            first = self._dropped_entries[index]
            end = (self.computed - needed_tokens) // self.prompt.block_tokens
            if end > first:
                self.tables[index][first:end] = [PLACEHOLDER] * (end - first)
                self._dropped_entries[index] = end
