"""A group's prefix cache, as an engine uses it. No call waits: each returns a future."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

from kvferry.client.block_tables import Table, as_tables, count_blocks, encode
from kvferry.client.caller import Caller
from kvferry.client.future import TransferFuture
from kvferry.client.holding import Synchronizes
from kvferry.client.sequence import TrackedSequence
from kvferry.errors import InvalidRequest, KvferryError
from kvferry.types.layers import LayerGroup, Retentions, encode_retention
from kvferry.types.prompt import Media, Prompt, join_keys
from kvferry.types.results import TransferResult, decode_result
from kvferry.v1 import cache_pb2 as pb
from kvferry.v1 import transfer_pb2
from kvferry.validation import limits
from kvferry.validation.arguments import check_whole, is_list
from kvferry.validation.limits import DEFAULT_LEASE_S, DEFAULT_TIMEOUT_S
from kvferry.validation.requests import check_timeout

T = TypeVar("T")
Keys = Prompt | Sequence[bytes]
LOAD_PRIORITY = 10  # someone waits for a load, and nobody for a store


@dataclass(frozen=True, slots=True)
class Loaded:
    good_tokens: int  # the length of the prefix that the engine can now use
    transfer: TransferResult


@dataclass(frozen=True, slots=True)
class Stored:
    """Counts of blocks.

    Those that were declined found every other block pinned, or lie further into the prompt than a
    lookup reaches.
    """

    stored: int
    skipped: int
    declined: int
    transfer: TransferResult


class Cache:
    """Made by `Client.open_cache`. It is thread-safe, and outlives any restart."""

    def __init__(
        self,
        caller: Caller,
        group: str,
        pool: str,
        layer_groups: tuple[LayerGroup, ...],
        spec: pb.CacheSpec,
    ) -> None:
        self.group, self.pool, self.layer_groups = group, pool, layer_groups
        self._caller = caller
        # A lookup names a prompt from its start in one call, so no later block can be a hit.
        self._max_blocks = limits.BLOCKS_PER_CACHE_CALL.maximum // len(layer_groups)
        self._spec = pb.CacheSpec()
        self._spec.CopyFrom(spec)  # or it would keep the whole message that brought it

    @property
    def block_tokens(self) -> int:
        return self._spec.block_tokens

    def prompt(
        self,
        tokens: Iterable[int],
        *,
        salt: str | bytes | None = None,
        adapter: str | bytes | None = None,
        media: Iterable[Media] = (),
    ) -> Prompt:
        return Prompt(tokens, self.block_tokens, salt=salt, adapter=adapter, media=media)

    def lookup(
        self,
        prompt: Keys,
        *,
        max_tokens: int | None = None,
        retention: Retentions = (),
        lease_timeout: float = DEFAULT_LEASE_S,
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> TransferFuture[Lease]:
        """Find the longest prefix that can be reused, and pin it for `lease_timeout` seconds.

        Of a prompt that is too long for one call, it looks up the part that fits.
        """
        most = self._within_reach(self._most_tokens(prompt, max_tokens))
        call = pb.Lookup(keys=self._keys(prompt, 0, most // self.block_tokens))
        call.retention.extend(encode_retention(retention))
        call.lease_s = check_timeout(lease_timeout)
        if isinstance(prompt, Prompt):
            call.root = prompt.key(0)
        future: TransferFuture[Lease] = self._caller.new_future()
        read = partial(self._take_hit, prompt, most, call, timeout, future)
        return self._send(pb.CacheRequest(lookup=call), read, timeout, future=future)

    def store(
        self,
        prompt: Keys,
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
        """Keep the full blocks of the first `max_tokens`, and with `partial_block` the rest.

        Those before `first_block` are left out, though `tables` start at position 0.
        `replaces` is the length in tokens that it was last stored at, with a partial block.
        Blocks further into the prompt than a lookup reaches are counted as declined.
        The engine must leave its blocks as they are until the future has settled.
        """
        tokens = self._most_tokens(prompt, max_tokens)
        tokens -= 0 if partial_block else tokens % self.block_tokens
        most = tokens // self.block_tokens
        first = check_whole(first_block, f"for {tokens} tokens, first_block", most=most)
        tables, too_far = as_tables(tables, len(self.layer_groups)), 0
        if tokens > (reach := self._within_reach(tokens)):
            positions = -(-tokens // self.block_tokens)
            too_far = count_blocks(tables, max(first, self._max_blocks), positions)
            tokens, first = reach, min(first, self._max_blocks)
        full, rest = divmod(tokens, self.block_tokens)
        tail = self._tail_key(prompt, tokens)
        end = full + bool(tail)
        # The key before the first block tells the leader which prompt these blocks continue.
        start = first - 1 if 0 < first < end else first
        call = pb.Store(first_block=start, keys=self._keys(prompt, start, full), pool=self.pool)
        if tail:
            assert isinstance(prompt, Prompt)
            call.keys += tail
            call.tail_tokens, call.tail_parent = rest, prompt.key(tokens - rest)
        call.tables.extend(encode(tables, first, end))
        call.retention.extend(encode_retention(retention))
        call.replaces = self._tail_key(prompt, min(check_whole(replaces, "replaces"), tokens))
        read = partial(_stored, too_far)
        return self._send(pb.CacheRequest(store=call), read, timeout, priority, after=after)

    def refresh(
        self, prompt: Keys, *, max_tokens: int | None = None
    ) -> TransferFuture[TransferResult]:
        """Mark it as just used. One that was stored in pieces would else lose its head first."""
        most = self._within_reach(self._most_tokens(prompt, max_tokens))
        keys = self._keys(prompt, 0, most // self.block_tokens)
        request = pb.CacheRequest(lookup=pb.Lookup(keys=keys, refresh_only=True))
        return self._send(request, decode_result, DEFAULT_TIMEOUT_S)

    def sequence(
        self, prompt: Prompt, reused: int = 0, *, retention: Retentions = ()
    ) -> TrackedSequence:
        """Follow a running sequence, and store its blocks as they fill. `reused` is the
        `good_tokens` of its load."""
        return TrackedSequence(self, prompt, reused, retention)

    def reset(self, *, timeout: float = DEFAULT_TIMEOUT_S) -> TransferFuture[TransferResult]:
        """Empty the group's cache for good, for everyone who uses it."""
        return self._send(pb.CacheRequest(reset=pb.Reset()), decode_result, timeout)

    def _take_hit(
        self,
        prompt: Keys,
        most_tokens: int,
        call: pb.Lookup,
        timeout_s: float,
        future: TransferFuture[Lease],
        result: transfer_pb2.TransferResult,
    ) -> Lease | None:
        """Make the lease, or look again if a partly filled block might lengthen the hit.

        Only the prompt's owner can tell whether such a block is its own.
        """
        found = Lease(self, result.cache)
        if not isinstance(prompt, Prompt):
            return found
        for hint in result.cache.hints:
            if (end := hint.position * self.block_tokens + hint.tokens) <= most_tokens:
                call.tails.add(position=hint.position, tokens=hint.tokens, key=prompt.key(end))
        if not call.tails:
            return found
        with found:
            self._send(pb.CacheRequest(lookup=call), self._lease, timeout_s, future=future)
        return None

    def _lease(self, result: transfer_pb2.TransferResult) -> Lease:
        return Lease(self, result.cache)

    def _within_reach(self, tokens: int) -> int:
        """How many of a prompt's first `tokens` a lookup can ask for."""
        return min(tokens, self._max_blocks * self.block_tokens)

    def _tail_key(self, prompt: Keys, tokens: int) -> bytes:
        partial = tokens > 0 and tokens % self.block_tokens
        return prompt.key(tokens) if partial and isinstance(prompt, Prompt) else b""

    def _loaded(self, result: transfer_pb2.TransferResult) -> Loaded:
        return Loaded(self._tokens(result.cache), decode_result(result))

    def _tokens(self, result: pb.CacheResult) -> int:
        return result.blocks * self.block_tokens + result.tail_tokens

    def _most_tokens(self, prompt: Keys, most: int | None) -> int:
        if not (isinstance(prompt, Prompt) or is_list(prompt)):
            raise InvalidRequest(f"give a Prompt, or a list of digests, not {prompt!r:.40}")
        whole = len(prompt) * (1 if isinstance(prompt, Prompt) else self.block_tokens)
        return whole if most is None else min(check_whole(most, "max_tokens"), whole)

    def _keys(self, prompt: Keys, first: int, end: int) -> bytes:
        if not isinstance(prompt, Prompt):
            return join_keys(prompt[first:end])
        if prompt.block_tokens != self.block_tokens:
            raise InvalidRequest(f"the cache's blocks have {self.block_tokens} tokens")
        return b"".join(prompt.keys[first:end])

    def _send(
        self,
        request: pb.CacheRequest,
        read: Callable[[transfer_pb2.TransferResult], T | None],
        timeout_s: float,
        priority: int = 0,
        future: TransferFuture[T] | None = None,
        after: Synchronizes | None = None,
    ) -> TransferFuture[T]:
        request.group = self.group
        request.spec.CopyFrom(self._spec)
        pools = tuple(filter(None, (request.load.pool, request.store.pool)))
        return self._caller.call(
            request, read, timeout_s, priority, self.group, pools, future, after
        )


class Lease:
    """Made by `Cache.lookup`: a hit, pinned until it runs out or is released, as by `with`."""

    def __init__(self, cache: Cache, hit: pb.CacheResult) -> None:
        self.tokens = cache._tokens(hit)
        self.blocks = hit.blocks + bool(hit.tail_tokens)  # a partly filled one too
        # For each layer group, the positions that it needs, and that can be loaded.
        self.needed = tuple(range(first, self.blocks) for first in hit.needed_from)
        self._cache, self._name = cache, hit.lease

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
        """Fill the engine's blocks from `first_block` to before `end_block`, or the hit's end.

        `tables` start at position 0. If it fails, the error's `good_tokens` says what is usable.
        """
        cache, first = self._cache, check_whole(first_block, "first_block")
        end = self.blocks if end_block is None else check_whole(end_block, "end_block")
        if not first <= end <= self.blocks:
            raise InvalidRequest(f"a hit of {self.blocks} blocks has no part {first} to {end}")
        encoded = encode(as_tables(tables, len(cache.layer_groups)), first, end)
        if not self._name:
            return cache._caller.ended_future(Loaded(0, TransferResult()))
        call = pb.Load(lease=self._name, pool=cache.pool, tables=encoded, first_block=first)
        return cache._send(
            pb.CacheRequest(load=call), cache._loaded, timeout, priority, after=after
        )

    def release(self) -> TransferFuture[TransferResult]:
        """It may be repeated. Loads that were asked for go on."""
        request = pb.CacheRequest(release=pb.Release(lease=self._name))
        with contextlib.suppress(KvferryError):  # closed or too busy to say: it will run out
            if self._name:
                return self._cache._send(request, decode_result, DEFAULT_TIMEOUT_S)
        return self._cache._caller.ended_future(TransferResult())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def _stored(too_far: int, result: transfer_pb2.TransferResult) -> Stored:
    counts = result.cache
    return Stored(counts.stored, counts.skipped, counts.declined + too_far, decode_result(result))
