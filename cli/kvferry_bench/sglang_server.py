"""Runs SGLang's HTTP server as a child process, on loopback, with this program's own Python."""

import contextlib
import importlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from kvferry.daemon.settings import StartupError

# These switch telemetry off, and keep all traffic on loopback. Without SGLANG_HOST_IP, SGLang would
# open a socket towards a public address to learn its own.
_LOCAL_ENVIRONMENT = {
    **dict.fromkeys(["DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"], "1"),
    **dict.fromkeys(["SGLANG_HOST_IP", "MASTER_ADDR"], "127.0.0.1"),
    "GLOO_SOCKET_IFNAME": "lo",
}
_CPU_FLAGS = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
}
_FLAGS = {"host": "127.0.0.1", "skip_tokenizer_init": True, "page_size": 64, "enable_metrics": True}
_LOG_TAIL_CHARACTERS = 4000
_POLL_INTERVAL_S = 0.1
_REQUEST_TIMEOUT_S = 300
_START_TIMEOUT_S = 1800


def storage_flags(backend: str = "kvferry", /, **extra_config: object) -> dict[str, object]:
    """Return the flags of a hierarchical cache with kvferry, or with one of SGLang's backends."""
    if backend == "kvferry":
        names = {"module_path": "kvferry_sglang", "class_name": "KvferryStorage"}
        extra_config = {"backend_name": backend, **names, "allocator": "shm"} | extra_config
    return {
        "enable_hierarchical_cache": True,
        "hicache_ratio": 2,
        "hicache_io_backend": "direct",
        "hicache_mem_layout": "page_first_direct",
        "hicache_storage_prefetch_policy": "wait_complete",
        "hicache_storage_backend": "dynamic" if backend == "kvferry" else backend,
        "hicache_storage_backend_extra_config": json.dumps(extra_config, default=str),
    }


def download(model: str) -> str:
    """Return a model's folder, after fetching it from Hugging Face unless it is one already."""
    if Path(model).is_dir():
        return model
    hub = importlib.import_module("huggingface_hub")
    return str(hub.snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


class SglangServer:
    """A context manager that owns the server's processes. It uses a GPU if there is one."""

    def __init__(
        self,
        model: object,
        flags: Mapping[str, object],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """`flags` are spelled with underscores."""
        has_gpu = importlib.import_module("torch").cuda.is_available()
        self._flags = {"model_path": model} | _FLAGS | ({} if has_gpu else _CPU_FLAGS) | dict(flags)
        self._admin_key = self._flags["admin_api_key"] = secrets.token_hex(16)
        self._environment = os.environ | _LOCAL_ENVIRONMENT | dict(environment or {})
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def __enter__(self) -> Self:
        # SGLang cannot listen on port 0 and say which port it got.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.metrics = f"127.0.0.1:{port}"
        command = [sys.executable, "-m", "sglang.launch_server", f"--port={port}"]
        for name, value in self._flags.items():
            if value is not False:
                command.append(f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}")
        with contextlib.ExitStack() as cleanup:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            # The ranks would otherwise meet on a port that listens on every interface.
            meeting = f"file://{folder}/ranks"
            self._log = Path(folder, "log")
            log = cleanup.enter_context(self._log.open("w"))
            self.process = subprocess.Popen(
                command,
                env=self._environment | {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": meeting},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            cleanup.callback(self._kill)
            self._wait_until_ready()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def generate(self, tokens: list[int], new_tokens: int = 1, **fields: object) -> Any:
        """Continue a prompt greedily, and return SGLang's answer."""
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        request = {"input_ids": tokens, "sampling_params": sampling, **fields}
        return json.loads(self.post("/generate", request))

    def flush_cache(self) -> None:
        """Empty SGLang's own caches, once it has written all that it will. Storage is kept."""
        self.post(f"/flush_cache?timeout={_REQUEST_TIMEOUT_S}", {})

    def post(self, path: str, body: object) -> bytes:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self._admin_key}"}
        url = f"http://{self.metrics}{path}"
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with self._opener.open(request, timeout=_REQUEST_TIMEOUT_S) as response:
            return bytes(response.read())

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self._opener.open(f"http://{self.metrics}/health", timeout=30).close()
                return
            time.sleep(_POLL_INTERVAL_S)
        has_exited = self.process.returncode is not None
        problem = "exited at its start" if has_exited else f"not started in {_START_TIMEOUT_S} s"
        raise StartupError(f"SGLang has {problem}:\n{self.log[-_LOG_TAIL_CHARACTERS:]}")

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
