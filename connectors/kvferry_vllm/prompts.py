"""Converts vLLM's requests into kvferry's prompts, from which the keys of their blocks follow."""

import secrets
from pathlib import Path
from typing import Any

from kvferry import KvferryError, Media, Prompt, Retention
from kvferry_engine.identity.adapters import Adapter
from kvferry_engine.logs import log
from kvferry_vllm.keys import salt_of
from kvferry_vllm.layers import Layers


class PromptBuilder:
    """Builds the prompts of one engine, salted so that only engines with the same KV share keys.

    The methods that build a prompt take the identity that `AdapterIdentities` has given the
    request's adapter. They return None if the request must not be cached.
    """

    def __init__(self, identity: str, layers: Layers, media_are_hashed: bool) -> None:
        self._layers = layers
        self._identity = identity
        self._media_are_hashed = media_are_hashed
        # Empty until a reset, and then a random value that keeps this engine's keys apart.
        self._reset_salt = ""

    @property
    def was_reset(self) -> bool:
        """Whether the engine's cache has been reset, so that its weights may have changed."""
        return bool(self._reset_salt)

    def reset(self) -> None:
        """Switch to keys that no engine has used before."""
        self._reset_salt = secrets.token_hex(16)

    def for_cache(self, request: Any, adapter_identity: str | None) -> Prompt | None:
        """Return the prompt under whose keys the request is looked up and stored."""
        return self._build(request, adapter_identity, None, self._reset_salt)

    def for_handoff(self, request: Any, adapter_identity: str | None, tokens: int) -> Prompt | None:
        """Return the prompt of the first `tokens`, which both engines of a handoff compare.

        It leaves out the salt of a reset, which differs between any two engines.
        """
        return self._build(request, adapter_identity, tokens + self._layers.lookahead_tokens, "")

    def _build(
        self, request: Any, adapter_identity: str | None, tokens: int | None, reset_salt: str
    ) -> Prompt | None:
        if adapter_identity is None or not self._is_cacheable(request):
            return None
        try:
            media = [
                Media(item.mm_position.offset, item.mm_position.length, item.identifier)
                for item in request.mm_features
            ]
            return Prompt(
                request.all_token_ids[:tokens],
                self._layers.block_tokens,
                salt=salt_of(self._identity, request.cache_salt, reset_salt),
                adapter=adapter_identity,
                media=media,
                lookahead=self._layers.lookahead_tokens,
                cache_salt=request.cache_salt or "",
                lora_name=request.lora_request.lora_name if request.lora_request else "",
            )
        except KvferryError as error:
            log.warning("request %s is not cached: %s", request.request_id, error)
            return None

    def _is_cacheable(self, request: Any) -> bool:
        """Return whether the request's KV follows from what a key holds, and cannot change."""
        if request.prompt_embeds is not None or request.resumable or request.pooling_params:
            return False
        return self._media_are_hashed or not request.mm_features


def media_are_hashed(vllm_config: Any) -> bool:
    """Return whether vLLM identifies images and other media by their content.

    With its prefix cache and its processor cache both off, vLLM only numbers them.
    """
    multimodal = vllm_config.model_config.multimodal_config
    has_processor_cache = multimodal and multimodal.mm_processor_cache_gb
    return bool(vllm_config.cache_config.enable_prefix_caching or has_processor_cache)


def adapter_of(request: Any) -> Adapter | None:
    """Return the request's LoRA adapter, or None if it uses the base model."""
    lora = request.lora_request
    if lora is None:
        return None
    return Adapter(
        id=lora.lora_int_id,
        name=lora.lora_name,
        path=Path(lora.lora_path),
        options=("3D",) if lora.is_3d_lora_weight else (),
        reload=lora.load_inplace,
    )


def retention_of(request: Any) -> list[Retention]:
    """Return the retention in the request's `kv_transfer_params`. Invalid values are ignored.

    The parameter is a priority, an object with the arguments of `Retention`, or a list of those.
    """
    params = request.kv_transfer_params
    given = params.get("retention", []) if isinstance(params, dict) else []
    ranges = given if isinstance(given, list) else [given]
    try:
        return [Retention(**each) if isinstance(each, dict) else Retention(each) for each in ranges]
    except (KvferryError, TypeError) as error:
        log.warning("ignoring the retention of request %s: %s", request.request_id, error)
        return []
