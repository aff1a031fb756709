"""The scheduler-side connector, which turns the progress of vLLM's requests into transfers.

A request goes through these calls, none of which waits for the network or for a file:

1. `on_new_request` checks the request's LoRA adapter, computes its keys and starts a lookup.
2. `count_loadable_tokens` tells vLLM the length of the hit, once the lookup has answered.
3. `on_blocks_allocated` starts loading the hit into the blocks that vLLM has allocated.
4. `plan_step` runs before each step. It reports the loads that have ended, and pins the blocks
   that the step will fill.
5. `on_worker_metadata` learns that the step has been computed, and starts storing those blocks.
6. `on_request_finished` releases the request's lease, and offers its blocks to a decode engine if
   the request asked for that.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvferry import PLACEHOLDER, Stored
from kvferry_engine.cached_request import CachedRequest
from kvferry_engine.connection import CacheConnection
from kvferry_engine.identity.adapters import AdapterIdentities
from kvferry_engine.transfers import TransferTracker
from kvferry_vllm import kv_format
from kvferry_vllm.disaggregation import HandoffReceiver, HandoffSender
from kvferry_vllm.metadata import ConnectorMetadata, HandshakeMetadata, WorkerMetadata
from kvferry_vllm.prompts import PromptBuilder, adapter_of, media_are_hashed, retention_of
from kvferry_vllm.settings import Settings


@dataclass(eq=False)
class _RequestState:
    """What the connector keeps for one of vLLM's requests."""

    request: Any
    cached_request: CachedRequest
    # Whether the first check of the request's adapter has ended. Until then it has no keys.
    adapter_checked: bool = False
    # The adapter's identity, which is empty for the base model and None if it is not to be cached.
    adapter_identity: str | None = None
    # The number of tokens that hit in vLLM's own prefix cache when it last asked about the request.
    computed_tokens: int = 0


class SchedulerSideConnector:
    """Makes every lookup, load, store and handoff of one engine.

    It owns the scheduler's connection to kvferry and the state of each request. A block is pinned
    in vLLM's block pool from the step that fills it until its store has settled, so preemptions
    and aborts need no special case. Only vLLM's scheduler thread calls it.
    """

    def __init__(
        self,
        vllm_config: Any,
        kv_cache_config: Any,
        kv_cache_manager: Any,
        settings: Settings,
        *,
        handshake: HandshakeMetadata,
        ranks: int,
    ) -> None:
        """Open the cache. Raise KvferryError if the group's cache can never serve this engine."""
        self._kv_cache_manager = kv_cache_manager
        self._may_load = vllm_config.kv_transfer_config.is_kv_consumer
        self._may_store = vllm_config.kv_transfer_config.is_kv_producer
        self._block_tokens = kv_format.block_tokens(kv_cache_config)
        self._prompts = PromptBuilder(
            handshake.identity, self._block_tokens, media_are_hashed(vllm_config)
        )
        self._connection = CacheConnection(
            settings.connect(handshake.private_leader),
            settings.group,
            handshake.pool_names,
            block_tokens=self._block_tokens,
            layer_groups=kv_format.layer_groups(kv_cache_config),
        )
        block_pool = kv_cache_manager.block_pool
        self._transfers = TransferTracker(
            self._connection,
            ranks,
            pin=block_pool.touch,
            # vLLM evicts blocks in the order they were freed, and a prefix's end should go first.
            unpin=lambda blocks: block_pool.free_blocks(reversed(blocks)),
        )
        self._adapters = AdapterIdentities()
        self._sender = HandoffSender(
            self._connection,
            self._prompts,
            self._adapters,
            self._transfers,
            kv_cache_manager,
            settings.handoff_timeout,
        )
        self._receiver = HandoffReceiver(
            self._connection, self._prompts, self._transfers, may_load=self._may_load
        )
        self._requests: dict[str, _RequestState] = {}
        self._step_numbers = itertools.count(1)
        # The functions that start each step's stores, to be called once it has been computed.
        self._stores_by_step: dict[int, list[Callable[[], None]]] = {}
        # Whether each load that has ended since the last step succeeded, by request id.
        self._ended_loads: dict[str, bool] = {}

    def on_new_request(self, request: Any) -> None:
        """Start following a request. Its lookup starts as soon as its adapter has been checked."""
        may_load = self._may_load and not request.skip_reading_prefix_cache
        cached_request = CachedRequest(
            self._connection, self._block_tokens, retention_of(request), may_load=may_load
        )
        state = self._requests[request.request_id] = _RequestState(request, cached_request)
        self._receiver.on_new_request(request)
        self._adapters.check(adapter_of(request), partial(self._on_adapter_checked, state))

    def count_loadable_tokens(self, request: Any, computed_tokens: int) -> int | None:
        """Return how many tokens can be loaded after `computed_tokens`, or None to be asked again.

        The tokens come from the request's handoff if it has one, and otherwise from the cache.
        """
        state = self._requests[request.request_id]
        # A request that had blocks pinned for an offer is here again only if it was preempted.
        self._sender.unpin_blocks(request)
        state.computed_tokens = computed_tokens
        if not state.adapter_checked:
            return None
        # vLLM computes the last token in any case, because it needs that token's logits.
        max_tokens: int = request.num_tokens - 1
        if handoff := self._receiver.pending_handoff(request):
            offered_tokens = min(handoff.tokens, max_tokens)
            if self._connection.cache and offered_tokens > computed_tokens:
                return offered_tokens - computed_tokens
            self._receiver.decline(request)
        hit_tokens = state.cached_request.poll_hit(request.all_token_ids)
        if hit_tokens is None:
            return None
        return max(min(hit_tokens, max_tokens) - computed_tokens, 0)

    def on_blocks_allocated(self, request: Any, block_tables: Any, tokens_to_load: int) -> None:
        """Start the request's load or take, and release whatever it will not use.

        `tokens_to_load` is what `count_loadable_tokens` returned, or zero.
        """
        state = self._requests[request.request_id]
        lease = state.cached_request.accept_hit()
        if tokens_to_load:
            first = state.computed_tokens // self._block_tokens
            end = kv_format.blocks_for(state.computed_tokens + tokens_to_load, self._block_tokens)
            # No block needs a pin, since vLLM keeps a load's blocks until it hears of the end.
            transfer = self._transfers.prepare([], partial(self._on_load_ended, state))
            if self._receiver.pending_handoff(request):
                self._receiver.take(request, transfer, block_tables, range(first, end))
            elif lease and self._connection.cache:
                block_ids = _block_ids(block_tables, first)
                load = partial(lease.load, block_ids, first_block=first, end_block=end)
                self._transfers.start(transfer, load)
            else:
                self._transfers.abandon(transfer)  # This reports the load as failed.
        self._receiver.decline(request)
        state.cached_request.end_lookup()

    def plan_step(self, scheduled_tokens: dict[str, int]) -> ConnectorMetadata:
        """Pin the blocks that the coming step fills, and return the metadata for the ranks.

        `scheduled_tokens` has the number of tokens that the step computes, by request id.
        """
        self._adapters.poll()
        self._transfers.poll()
        stores = self._plan_stores(scheduled_tokens) if self._may_store else []
        metadata = ConnectorMetadata(
            self._connection.attachment_generation, ended_loads=self._ended_loads
        )
        self._ended_loads = {}
        if stores:
            metadata.step = next(self._step_numbers)
            self._stores_by_step[metadata.step] = stores
        return metadata

    def on_worker_metadata(self, metadata: WorkerMetadata) -> None:
        """Start the stores of the step that has been computed, and release what is now fenced."""
        self._transfers.on_ranks_fenced(metadata.generation_by_rank)
        for start_store in self._stores_by_step.pop(metadata.step, ()):
            start_store()
        self._transfers.poll()

    def on_request_finished(self, request: Any) -> dict[str, Any] | None:
        """Stop following a request. If it is offered, return the decode engine's parameters."""
        state = self._requests.pop(request.request_id)
        self._receiver.decline(request)
        state.cached_request.finish()
        adapter_identity = state.adapter_identity if state.cached_request.prompt else None
        return self._sender.offer(request, adapter_identity)

    def will_free_blocks_soon(self) -> bool:
        """Return whether a transfer that is about to end has the last reference to some block."""
        return any(block.ref_cnt == 1 for block in self._transfers.blocks_released_soon())

    def has_open_transfers(self) -> bool:
        """Return whether any transfer is planned, running or waiting for a fence."""
        return len(self._transfers) > 0

    def reset(self) -> None:
        """Switch to new keys, because the engine's weights may have changed.

        A request that has already computed tokens is no longer cached, since its KV may come from
        the old weights.
        """
        self._prompts.reset()
        self._receiver.decline_all()
        for state in self._requests.values():
            state.cached_request.end_lookup()
            self._assign_prompt(state)
            state.cached_request.store_progress.restart()
        self._transfers.poll()

    def close(self) -> None:
        """Decline the handoffs that have not been taken, and disconnect."""
        self._receiver.decline_all()
        self._connection.close()

    def _on_adapter_checked(self, state: _RequestState, adapter_identity: str | None) -> None:
        """Compute a new request's keys, and then verify its handoff or start its lookup."""
        request = state.request
        state.adapter_checked, state.adapter_identity = True, adapter_identity
        if request.is_finished():
            return
        self._assign_prompt(state)
        self._receiver.verify(request, adapter_identity)
        if not self._receiver.pending_handoff(request):
            state.cached_request.start_lookup(request.all_token_ids)

    def _assign_prompt(self, state: _RequestState) -> None:
        """Give the request its keys, unless it has KV that was computed before them."""
        if state.request.num_computed_tokens:
            state.cached_request.prompt = None
        else:
            state.cached_request.prompt = self._prompts.for_cache(
                state.request, state.adapter_identity
            )

    def _on_load_ended(self, state: _RequestState, result: Any) -> None:
        """Record the end of a load or a take. A take can succeed without bringing any KV."""
        succeeded = result is not None and getattr(result, "prefilled", True)
        self._ended_loads[state.request.request_id] = succeeded
        if not succeeded:
            state.cached_request.on_load_failed()

    def _plan_stores(self, scheduled_tokens: dict[str, int]) -> list[Callable[[], None]]:
        """Pin the step's blocks for stores and offers. Return the functions that start stores."""
        stores = []
        for request_id, count in scheduled_tokens.items():
            state = self._requests[request_id]
            request, cached_request = state.request, state.cached_request
            if cached_request.prompt is None:
                continue
            # Speculative tokens, and tokens that have not been sampled yet, wait for a later step.
            known_tokens = min(request.num_computed_tokens + count, request.num_tokens)
            full_tokens = known_tokens - known_tokens % self._block_tokens
            if cached_request.store_progress.is_due(full_tokens) and self._connection.cache:
                stores.append(self._plan_store(state, full_tokens))
            if known_tokens >= request.num_prompt_tokens:
                self._sender.pin_blocks(request)
        return stores

    def _plan_store(self, state: _RequestState, tokens: int) -> Callable[[], None]:
        """Pin the unstored blocks of the first `tokens`. Return a function that stores them."""
        request, cached_request = state.request, state.cached_request
        prompt, progress = cached_request.prompt, cached_request.store_progress
        assert prompt is not None
        prompt.extend(request.all_token_ids[len(prompt) : tokens])
        first, end = progress.next_block, tokens // self._block_tokens
        progress.on_store_started(tokens)

        def on_end(result: Stored | None) -> None:
            complete = result is not None and not result.declined
            progress.on_store_ended(first, tokens, complete=complete)

        tables = self._kv_cache_manager.get_blocks(request.request_id).blocks
        block_ids = _block_ids(tables, first)
        blocks = [block for table in tables for block in table[first:end] if not block.is_null]
        transfer = self._transfers.prepare(blocks, on_end)

        def store_if_unchanged(adapter_identity: str | None) -> None:
            """Store the blocks, unless the adapter's files changed while they were computed."""
            cache = self._connection.cache
            if cache and adapter_identity == state.adapter_identity:
                store = partial(
                    cache.store,
                    prompt,
                    block_ids,
                    first_block=first,
                    max_tokens=tokens,
                    retention=cached_request.retention,
                )
                self._transfers.start(transfer, store)
            else:
                self._transfers.abandon(transfer)

        return partial(self._adapters.check, adapter_of(request), store_if_unchanged)


def _block_ids(block_tables: Any, first: int) -> list[list[Any]]:
    """Convert vLLM's block tables to kvferry's, with placeholders before position `first`.

    The earlier blocks are not read, because a long sequence is stored many times.
    """
    return [
        [PLACEHOLDER] * first
        + [PLACEHOLDER if block.is_null else block.block_id for block in table[first:]]
        for table in block_tables
    ]
