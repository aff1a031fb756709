"""Refuses, at start-up, an engine whose KV the connector cannot cache correctly."""

from collections.abc import Iterator
from typing import Any

from kvferry import Unsupported
from kvferry_vllm.layers import KNOWN_MANAGERS
from kvferry_vllm.settings import Settings
from kvferry_vllm.speculation import METHODS_WITH_DRAFT_KV, METHODS_WITHOUT_DRAFT_KV
from kvferry_vllm.versions import KNOWN_SPECS, read_groups


def check_supported(vllm_config: Any, kv_cache_config: Any, settings: Settings) -> None:
    """Raise Unsupported, with every reason and its cure, unless this engine can be served."""
    reasons = [
        *_unsupported_settings(vllm_config, settings),
        *_unsupported_attention(vllm_config),
        *_unsupported_layers(kv_cache_config),
    ]
    if reasons:
        distinct_reasons = "; ".join(dict.fromkeys(reasons))
        raise Unsupported(f"kvferry cannot serve this engine: {distinct_reasons}")


def _unsupported_settings(vllm_config: Any, settings: Settings) -> Iterator[str]:
    parallel, speculative = vllm_config.parallel_config, vllm_config.speculative_config
    if vllm_config.kv_transfer_config.kv_load_failure_policy != "recompute":
        yield 'a failed load would fail its request, so add "kv_load_failure_policy": "recompute"'
    if parallel.prefill_context_parallel_size > 1 or parallel.decode_context_parallel_size > 1:
        yield "context parallelism is not supported, so use tensor or pipeline parallelism"
    if parallel.nnodes > 1 and not settings.leader:
        yield (
            "a private leader serves one machine, so run `kvferry leader` and its workers, and set"
            ' "leader" in kv_connector_extra_config'
        )
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        yield "external_launcher gives each rank its own scheduler, so use another executor backend"
    if vllm_config.weight_transfer_config:
        yield "vLLM does not tell a connector of new weights, so remove --weight-transfer-config"
    known_methods = *METHODS_WITH_DRAFT_KV, *METHODS_WITHOUT_DRAFT_KV
    if speculative and speculative.method not in known_methods:
        yield (
            f"speculative decoding with {speculative.method} is not supported, so use one of"
            f" {', '.join(known_methods)}"
        )
    if vllm_config.cache_config.kv_sharing_fast_prefill:
        yield "--kv-sharing-fast-prefill leaves KV unwritten, so turn it off"
    if vllm_config.cache_config.use_replayssm:
        yield "--use-replayssm keeps a part of each state outside its block, so turn it off"


def _unsupported_attention(vllm_config: Any) -> Iterator[str]:
    """Yield the reasons why the engine cannot continue from a prefix's KV.

    vLLM turns off or restricts its own prefix cache for these, but would still load a hit.
    """
    model, scheduler = vllm_config.model_config, vllm_config.scheduler_config
    # Only a rank has the layers' modules.
    modules = vllm_config.compilation_config.static_forward_context.values()
    if (
        not getattr(model.hf_config, "is_causal", True)
        or "PrefixLM" in str(scheduler.scheduler_cls)
        or any("PrefixLM" in type(module).__name__ for module in modules)
    ):
        yield _unknown_kind("non-causal attention")
    is_cpu = vllm_config.device_config.device_type == "cpu"
    if is_cpu and model.use_mla and not scheduler.enable_chunked_prefill:
        yield (
            "on a CPU without chunked prefill, vLLM's latent attention ignores a loaded prefix, so"
            " use a GPU or a processor with AMX, and leave chunked prefill on"
        )


def _unsupported_layers(kv_cache_config: Any) -> Iterator[str]:
    for group in read_groups(kv_cache_config):
        if getattr(group.params, "bounded_replay", False):
            yield "it rebuilds its sliding windows after a hit, so add --no-swa-bounded-replay"
        for spec in group.specs.values():
            if group.manager not in KNOWN_MANAGERS:
                yield _unknown_kind(group.manager)
            elif type(spec).__name__ not in KNOWN_SPECS:
                yield _unknown_kind(type(spec).__name__)


def _unknown_kind(kind: str) -> str:
    return (
        f"it has layers of a kind that kvferry does not know ({kind}), so serve this model without"
        " the connector"
    )
