"""The client's side of a group's prefix cache: lookup, load and store.

The cache's index lives in the leader. The classes here turn prompts and block tables into its
requests. No call blocks: each returns a future.

The protocol calls a partial block, which is a prompt's partly filled last block, a "tail".
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

from kvferry.client.block_tables import Table, as_tables, count_blocks, encode_tables
from kvferry.client.core import ClientCore
from kvferry.client.cuda_gate import Synchronizes
from kvferry.client.future import TransferFuture
from kvferry.client.pending_call import ResultDecoder
from kvferry.client.sequence import TrackedSequence
from kvferry.errors import InvalidRequest, KvferryError
from kvferry.protocol.results import decode_result
from kvferry.results import TransferResult
from kvferry.types.layers import LayerGroup, Retentions, encode_retention
from kvferry.types.prompt import Media, Prompt, encode_block_tokens, join_keys, tenant_of
from kvferry.v1 import cache_pb2 as pb
from kvferry.v1 import transfer_pb2
from kvferry.validation import limits
from kvferry.validation.arguments import check_int, check_type, is_sliceable
from kvferry.validation.limits import DEFAULT_LEASE_S, DEFAULT_TIMEOUT_S
from kvferry.validation.requests import check_timeout

T = TypeVar("T")
PromptOrKeys = Prompt | Sequence[bytes]
# Loads go before stores, because a request is waiting for each load.
LOAD_PRIORITY = 10


@dataclass(frozen=True, slots=True)
class Loaded:
    """The result of `Lease.load`.

    Attributes:
        good_tokens: The length in tokens of the prefix that the engine can now use.
        transfer: The bytes and times of the copy.
    """

    good_tokens: int
    transfer: TransferResult


@dataclass(frozen=True, slots=True)
class Stored:
    """The result of `Cache.store`.

    Attributes:
        stored: The number of blocks that were copied into the cache.
        skipped: The number that the cache already had, or was already storing.
        declined: The number that were not stored, because every block of the cache was pinned or
            because they lie beyond the limit `blocks_per_cache_call` (65,536 blocks into the
            prompt, divided by the number of layer groups).
        transfer: The bytes and times of the copy.
    """

    stored: int
    skipped: int
    declined: int
    transfer: TransferResult


class Cache:
    """Made by `Client.open_cache`: a group's prefix cache, for use with one of an engine's pools.

    An engine looks up a prompt, loads the hit, computes the rest, and stores what is new::

        prompt = cache.prompt(token_ids)
        with cache.lookup(prompt).result() as lease:
            reused_tokens = lease.load(block_table).result().good_tokens
        ...
        cache.store(prompt, block_table)

    No method blocks. A malformed argument raises InvalidRequest at once, and other errors come
    through the future. A list of the engine's own block hashes, one of 16 bytes or more for each
    full block, may stand for the prompt.

    It is thread-safe, and stays usable across restarts of the leader and the workers.

    Attributes:
        group: The group whose cache this is.
        pool: The engine's pool, which loads write to and stores read from.
        layer_groups: The model's layer groups. Each has its own block table.
    """

    def __init__(
        self,
        core: ClientCore,
        group: str,
        pool: str,
        layer_groups: tuple[LayerGroup, ...],
        opened: pb.CacheResult,
        *,
        send_tokens: bool,
        keys_have_identity: bool,
    ) -> None:
        self.group, self.pool, self.layer_groups = group, pool, layer_groups
        self._core = core
        self._send_tokens = send_tokens
        self._keys_have_identity = keys_have_identity
        self._sends_tenants = opened.accepts_tenants
        # A lookup sends a prompt's keys from its start in one call, so no later block can be a hit.
        self._max_lookup_blocks = limits.BLOCKS_PER_CACHE_CALL.maximum // len(layer_groups)
        # The spec is copied, because a reference would keep its whole batch of answers alive.
        self._spec = pb.CacheSpec()
        self._spec.CopyFrom(opened.spec)

    @property
    def block_tokens(self) -> int:
        """The number of tokens in a block."""
        return self._spec.block_tokens

    def prompt(
        self,
        tokens: Iterable[int],
        *,
        salt: str | bytes | None = None,
        adapter: str | bytes | None = None,
        media: Iterable[Media] = (),
        cache_salt: str | None = None,
        lora_name: str | None = None,
    ) -> Prompt:
        """Return a `Prompt` of these token ids, with this cache's `block_tokens`. Nothing is sent.

        Args:
            tokens: The token ids.
            salt: Prompts with different salts share no blocks, which keeps tenants apart.
            adapter: The identity of the LoRA adapter, if one is used.
            media: The images and other inputs that ranges of the tokens stand for.
            cache_salt: The salt as routers and `kvferry cache erase` know it. By default, `salt`.
            lora_name: The adapter as KV events give it to routers. By default, `adapter`.
        """
        return Prompt(
            tokens,
            self.block_tokens,
            salt=salt,
            adapter=adapter,
            media=media,
            cache_salt=cache_salt,
            lora_name=lora_name,
        )

    def lookup(
        self,
        prompt: PromptOrKeys,
        *,
        max_tokens: int | None = None,
        retention: Retentions = (),
        lease_timeout: float = DEFAULT_LEASE_S,
        repeat: bool = False,
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> TransferFuture[Lease]:
        """Find the longest cached prefix of a prompt, and pin its blocks under a lease.

        If the prompt is too long for one call, only the part that fits is looked up.

        Args:
            prompt: The prompt, or the engine's own block hashes (16 bytes or more each).
            max_tokens: Look up only this many leading tokens.
            retention: Eviction priorities for the blocks that are hit; see `Retention`.
            lease_timeout: The lease expires after this many seconds without a load.
            repeat: An earlier lookup has asked for these blocks, so count no hit and no miss.
            timeout: The call's deadline, in seconds from now.

        Returns:
            A future of the `Lease`, whose `tokens` is zero for a miss.
        """
        tokens = self._clip_to_call_limit(self._token_count(prompt, max_tokens))
        lookup = pb.Lookup(keys=self._joined_keys(prompt, 0, tokens // self.block_tokens))
        lookup.retention.extend(encode_retention(retention))
        lookup.lease_s = check_timeout(lease_timeout)
        lookup.keys_have_identity = self._keys_have_identity
        lookup.repeat = check_type(repeat, bool, "repeat must be True or False")
        if isinstance(prompt, Prompt):
            lookup.root = prompt.key(0)
        future: TransferFuture[Lease] = self._core.new_future()
        deadline = time.monotonic() + check_timeout(timeout)
        decode = partial(self._on_lookup_result, prompt, tokens, lookup, deadline, future)
        return self._send(pb.CacheRequest(lookup=lookup), decode, timeout, future=future)

    def contains(
        self, prompt: PromptOrKeys, *, timeout: float = DEFAULT_TIMEOUT_S
    ) -> TransferFuture[list[bool]]:
        """Tell for each full block whether it is cached, even if a block before it is not.

        A block counts if every layer group has it, in any place that a lookup searches. The call
        pins nothing, and counts as no use. The blocks must fit in `blocks_per_cache_call`.
        """
        keys = self._joined_keys(prompt, 0, self._token_count(prompt, None) // self.block_tokens)
        contains = pb.Contains(keys=keys, keys_have_identity=self._keys_have_identity)
        request = pb.CacheRequest(contains=contains)
        return self._send(request, lambda result: list(map(bool, result.cache.present)), timeout)

    def store(
        self,
        prompt: PromptOrKeys,
        tables: Sequence[Table] | Table,
        *,
        first_block: int = 0,
        max_tokens: int | None = None,
        partial_block: bool = False,
        replaces: int = 0,
        retention: Retentions = (),
        timeout: float = DEFAULT_TIMEOUT_S,
        priority: int = 0,
        after: Synchronizes | None = None,
    ) -> TransferFuture[Stored]:
        """Copy a prompt's blocks from the engine's pool into the cache, skipping those it has.

        The engine must not change these blocks until the future has settled.

        Args:
            prompt: The prompt, or the engine's own block hashes (16 bytes or more each).
            tables: The engine's block table for each layer group, or just the table if there is
                one layer group. Tables start at position 0, whatever `first_block` is.
            first_block: Leave out the blocks before this position.
            max_tokens: Store only this many leading tokens.
            partial_block: Also store a last block that is only partly filled.
            replaces: The length in tokens at which this prompt was last stored with a partial
                block. That block is removed once this store has succeeded.
            retention: Eviction priorities for the blocks; see `Retention`.
            timeout: The call's deadline, in seconds from now.
            priority: From -100 to 100. Higher goes first.
            after: A CUDA event or stream to wait for before the blocks are read.

        Returns:
            A future of the counts of blocks. Blocks beyond the limit `blocks_per_cache_call` are
            counted as declined, since no lookup could find them.
        """
        block_tokens = self.block_tokens
        tokens = self._token_count(prompt, max_tokens)
        if not partial_block:
            tokens -= tokens % block_tokens
        first = check_int(
            first_block,
            f"first_block of a store of {tokens} tokens",
            maximum=tokens // block_tokens,
        )
        tables = as_tables(tables, len(self.layer_groups))

        unreachable_blocks = 0
        reachable_tokens = self._clip_to_call_limit(tokens)
        if tokens > reachable_tokens:
            positions = (tokens + block_tokens - 1) // block_tokens
            first_unreachable = max(first, self._max_lookup_blocks)
            unreachable_blocks = count_blocks(tables, first_unreachable, positions)
            tokens, first = reachable_tokens, min(first, self._max_lookup_blocks)

        full_blocks, partial_tokens = divmod(tokens, block_tokens)
        partial_key = self._partial_block_key(prompt, tokens)
        end = full_blocks + bool(partial_key)
        # The key before the first block tells the leader which prompt these blocks continue.
        first_key = first - 1 if 0 < first < end else first
        keys = self._joined_keys(prompt, first_key, full_blocks)
        store = pb.Store(first_block=first_key, keys=keys, pool=self.pool)
        if self._sends_tenants:
            store.tenant = tenant_of(prompt)
        if (
            self._send_tokens
            and isinstance(prompt, Prompt)
            and (for_events := encode_block_tokens(prompt, first, full_blocks))
        ):
            store.tokens.CopyFrom(for_events)
        if partial_key:
            assert isinstance(prompt, Prompt)
            store.keys += partial_key
            store.tail_tokens = partial_tokens
            store.tail_parent = prompt.key(tokens - partial_tokens)
        store.tables.extend(encode_tables(tables, first, end))
        store.retention.extend(encode_retention(retention))
        replaced_tokens = min(check_int(replaces, "replaces"), tokens)
        store.replaces = self._partial_block_key(prompt, replaced_tokens)
        decode = partial(_decode_stored, unreachable_blocks)
        return self._send(pb.CacheRequest(store=store), decode, timeout, priority, after=after)

    def refresh(
        self, prompt: PromptOrKeys, *, max_tokens: int | None = None
    ) -> TransferFuture[TransferResult]:
        """Mark the cached blocks of a prompt, or of its first `max_tokens`, as just used.

        Call it after storing a prompt in several pieces. Otherwise the first piece is the oldest,
        and is evicted before the later pieces that depend on it.
        """
        tokens = self._clip_to_call_limit(self._token_count(prompt, max_tokens))
        keys = self._joined_keys(prompt, 0, tokens // self.block_tokens)
        request = pb.CacheRequest(lookup=pb.Lookup(keys=keys, refresh_only=True))
        return self._send(request, decode_result, DEFAULT_TIMEOUT_S)

    def sequence(
        self, prompt: Prompt, reused: int = 0, *, retention: Retentions = ()
    ) -> TrackedSequence:
        """Return a `TrackedSequence`, which stores a running sequence's blocks as they fill.

        Args:
            prompt: The sequence's tokens so far.
            reused: How many of them came from the cache: the `good_tokens` of their load.
            retention: Eviction priorities for the blocks; see `Retention`.
        """
        return TrackedSequence(self, prompt, reused, retention)

    def reset(self, *, timeout: float = DEFAULT_TIMEOUT_S) -> TransferFuture[TransferResult]:
        """Permanently empty the group's cache, for all its users, and end its leases and stores."""
        return self._send(pb.CacheRequest(reset=pb.Reset()), decode_result, timeout)

    def _on_lookup_result(
        self,
        prompt: PromptOrKeys,
        max_tokens: int,
        lookup: pb.Lookup,
        deadline: float,
        future: TransferFuture[Lease],
        result: transfer_pb2.TransferResult,
    ) -> Lease | None:
        """Return the lease, or None after sending a second lookup that will complete `future`.

        The leader may have partial blocks that would lengthen the hit. It knows them only by key,
        so it sends their positions and lengths as hints. The second lookup has the prompt's own
        keys at those places, for the leader to compare.
        """
        lease = Lease(self, result.cache)
        if not isinstance(prompt, Prompt):
            return lease
        if self._send_tokens and result.cache.HasField("tokens_wanted_from"):
            self._supply_tokens(prompt, result.cache.tokens_wanted_from, result.cache.blocks)
        for hint in result.cache.hints:
            end = hint.position * self.block_tokens + hint.tokens
            if end <= max_tokens:
                lookup.tails.add(position=hint.position, tokens=hint.tokens, key=prompt.key(end))
        timeout_s = deadline - time.monotonic()
        if not lookup.tails or timeout_s <= 0:
            return lease
        # The first lease is released after the second lookup, so the hit stays pinned in between.
        with lease:
            self._send(pb.CacheRequest(lookup=lookup), self._decode_lease, timeout_s, future=future)
        return None

    def _supply_tokens(self, prompt: Prompt, first: int, end: int) -> None:
        """Send the tokens of cached blocks that the leader cannot publish without them."""
        if tokens := encode_block_tokens(prompt, first, end):
            keys = self._joined_keys(prompt, 0, end)
            lookup = pb.Lookup(keys=keys, refresh_only=True, tokens=tokens)
            # This must not fail the hit. The leader asks again at the prompt's next lookup.
            with contextlib.suppress(KvferryError):
                self._send(pb.CacheRequest(lookup=lookup), decode_result, DEFAULT_TIMEOUT_S)

    def _decode_lease(self, result: transfer_pb2.TransferResult) -> Lease:
        return Lease(self, result.cache)

    def _decode_loaded(self, result: transfer_pb2.TransferResult) -> Loaded:
        return Loaded(self._tokens_in(result.cache), decode_result(result))

    def _tokens_in(self, result: pb.CacheResult) -> int:
        return result.blocks * self.block_tokens + result.tail_tokens

    def _clip_to_call_limit(self, tokens: int) -> int:
        """Return how many of a prompt's first `tokens` fit in one lookup."""
        return min(tokens, self._max_lookup_blocks * self.block_tokens)

    def _token_count(self, prompt: PromptOrKeys, max_tokens: int | None) -> int:
        """Check both arguments, and return the prompt's length in tokens, up to `max_tokens`."""
        if isinstance(prompt, Prompt):
            length = len(prompt)
        elif is_sliceable(prompt):
            length = len(prompt) * self.block_tokens
        else:
            raise InvalidRequest(
                f"prompt must be a Prompt or a list of block hashes, not {prompt!r:.40}"
            )
        return length if max_tokens is None else min(check_int(max_tokens, "max_tokens"), length)

    def _joined_keys(self, prompt: PromptOrKeys, first: int, end: int) -> bytes:
        """Return the concatenated keys of the full blocks in `range(first, end)`."""
        if not isinstance(prompt, Prompt):
            return join_keys(prompt[first:end])
        if prompt.block_tokens != self.block_tokens:
            raise InvalidRequest(
                f"the cache's blocks have {self.block_tokens} tokens, and this prompt's have"
                f" {prompt.block_tokens}. Create the prompt with cache.prompt()"
            )
        return b"".join(prompt.keys[first:end])

    def _partial_block_key(self, prompt: PromptOrKeys, tokens: int) -> bytes:
        """Return the key of the partial block that ends the first `tokens`, or b"" for none.

        A list of block hashes has keys only for full blocks.
        """
        if tokens % self.block_tokens and isinstance(prompt, Prompt):
            return prompt.key(tokens)
        return b""

    def _send(
        self,
        request: pb.CacheRequest,
        decode: ResultDecoder[T],
        timeout_s: float,
        priority: int = 0,
        future: TransferFuture[T] | None = None,
        after: Synchronizes | None = None,
    ) -> TransferFuture[T]:
        request.group = self.group
        # Every request has the spec, so that the leader can reopen a cache that a restart closed.
        request.spec.CopyFrom(self._spec)
        # Only a load or a store touches the engine's blocks.
        pool = request.load.pool or request.store.pool
        pools = (pool,) if pool else ()
        return self._core.send_request(
            request, decode, timeout_s, priority, self.group, pools, future, after
        )


class Lease:
    """Made by `Cache.lookup`: a cache hit whose blocks are pinned, so that they can be loaded.

    The blocks stay pinned until the lease is released or expires. Leaving a `with` block releases
    it. A miss is a lease of zero tokens, which can be loaded and released like any other.

    Attributes:
        tokens: The length of the hit in tokens.
        blocks: The length of the hit in blocks, including a partial last block.
        needed: For each layer group, the range of positions that it needs and that can be loaded.
        sources: The number of its full blocks from each source, as in `CacheState.sources`. It is
            empty for a repeated lookup.
    """

    def __init__(self, cache: Cache, hit: pb.CacheResult) -> None:
        self.tokens = cache._tokens_in(hit)
        self.blocks = hit.blocks + bool(hit.tail_tokens)
        self.needed = tuple(range(first, self.blocks) for first in hit.needed_from)
        self.sources = dict(hit.hit_blocks_by_source)
        self._cache = cache
        self._lease_id = hit.lease  # The id is zero for a miss.

    def __repr__(self) -> str:
        return f"<Lease of {self.tokens} tokens>"

    def load(
        self,
        tables: Sequence[Table] | Table,
        *,
        first_block: int = 0,
        end_block: int | None = None,
        timeout: float = DEFAULT_TIMEOUT_S,
        priority: int = LOAD_PRIORITY,
        after: Synchronizes | None = None,
    ) -> TransferFuture[Loaded]:
        """Copy the hit, or a part of it, from the cache into the engine's blocks.

        Args:
            tables: The engine's block table for each layer group, or just the table if there is
                one layer group. Tables start at position 0, whatever `first_block` is. Between
                `first_block` and `end_block`, put PLACEHOLDER wherever a position is outside that
                layer group's `needed`.
            first_block: The first position to load. The engine has the blocks before it.
            end_block: The position to stop before. By default, the end of the hit.
            timeout: The call's deadline, in seconds from now.
            priority: From -100 to 100. Higher goes first.
            after: A CUDA event or stream to wait for before the blocks are written.

        Returns:
            A future of the result. If the load fails, the error's `good_tokens` is the length of
            the prefix that the engine can still use. The error is LeaseEnded if the lease was
            released or has expired.

        Raises:
            InvalidRequest: The range is not within the hit, or a table is too short.
        """
        cache = self._cache
        first = check_int(first_block, "first_block")
        end = self.blocks if end_block is None else check_int(end_block, "end_block")
        if not first <= end <= self.blocks:
            raise InvalidRequest(
                f"first_block={first} and end_block={end} are not a range within this hit of"
                f" {self.blocks} blocks"
            )
        encoded = encode_tables(as_tables(tables, len(cache.layer_groups)), first, end)
        if not self._lease_id:
            return cache._core.completed_future(Loaded(0, TransferResult()))
        load = pb.Load(lease=self._lease_id, pool=cache.pool, tables=encoded, first_block=first)
        return cache._send(
            pb.CacheRequest(load=load), cache._decode_loaded, timeout, priority, after=after
        )

    def release(self) -> TransferFuture[TransferResult]:
        """Unpin the blocks. Loads that have been submitted go on, and releasing again is harmless.

        It never raises, and the future need not be waited for.
        """
        if self._lease_id:
            request = pb.CacheRequest(release=pb.Release(lease=self._lease_id))
            # If the client is closed or cannot send, the lease expires by itself.
            with contextlib.suppress(KvferryError):
                return self._cache._send(request, decode_result, DEFAULT_TIMEOUT_S)
        return self._cache._core.completed_future(TransferResult())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def _decode_stored(unreachable_blocks: int, result: transfer_pb2.TransferResult) -> Stored:
    counts = result.cache
    declined = counts.declined + unreachable_blocks
    return Stored(counts.stored, counts.skipped, declined, decode_result(result))
