"""Prefill/decode disaggregation, which kvferry calls a handoff. It runs in vLLM's scheduler.

The prefill engine offers a request's blocks, and returns a `Handoff` in the `kv_transfer_params` of
its response. A proxy passes those parameters to the decode engine, which takes the blocks. The
decode engine declines every handoff that it does not take, so that the prefill engine does not
keep the blocks until the offer times out.

The decode engine computes the prompt's last token again, because it needs that token's logits. A
recurrent state cannot be rewound by a token, so for such a model the prefill engine leaves the last
token out of its prompt.
"""

import copy
import secrets
from functools import partial
from typing import Any, NamedTuple

from vllm.v1.request import RequestStatus

from kvferry import Blocks, TransferFuture
from kvferry_engine.connection import CacheConnection
from kvferry_engine.identity.adapters import AdapterIdentities
from kvferry_engine.logs import log
from kvferry_engine.transfers import TrackedTransfer, TransferTracker
from kvferry_vllm import versions
from kvferry_vllm.handoff import Handoff, has_flag, prompt_digest
from kvferry_vllm.layers import Layers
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
        layers: Layers,
        offer_timeout_s: float,
    ) -> None:
        self._connection = connection
        self._prompts = prompts
        self._adapters = adapters
        self._transfers = transfers
        self._kv_cache_manager = kv_cache_manager
        self._layers = layers
        self._offer_timeout_s = offer_timeout_s
        # The number of tokens to offer, for each request that another engine will decode.
        self._tokens_to_offer: dict[str, int] = {}
        self._pinned: dict[str, _PinnedPrompt] = {}

    def on_new_request(self, request: Any) -> None:
        """Decide how much of the request's prompt to offer, if it asks for a handoff."""
        # Proxies send max_tokens=1 for a prefill. Any other request gets no handoff.
        if not (has_flag(request, "do_remote_decode") and request.max_tokens == 1):
            return
        lookahead = self._layers.lookahead_tokens
        if self._layers.can_rewind:
            # The draft KV of the last positions depends on tokens that each engine samples itself.
            tokens = request.num_prompt_tokens - lookahead
        elif _can_hold_back_last_token(request, lookahead):
            _hold_back_last_token(request, sample_it=lookahead > 0)
            tokens = request.num_prompt_tokens
        else:
            return
        if tokens > 0:
            self._tokens_to_offer[request.request_id] = tokens

    def pin_blocks(self, request: Any) -> None:
        """Pin the prompt's blocks, if the request is to be decoded by another engine.

        Call it in the step that completes the prompt. By the time that the request finishes, a
        sliding window may have freed blocks that the decode engine needs for the last token.
        """
        request_id = request.request_id
        if request_id not in self._tokens_to_offer or request_id in self._pinned:
            return
        tokens = self._tokens_to_offer[request_id]
        tables = self._kv_cache_manager.get_blocks(request_id).blocks
        by_group = self._layers.handoff_blocks(tables, 0, tokens)
        transfer = self._transfers.prepare([block for row in by_group for block in row.values()])
        ends = self._layers.handoff_ends(tokens)
        first_positions = [end - len(row) for end, row in zip(ends, by_group, strict=True)]
        self._pinned[request_id] = _PinnedPrompt(transfer, first_positions)

    def unpin_blocks(self, request: Any) -> None:
        """Undo `pin_blocks`, if it pinned anything for this request."""
        if pinned := self._pinned.pop(request.request_id, None):
            self._transfers.abandon(pinned.transfer)

    def offer(self, request: Any, adapter_identity: str | None) -> dict[str, Any] | None:
        """Offer a finished request's pinned blocks, and return the decode engine's parameters.

        If there is nothing to offer, unpin the blocks and return None.
        """
        tokens, prompt = self._tokens_to_offer.pop(request.request_id, 0), None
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
        layers: Layers,
        *,
        may_load: bool,
    ) -> None:
        self._connection = connection
        self._prompts = prompts
        self._transfers = transfers
        self._layers = layers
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
        self, request: Any, transfer: TrackedTransfer, block_tables: Any, tokens: range
    ) -> None:
        """Start `transfer` as a take of these tokens' blocks, or abandon it if that is impossible.

        If no take is sent, the handoff stays pending, and the caller must decline it.
        """
        handoff, cache = self._pending[request.request_id], self._connection.cache
        by_group = self._layers.handoff_blocks(block_tables, tokens.start, tokens.stop)
        wanted = [(group, position) for group, row in enumerate(by_group) for position in row]
        indices = handoff.indices_in_offer(wanted, self._layers.handoff_ends(handoff.tokens))
        # A state is right only for exactly the tokens that it was computed from.
        if not self._layers.can_rewind and tokens.stop != handoff.tokens:
            indices = None
        if not (cache and indices):
            self._transfers.abandon(transfer)
            return
        block_ids = [block.block_id for row in by_group for block in row.values()]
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


def _can_hold_back_last_token(request: Any, lookahead: int) -> bool:
    """Return whether a prefill without the prompt's last token gives the KV that it would with."""
    if request.num_prompt_tokens < 2 or request.prompt_embeds is not None:
        return False
    if not versions.allows_external_kv(request):  # Such a request wants a result for every token.
        return False
    media = (item.mm_position for item in request.mm_features)
    if any(item.offset + item.length >= request.num_prompt_tokens for item in media):
        return False
    # A draft model reads the sampled token. That can be made the one that was held back, but only
    # one token is sampled, and a grammar may forbid it.
    return lookahead == 0 or (lookahead == 1 and not request.use_structured_output)


def _hold_back_last_token(request: Any, *, sample_it: bool) -> None:
    """Remove the last token from a new request's prompt. With `sample_it`, make it the answer."""
    last_token = request.prompt_token_ids[-1]
    # These objects may be shared with vLLM's frontend, so they are copied before they are changed.
    if sample_it:
        request.sampling_params = copy.copy(request.sampling_params)
        request.sampling_params.allowed_token_ids = [last_token]
    request.prompt_token_ids = type(request.prompt_token_ids)(request.prompt_token_ids[:-1])
    del request._all_token_ids[-1]
    request.num_prompt_tokens -= 1
    request.block_hashes.clear()
    request.update_block_hashes()
