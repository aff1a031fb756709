"""Stores the blocks that vLLM computes. It runs in vLLM's scheduler.

A store is planned before the step that fills its blocks, and starts once every rank has computed
that step. Its blocks are pinned in between, so preemptions and aborts need no special case.

Attention blocks come from the request's block tables. Recurrent states never do, because vLLM moves
them within a table and writes only some of them. They come from vLLM's own prefix cache, which has
a state under a prefix's hash only if it is the state at exactly the end of that prefix.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kvferry import PLACEHOLDER, RecurrentState, Stored
from kvferry_engine.connection import CacheConnection
from kvferry_engine.identity.adapters import AdapterIdentities
from kvferry_engine.layer_groups import CacheGroup
from kvferry_engine.transfers import ResultCallback, TransferTracker
from kvferry_vllm.layers import Layers
from kvferry_vllm.prompts import adapter_of
from kvferry_vllm.request_state import RequestState

# For each of the cache's layer groups, vLLM's blocks at consecutive positions. None marks a gap.
Blocks = Sequence[Sequence[Any]]


class StorePlanner:
    """Owns the stores that have been planned and wait for their step to be computed."""

    def __init__(
        self,
        connection: CacheConnection,
        adapters: AdapterIdentities,
        transfers: TransferTracker,
        kv_cache_manager: Any,
        layers: Layers,
        ranks: int,
    ) -> None:
        self._connection = connection
        self._adapters = adapters
        self._transfers = transfers
        self._kv_cache_manager = kv_cache_manager
        self._layers = layers
        self._ranks = ranks
        # The functions that start the stores of the step that is being planned.
        self._planned: list[Callable[[], None]] = []
        self._step_numbers = itertools.count(1)
        self._stores_by_step: dict[int, list[Callable[[], None]]] = {}
        self._ranks_done_by_step: Counter[int] = Counter()
        # The requests that have finished since the last step, if the model has recurrent layers.
        self._finished: list[RequestState] = []

    def plan(self, state: RequestState, computed_tokens: int) -> None:
        """Plan a store of the request's new full blocks, if it has any after the coming step.

        `computed_tokens` is the number of tokens that it will have computed by then.
        """
        request, progress = state.request, state.cached_request.store_progress
        block_tokens = self._layers.block_tokens
        end = self._final_tokens(request, computed_tokens) // block_tokens
        tokens = end * block_tokens
        if not (progress.is_due(tokens) and self._connection.cache):
            return
        first = progress.next_block
        progress.on_store_started(tokens)

        def on_end(result: Stored | None) -> None:
            complete = result is not None and not result.declined
            progress.on_store_ended(first, tokens, complete=complete)

        tables = self._kv_cache_manager.get_blocks(request.request_id).blocks
        blocks = [
            self._blocks_to_store(group, request, tables, first, end)
            for group in self._layers.cache_groups
        ]
        self._prepare(state, blocks, first, end, on_end)

    def on_request_finished(self, state: RequestState) -> None:
        """Remember to store the state at the end of the answer, where the next turn can resume.

        vLLM caches that state only when it frees the request, which comes after this call.
        """
        if self._layers.is_recurrent and state.cached_request.prompt is not None:
            self._finished.append(state)

    def forget_finished(self) -> None:
        """Store nothing more for the requests that have finished."""
        self._finished.clear()

    def close_step(self) -> int:
        """Return the number that the ranks must report for this step, or 0 if it has no stores."""
        while self._finished:
            self._plan_last_states(self._finished.pop())
        if not self._planned:
            return 0
        step = next(self._step_numbers)
        self._stores_by_step[step], self._planned = self._planned, []
        return step

    def on_ranks_computed(self, ranks_by_step: Counter[int]) -> None:
        """Count the ranks that have computed each step, and start its stores once all have."""
        for step, ranks in ranks_by_step.items():
            self._ranks_done_by_step[step] += ranks
            if self._ranks_done_by_step[step] == self._ranks:
                del self._ranks_done_by_step[step]
                for start_store in self._stores_by_step.pop(step):
                    start_store()

    def _final_tokens(self, request: Any, computed_tokens: int) -> int:
        """Return how many of the computed tokens have KV that will never be written again.

        Speculative tokens, and tokens that have not been sampled yet, wait for a later step. So do
        those whose draft KV depends on such tokens.
        """
        lookahead = self._layers.lookahead_tokens
        # A draft model that reads several tokens ahead may compute all but one of them again.
        recomputed = max(lookahead - 1, 0)
        return max(min(computed_tokens - recomputed, int(request.num_tokens) - lookahead), 0)

    def _blocks_to_store(
        self, group: CacheGroup, request: Any, tables: Any, first: int, end: int
    ) -> Sequence[Any]:
        """Return one layer group's blocks at the positions `first` to `end`. None marks a gap."""
        if isinstance(group.kind, RecurrentState):
            return self._cached_states(group, request, first, end)
        blocks = group.select(tables, first, end)
        if not group.is_short_window:
            return blocks
        # Storing these at every position would multiply DeepSeek V4's size by about twenty. A later
        # prompt is likely to resume only at this one's end, or where vLLM has seen prompts fork.
        likely_hit_ends = {end, request.shared_prefix_boundary // self._layers.block_tokens}
        return [
            block if n in likely_hit_ends else None for n, block in enumerate(blocks, first + 1)
        ]

    def _cached_states(self, group: CacheGroup, request: Any, first: int, end: int) -> list[Any]:
        """Return the state that vLLM has cached for the end of each position, or None."""
        block_pool = self._kv_cache_manager.block_pool
        step = self._layers.block_tokens // block_pool.hash_block_size
        hashes = request.block_hashes[(first + 1) * step - 1 : end * step : step]
        found = (block_pool.get_cached_block(each, [group.engine_index]) for each in hashes)
        return [blocks and blocks[0] for blocks in found] + [None] * (end - first - len(hashes))

    def _plan_last_states(self, state: RequestState) -> None:
        """Plan a store of the recurrent states within a finished request's answer."""
        first = state.request.num_prompt_tokens // self._layers.block_tokens
        end = state.cached_request.store_progress.next_block
        if first >= end:
            return
        blocks = [
            self._cached_states(group, state.request, first, end)
            if isinstance(group.kind, RecurrentState)
            else [None] * (end - first)
            for group in self._layers.cache_groups
        ]
        if any(map(any, blocks)) and self._connection.cache:
            self._prepare(state, blocks, first, end, None)

    def _prepare(
        self,
        state: RequestState,
        blocks: Blocks,
        first: int,
        end: int,
        on_end: ResultCallback | None,
    ) -> None:
        """Pin the blocks of the positions `first` to `end`, and add their store to the step."""
        request, cached_request = state.request, state.cached_request
        prompt, tokens = cached_request.prompt, end * self._layers.block_tokens
        assert prompt is not None
        cached_request.extend_prompt(request.all_token_ids)
        tables = block_ids(blocks, first)
        transfer = self._transfers.prepare(
            [block for row in blocks for block in row if block and not block.is_null], on_end
        )

        def store_if_unchanged(adapter_identity: str | None) -> None:
            """Store the blocks, unless the adapter's files changed while they were computed."""
            cache = self._connection.cache
            if cache and adapter_identity == state.adapter_identity:
                store = partial(
                    cache.store,
                    prompt,
                    tables,
                    first_block=first,
                    max_tokens=tokens,
                    retention=cached_request.retention,
                )
                self._transfers.start(transfer, store)
            else:
                self._transfers.abandon(transfer)

        self._planned.append(partial(self._adapters.check, adapter_of(request), store_if_unchanged))


def block_ids(blocks: Blocks, first: int) -> list[list[Any]]:
    """Return kvferry's block tables for blocks that start at position `first`."""
    return [
        [PLACEHOLDER] * first
        + [block.block_id if block and not block.is_null else PLACEHOLDER for block in row]
        for row in blocks
    ]
