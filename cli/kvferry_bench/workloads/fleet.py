"""The calls of a fleet of engines that serve chat traffic, without any engine or KV.

The proportions are those of the trace in docs/benchmarks.md: a prompt has 12,035 tokens on average
and 6,909 at the median, an answer has 343, and 37% of all prompt blocks have been seen before.

Each replica decodes `SEQUENCES` sequences at once, as vLLM would. At each step, one sequence in
`BLOCK_TOKENS` fills a block and stores it. A sequence that ends is replaced by a new request, which
is looked up, has its hit loaded, and stores the rest of its prompt.
"""

import contextlib
import itertools
import math
import random
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvferry import Cache, Client, Lease, TransferFuture
from kvferry.types.prompt import KEY_BYTES
from kvferry_bench.stand_in_workers import ENGINE_BLOCKS, ENGINE_POOL

BLOCK_TOKENS, SEQUENCES = 16, 128
_MEDIAN_PROMPT_TOKENS, _MEAN_PROMPT_TOKENS, _MAX_PROMPT_TOKENS = 6909, 12_035, 128_000
_MEAN_ANSWER_TOKENS = 343
_REUSED_FRACTION = 0.37
# This is the log-normal distribution that has the trace's median and mean.
_PROMPT_SIGMA = math.sqrt(2 * math.log(_MEAN_PROMPT_TOKENS / _MEDIAN_PROMPT_TOKENS))
_RECENT_PROMPTS = 8


class Served(NamedTuple):
    """What the fleet has done in some time."""

    seconds: float
    steps: int
    prompt_tokens: int
    generated_tokens: int


@dataclass(slots=True)
class _Sequence:
    keys: list[bytes]
    blocks_to_generate: int


class _Replica:
    """One engine's calls. A step waits for the previous step's calls, and submits its own."""

    def __init__(self, cache: Cache, seed: str) -> None:
        self.prompt_tokens = self.generated_tokens = 0
        self._cache = cache
        self._random = random.Random(seed)
        self._recent: deque[list[bytes]] = deque([[]], _RECENT_PROMPTS)
        self._decoding = deque(self._new_sequence(self._new_keys(1)) for _ in range(SEQUENCES))
        self._lookups: list[tuple[list[bytes], TransferFuture[Lease]]] = []
        self._in_flight: list[TransferFuture[Any]] = []
        # Any blocks will do for the stand-ins, as long as calls in flight do not share them.
        self._first_ids = itertools.cycle(range(0, ENGINE_BLOCKS, ENGINE_BLOCKS // 8))

    def step(self) -> None:
        self.wait()
        lookups, self._lookups = self._lookups, []
        for keys, lookup in lookups:
            self._prefill(keys, lookup.result())
        ended = 0
        for _ in range(min(SEQUENCES // BLOCK_TOKENS, len(self._decoding))):
            ended += self._decode_block(self._decoding.popleft())
        for _ in range(ended):
            keys = self._new_prompt()
            self._lookups.append((keys, self._cache.lookup(keys)))

    def wait(self) -> None:
        while self._in_flight:
            self._in_flight.pop().result()

    def _prefill(self, keys: list[bytes], lease: Lease) -> None:
        table = range(first_id := next(self._first_ids), first_id + len(keys))
        with lease:
            self._in_flight.append(lease.load(table))
        self._in_flight.append(self._cache.store(keys, table, first_block=lease.blocks))
        self._recent.append(keys)
        self._decoding.append(self._new_sequence(keys.copy()))
        self.prompt_tokens += len(keys) * BLOCK_TOKENS

    def _decode_block(self, sequence: _Sequence) -> bool:
        """Store the sequence's next block, and return whether the sequence has ended."""
        keys = sequence.keys
        keys += self._new_keys(1)
        table = range(ENGINE_BLOCKS - len(keys), ENGINE_BLOCKS)
        self._in_flight.append(self._cache.store(keys, table, first_block=len(keys) - 1))
        self.generated_tokens += BLOCK_TOKENS
        sequence.blocks_to_generate -= 1
        if sequence.blocks_to_generate:
            self._decoding.append(sequence)
        return not sequence.blocks_to_generate

    def _new_prompt(self) -> list[bytes]:
        """Return the keys of a prompt that begins like the longest of the recent ones."""
        tokens = _MEDIAN_PROMPT_TOKENS * self._random.lognormvariate(0, _PROMPT_SIGMA)
        blocks = math.ceil(min(tokens, _MAX_PROMPT_TOKENS) / BLOCK_TOKENS)
        reused = max(self._recent, key=len)[: int(blocks * _REUSED_FRACTION)]
        return reused + self._new_keys(blocks - len(reused))

    def _new_sequence(self, keys: list[bytes]) -> _Sequence:
        tokens = self._random.expovariate(1 / _MEAN_ANSWER_TOKENS)
        return _Sequence(keys, max(round(tokens / BLOCK_TOKENS), 1))

    def _new_keys(self, count: int) -> list[bytes]:
        data = self._random.randbytes(count * KEY_BYTES)
        return [data[start : start + KEY_BYTES] for start in range(0, len(data), KEY_BYTES)]


class Fleet:
    """One replica for each group, each with a client of its own. `stack` closes the clients."""

    def __init__(self, stack: contextlib.ExitStack, leader: str, groups: Sequence[str]) -> None:
        self._replicas = []
        for group in groups:
            client = stack.enter_context(Client(leader))
            cache = client.open_cache(group, pool=ENGINE_POOL, block_tokens=BLOCK_TOKENS).result()
            self._replicas.append(_Replica(cache, group))

    def serve(self, seconds: float, steps_per_s: float = math.inf) -> Served:
        """Step the replicas in turn, as fast as the leader answers but not above this rate."""
        for replica in self._replicas:
            replica.prompt_tokens = replica.generated_tokens = 0
        started, steps = time.perf_counter(), 0
        while (elapsed_s := time.perf_counter() - started) < seconds:
            if (early_s := steps / steps_per_s - elapsed_s) > 0:
                time.sleep(early_s)
            self._replicas[steps % len(self._replicas)].step()
            steps += 1
        for replica in self._replicas:
            replica.wait()
        return Served(
            time.perf_counter() - started,
            steps,
            sum(replica.prompt_tokens for replica in self._replicas),
            sum(replica.generated_tokens for replica in self._replicas),
        )
