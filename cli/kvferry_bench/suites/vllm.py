"""What a vLLM engine gains from a hit, and what the connector costs it when nothing hits.

LMCache is measured too if it is installed.
"""

import contextlib
import importlib.util
import itertools
import random
import sys
from collections.abc import Iterator
from functools import partial

from kvferry.daemon.settings import StartupError
from kvferry_bench.baselines import lmcache
from kvferry_bench.errors import CheckFailed
from kvferry_bench.measurement.figure import Figure
from kvferry_bench.measurement.timing import interleaved_medians
from kvferry_bench.suites.config import BenchConfig
from kvferry_bench.vllm_engine import VllmEngine, connector_config
from kvferry_engine.local_cluster import LocalCluster

_CACHE_GIB = 4
_prompt_seeds = itertools.count()


def measure(config: BenchConfig) -> Iterator[Figure]:
    """Yield the time to first token on a hit, and the throughput on prompts that never repeat."""
    if not importlib.util.find_spec("vllm"):
        raise StartupError("--vllm needs vLLM: install kvferry in vLLM's Python environment")
    prompt_tokens, rounds = (256, 1) if config.quick else (2048, 7)
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(log_level="warning", silence_limit=60))
        cluster.add_group(host_size=_CACHE_GIB << 30, log_level="warning")
        connectors = [None, connector_config(leader=cluster.address)]
        if lmcache.is_installed():
            connectors.append(stack.enter_context(lmcache.run_server(_CACHE_GIB)))
        else:
            print("LMCache is not installed, so it is not measured", file=sys.stderr)
        uncached, *cached = (
            stack.enter_context(VllmEngine(str(config.vllm_model), 2 * prompt_tokens, connector))
            for connector in connectors
        )
        yield from _measure_hits(uncached, cached, _new_prompt(prompt_tokens), rounds)
        yield _measure_misses(cached[0], cluster, prompt_tokens // 6, 6 * rounds + 1)


def _measure_hits(
    uncached: VllmEngine, cached: list[VllmEngine], prompt: list[int], rounds: int
) -> Iterator[Figure]:
    """Yield the time to first token. `cached` is kvferry's engine, then LMCache's if it runs."""
    expected_tokens = uncached.generate([prompt], 1).tokens
    full_hit = len(prompt) - 1  # vLLM always computes a prompt's last token.
    for engine in cached:
        # Stores are asynchronous, so the first repeats of the prompt may still miss.
        for _ in range(5):
            if engine.generate([prompt], 1).cached_tokens == full_hit:
                break

    def first_token_ms(engine: VllmEngine) -> float:
        result = engine.generate([prompt], 1)
        expected_hit = 0 if engine is uncached else full_hit
        if (result.tokens, result.cached_tokens) != (expected_tokens, expected_hit):
            raise CheckFailed(
                f"an engine hit {result.cached_tokens} tokens and generated {result.tokens},"
                f" but should have hit {expected_hit} and generated {expected_tokens}"
            )
        return result.seconds * 1000

    name = f"first token of {len(prompt):,}, on a hit"
    with_kvferry = partial(first_token_ms, cached[0])
    value, cold = interleaved_medians(rounds, with_kvferry, partial(first_token_ms, uncached))
    yield Figure(name, value, "ms", "cold", cold, at_most=1 / 25)
    if len(cached) > 1:
        with_lmcache = partial(first_token_ms, cached[1])
        value, baseline = interleaved_medians(5 * rounds, with_kvferry, with_lmcache)
        yield Figure(name, value, "ms", "LMCache", baseline, at_most=1 / 1.5)


def _measure_misses(
    engine: VllmEngine, cluster: LocalCluster, prompt_tokens: int, rounds: int
) -> Figure:
    """Compare one engine with itself, since two differ by more than the connector costs."""
    with_kvferry = partial(_tokens_per_second_without_hits, engine, prompt_tokens)

    def without_kvferry() -> float:
        with engine.without_connector(), contextlib.ExitStack() as frozen:
            for daemon in cluster.daemons:
                daemon.freeze()
                frozen.callback(daemon.thaw)
            return with_kvferry()

    # The round with the median ratio counts, so that a drift in the machine's speed cancels out.
    pairs = [(with_kvferry(), without_kvferry()) for _ in range(rounds)]
    value, baseline = sorted(pairs, key=lambda pair: pair[0] / pair[1])[rounds // 2]
    return Figure("with no reuse", value, "tokens/s", "no connector", baseline, at_least=0.98)


def _tokens_per_second_without_hits(
    engine: VllmEngine, prompt_tokens: int, prompts: int = 4, new_tokens: int = 16
) -> float:
    result = engine.generate([_new_prompt(prompt_tokens) for _ in range(prompts)], new_tokens)
    return prompts * (prompt_tokens + new_tokens) / result.seconds


def _new_prompt(length: int) -> list[int]:
    """Return random token ids that differ on each call, but are the same in every run."""
    return random.Random(next(_prompt_seeds)).choices(range(10, 500), k=length)
