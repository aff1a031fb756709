"""Refuses, at start-up, an engine whose KV the connector cannot cache correctly."""

from collections.abc import Iterator
from typing import Any

from vllm.v1 import kv_cache_interface as specs

from kvferry import Unsupported
from kvferry_vllm.kv_format import FULL_ATTENTION_SPECS
from kvferry_vllm.settings import Settings

_SUPPORTED_SPECS = *FULL_ATTENTION_SPECS, specs.SlidingWindowSpec
_SPECULATION_WITHOUT_DRAFT_MODEL = "ngram", "ngram_gpu", "suffix"


def check_supported(vllm_config: Any, kv_cache_config: Any, settings: Settings) -> None:
    """Raise Unsupported, with every reason and its cure, unless this engine can be served."""
    reasons = [*_unsupported_settings(vllm_config, settings), *_unsupported_layers(kv_cache_config)]
    if reasons:
        distinct_reasons = "; ".join(dict.fromkeys(reasons))
        raise Unsupported(f"kvferry cannot serve this engine: {distinct_reasons}")


def _unsupported_settings(vllm_config: Any, settings: Settings) -> Iterator[str]:
    parallel, speculative = vllm_config.parallel_config, vllm_config.speculative_config
    if vllm_config.kv_transfer_config.kv_load_failure_policy != "recompute":
        yield 'a failed load would fail its request, so add "kv_load_failure_policy": "recompute"'
    if (
        parallel.world_size != parallel.tensor_parallel_size
        or parallel.decode_context_parallel_size > 1
    ):
        yield "pipeline and context parallelism are not supported, so use tensor parallelism"
    if parallel.nnodes > 1 and not settings.leader:
        yield (
            "a private leader serves one machine, so run `kvferry leader` and its workers, and set"
            ' "leader" in kv_connector_extra_config'
        )
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        yield "external_launcher gives each rank its own scheduler, so use another executor backend"
    if vllm_config.weight_transfer_config:
        yield "vLLM does not tell a connector of new weights, so remove --weight-transfer-config"
    if speculative and speculative.method not in _SPECULATION_WITHOUT_DRAFT_MODEL:
        yield (
            "a draft model's KV depends on more than the prefix, so use ngram speculative decoding"
            " or none"
        )
    if vllm_config.cache_config.kv_sharing_fast_prefill:
        yield "--kv-sharing-fast-prefill leaves KV unwritten, so turn it off"


def _unsupported_layers(kv_cache_config: Any) -> Iterator[str]:
    group_specs = [group.kv_cache_spec for group in kv_cache_config.kv_cache_groups]
    block_sizes = sorted({spec.block_size for spec in group_specs})
    if len(block_sizes) != 1:
        yield (
            f"its layers need one block size and have {block_sizes}, so try"
            " --disable-hybrid-kv-cache-manager"
        )
    for group_spec in group_specs:
        for spec in specs.iter_layer_specs(group_spec):
            known = type(spec) in _SUPPORTED_SPECS and spec.tokens_per_state == 1
            if not known or getattr(spec, "non_causal", False):
                yield (
                    f"it has layers of {type(spec).__name__}, and only causal full and"
                    " sliding-window attention are supported, so serve this model without the"
                    " connector"
                )
