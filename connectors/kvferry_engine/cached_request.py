"""One engine request's use of the prefix cache: its lookup, and the progress of its stores."""

import contextlib
import math
import time
from collections.abc import Sequence

from kvferry import Cache, KvferryError, Lease, Prompt, Retention, TransferFuture
from kvferry.client.store_progress import StoreProgress
from kvferry_engine.connection import CacheConnection

# A request waits this long for its lookup, and is then computed without the cache.
_LOOKUP_TIMEOUT_S = 2
# A request that is still waiting to be scheduled repeats its lookup after this long.
_LOOKUP_INTERVAL_S = 10
# A failed load is discarded whole. The leader drops a damaged block, so a second lookup finds the
# intact prefix. After this many failures, the request is computed without the cache.
_MAX_FAILED_LOADS = 2


class CachedRequest:
    """Owns one request's lookup and the lease that it returns, and knows what has been stored.

    No method waits for the network. Call it from the scheduler's thread only, and end with
    `finish`, which releases the lease.
    """

    def __init__(
        self,
        connection: CacheConnection,
        block_tokens: int,
        retention: list[Retention],
        *,
        may_load: bool,
        may_hit_last_token: bool = True,
    ) -> None:
        """Start following a request. Without `may_load`, it is stored but never looked up.

        An engine computes a prompt's last token in any case. One that cannot do so after loading
        that token's KV, as with a recurrent state, must turn `may_hit_last_token` off.
        """
        # The request's keys. While this is None, the request is neither looked up nor stored.
        self.prompt: Prompt | None = None
        self.retention = retention
        self.store_progress = StoreProgress(block_tokens, back_off=True)
        self._connection = connection
        self._may_load = may_load
        self._may_hit_last_token = may_hit_last_token
        self._lookup: TransferFuture[Lease] | None = None
        # The cache that `_lookup` was sent to. Its lease can be loaded only into that one's pool.
        self._lookup_cache: Cache | None = None
        self._lookup_started_at = 0.0
        self._asked_blocks = 0
        self._lookup_failed_at = -math.inf
        self._failed_loads = 0

    def extend_prompt(self, token_ids: Sequence[int]) -> None:
        """Give the prompt those of the request's tokens that it does not have yet."""
        assert self.prompt is not None
        self.prompt.extend(token_ids[self.prompt.token_count :])

    def start_lookup(self, token_ids: Sequence[int]) -> None:
        """Look up the request's tokens so far, in place of any earlier lookup."""
        self.end_lookup()
        # After a failed lookup, wait before trying again, since the engine asks at every step.
        if time.monotonic() < self._lookup_failed_at + _LOOKUP_INTERVAL_S:
            return
        prompt, cache = self.prompt, self._connection.cache
        may_load = self._may_load and self._failed_loads < _MAX_FAILED_LOADS
        if prompt is None or cache is None or not may_load:
            return
        self.extend_prompt(token_ids)
        max_tokens = len(token_ids) if self._may_hit_last_token else len(token_ids) - 1
        # Connectors never store a partial block, so the lookup ends with a whole one.
        max_tokens = min(max_tokens, len(prompt)) // prompt.block_tokens * prompt.block_tokens
        if not max_tokens:
            return
        try:
            self._lookup = cache.lookup(prompt, max_tokens=max_tokens, retention=self.retention)
        except KvferryError as error:
            self._lookup_failed_at = time.monotonic()
            self._connection.on_error(error)
        else:
            self._lookup_cache, self._lookup_started_at = cache, time.monotonic()
            self._asked_blocks = max_tokens // prompt.block_tokens

    def poll_hit(self, token_ids: Sequence[int]) -> int | None:
        """Return the number of leading tokens that can be loaded, or None to be asked again.

        It starts a lookup if there is no recent one, or if the cache has been reopened since. A
        lookup that fails or is late counts as 0.
        """
        reopened = self._connection.cache not in (None, self._lookup_cache)
        expired = time.monotonic() > self._lookup_started_at + _LOOKUP_INTERVAL_S
        if self._lookup is None or reopened or expired:
            self.start_lookup(token_ids)
        lookup = self._lookup
        if lookup is None:
            return 0
        if not lookup.done():
            if time.monotonic() < self._lookup_started_at + _LOOKUP_TIMEOUT_S:
                return None
            self._connection.on_error(TimeoutError(f"a lookup took over {_LOOKUP_TIMEOUT_S} s"))
        elif error := lookup.exception():
            self._connection.on_error(error)
        elif self._connection.cache is self._lookup_cache:
            return lookup.result().tokens
        self._lookup_failed_at = time.monotonic()
        self.end_lookup()
        return 0

    def accept_hit(self) -> Lease | None:
        """Return the lookup's lease, if it has arrived, and leave its blocks out of later stores.

        Call it in the same step as `poll_hit`. The lease can be loaded until `end_lookup`.
        """
        lookup = self._lookup
        if lookup is None or not lookup.done() or lookup.exception():
            return None
        lease = lookup.result()
        self._connection.hit_log.record(self._asked_blocks, lease)
        self.store_progress.next_block = lease.blocks
        return lease

    def end_lookup(self) -> None:
        """Release the lookup's lease, now or when it arrives. A load that has started goes on."""
        if self._lookup:
            lookup, self._lookup = self._lookup, None
            lookup.add_done_callback(_release_lease)

    def on_load_failed(self) -> None:
        """Record that a load failed, so the cache may lack blocks that the lookup reported."""
        self._failed_loads += 1
        self.store_progress.restart()

    def finish(self) -> None:
        """Release the lease, and mark a sequence that was stored in pieces as just used."""
        self.end_lookup()
        if self.store_progress.needs_refresh and self.prompt and (cache := self._connection.cache):
            with contextlib.suppress(KvferryError):
                cache.refresh(self.prompt)


def _release_lease(lookup: TransferFuture[Lease]) -> None:
    if not lookup.exception():
        lookup.result().release()
