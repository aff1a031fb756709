"""Small models of each family, and the options of the engines that serve them."""

import json
import subprocess
from dataclasses import dataclass, field

from tests.vllm import model_configs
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
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
_RECURRENT = {"enable_prefix_caching": True, "max_model_len": 4096}
# Rounding can change which token is the likeliest, so these engines all sample the same one.
_BFLOAT16 = {"dtype": "bfloat16", "only_token": 11}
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
LATENT = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 3,
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "q_lora_rank": 64,
    "initializer_range": 0.1,
}
_STAND_IN = {
    "worker_cls": "tests.vllm.stand_in_worker.StandInWorker",
    "load_format": "dummy",
    "language_model_only": True,
    "enable_sleep_mode": True,
    "enable_prefix_caching": True,
    "max_model_len": 6144,
    "max_num_batched_tokens": 6144,
    # These leave the choices to vLLM, as on a GPU.
    "dtype": "auto",
    "block_size": None,
    "kv_cache_memory_bytes": None,
}
_MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
_MTP_LAYER = {"num_nextn_predict_layers": 1}
_ONLY_0_33 = range(33, 34)


@dataclass(frozen=True)
class Family:
    """A model's config, and the options of the engines that serve it."""

    config: dict
    options: dict = field(default_factory=dict)
    # How far rounding can move the summed log-probability of a few tokens.
    tolerance: float = 2e-3
    # The minor versions of vLLM that can run it here.
    versions: range = range(33, 100)
    # The config of a draft model that has files of its own.
    draft: dict | None = None

    @property
    def ranks(self):
        return self.options.get("pipeline_parallel_size", 1)

    @property
    def is_stand_in(self):
        return "worker_cls" in self.options

    def write(self, folder):
        """Write the model into a folder, and return all of an engine's options for it."""
        options = self.options | {"model": folder}
        if self.is_stand_in:
            model_configs.write_config(folder, self.config)
        elif options.get("load_format") == "dummy":
            model_configs.write_config(folder, _COMMON | self.config)
        else:
            config = json.dumps(_COMMON | self.config)
            subprocess.run([*script("write_random_model.py"), folder, config], check=True)
        if self.draft:
            draft = model_configs.write_config(folder / "draft", _COMMON | self.draft)
            options["speculative_config"] = options["speculative_config"] | {"model": draft}
        return options


def _stand_in(config, options=()):
    """Return a family that runs with `stand_in_worker`, which knows vLLM 0.36."""
    return Family(config, _STAND_IN | dict(options), tolerance=0, versions=range(36, 100))


FAMILIES = {
    "LFM2": Family(
        {"model_type": "lfm2", "layer_types": ["conv", "full_attention"] * 2}
        | {"conv_dim": 128, "block_dim": 128},
        # With vLLM's CPU kernels, this model's output depends on how its prompt is split.
        _RECURRENT | {"compilation_config": {"custom_ops": ["none"]}},
    ),
    "Qwen3-Next": Family(
        {"model_type": "qwen3_next", **_EXPERTS, **_DELTA_NET},
        _RECURRENT | _BFLOAT16,
        tolerance=0.05,
    ),
    "Qwen3.5": Family(
        {"model_type": "qwen3_5_text", **_DELTA_NET},
        _RECURRENT | _BFLOAT16 | {"needs_torchvision": True},
        tolerance=0.05,
    ),
    # With its prefix cache on, vLLM's own code for Mamba 2 fails on a CPU.
    "Mamba 2 with no prefix cache": Family(_MAMBA_2, {"max_model_len": 4096}),
    "Llama 4": Family(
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
    # In vLLM 0.33, the CPU model runner fails in every stage after the first.
    "pipeline": Family(
        LLAMA | {"num_hidden_layers": 3}, {"pipeline_parallel_size": 2}, versions=range(34, 100)
    ),
    "EAGLE": Family(
        LLAMA,
        {"load_format": "dummy"}
        | {"speculative_config": {"method": "eagle", "num_speculative_tokens": 2}},
        versions=_ONLY_0_33,
        draft=LLAMA | {"num_hidden_layers": 1},
    ),
    "MTP": Family(
        {"model_type": "qwen2", "architectures": ["MiMoForCausalLM"]} | _MTP_LAYER,
        {"load_format": "dummy"} | _MTP,
        versions=_ONLY_0_33,
    ),
    "DeepSeek V3.2": _stand_in(model_configs.deepseek_v32(2)),
    "DeepSeek V4": _stand_in(model_configs.deepseek_v4(6)),
    "GLM-5 with MTP": _stand_in(model_configs.glm_5(2) | _MTP_LAYER, _MTP),
    "Kimi K3": _stand_in(model_configs.kimi_k3(4, delta_heads=8)),
    "Nemotron-H": _stand_in(model_configs.nemotron_h("M*M-")),
    "Qwen3-Next with MTP": _stand_in(model_configs.qwen3_next(4) | _MTP_LAYER, _MTP),
}
