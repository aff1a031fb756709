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

import time
from functools import partial
from typing import Any

from kvferry import Lease
from kvferry_engine.cached_request import CachedRequest
from kvferry_engine.connection import CacheConnection
from kvferry_engine.identity.adapters import AdapterIdentities
from kvferry_engine.logs import log
from kvferry_engine.transfers import TrackedTransfer, TransferTracker
from kvferry_vllm import versions
from kvferry_vllm.disaggregation import HandoffReceiver, HandoffSender
from kvferry_vllm.layers import Layers, blocks_for
from kvferry_vllm.metadata import ConnectorMetadata, HandshakeMetadata, WorkerMetadata
from kvferry_vllm.prompts import PromptBuilder, adapter_of, media_are_hashed, retention_of
from kvferry_vllm.request_state import RequestState
from kvferry_vllm.settings import Settings
from kvferry_vllm.stores import StorePlanner, block_ids

_IDLE_STEP_S = 0.0005


class SchedulerSideConnector:
    """Makes every lookup, load, store and handoff of one engine.

    It owns the scheduler's connection to kvferry and the state of each request. Only vLLM's
    scheduler thread calls it.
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
        role = vllm_config.kv_transfer_config
        self._layers = layers = Layers(vllm_config, kv_cache_config)
        self._may_load = role.is_kv_consumer and layers.is_cacheable
        self._may_store = role.is_kv_producer and layers.is_cacheable
        if not layers.is_cacheable:
            log.warning(
                "kvferry makes only handoffs for this engine, because vLLM keeps no recurrent state"
                " to store while its prefix cache is off. Add --enable-prefix-caching to get hits"
            )
        self._prompts = PromptBuilder(handshake.identity, layers, media_are_hashed(vllm_config))
        self._connection = CacheConnection(
            settings.connect(handshake.private_leader),
            settings.group,
            handshake.pool_names,
            block_tokens=layers.block_tokens,
            layer_groups=[group.kind for group in layers.cache_groups],
            send_tokens=settings.send_tokens,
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
            layers,
            settings.handoff_timeout,
        )
        self._receiver = HandoffReceiver(
            self._connection, self._prompts, self._transfers, layers, may_load=role.is_kv_consumer
        )
        self._stores = StorePlanner(
            self._connection, self._adapters, self._transfers, kv_cache_manager, layers, ranks
        )
        self._may_sleep = vllm_config.model_config.enable_sleep_mode
        self._may_offer = role.is_kv_producer
        self._requests: dict[str, RequestState] = {}
        # Whether each load that has ended since the last step succeeded, by request id.
        self._ended_loads: dict[str, bool] = {}
        self._open_loads = 0
        # Whether vLLM has passed over a request in this step because its lookup has not answered.
        self._awaits_lookup = False

    def on_new_request(self, request: Any) -> None:
        """Start following a request. Its lookup starts as soon as its adapter has been checked."""
        if self._may_offer:
            self._sender.on_new_request(request)
        cached_request = CachedRequest(
            self._connection,
            self._layers.block_tokens,
            retention_of(request),
            may_load=self._may_load and versions.allows_external_kv(request),
            may_hit_last_token=self._layers.can_rewind,
        )
        state = self._requests[request.request_id] = RequestState(request, cached_request)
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
        if state.load_has_failed:
            state.load_has_failed = False
            versions.allow_another_load(request)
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
            self._awaits_lookup = True
            return None
        return max(min(hit_tokens, max_tokens) - computed_tokens, 0)

    def on_blocks_allocated(self, request: Any, block_tables: Any, tokens_to_load: int) -> None:
        """Start the request's load or take, and release whatever it will not use.

        `tokens_to_load` is what `count_loadable_tokens` returned, or zero.
        """
        state = self._requests[request.request_id]
        lease = state.cached_request.accept_hit()
        if tokens_to_load:
            tokens = range(state.computed_tokens, state.computed_tokens + tokens_to_load)
            self._open_loads += 1
            # No block needs a pin, since vLLM keeps a load's blocks until it hears of the end.
            transfer = self._transfers.prepare([], partial(self._on_load_ended, state))
            if self._receiver.pending_handoff(request):
                self._receiver.take(request, transfer, block_tables, tokens)
            elif lease and self._connection.cache:
                self._load(lease, transfer, block_tables, tokens)
            else:
                self._transfers.abandon(transfer)  # This reports the load as failed.
        self._receiver.decline(request)
        state.cached_request.end_lookup()

    def plan_step(self, scheduled_tokens: dict[str, int]) -> ConnectorMetadata:
        """Pin the blocks that the coming step fills, and return the metadata for the ranks.

        `scheduled_tokens` has the number of tokens that the step computes, by request id.
        """
        if not scheduled_tokens and (self._awaits_lookup or self._open_loads):
            # vLLM would spin, and keep the GIL from the threads that receive kvferry's answers.
            time.sleep(_IDLE_STEP_S)
        self._awaits_lookup = False
        self._adapters.poll()
        self._transfers.poll()
        for request_id, count in scheduled_tokens.items():
            state = self._requests[request_id]
            if state.cached_request.prompt is None:
                continue
            computed_tokens = state.request.num_computed_tokens + count
            if self._may_store:
                self._stores.plan(state, computed_tokens)
            if computed_tokens >= state.request.num_prompt_tokens:
                self._sender.pin_blocks(state.request)
        ended_loads, self._ended_loads = self._ended_loads, {}
        generation = self._connection.attachment_generation
        return ConnectorMetadata(generation, self._stores.close_step(), ended_loads)

    def on_worker_metadata(self, metadata: WorkerMetadata) -> None:
        """Start the stores of the step that has been computed, and release what is now fenced."""
        self._transfers.on_ranks_fenced(metadata.generation_by_rank)
        self._stores.on_ranks_computed(metadata.ranks_by_step)
        self._transfers.poll()
        self._unpin_before_idling()

    def on_request_finished(self, request: Any) -> dict[str, Any] | None:
        """Stop following a request. If it is offered, return the decode engine's parameters."""
        state = self._requests.pop(request.request_id)
        self._receiver.decline(request)
        state.cached_request.finish()
        if self._may_store:
            self._stores.on_request_finished(state)
        self._unpin_before_idling()
        has_keys = state.cached_request.prompt is not None
        return self._sender.offer(request, state.adapter_identity if has_keys else None)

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
        self._stores.forget_finished()
        self._receiver.decline_all()
        for state in self._requests.values():
            state.cached_request.end_lookup()
            self._assign_prompt(state)
            state.cached_request.store_progress.restart()
        self._transfers.poll()

    def resume(self, attachment_generation: int) -> None:
        """Use the memory that the ranks have attached on waking up from a sleep."""
        self._connection.resume(attachment_generation)

    def close(self) -> None:
        """Decline the handoffs that have not been taken, and disconnect."""
        self._receiver.decline_all()
        self._connection.close()

    def _unpin_before_idling(self) -> None:
        """Wait for the last stores, if the engine has no more requests and may be put to sleep.

        vLLM refuses to sleep while a block is pinned, and an engine in its caller's process takes
        no further step in which the pins could be released.
        """
        if self._may_sleep and not self._requests:
            self._transfers.wait_briefly()

    def _on_adapter_checked(self, state: RequestState, adapter_identity: str | None) -> None:
        """Compute a new request's keys, and then verify its handoff or start its lookup."""
        request = state.request
        state.adapter_checked, state.adapter_identity = True, adapter_identity
        if request.is_finished():
            return
        self._assign_prompt(state)
        self._receiver.verify(request, adapter_identity)
        if not self._receiver.pending_handoff(request):
            state.cached_request.start_lookup(request.all_token_ids)

    def _assign_prompt(self, state: RequestState) -> None:
        """Give the request its keys, unless it has KV that was computed before them."""
        if state.request.num_computed_tokens:
            state.cached_request.prompt = None
        else:
            state.cached_request.prompt = self._prompts.for_cache(
                state.request, state.adapter_identity
            )

    def _load(
        self, lease: Lease, transfer: TrackedTransfer, block_tables: Any, tokens: range
    ) -> None:
        """Start `transfer` as a load of the blocks that hold these tokens."""
        first = tokens.start // self._layers.block_tokens
        end = blocks_for(tokens.stop, self._layers.block_tokens)
        blocks = [group.select(block_tables, first, end) for group in self._layers.cache_groups]
        load = partial(lease.load, block_ids(blocks, first), first_block=first, end_block=end)
        self._transfers.start(transfer, load)

    def _on_load_ended(self, state: RequestState, result: Any) -> None:
        """Record the end of a load or a take. A take can succeed without bringing any KV."""
        succeeded = result is not None and getattr(result, "prefilled", True)
        self._open_loads -= 1
        self._ended_loads[state.request.request_id] = succeeded
        if not succeeded:
            state.load_has_failed = True
            state.cached_request.on_load_failed()
