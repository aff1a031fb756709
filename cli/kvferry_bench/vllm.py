"""What a vLLM engine gains from a hit and loses without one, beside LMCache if it is there."""

import contextlib
import importlib.util
import itertools
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from kvferry.daemon.settings import StartupError
from kvferry_bench.figures import Figure, medians
from kvferry_bench.settings import BenchSettings
from kvferry_bench.vllm_engine import Engine, connector, quiet_environment
from kvferry_engine.local_cluster import LocalCluster

_CACHE_GIB = 4
_START_TIMEOUT_S = 120
_seeds = itertools.count()


def measure(settings: BenchSettings) -> Iterator[Figure]:
    if not importlib.util.find_spec("vllm"):
        raise StartupError("--vllm needs kvferry to be installed beside vLLM")
    tokens, rounds = (256, 1) if settings.quick else (2048, 7)
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(log_level="warning"))
        cluster.add_group(host_size=_CACHE_GIB << 30, log_level="warning")
        connectors = [None, connector(leader=cluster.address)]
        if importlib.util.find_spec("lmcache"):
            connectors.append(stack.enter_context(_lmcache_server()))
        else:
            print("LMCache is not installed, so the bar against it is left out", file=sys.stderr)
        plain, *caching = (
            stack.enter_context(Engine(str(settings.vllm), 2 * tokens, each)) for each in connectors
        )
        yield from _measure_hits(plain, caching, _new_prompt(tokens), rounds)
        rates = (
            partial(_rate_with_no_reuse, engine, tokens // 6) for engine in (caching[0], plain)
        )
        ours, without = medians(rounds + 2, *rates)
        yield Figure("with no reuse", ours, "tokens/s", "no connector", without, at_least=0.95)


def _measure_hits(
    plain: Engine, caching: list[Engine], prompt: list[int], rounds: int
) -> Iterator[Figure]:
    expected = plain.run([prompt], 1).tokens
    for engine in caching:
        for _ in range(5):  # its store may still be under way
            if engine.run([prompt], 1).cached == len(prompt) - 1:
                break

    def first_token_ms(engine: Engine) -> float:
        run = engine.run([prompt], 1)
        if (run.tokens, run.cached) != (expected, 0 if engine is plain else len(prompt) - 1):
            raise AssertionError(f"an engine has missed, or given another token: {run}")
        return run.seconds * 1000

    name = f"first token of {len(prompt):,}, on a hit"
    ours, cold = medians(rounds, *(partial(first_token_ms, e) for e in (caching[0], plain)))
    yield Figure(name, ours, "ms", "cold", cold, at_most=1 / 25)
    if len(caching) > 1:
        ours, theirs = medians(5 * rounds, *(partial(first_token_ms, e) for e in caching))
        yield Figure(name, ours, "ms", "LMCache", theirs, at_most=1)


def _rate_with_no_reuse(engine: Engine, length: int, prompts: int = 4, new: int = 16) -> float:
    run = engine.run([_new_prompt(length) for _ in range(prompts)], new)
    return prompts * (length + new) / run.seconds


def _new_prompt(length: int) -> list[int]:
    return random.Random(next(_seeds)).choices(range(10, 500), k=length)


@contextlib.contextmanager
def _lmcache_server() -> Iterator[dict[str, Any]]:
    """Its multi-process server, on loopback and silent. Yields the connector's settings."""
    with socket.create_server(("127.0.0.1", 0)) as probe:  # it cannot say which port it was given
        port = probe.getsockname()[1]
    flags = f"""--host 127.0.0.1 --port {port} --disable-observability --disable-metrics
        --l1-size-gb {_CACHE_GIB} --eviction-policy LRU"""
    command = [sys.executable, "-P", "-m", "lmcache.v1.multiprocess.server", *flags.split()]
    with subprocess.Popen(command, env=quiet_environment(), stdout=sys.stderr) as server:
        try:
            _wait_for_port(port, server)
            where = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
            where["lmcache.mp.mp_transfer_mode"] = "lmcache_driven"  # its fastest
            module = "lmcache.integration.vllm.lmcache_mp_connector"
            yield connector("LMCacheMPConnector", module, **where)
        finally:
            server.terminate()


def _wait_for_port(port: int, server: "subprocess.Popen[bytes]") -> None:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise StartupError("LMCache's server has not started")
