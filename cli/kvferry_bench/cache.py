"""What the cache costs its leader, and how that grows with the blocks that it holds."""

import contextlib
import random
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kvferry import Blocks, Client, LeaderLost
from kvferry.types.prompt import KEY_BYTES
from kvferry_bench.bare import BareCalls
from kvferry_bench.figures import Figure, medians, seconds
from kvferry_bench.footprint import footprint_of
from kvferry_bench.settings import BenchSettings
from kvferry_bench.workloads.ledger import BrokenPromise
from kvferry_engine.local_cluster import LocalCluster

_KEYS = 2048
_BLOCK_BYTES = 8  # so that the copies cost nothing
_CALLS_PER_ROUND = 16


class _Filled:
    """A cache of so many blocks on a leader of its own."""

    def __init__(self, stack: contextlib.ExitStack, blocks: int) -> None:
        self.blocks = blocks
        self.cluster = stack.enter_context(LocalCluster(log_level="error"))
        self._client = stack.enter_context(Client(self.cluster.address))
        assert self.cluster.leader is not None
        self.leader, self._random = self.cluster.leader, random.Random(0)
        self.idle_bytes = footprint_of(self.leader.pid).resident_bytes
        sizes = {"device_size": _KEYS * _BLOCK_BYTES, "host_size": blocks * _BLOCK_BYTES}
        self.cluster.add_group(block_bytes=_BLOCK_BYTES, log_level="error", **sizes)
        self._client.write(Blocks("device", range(_KEYS)), [bytes(_KEYS * _BLOCK_BYTES)])
        self.cache = self._client.open_cache(block_tokens=16).result()
        self._prompts: deque[bytes] = deque(maxlen=blocks // _KEYS)

    def churn(self) -> None:
        """Until all has been evicted twice, and every table has reached its size."""
        for _ in range(3 * self.blocks // _KEYS):
            self.store_seconds()

    def store_seconds(self) -> float:
        self._prompts.append(prompt := self._random.randbytes(_KEYS * KEY_BYTES))
        self.cache.lookup(keys := _split(prompt)).result()
        return seconds(lambda: self.cache.store(keys, range(_KEYS)).result())

    def lookup_seconds(self) -> float:
        """Of a prompt that is all there."""
        while True:
            keys = _split(self._random.choice(self._prompts))
            started = time.perf_counter()
            lease = self.cache.lookup(keys).result()
            took_s = time.perf_counter() - started
            lease.release().result()
            if lease.blocks == _KEYS:
                return took_s

    def restart_seconds(self) -> float:
        self.leader.kill()
        started = time.perf_counter()
        self.leader.start()
        state = self._client.wait_ready(timeout=600).cache
        if state is None or state.tiers["host"].used != self.blocks:
            raise BrokenPromise("a new leader does not know every block of the cache")
        return time.perf_counter() - started


def measure(settings: BenchSettings) -> Iterator[Figure]:
    blocks, rounds = (4 * _KEYS, 1) if settings.quick else (100_000, 15)
    with contextlib.ExitStack() as stack:
        small, large = _Filled(stack, blocks), _Filled(stack, 10 * blocks)
        small.churn()
        with _longest_wait(large.cluster.address) as longest_s:
            large.churn()
            held_bytes = footprint_of(large.leader.pid).resident_bytes - large.idle_bytes
        bare = stack.enter_context(BareCalls())
        timers = [t for f in (small, large) for t in (f.lookup_seconds, f.store_seconds)]
        contenders = (partial(_median, timer) for timer in timers)
        times = medians(rounds, partial(bare.median_seconds, 16 * _CALLS_PER_ROUND), *contenders)
        with _longest_wait(large.cluster.address) as longest_in_recovery_s:
            restart_s = large.restart_seconds()
            large.cache.reset().result()

    call, lookup, store, large_lookup, large_store = (time_s * 1e6 for time_s in times)
    at = f"{large.blocks:,} blocks"
    yield Figure(
        f"a lookup of {_KEYS:,} keys, {at}", large_lookup, "µs", "bare call", call, None, 5
    )
    yield Figure("the same lookup", large_lookup, "µs", f"at {blocks:,}", lookup, at_most=2)
    yield Figure("a store of as many", large_store, "µs", f"at {blocks:,}", store, at_most=2)
    yield Figure("the leader's memory, a block", held_bytes / large.blocks, "B", at_most=400)
    longest_ms = max(*longest_s, *longest_in_recovery_s) * 1e3
    yield Figure("the leader's longest pause", longest_ms, "ms", at_most=100)
    yield Figure(f"a new leader ready, {at} cached", restart_s * 1e3, "ms", at_most=10_000)


def _median(timer: Callable[[], float]) -> float:
    return statistics.median(timer() for _ in range(_CALLS_PER_ROUND))


def _split(prompt: bytes) -> list[bytes]:
    return [prompt[at : at + KEY_BYTES] for at in range(0, len(prompt), KEY_BYTES)]


@contextlib.contextmanager
def _longest_wait(address: str) -> Iterator[list[float]]:
    """Yields a list that gains the time of each trivial call that another client makes."""
    times, stopping = [0.0], threading.Event()

    def probe(client: Client) -> None:
        while not stopping.wait(0.002):
            with contextlib.suppress(LeaderLost):
                client._caller.session.connection(1)
                times.append(seconds(lambda: client._state("none", 60)))

    with Client(address) as client, ThreadPoolExecutor(1) as thread:
        probing = thread.submit(probe, client)
        try:
            yield times
        finally:
            stopping.set()
        probing.result()
