"""What the scheduler-side connector keeps for each of vLLM's requests."""

from dataclasses import dataclass
from typing import Any

from kvferry_engine.cached_request import CachedRequest


@dataclass(eq=False)
class RequestState:
    """One of vLLM's requests, with its use of the cache."""

    request: Any
    cached_request: CachedRequest
    # Whether the first check of the request's adapter has ended. Until then it has no keys.
    adapter_checked: bool = False
    # The adapter's identity, which is empty for the base model and None if it is not to be cached.
    adapter_identity: str | None = None
    # The number of tokens that hit in vLLM's own prefix cache when it last asked about the request.
    computed_tokens: int = 0
    # Whether its load has failed since vLLM last asked about it.
    load_has_failed: bool = False
