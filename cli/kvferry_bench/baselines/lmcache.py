"""LMCache as a baseline for the vLLM connector, in its multi-process mode."""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from kvferry.daemon.settings import StartupError
from kvferry_bench.vllm_engine import LOCAL_ENVIRONMENT, connector_config

_START_TIMEOUT_S = 120


def is_installed() -> bool:
    return importlib.util.find_spec("lmcache") is not None


@contextlib.contextmanager
def run_server(cache_gib: int) -> Iterator[dict[str, Any]]:
    """Run LMCache's server on loopback without telemetry, and yield a `kv_transfer_config`."""
    # The server cannot report a port that the system picked for it, so a free one is found first.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"""--host 127.0.0.1 --port {port} --disable-observability --disable-metrics
        --l1-size-gb {cache_gib} --eviction-policy LRU"""
    command = [sys.executable, "-P", "-m", "lmcache.v1.multiprocess.server", *flags.split()]
    with subprocess.Popen(command, env=os.environ | LOCAL_ENVIRONMENT, stdout=sys.stderr) as server:
        try:
            _wait_until_listening(server, port)
            extra_config = {
                "lmcache.mp.host": "tcp://127.0.0.1",
                "lmcache.mp.port": port,
                "lmcache.mp.mp_transfer_mode": "lmcache_driven",  # This mode measured fastest.
            }
            module = "lmcache.integration.vllm.lmcache_mp_connector"
            yield connector_config("LMCacheMPConnector", module, **extra_config)
        finally:
            server.terminate()


def _wait_until_listening(server: "subprocess.Popen[bytes]", port: int) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise StartupError(
        f"LMCache's server exited, or was not listening on port {port} within"
        f" {_START_TIMEOUT_S} s. See its output above"
    )
