"""What the prefix cache costs the leader in time and memory, and how that grows with its size."""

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
from kvferry_bench.baselines.grpc_unary import GrpcUnaryEcho
from kvferry_bench.errors import CheckFailed
from kvferry_bench.footprint import footprint_of
from kvferry_bench.measurement.figure import Figure
from kvferry_bench.measurement.timing import interleaved_medians, wall_seconds
from kvferry_bench.suites.config import BenchConfig
from kvferry_engine.local_cluster import LocalCluster

_PROMPT_BLOCKS = 2048
_BLOCK_BYTES = 8  # Blocks are tiny, so that copying them takes no measurable time.
_CALLS_PER_ROUND = 16


class _CacheCluster:
    """A leader and one worker, with a cache of `capacity` blocks. `stack` stops them."""

    def __init__(self, stack: contextlib.ExitStack, capacity: int) -> None:
        self.capacity = capacity
        self.cluster = stack.enter_context(LocalCluster(log_level="error"))
        self._client = stack.enter_context(Client(self.cluster.address))
        assert self.cluster.leader is not None
        self._leader = self.cluster.leader
        self._random = random.Random(0)
        self._idle_bytes = footprint_of(self._leader.pid).resident_bytes
        device_bytes = _PROMPT_BLOCKS * _BLOCK_BYTES
        self.cluster.add_group(
            block_bytes=_BLOCK_BYTES,
            log_level="error",
            device_size=device_bytes,
            host_size=capacity * _BLOCK_BYTES,
        )
        self._client.write(Blocks("device", range(_PROMPT_BLOCKS)), [bytes(device_bytes)])
        self.cache = self._client.open_cache(block_tokens=16).result()
        # The latest prompts, as many as fit in the cache. Each is kept as its keys, concatenated.
        self._prompts: deque[bytes] = deque(maxlen=capacity // _PROMPT_BLOCKS)

    def fill_to_steady_state(self) -> None:
        """Store three times the capacity, so that every table in the leader reaches full size."""
        for _ in range(3 * self.capacity // _PROMPT_BLOCKS):
            self.time_store()

    def leader_growth_bytes(self) -> int:
        """Return how much the leader's resident memory has grown since it started."""
        return footprint_of(self._leader.pid).resident_bytes - self._idle_bytes

    def time_store(self) -> float:
        """Look up a new prompt, then store it and return the seconds that the store took."""
        prompt = self._random.randbytes(_PROMPT_BLOCKS * KEY_BYTES)
        self._prompts.append(prompt)
        keys = _split_keys(prompt)
        self.cache.lookup(keys).result()
        return wall_seconds(lambda: self.cache.store(keys, range(_PROMPT_BLOCKS)).result())

    def time_lookup(self) -> float:
        """Return the seconds that a lookup took which hit every block of its prompt."""
        while True:
            keys = _split_keys(self._random.choice(self._prompts))
            started = time.perf_counter()
            lease = self.cache.lookup(keys).result()
            elapsed_s = time.perf_counter() - started
            lease.release().result()
            if lease.blocks == _PROMPT_BLOCKS:
                return elapsed_s

    def time_leader_restart(self) -> float:
        """Kill the leader, and return the seconds until a new one has rebuilt the cache."""
        self._leader.kill()
        started = time.perf_counter()
        self._leader.start()
        state = self._client.wait_ready(timeout=600).cache
        recovered = state.tiers["host"].used if state else 0
        if recovered != self.capacity:
            raise CheckFailed(
                f"a restarted leader recovered {recovered:,} of {self.capacity:,} cached blocks"
            )
        return time.perf_counter() - started


def measure(config: BenchConfig) -> Iterator[Figure]:
    """Yield the costs of a large cache, compared with those of a cache of a tenth of its size."""
    capacity, rounds = (4 * _PROMPT_BLOCKS, 1) if config.quick else (100_000, 15)
    with contextlib.ExitStack() as stack:
        small, large = _CacheCluster(stack, capacity), _CacheCluster(stack, 10 * capacity)
        small.fill_to_steady_state()
        with _probe_latency(large.cluster.address) as probes_while_filling_s:
            large.fill_to_steady_state()
            growth_bytes = large.leader_growth_bytes()
        echo = stack.enter_context(GrpcUnaryEcho())
        timers = small.time_lookup, small.time_store, large.time_lookup, large.time_store
        times_s = interleaved_medians(
            rounds,
            partial(echo.median_latency_s, 16 * _CALLS_PER_ROUND),
            *(partial(_median_of_calls, timer) for timer in timers),
        )
        with _probe_latency(large.cluster.address) as probes_while_recovering_s:
            restart_s = large.time_leader_restart()
            large.cache.reset().result()

    echo_us, small_lookup_us, small_store_us, lookup_us, store_us = (s * 1e6 for s in times_s)
    large_size, at_small_size = f"{large.capacity:,} blocks", f"at {small.capacity:,}"
    name = f"a lookup of {_PROMPT_BLOCKS:,} keys, {large_size}"
    yield Figure(name, lookup_us, "µs", "bare call", echo_us, at_most=5)
    yield Figure("the same lookup", lookup_us, "µs", at_small_size, small_lookup_us, at_most=2)
    yield Figure("a store of as many", store_us, "µs", at_small_size, small_store_us, at_most=2)
    yield Figure("the leader's memory, a block", growth_bytes / large.capacity, "B", at_most=400)
    longest_pause_ms = max(*probes_while_filling_s, *probes_while_recovering_s) * 1e3
    yield Figure("the leader's longest pause", longest_pause_ms, "ms", at_most=100)
    yield Figure(f"a new leader ready, {large_size} cached", restart_s * 1e3, "ms", at_most=10_000)


def _median_of_calls(timer: Callable[[], float]) -> float:
    return statistics.median(timer() for _ in range(_CALLS_PER_ROUND))


def _split_keys(prompt: bytes) -> list[bytes]:
    return [prompt[start : start + KEY_BYTES] for start in range(0, len(prompt), KEY_BYTES)]


@contextlib.contextmanager
def _probe_latency(address: str) -> Iterator[list[float]]:
    """Make trivial calls to the leader from another client, and yield a growing list of latencies.

    The leader has one thread, so the largest latency shows its longest pause.
    """
    latencies_s, stopping = [0.0], threading.Event()

    def probe(client: Client) -> None:
        while not stopping.wait(0.002):
            with contextlib.suppress(LeaderLost):
                # Connecting comes first, so that a leader's downtime does not count as a pause.
                connection = client._core.session.connection(1)
                # No group has this name, so the leader has next to nothing to encode.
                latencies_s.append(wall_seconds(partial(connection.get_state, "none", 60)))

    with Client(address) as client, ThreadPoolExecutor(1) as executor:
        probing = executor.submit(probe, client)
        try:
            yield latencies_s
        finally:
            stopping.set()
        probing.result()
