"""Prefill/decode disaggregation, which kvferry calls a handoff. It runs in vLLM's scheduler.

The prefill engine offers a request's blocks, and returns a `Handoff` in the `kv_transfer_params` of
its response. A proxy passes those parameters to the decode engine, which takes the blocks. The
decode engine declines every handoff that it does not take, so that the prefill engine does not
keep the blocks until the offer times out.
"""

import secrets
from functools import partial
from typing import Any, NamedTuple

from vllm.v1.request import RequestStatus

from kvferry import Blocks, TransferFuture
from kvferry_engine.connection import CacheConnection
from kvferry_engine.identity.adapters import AdapterIdentities
from kvferry_engine.logs import log
from kvferry_engine.transfers import TrackedTransfer, TransferTracker
from kvferry_vllm.handoff import Handoff, has_flag, prompt_digest
from kvferry_vllm.kv_format import blocks_for
from kvferry_vllm.prompts import PromptBuilder, adapter_of

_FINISHED_NORMALLY = RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED


class _PinnedPrompt(NamedTuple):
    """The blocks of a prompt that will be offered when its request finishes."""

    transfer: TrackedTransfer
    # For each layer group, the position of its first block that is pinned.
    first_positions: list[int]


class HandoffSender:
    """The prefill engine's side: it owns the pins on a request's blocks until they are offered."""

    def __init__(
        self,
        connection: CacheConnection,
        prompts: PromptBuilder,
        adapters: AdapterIdentities,
        transfers: TransferTracker,
        kv_cache_manager: Any,
        offer_timeout_s: float,
    ) -> None:
        self._connection = connection
        self._prompts = prompts
        self._adapters = adapters
        self._transfers = transfers
        self._kv_cache_manager = kv_cache_manager
        self._offer_timeout_s = offer_timeout_s
        self._pinned: dict[str, _PinnedPrompt] = {}

    def pin_blocks(self, request: Any) -> None:
        """Pin the prompt's blocks, if the request is to be decoded by another engine.

        Call it in the step that completes the prompt. By the time that the request finishes, a
        sliding window may have freed blocks that the decode engine needs for the last token.
        """
        request_id = request.request_id
        if request_id in self._pinned:
            return
        # Proxies send max_tokens=1 for a prefill. Any other request gets no handoff.
        if not (has_flag(request, "do_remote_decode") and request.max_tokens == 1):
            return
        end = blocks_for(request.num_prompt_tokens, self._prompts.block_tokens)
        tables = self._kv_cache_manager.get_blocks(request_id).blocks
        by_layer_group = [[block for block in table[:end] if not block.is_null] for table in tables]
        transfer = self._transfers.prepare([block for blocks in by_layer_group for block in blocks])
        first_positions = [end - len(blocks) for blocks in by_layer_group]
        self._pinned[request_id] = _PinnedPrompt(transfer, first_positions)

    def unpin_blocks(self, request: Any) -> None:
        """Undo `pin_blocks`, if it pinned anything for this request."""
        if pinned := self._pinned.pop(request.request_id, None):
            self._transfers.abandon(pinned.transfer)

    def offer(self, request: Any, adapter_identity: str | None) -> dict[str, Any] | None:
        """Offer a finished request's pinned blocks, and return the decode engine's parameters.

        If there is nothing to offer, unpin the blocks and return None.
        """
        tokens, prompt = request.num_prompt_tokens, None
        prefilled = request.request_id in self._pinned and request.status in _FINISHED_NORMALLY
        if prefilled and self._connection.cache:
            prompt = self._prompts.for_handoff(request, adapter_identity, tokens)
        if not prompt:
            self.unpin_blocks(request)
            return None
        transfer, first_positions = self._pinned.pop(request.request_id)
        handoff = Handoff(
            secret=secrets.token_hex(16),
            tokens=tokens,
            firsts=first_positions,
            digest=prompt_digest(prompt),
            was_reset=self._prompts.was_reset,
        )
        send_offer = partial(self._send_offer, transfer, handoff, adapter_identity)
        self._adapters.check(adapter_of(request), send_offer)
        return handoff.to_params()

    def _send_offer(
        self,
        transfer: TrackedTransfer,
        handoff: Handoff,
        adapter_in_digest: str | None,
        adapter_now: str | None,
    ) -> None:
        """Send the offer, if the adapter still has the identity that is in the handoff's digest."""
        cache = self._connection.cache
        if cache and adapter_now == adapter_in_digest:
            source = Blocks(cache.pool, [block.block_id for block in transfer.blocks], cache.group)
            offer = partial(self._connection.offer, handoff.id, source, self._offer_timeout_s)
            self._transfers.start(transfer, offer, long_lived=True)
        else:
            self._transfers.abandon(transfer)
        if transfer.future is None:
            # The decode engine has been told of the offer, and would otherwise wait for it.
            self._connection.decline(handoff.id)


class HandoffReceiver:
    """The decode engine's side: it owns each request's handoff until it is taken or declined."""

    def __init__(
        self,
        connection: CacheConnection,
        prompts: PromptBuilder,
        transfers: TransferTracker,
        *,
        may_load: bool,
    ) -> None:
        self._connection = connection
        self._prompts = prompts
        self._transfers = transfers
        self._may_load = may_load
        self._pending: dict[str, Handoff] = {}

    def on_new_request(self, request: Any) -> None:
        """Record the handoff in the request's parameters, if it has one."""
        if handoff := Handoff.from_request(request):
            self._pending[request.request_id] = handoff

    def pending_handoff(self, request: Any) -> Handoff | None:
        """Return the request's handoff, unless it has already been taken or declined."""
        return self._pending.get(request.request_id)

    def verify(self, request: Any, adapter_identity: str | None) -> None:
        """Decline the request's handoff unless it holds the KV that this engine would compute."""
        handoff = self.pending_handoff(request)
        if handoff and (reason := self._why_unusable(handoff, request, adapter_identity)):
            log.warning("declining the handoff of request %s: %s", request.request_id, reason)
            self.decline(request)

    def take(
        self, request: Any, transfer: TrackedTransfer, block_tables: Any, positions: range
    ) -> None:
        """Start `transfer` as a take of these positions, or abandon it if that is impossible.

        If no take is sent, the handoff stays pending, and the caller must decline it.
        """
        handoff, cache = self._pending[request.request_id], self._connection.cache
        wanted = [
            (layer_group, position)
            for layer_group, table in enumerate(block_tables)
            for position in positions
            if not table[position].is_null
        ]
        indices = handoff.indices_in_offer(wanted, self._prompts.block_tokens)
        if not (cache and indices):
            self._transfers.abandon(transfer)
            return
        block_ids = [
            block_tables[layer_group][position].block_id for layer_group, position in wanted
        ]
        target = Blocks(cache.pool, block_ids, cache.group)
        # `places` is the client's released name for the indices of the wanted blocks in the offer.
        take = partial(self._connection.client.take, handoff.id, target, places=indices)
        self._transfers.start(transfer, take)
        if transfer.future:
            del self._pending[request.request_id]
            transfer.future.add_done_callback(partial(self._decline_if_failed, handoff))

    def decline(self, request: Any) -> None:
        """Decline the request's handoff, if it is still pending."""
        if handoff := self._pending.pop(request.request_id, None):
            self._connection.decline(handoff.id)

    def decline_all(self) -> None:
        """Decline every pending handoff."""
        while self._pending:
            _, handoff = self._pending.popitem()
            self._connection.decline(handoff.id)

    def _decline_if_failed(self, handoff: Handoff, take: TransferFuture[Any]) -> None:
        """Decline after a failed take, which may leave the offer open. Any thread may call it."""
        if take.exception():
            self._connection.decline(handoff.id)

    def _why_unusable(
        self, handoff: Handoff, request: Any, adapter_identity: str | None
    ) -> str | None:
        """Return why this engine must not take the handoff, or None if it may."""
        if not self._may_load:
            return "this engine's kv_role is kv_producer"
        if handoff.was_reset != self._prompts.was_reset:
            return "only one of the two engines has had its cache reset"
        if adapter_identity is None:
            return "its LoRA adapter's files have changed, or could not be checked in time"
        prompt = self._prompts.for_handoff(request, adapter_identity, handoff.tokens)
        if not prompt:
            return "this engine does not cache requests of its kind"
        if len(prompt) != handoff.tokens or prompt_digest(prompt) != handoff.digest:
            return "it was prefilled with other tokens, weights or settings"
        return None
