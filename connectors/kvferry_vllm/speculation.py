"""Lists the supported methods of speculative decoding, by whether they add layers to the cache."""

from typing import Any

# vLLM gives the name "mtp" to the multi-token prediction of every model.
METHODS_WITH_DRAFT_KV = "eagle", "eagle3", "mtp", "draft_model"
METHODS_WITHOUT_DRAFT_KV = "ngram", "ngram_gpu", "suffix"


def has_draft_kv(vllm_config: Any) -> bool:
    """Return whether the engine's blocks also hold the KV of a draft model."""
    speculative = vllm_config.speculative_config
    return bool(speculative and speculative.method not in METHODS_WITHOUT_DRAFT_KV)
