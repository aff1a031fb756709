"""Looks up, reads and writes the pages of one host pool, with calls that block."""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from kvferry import (
    Cache,
    Client,
    Format,
    FullAttention,
    GroupNotReady,
    KvferryError,
    TransferFuture,
    TransferResult,
)
from kvferry.validation import limits
from kvferry_engine.attachment import AttachmentKeeper, PoolNames
from kvferry_engine.connection import CacheConnection
from kvferry_engine.logs import log

T = TypeVar("T")
PageNumbers = NDArray[np.int64]

_BLOCKS_PER_CALL = limits.BLOCKS_PER_CACHE_CALL.maximum
# The leader and the worker get this long to answer a call that copies nothing.
_ANSWER_TIMEOUT_S = 1.0
# After a copy's deadline, the leader gets this long to say that the worker has stopped.
_STOP_TIMEOUT_S = 0.25


class PoolCache:
    """Owns one host pool's attachment, and its connection to the group's cache.

    No worker touches a page once the call that named it has returned. Any thread may call it.

    Each call takes a `deadline` on the monotonic clock. A call that fails or runs out of time
    counts the remaining pages as missing, and raises nothing. While kvferry is down, calls return
    at once. A call outlasts its deadline only if the worker hangs in the middle of its copy.
    """

    def __init__(
        self,
        client: Client,
        group: str,
        blocks: list[NDArray[np.uint8]],
        blocks_per_page: int,
        format: Format,
        salt: str,
    ) -> None:
        """Attach `blocks`, and open the cache. Pools share pages only if their salts are equal."""
        self._blocks_per_page = blocks_per_page
        self._pages_per_call = _BLOCKS_PER_CALL // blocks_per_page
        self._salt = hashlib.blake2b(salt.encode(), digest_size=16).digest()
        self._generation_lock = threading.Lock()
        names, layer_groups = PoolNames.unique("sglang"), [FullAttention()]
        with contextlib.ExitStack() as cleanup:
            self._attachment = AttachmentKeeper(
                client,
                names,
                blocks,
                format,
                group=group,
                rank=0,
                ranks=1,
                layer_groups=layer_groups,
            )
            cleanup.callback(self._attachment.close)
            self._connection = CacheConnection(
                client, group, names, block_tokens=format.block_tokens, layer_groups=layer_groups
            )
            cleanup.pop_all()

    def count_hit_pages(self, keys: Sequence[str], deadline: float) -> int:
        """Return how many of these pages are cached, from the first on."""

        def look_up(cache: Cache, batch: slice) -> int:
            block_keys = self._block_keys(keys[batch])
            lookup = cache.lookup(block_keys, lease_timeout=_ANSWER_TIMEOUT_S)
            with _wait_briefly(lookup, deadline) as lease:
                self._connection.hit_log.record(len(block_keys), lease)
                return lease.blocks

        return self._run_in_batches(len(keys), look_up)

    def find_each(self, keys: Sequence[str], deadline: float) -> NDArray[np.bool_]:
        """Return which of these pages are cached, whether or not those before them are."""
        found, parts = np.zeros(len(keys), bool), self._blocks_per_page

        def keep_cached(rows: Sequence[int], first_part: int) -> list[int]:
            block_keys = self._block_keys([keys[row] for row in rows], first_part)
            present = np.array(_wait_briefly(self._cache().contains(block_keys), deadline))
            return list(np.compress(present.reshape(len(rows), -1).all(axis=1), rows))

        with self._suppress_failure():
            # A recurrent state is many blocks, and few pages have one. So one block goes first.
            for batch in _batches(len(keys), _BLOCKS_PER_CALL):
                rows = keep_cached(range(len(keys))[batch], first_part=parts - 1)
                for some in _batches(len(rows), self._pages_per_call):
                    found[keep_cached(rows[some], first_part=0) if parts > 1 else rows[some]] = True
        return found

    def read(self, keys: Sequence[str], pages: PageNumbers, deadline: float) -> int:
        """Fill these pages from the cache. Return how many are whole, from the first on."""

        def load(cache: Cache, batch: slice) -> int:
            generation = self._connection.attachment_generation
            block_keys, left_s = self._block_keys(keys[batch]), _seconds_until(deadline)
            lookup = cache.lookup(block_keys, lease_timeout=left_s, repeat=True)
            table = self._block_ids(pages[batch])
            self._check_worker(deadline)
            with _wait_briefly(lookup, deadline) as lease:
                # The rest of a page that is only partly cached is of no use.
                end = lease.blocks - lease.blocks % self._blocks_per_page
                if not end:
                    return 0
                loading = lease.load(table, end_block=end, timeout=_seconds_until(deadline))
            try:
                good_tokens = self._wait_for_copy(loading, generation, deadline).good_tokens
            except KvferryError as error:
                self._connection.on_error(error)
                good_tokens = error.good_tokens
            return min(good_tokens // cache.block_tokens, end)

        return self._run_in_batches(len(keys), load)

    def write(self, keys: Sequence[str], pages: PageNumbers, deadline: float) -> int:
        """Copy these pages into the cache. Return how many it has now, from the first on."""

        def store(cache: Cache, batch: slice) -> int:
            generation = self._connection.attachment_generation
            block_keys, table = self._block_keys(keys[batch]), self._block_ids(pages[batch])
            self._check_worker(deadline)
            storing = cache.store(block_keys, table, timeout=_seconds_until(deadline))
            stored = self._wait_for_copy(storing, generation, deadline)
            return 0 if stored.declined else len(block_keys)

        return self._run_in_batches(len(keys), store)

    def refresh(self, keys: Sequence[str]) -> None:
        """Mark a prompt's pages as just used, so that its first page is evicted last."""
        with self._suppress_failure():
            self._cache().refresh(self._block_keys(keys[: self._pages_per_call]))

    def start_reset(self) -> TransferFuture[TransferResult] | None:
        """Start to empty the group's cache, or return None if kvferry is down."""
        with self._suppress_failure():
            return self._cache().reset()
        return None

    def close(self) -> None:
        """Detach the pool, and close the client."""
        self._attachment.close()
        self._connection.close()

    def _run_in_batches(self, count: int, call: Callable[[Cache, slice], int]) -> int:
        """Run `call` on `count` pages in batches, and return how many leading pages succeeded.

        `call` returns a number of blocks. A batch that falls short or fails is the last.
        """
        done = 0
        with self._suppress_failure():
            for batch in _batches(count, self._pages_per_call):
                if done == batch.start:
                    done += call(self._cache(), batch) // self._blocks_per_page
        return done

    def _check_worker(self, deadline: float) -> None:
        """Raise if the worker is frozen. It could not be fenced, so it must not be given a copy."""
        if not self._attachment.ping(min(_seconds_until(deadline), _ANSWER_TIMEOUT_S)):
            raise TimeoutError("the worker does not answer")

    def _wait_for_copy(self, future: TransferFuture[T], generation: int, deadline: float) -> T:
        """Wait for a load or a store, and return or raise only when the worker has stopped copying.

        `generation` is the attachment generation when the copy's `Cache` was taken, or a later one.
        """
        try:
            return _wait_for(future, _seconds_until(deadline) + _STOP_TIMEOUT_S)
        except (KvferryError, TimeoutError) as error:
            if not getattr(error, "settled", False):
                self._fence(generation)
            raise

    def _fence(self, generation: int) -> None:
        """Wait until the worker has let go of the pool as it was attached in this generation."""
        with self._generation_lock:
            if self._connection.attachment_generation == generation:
                self._connection.advance_generation()
        self._attachment.request_generation(generation + 1)
        if not self._attachment.wait_for_generation(generation + 1, _ANSWER_TIMEOUT_S):
            log.warning(
                "kvferry's worker has stopped answering in the middle of a copy. One of SGLang's"
                " storage threads must wait until that worker answers or exits"
            )
            self._attachment.wait_for_generation(generation + 1, None)

    def _cache(self) -> Cache:
        if cache := self._connection.cache:
            return cache
        raise GroupNotReady("the cache is not open")

    @contextlib.contextmanager
    def _suppress_failure(self) -> Iterator[None]:
        """Pass a failure to the connection, which logs it and notices an outage."""
        try:
            yield
        except (KvferryError, TimeoutError) as error:
            self._connection.on_error(error)

    def _block_keys(self, keys: Sequence[str], first_part: int = 0) -> list[bytes]:
        """Return the keys of each page's blocks, from its part `first_part` on."""
        parts = [part.to_bytes(4) for part in range(first_part, self._blocks_per_page)]
        return [
            hashlib.blake2b(self._salt + part + key.encode(), digest_size=16).digest()
            for key in keys
            for part in parts
        ]

    def _block_ids(self, pages: PageNumbers) -> list[int]:
        parts = self._blocks_per_page
        return [page * parts + part for page in pages.tolist() for part in range(parts)]


def _wait_briefly(future: TransferFuture[T], deadline: float) -> T:
    """Wait for the result of a call that copies nothing."""
    return _wait_for(future, min(_seconds_until(deadline), _ANSWER_TIMEOUT_S))


def _wait_for(future: TransferFuture[T], timeout_s: float) -> T:
    try:
        return future.result(timeout_s)
    except TimeoutError:
        raise TimeoutError(f"a call got no answer within {timeout_s:.2f} s") from None


def _batches(count: int, length: int) -> Iterator[slice]:
    return (slice(start, start + length) for start in range(0, count, length))


def _seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.001)
