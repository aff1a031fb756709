"""Says how the connector salts its keys, so that a router can compute the same ones.

Nothing here imports vLLM. Stored blocks depend on these keys, so they must never change.
"""

import json
from collections.abc import Iterable

from kvferry import InvalidRequest, Prompt

# An identity ends with this and a number if the engine's keys cover tokens after their blocks.
_LOOKAHEAD = "-lookahead-"


def build_prompt(
    token_ids: Iterable[int],
    identity: str,
    block_tokens: int,
    *,
    cache_salt: str | None = None,
    adapter: str = "",
) -> Prompt:
    """Return the prompt under whose keys a vLLM engine caches these tokens, for `Client.locate`.

    Args:
        token_ids: The request's tokens, after any chat template.
        identity: The `identity` of the engine's pool in `Client.state`.
        block_tokens: The `block_tokens` of its group's format.
        cache_salt: The request's `cache_salt`.
        adapter: The `adapter_identity` of the request's LoRA adapter.
    """
    if not identity:
        raise InvalidRequest("identity is empty. Take it from a pool that an engine has attached")
    return Prompt(
        token_ids,
        block_tokens,
        salt=salt_of(identity, cache_salt),
        adapter=adapter,
        cache_salt=cache_salt or "",
        lookahead=int(identity.partition(_LOOKAHEAD)[2] or 0),
    )


def salt_of(identity: str, cache_salt: str | None, reset_salt: str = "") -> str:
    """Return the salt of a request's prompt. `reset_salt` is empty until the engine is reset."""
    return json.dumps([identity, reset_salt, cache_salt or ""])


def with_lookahead(digest: str, lookahead_tokens: int) -> str:
    """Return an engine's identity, from which `build_prompt` can tell its lookahead."""
    return f"{digest}{_LOOKAHEAD}{lookahead_tokens}" if lookahead_tokens else digest
