"""A vLLM engine in a process of its own, so that several can take turns."""

import contextlib
import importlib
import multiprocessing
import os
import time
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, Self

# On loopback and silent, with the scheduler in the engine's own process.
QUIET = {
    **dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"], "1"),
    **dict.fromkeys(["VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "MASTER_ADDR"], "127.0.0.1"),
    "GLOO_SOCKET_IFNAME": "lo",
    "LMCACHE_LOG_LEVEL": "WARNING",
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}

_llm: Any = None  # in the engine's process


def quiet_environment() -> dict[str, str]:
    return {**os.environ, **QUIET}


def connector(
    name: str = "KvferryConnector", module: str = "kvferry_vllm", /, **extra: object
) -> dict[str, Any]:
    """What `kv_transfer_config` takes."""
    return {
        "kv_connector": name,
        "kv_connector_module_path": module,
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": extra,
    }


class Run(NamedTuple):
    seconds: float
    cached: int
    tokens: list[int]


class Engine:
    def __init__(self, model: str, most_tokens: int, transfer: dict[str, Any] | None) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process.submit(_start, model, most_tokens, transfer).result()

    def run(self, prompts: list[list[int]], new: int) -> Run:
        """Greedily, all at once."""
        return self._process.submit(_run, prompts, new).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.submit(_stop)
        self._process.shutdown()


def _start(model: str, most_tokens: int, transfer: dict[str, Any] | None) -> None:
    global _llm
    os.dup2(2, 1)
    os.environ.update(QUIET, VLLM_LOGGING_LEVEL="ERROR")
    _guard_dispatcher()
    _llm = importlib.import_module("vllm").LLM(
        model,
        dtype="auto" if importlib.import_module("torch").cuda.is_available() else "float32",
        enforce_eager=True,
        enable_prefix_caching=False,
        skip_tokenizer_init=True,
        max_model_len=most_tokens,
        kv_cache_memory_bytes=1 << 30,
        gpu_memory_utilization=0.25,
        kv_transfer_config=transfer,
    )


def _guard_dispatcher() -> None:
    """On a CPU, vLLM 0.33 scans all that is imported, and trips on what LMCache brings."""
    with contextlib.suppress(ImportError):
        module = importlib.import_module("vllm.triton_utils.dispatcher")
        vars(module)["vars"] = lambda value: v if isinstance(v := vars(value), Mapping) else {}


def _run(prompts: list[list[int]], new: int) -> Run:
    vllm = importlib.import_module("vllm")
    greedy = vllm.SamplingParams(temperature=0, max_tokens=new, ignore_eos=True)
    started = time.perf_counter()
    outputs = _llm.generate([{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False)
    return Run(
        time.perf_counter() - started,
        sum(output.num_cached_tokens for output in outputs),
        [token for output in outputs for token in output.outputs[0].token_ids],
    )


def _stop() -> None:
    _llm.llm_engine.engine_core.shutdown()
