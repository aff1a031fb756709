"""The connector's part in vLLM's scheduler. No method waits for the network or for a file.

A request's blocks are held from the step that fills them, and stored once that has been computed.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvferry import PLACEHOLDER, KvferryError, Lease, Prompt, Retention, TransferFuture
from kvferry_vllm.adapters import Adapters
from kvferry_vllm.handing import Offering, Taking
from kvferry_vllm.jobs import Jobs
from kvferry_vllm.link import Link
from kvferry_vllm.messages import News, Orders
from kvferry_vllm.prompts import Prompts, retention_of

_LOOKUP_PATIENCE_S = 2
_LOOKUP_LIFE_S = 10  # after which a request that still waits looks again
_MOST_FAILED_LOADS = 2  # the first may find a damaged block, and the second load what is before it


@dataclass(eq=False)
class _Sequence:
    retention: list[Retention]
    awaits_adapter: bool = True  # until its adapter's files have been checked
    adapter: str | None = None  # that adapter's name in keys
    prompt: Prompt | None = None  # None if it is not to be cached
    lookup: TransferFuture[Lease] | None = None
    looked_at: float = 0.0
    failed_lookup_at: float = -math.inf
    computed: int = 0  # the tokens that vLLM had when it last asked
    failed_loads: int = 0
    kept: int = 0  # the blocks that the cache has, or has been given
    tried: int = 0  # nothing is stored until the sequence has more blocks than this
    failed_stores: int = 0  # in a row
    in_pieces: bool = False


class Scheduling:
    """Follows each of vLLM's requests, and turns its progress into lookups, loads and stores."""

    def __init__(
        self, link: Link, prompts: Prompts, manager: Any, ranks: int, transfer: Any, offer_s: float
    ) -> None:
        """`manager` is vLLM's of the KV cache, and `transfer` its KVTransferConfig."""
        self._link, self._prompts, self._manager = link, prompts, manager
        self._loads, self._stores = transfer.is_kv_consumer, transfer.is_kv_producer
        self._block_tokens = prompts.block_tokens
        self.jobs = Jobs(link, manager.block_pool, ranks)
        self._adapters = Adapters()
        self._offering = Offering(link, prompts, self._adapters, self.jobs, manager, offer_s)
        self._taking = Taking(link, prompts, self.jobs, self._loads)
        self._requests: dict[str, tuple[Any, _Sequence]] = {}
        self._steps = itertools.count(1)
        self._after_step: dict[int, list[Callable[[], None]]] = {}
        self._loaded: dict[str, bool] = {}

    def add(self, request: Any) -> None:
        sequence = _Sequence(retention_of(request))
        self._requests[request.request_id] = request, sequence
        self._taking.expect(request)
        self._adapters.check(request.lora_request, partial(self._begin, request, sequence))

    def match(self, request: Any, computed: int) -> int | None:
        """The tokens that can be loaded beyond `computed`. None means to ask again."""
        _, sequence = self._requests[request.request_id]
        self._offering.let_go(request)  # it may have been preempted
        sequence.computed = computed
        if sequence.awaits_adapter:
            return None
        most = request.num_tokens - 1  # the last is computed in any case, for its logits
        if handoff := self._taking.expected(request):
            if self._link.cache and (tokens := min(handoff.tokens, most)) > computed:
                return int(tokens - computed)
            self._taking.decline(request)
        if sequence.lookup is None or time.monotonic() > sequence.looked_at + _LOOKUP_LIFE_S:
            self._look_up(request, sequence)
        if (lookup := sequence.lookup) is None:
            return 0
        if not lookup.done():
            if time.monotonic() < sequence.looked_at + _LOOKUP_PATIENCE_S:
                return None
            self._link.failed(TimeoutError(f"a lookup took over {_LOOKUP_PATIENCE_S} s"))
        elif error := lookup.exception():
            self._link.failed(error)
        elif self._link.cache:
            return int(max(min(lookup.result().tokens, most) - computed, 0))
        sequence.failed_lookup_at = time.monotonic()
        _end_lookup(sequence)
        return 0

    def allocated(self, request: Any, tables: Any, loading: int) -> None:
        """`loading` is what `match` gave, or zero."""
        _, sequence = self._requests[request.request_id]
        lookup = sequence.lookup
        lease = lookup.result() if lookup and lookup.done() and not lookup.exception() else None
        sequence.kept = lease.blocks if lease else sequence.kept
        if loading:
            computed = sequence.computed
            first, end = (
                computed // self._block_tokens,
                -(-(computed + loading) // self._block_tokens),
            )
            job = self.jobs.hold([], partial(self._load_ended, request.request_id, sequence))
            if self._taking.expected(request):
                self._taking.take(request, job, tables, range(first, end))
            elif lease and self._link.cache:
                load = partial(lease.load, _ids(tables, first), first_block=first, end_block=end)
                self.jobs.start(job, load)
            else:
                self.jobs.drop(job)
        self._taking.decline(request)
        _end_lookup(sequence)

    def plan(self, scheduled: dict[str, int]) -> Orders:
        """`scheduled` has each request's tokens in the step that is about to run."""
        self._adapters.poll()
        self.jobs.poll()
        stores = []
        for name, count in scheduled.items() if self._stores else ():
            request, sequence = self._requests[name]
            # Guessed tokens, and those that are yet to be sampled, wait for a later step.
            known = min(request.num_computed_tokens + count, request.num_tokens)
            if store := self._plan_store(request, sequence, known // self._block_tokens):
                stores.append(store)
            if sequence.prompt and known >= request.num_prompt_tokens:
                self._offering.hold(request)
        orders, self._loaded = Orders(self._link.era, loaded=self._loaded), {}
        if stores:
            orders.step = next(self._steps)
            self._after_step[orders.step] = stores
        return orders

    def hear(self, news: News) -> None:
        self.jobs.ranks_moved(news.eras)
        for store in self._after_step.pop(news.step, ()):
            store()
        self.jobs.poll()

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns the parameters for a decode engine, if it has made an offer."""
        _, sequence = self._requests.pop(request.request_id)
        self._taking.decline(request)
        _end_lookup(sequence)
        if sequence.in_pieces and sequence.prompt and (cache := self._link.cache):
            with contextlib.suppress(KvferryError):
                cache.refresh(sequence.prompt)
        return self._offering.offer(request, sequence.adapter if sequence.prompt else None)

    def close(self) -> None:
        self._taking.decline_all()

    def reset(self) -> None:
        """What has been computed so far may be of other weights, so only fresh starts are kept."""
        self._prompts.reset()
        self._taking.decline_all()
        for request, sequence in self._requests.values():
            _end_lookup(sequence)
            self._make_prompt(request, sequence)
            sequence.kept = sequence.tried = 0
        self.jobs.poll()

    def _begin(self, request: Any, sequence: _Sequence, adapter: str | None) -> None:
        """Go on with a new request, now that its adapter has a name or is known to have none."""
        sequence.awaits_adapter, sequence.adapter = False, adapter
        if request.is_finished():
            return
        self._make_prompt(request, sequence)
        self._taking.verify(request, adapter)
        if not self._taking.expected(request):
            self._look_up(request, sequence)

    def _make_prompt(self, request: Any, sequence: _Sequence) -> None:
        started = request.num_computed_tokens
        sequence.prompt = None if started else self._prompts.of(request, sequence.adapter)

    def _look_up(self, request: Any, sequence: _Sequence) -> None:
        _end_lookup(sequence)
        # vLLM asks at every step about a request that is waiting for memory.
        if time.monotonic() < sequence.failed_lookup_at + _LOOKUP_LIFE_S:
            return
        prompt, cache = sequence.prompt, self._link.cache
        wanted = self._loads and not request.skip_reading_prefix_cache
        if prompt and cache and wanted and sequence.failed_loads < _MOST_FAILED_LOADS:
            prompt.extend(request.all_token_ids[len(prompt) :])
            try:
                if prompt.keys:  # a list of keys, since no partly filled block is ever stored
                    sequence.lookup = cache.lookup(prompt.keys, retention=sequence.retention)
                    sequence.looked_at = time.monotonic()
            except KvferryError as error:
                sequence.failed_lookup_at = time.monotonic()
                self._link.failed(error)

    def _load_ended(self, name: str, sequence: _Sequence, result: Any) -> None:
        self._loaded[name] = arrived = result is not None and getattr(result, "prefilled", True)
        if not arrived:
            sequence.failed_loads += 1
            sequence.kept = sequence.tried = 0

    def _plan_store(self, request: Any, sequence: _Sequence, end: int) -> Callable[[], None] | None:
        prompt, first = sequence.prompt, sequence.kept
        if end <= max(first, sequence.tried) or prompt is None or self._link.cache is None:
            return None
        prompt.extend(request.all_token_ids[len(prompt) : (tokens := end * self._block_tokens)])
        tables = self._manager.get_blocks(request.request_id).blocks
        sequence.kept = sequence.tried = end
        sequence.in_pieces |= first > 0

        def stored(result: Any) -> None:
            if result is None or result.declined:  # a hole would make all after it useless
                sequence.kept = min(sequence.kept, first)
                # Each retry covers all that is missing, and what lies past the limit of one call
                # is always declined, so the retries come ever further apart.
                sequence.tried = max(sequence.tried, end + 2**sequence.failed_stores - 1)
                sequence.failed_stores += 1
            else:
                sequence.failed_stores = 0

        def store(adapter: str | None) -> None:
            if (cache := self._link.cache) and adapter == sequence.adapter:
                call = partial(cache.store, prompt, ids, first_block=first, max_tokens=tokens)
                self.jobs.start(job, partial(call, retention=sequence.retention))
            else:
                self.jobs.drop(job)

        ids = _ids(tables, first)
        job = self.jobs.hold([b for t in tables for b in t[first:end] if not b.is_null], stored)
        return partial(self._adapters.check, request.lora_request, store)


def _ids(tables: Any, first: int) -> list[list[Any]]:
    """Only those from position `first` on are looked at, since a long sequence stores often."""
    ends = ([PLACEHOLDER if b.is_null else b.block_id for b in table[first:]] for table in tables)
    return [[PLACEHOLDER] * first + end for end in ends]


def _end_lookup(sequence: _Sequence) -> None:
    if lookup := sequence.lookup:
        sequence.lookup = None
        lookup.add_done_callback(lambda ended: ended.exception() or ended.result().release())
