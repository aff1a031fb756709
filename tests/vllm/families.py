"""Small models of each family that vLLM can run on a CPU, and the engine settings that they need."""

import json
import subprocess
from dataclasses import dataclass, field

from tests.vllm.remote_engine import script

# Large random weights make every layer's KV show in the log-probabilities.
_COMMON = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
}
_LLAMA = {"model_type": "llama"}
_RECURRENT = {"enable_prefix_caching": True, "max_model_len": 4096}
_DELTA_NET = {
    "head_dim": 128,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "initializer_range": 0.05,
}
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
_MAMBA_2 = {
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention"] * 2,
    "mamba_n_heads": 4,
    "mamba_d_head": 64,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "num_local_experts": 0,
    "shared_intermediate_size": 128,
}
_LATENT = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 3,
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "q_lora_rank": 64,
    "initializer_range": 0.1,
}


@dataclass(frozen=True)
class Family:
    """A model's config, and the options of the engines that serve it."""

    config: dict
    options: dict = field(default_factory=dict)
    # How far rounding can move the summed log-probability of eight tokens.
    tolerance: float = 2e-3

    @property
    def ranks(self):
        sizes = (self.options.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline"))
        return next(sizes) * next(sizes)

    def write(self, folder):
        config = json.dumps(_COMMON | self.config)
        subprocess.run([*script("write_random_model.py"), folder, config], check=True)
        return folder


FAMILIES = {
    "short convolution": Family(
        {"model_type": "lfm2", "layer_types": ["conv", "full_attention"] * 2, "conv_dim": 128, "block_dim": 128,}, _RECURRENT
    ),
    "Qwen3-Next": Family(
        {"model_type": "qwen3_next", **_EXPERTS, **_DELTA_NET},
        _RECURRENT | {"dtype": "bfloat16"},
        tolerance=0.1,
    ),
    "Qwen3.5": Family(
        {"model_type": "qwen3_5_text", **_DELTA_NET}, _RECURRENT | {"dtype": "bfloat16"}, tolerance=0.1
    ),
    "Mamba 2": Family(_MAMBA_2, _RECURRENT),
    "chunked local": Family(
        {
            "model_type": "llama4_text",
            "head_dim": 32,
            "attention_chunk_size": 64,
            "intermediate_size_mlp": 128,
            "interleave_moe_layer_step": 8,
        },
        {"disable_hybrid_kv_cache_manager": False},
    ),
    "Gemma 4": Family(
        {
            "model_type": "gemma4_text",
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention", "full_attention"] * 3,
            "num_kv_shared_layers": 2,
            "head_dim": 32,
            "global_head_dim": 64,
            "sliding_window": 100,
            "vocab_size_per_layer_input": 512,
            "hidden_size_per_layer_input": 16,
        }
    ),
    "latent": Family(_LATENT, {"block_size": 16}),
    "pipeline": Family(_LLAMA | {"num_hidden_layers": 3}, {"pipeline_parallel_size": 2}),
}
