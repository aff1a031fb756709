"""vLLM's requests as kvferry's prompts."""

import json
import logging
import secrets
from pathlib import Path
from typing import Any

from kvferry import KvferryError, Media, Prompt, Retention
from kvferry_vllm import weights

log = logging.getLogger("vllm.kvferry")

_MOST_ADAPTERS = 4096


class Prompts:
    def __init__(self, identity: str, block_tokens: int) -> None:
        self._identity, self.block_tokens = identity, block_tokens
        self.fresh = ""  # keeps this engine's keys apart once it has been reset
        self._adapters: dict[tuple[int, str, str], str] = {}

    def reset(self) -> None:
        self.fresh = secrets.token_hex(16)

    def of(
        self, request: Any, tokens: int | None = None, fresh: str | None = None
    ) -> Prompt | None:
        """None if its KV does not follow from its tokens, or they may yet be changed."""
        if request.prompt_embeds is not None or request.resumable or request.pooling_params:
            return None
        places = ((item.mm_position, item.identifier) for item in request.mm_features)
        salt = [self._identity, self.fresh if fresh is None else fresh, request.cache_salt or ""]
        try:
            return Prompt(
                request.all_token_ids[:tokens],
                self.block_tokens,
                salt=json.dumps(salt),
                adapter=self._adapter(request.lora_request) if request.lora_request else "",
                media=[Media(at.offset, at.length, digest) for at, digest in places],
            )
        except (KvferryError, OSError) as error:
            log.warning("request %s is not cached: %s", request.request_id, error)
            return None

    def _adapter(self, lora: Any) -> str:
        """vLLM reads an adapter when it first sees its number, and so does this."""
        if (
            key := (lora.lora_int_id, lora.lora_name, lora.lora_path)
        ) not in self._adapters or lora.load_inplace:
            if len(self._adapters) >= _MOST_ADAPTERS:
                del self._adapters[next(iter(self._adapters))]
            digest = weights.digest_of(Path(lora.lora_path).expanduser(), "adapter_config.json")
            self._adapters[key] = json.dumps([lora.lora_name, digest or secrets.token_hex(16)])
        return self._adapters[key]


def retention_of(request: Any) -> list[Retention]:
    """A priority, a range as `Retention` takes it, or a list of those."""
    params = request.kv_transfer_params
    given = params.get("retention", []) if isinstance(params, dict) else []
    try:
        ranges = given if isinstance(given, list) else [given]
        return [Retention(**each) if isinstance(each, dict) else Retention(each) for each in ranges]
    except (KvferryError, TypeError) as error:
        log.warning("ignoring the retention of request %s: %s", request.request_id, error)
        return []
