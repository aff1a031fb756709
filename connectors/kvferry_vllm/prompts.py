"""vLLM's requests as kvferry's prompts."""

import json
import logging
import secrets
from typing import Any

from kvferry import KvferryError, Media, Prompt, Retention

log = logging.getLogger("vllm.kvferry")


class Prompts:
    def __init__(self, identity: str, block_tokens: int, media_are_hashed: bool) -> None:
        self._identity, self.block_tokens = identity, block_tokens
        self._media_are_hashed = media_are_hashed
        self.fresh = ""  # keeps this engine's keys apart once it has been reset

    def reset(self) -> None:
        self.fresh = secrets.token_hex(16)

    def of(
        self, request: Any, adapter: str | None, tokens: int | None = None, fresh: str | None = None
    ) -> Prompt | None:
        """None if its KV does not follow from what a key can hold, or that may yet be changed.

        `adapter` is the name that `Adapters` has given the request's adapter.
        """
        if adapter is None:
            return None
        if request.prompt_embeds is not None or request.resumable or request.pooling_params:
            return None
        if request.mm_features and not self._media_are_hashed:
            return None
        places = ((item.mm_position, item.identifier) for item in request.mm_features)
        salt = [self._identity, self.fresh if fresh is None else fresh, request.cache_salt or ""]
        try:
            return Prompt(
                request.all_token_ids[:tokens],
                self.block_tokens,
                salt=json.dumps(salt),
                adapter=adapter,
                media=[Media(at.offset, at.length, digest) for at, digest in places],
            )
        except KvferryError as error:
            log.warning("request %s is not cached: %s", request.request_id, error)
            return None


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
