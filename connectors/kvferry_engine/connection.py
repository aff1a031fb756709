"""Keeps the scheduler connected to its group's prefix cache, through failures and restarts."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from weakref import WeakSet

from kvferry import (
    Blocks,
    Cache,
    Client,
    DeadlineExceeded,
    Freed,
    FullAttention,
    GroupNotReady,
    GroupState,
    KvferryError,
    LeaderLost,
    LimitExceeded,
    RecurrentState,
    SlidingWindow,
    TransferFuture,
    UnknownGroup,
    UnknownPool,
    WorkerLost,
)
from kvferry.protocol.retry import RepeatedErrors, Retry
from kvferry_engine import hit_log
from kvferry_engine.attachment import PoolNames
from kvferry_engine.logs import log

_RECONNECT_DELAY_S = 0.1
_OPEN_TIMEOUT_S = 5
_RESUME_TIMEOUT_S = 1
_MAX_UNDELIVERED_DECLINES = 4096

# These errors mean that the leader or a worker is down, and may come back.
_OUTAGE_ERRORS = LeaderLost, WorkerLost, GroupNotReady, UnknownGroup
# After one of these errors, a decline may not have reached the leader.
_UNDELIVERED_ERRORS = LeaderLost, DeadlineExceeded, LimitExceeded
# A cache that exceeds one of these limits can never be opened. Any other means a busy leader.
_LIMITS_ON_A_CACHE = "block_tokens", "layer_groups"


class CacheConnection:
    """Owns the scheduler's client, and the thread that reopens the cache after a failure.

    `cache` is None while kvferry is unusable, and the engine then serves its requests without it.
    The connection also keeps the current attachment generation, because the cache must be opened
    on that generation's pool. The scheduler's thread calls it. Only the constructor, `resume` and
    `close` block.
    """

    def __init__(
        self,
        client: Client,
        group: str,
        pool_names: PoolNames,
        *,
        block_tokens: int,
        layer_groups: Sequence[FullAttention | SlidingWindow | RecurrentState],
        send_tokens: bool = False,
    ) -> None:
        """Try once to open the cache. `Client.open_cache` explains the keyword arguments.

        Raise KvferryError if the leader refuses for a reason that waiting will not cure.
        """
        self.client = client
        self.group = group
        # The attachment generation that every rank must reach. See `attachment`.
        self.attachment_generation = 0
        self.hit_log = hit_log.HitLog()
        self._pool_names = pool_names
        self._block_tokens, self._layer_groups = block_tokens, layer_groups
        self._send_tokens = send_tokens
        self._cache: Cache | None = None
        self._opened = threading.Condition()
        self._undelivered_declines: deque[str] = deque(maxlen=_MAX_UNDELIVERED_DECLINES)
        # The client keeps each future alive until it has ended.
        self._offers: WeakSet[TransferFuture[Freed]] = WeakSet()
        self._wake_up = threading.Event()
        self._closed = self._has_checked_size = False
        try:
            self._try_to_open()
        except KvferryError as error:
            message = f"kvferry's group {group} cannot be this engine's cache: {error}"
            raise type(error)(message, **error.metadata) from None
        self._wake_up.set()
        threading.Thread(target=self._run, name="kvferry-reconnect", daemon=True).start()

    @property
    def cache(self) -> Cache | None:
        """The open cache, or None unless every rank has attached in the current generation."""
        cache = self._cache
        if cache and cache.pool == self._pool_names.for_generation(self.attachment_generation):
            return cache
        return None

    def on_error(self, error: BaseException) -> None:
        """Log a failed call. If it shows an outage, stop using the cache until it is reopened."""
        if isinstance(error, (*_OUTAGE_ERRORS, UnknownPool, TimeoutError)):
            if self._cache:
                log.warning("serving without kvferry for now: %s", error)
            self._cache = None
            self._wake_up.set()
        else:
            log.warning("a call to kvferry failed: %s", error)

    def advance_generation(self) -> None:
        """Start a new attachment generation. `cache` is None until every rank has reached it."""
        self.attachment_generation += 1
        self._wake_up.set()

    def resume(self, generation: int) -> None:
        """Follow the ranks into the generation in which they have woken up from a sleep.

        It waits a moment for the cache, so that the first request can already hit.
        """
        self.attachment_generation = max(self.attachment_generation, generation)
        self._wake_up.set()
        with self._opened:
            self._opened.wait_for(lambda: self.cache, _RESUME_TIMEOUT_S)

    def offer(self, handoff_id: str, source: Blocks, timeout_s: float) -> TransferFuture[Freed]:
        """Offer blocks to a decode engine. `close` cancels the offer if it is still open."""
        future = self.client.offer(handoff_id, source, timeout=timeout_s)
        self._offers.add(future)
        return future

    def decline(self, handoff_id: str) -> None:
        """Decline a handoff, so that its sender gets its blocks back. Any thread may call it.

        The decline is repeated until it reaches the leader.
        """

        def repeat_if_undelivered(error: BaseException | None) -> None:
            if isinstance(error, _UNDELIVERED_ERRORS):
                self._undelivered_declines.append(handoff_id)
                self._wake_up.set()

        try:
            future = self.client.decline(handoff_id)
        except KvferryError as error:
            repeat_if_undelivered(error)
        else:
            future.add_done_callback(lambda ended: repeat_if_undelivered(ended.exception()))

    def close(self) -> None:
        """Stop the background thread, cancel open offers, and close the client.

        It waits for running loads and stores, so that the last blocks still reach the cache.
        """
        self._closed = True
        self._wake_up.set()
        # Closing the client waits for every call, and an offer can stay open for an hour.
        for offer in self._offers:
            offer.cancel()
        self.client.close()

    def _run(self) -> None:
        """Log the hit rate, and reopen the cache and repeat undelivered declines when needed."""
        retry, errors = Retry([_RECONNECT_DELAY_S]), RepeatedErrors()
        next_line_at = time.monotonic() + hit_log.INTERVAL_S
        while not self._closed:
            self._wake_up.wait(next_line_at - time.monotonic())
            self._wake_up.clear()
            if time.monotonic() >= next_line_at:
                self.hit_log.flush()
                next_line_at = time.monotonic() + hit_log.INTERVAL_S
            while (self.cache is None or self._undelivered_declines) and not self._closed:
                retry.pause()
                with errors.log_and_suppress(log.logger, "kvferry's cache cannot be opened"):
                    self._recover()

    def _recover(self) -> None:
        """Repeat the undelivered declines, and try once to reopen the cache if it is closed."""
        for _ in range(len(self._undelivered_declines)):
            self.decline(self._undelivered_declines.popleft())
        if self.cache is None:
            self._try_to_open()
            if self.cache:
                log.info("kvferry is in use again")

    def _try_to_open(self) -> None:
        """Open the cache if the group is ready. Raise only what waiting will not cure."""
        pool = self._pool_names.for_generation(self.attachment_generation)
        try:
            group = self.client.state().groups.get(self.group)
            if group and group.ready and pool in group.pools:
                opening = self.client.open_cache(
                    self.group,
                    pool=pool,
                    block_tokens=self._block_tokens,
                    layer_groups=self._layer_groups,
                    send_tokens=self._send_tokens,
                    keys_have_identity=bool(group.pools[pool].identity),
                    timeout=_OPEN_TIMEOUT_S,
                )
                self._cache = opening.result()
                with self._opened:
                    self._opened.notify_all()
                self._warn_if_too_small(group, pool)
        except KvferryError as error:
            if not (_is_transient(error) or self._closed):
                raise

    def _warn_if_too_small(self, group: GroupState, pool: str) -> None:
        """Warn, once, if the cache's first tier cannot hold more than the engine's own cache."""
        first_tier = group.pools.get("host") or group.pools["disk"]
        engine_blocks = group.pools[pool].capacity
        if first_tier.capacity <= engine_blocks and not self._has_checked_size:
            log.warning(
                "the %s pool of kvferry's group %s holds %d blocks, and this engine's own cache"
                " holds %d, so the pool adds almost no hits. Raise the workers' --%s-size, or"
                " for private workers the setting %s_size",
                first_tier.name,
                self.group,
                first_tier.capacity,
                engine_blocks,
                first_tier.name,
                first_tier.name,
            )
        self._has_checked_size = True


def _is_transient(error: KvferryError) -> bool:
    """Return whether a later attempt to open the cache may succeed after this error."""
    if isinstance(error, LimitExceeded):
        return error.metadata.get("limit") not in _LIMITS_ON_A_CACHE
    return isinstance(error, (*_OUTAGE_ERRORS, DeadlineExceeded))
