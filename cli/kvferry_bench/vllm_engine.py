"""Runs a vLLM engine in a child process, so that one benchmark can alternate between several."""

import contextlib
import importlib
import multiprocessing
import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, Self

# These variables switch telemetry off, keep all traffic on loopback, and run vLLM's scheduler in
# the engine's own process.
LOCAL_ENVIRONMENT = {
    **dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"], "1"),
    **dict.fromkeys(["VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "MASTER_ADDR"], "127.0.0.1"),
    "GLOO_SOCKET_IFNAME": "lo",
    "LMCACHE_LOG_LEVEL": "WARNING",
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}

_llm: Any = None  # The vllm.LLM, which exists only in the child process.
_disabled_connector: Any = None


def connector_config(
    name: str = "KvferryConnector", module: str = "kvferry_vllm", /, **extra_config: object
) -> dict[str, Any]:
    """Return vLLM's `kv_transfer_config` for a connector, by default kvferry's."""
    return {
        "kv_connector": name,
        "kv_connector_module_path": module,
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": extra_config,
    }


class BatchResult(NamedTuple):
    """The result of one batch: its time, how many prompt tokens were hits, and the new tokens."""

    seconds: float
    cached_tokens: int
    tokens: list[int]


class VllmEngine:
    """A context manager that owns one child process, with a vLLM engine in it."""

    def __init__(
        self, model: str, max_model_len: int, kv_transfer_config: dict[str, Any] | None
    ) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process.submit(_start, model, max_model_len, kv_transfer_config).result()

    def generate(self, prompts: list[list[int]], new_tokens: int) -> BatchResult:
        """Generate `new_tokens` tokens for each prompt, greedily and in one batch."""
        return self._process.submit(_generate, prompts, new_tokens).result()

    @contextlib.contextmanager
    def without_connector(self) -> Iterator[None]:
        """Make the engine run as if it had no connector, for as long as the `with` block lasts."""
        self._process.submit(_set_connector_disabled, True).result()
        try:
            yield
        finally:
            self._process.submit(_set_connector_disabled, False).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.submit(_stop)
        self._process.shutdown()


# The functions below run in the child process.


def _start(model: str, max_model_len: int, kv_transfer_config: dict[str, Any] | None) -> None:
    global _llm
    os.dup2(2, 1)  # vLLM's output goes to stderr, because stdout is for the figures.
    os.environ.update(LOCAL_ENVIRONMENT, VLLM_LOGGING_LEVEL="ERROR")
    _patch_triton_dispatcher()
    _llm = importlib.import_module("vllm").LLM(
        model,
        dtype="auto" if importlib.import_module("torch").cuda.is_available() else "float32",
        enforce_eager=True,
        enable_prefix_caching=False,
        skip_tokenizer_init=True,
        max_model_len=max_model_len,
        kv_cache_memory_bytes=1 << 30,
        gpu_memory_utilization=0.25,
        kv_transfer_config=kv_transfer_config,
    )


def _patch_triton_dispatcher() -> None:
    """Work around a crash of vLLM 0.33 on a CPU when LMCache is imported.

    vLLM's dispatcher scans everything that is imported with `vars`, and fails on an object of
    LMCache's for which the result is not a mapping.
    """

    def vars_or_empty(value: object) -> Mapping[str, Any]:
        attributes = vars(value)
        return attributes if isinstance(attributes, Mapping) else {}

    with contextlib.suppress(ImportError):
        module = importlib.import_module("vllm.triton_utils.dispatcher")
        vars(module)["vars"] = vars_or_empty


def _generate(prompts: list[list[int]], new_tokens: int) -> BatchResult:
    vllm = importlib.import_module("vllm")
    greedy = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    started = time.perf_counter()
    outputs = _llm.generate([{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False)
    return BatchResult(
        time.perf_counter() - started,
        sum(output.num_cached_tokens for output in outputs),
        [token for output in outputs for token in output.outputs[0].token_ids],
    )


def _set_connector_disabled(disabled: bool) -> None:
    """Take the connector from the scheduler and the model runner, or give it back."""
    global _disabled_connector
    scheduler = _llm.llm_engine.engine_core.engine_core.scheduler
    scheduler.connector, _disabled_connector = _disabled_connector, scheduler.connector
    _llm.collective_rpc(lambda worker: worker.model_runner.kv_connector.set_disabled(disabled))


def _stop() -> None:
    _llm.llm_engine.engine_core.shutdown()
