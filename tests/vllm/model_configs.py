"""Hugging Face configs of the families whose layers differ, with only the fields that are needed.

The fields follow transformers' and vLLM's config classes, and most sizes are their defaults or
those in vLLM's tests. None was compared with a checkpoint's own file. Hidden sizes, feed-forward
layers and vocabularies are small, since they have no effect on the cache.
"""

import json

_COMMON = {
    "dtype": "bfloat16",
    "vocab_size": 1024,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "max_position_embeddings": 8192,
}
_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_LATENT = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
_DELTA_NET = {
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def _config(family, architecture, layers, **fields):
    names = {"model_type": family, "architectures": [architecture]}
    return _COMMON | names | {"num_hidden_layers": layers} | fields


def _every(period, rare, usual, layers):
    return [usual if (layer + 1) % period else rare for layer in range(layers)]


def qwen3_next(layers=48):
    """Return a config like that of Qwen3-Next-80B-A3B."""
    fields = _DELTA_NET | {"num_key_value_heads": 2, "full_attention_interval": 4}
    fields |= {"num_experts": 8, "num_experts_per_tok": 2}
    return _config("qwen3_next", "Qwen3NextForCausalLM", layers, **fields)


def qwen3_5(layers=32):
    """Return a config like that of Qwen3.5-9B's language model."""
    fields = _DELTA_NET | {"num_key_value_heads": 4, "mamba_ssm_dtype": "float32"}
    fields["layer_types"] = _every(4, "full_attention", "linear_attention", layers)
    return _config("qwen3_5_text", "Qwen3_5ForCausalLM", layers, **fields)


def deepseek_v32(layers=61):
    """Return a config like that of DeepSeek-V3.2."""
    fields = _LATENT | _EXPERTS | {"num_attention_heads": 128, "n_group": 1, "topk_group": 1}
    fields |= {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
    return _config("deepseek_v32", "DeepseekV32ForCausalLM", layers, **fields)


def glm_5(layers=78):
    """Return a config like that of GLM-5."""
    names = {"model_type": "glm_moe_dsa", "architectures": ["GlmMoeDsaForCausalLM"]}
    sizes = {"num_attention_heads": 64, "qk_nope_head_dim": 192, "v_head_dim": 256}
    return deepseek_v32(layers) | names | sizes | {"q_lora_rank": 2048, "index_n_heads": 32}


def deepseek_v4(layers=43):
    """Return a config like that of DeepSeek-V4-Flash. Its last ratio is for the draft layer."""
    fields = _EXPERTS | {"num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512}
    fields |= {"qk_rope_head_dim": 64, "sliding_window": 128, "index_head_dim": 128}
    fields["compress_ratios"] = [0, 0, *_every(2, 128, 4, layers - 2), 0]
    return _config("deepseek_v4", "DeepseekV4ForCausalLM", layers, **fields)


def gemma_4(layers=60):
    """Return a config like that of Gemma 4 31B's language model."""
    fields = {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 256}
    fields |= {"num_global_key_value_heads": 4, "global_head_dim": 512, "attention_k_eq_v": True}
    fields |= {"sliding_window": 1024, "hidden_size_per_layer_input": 0}
    fields["layer_types"] = _every(6, "full_attention", "sliding_attention", layers)
    return _config("gemma4_text", "Gemma4ForCausalLM", layers, **fields)


def gemma_4_shared():
    """Return a config like that of Gemma 4 E2B's language model, whose last layers share KV."""
    fields = {"num_attention_heads": 8, "num_key_value_heads": 1, "sliding_window": 512}
    fields |= {"num_global_key_value_heads": None, "attention_k_eq_v": False}
    fields["layer_types"] = _every(5, "full_attention", "sliding_attention", 35)
    return gemma_4(35) | fields | {"num_kv_shared_layers": 20}


def kimi_k3(layers=93, delta_heads=96):
    """Return a config like that of Kimi-K3. Its lists count layers from 1."""
    latent = [n for n in range(1, layers + 1) if n % 4 == 0 or n == layers]
    delta = {"num_heads": delta_heads, "head_dim": 128, "short_conv_kernel_size": 4}
    delta |= {"use_full_rank_gate": True, "gate_lower_bound": -5.0, "full_attn_layers": latent}
    delta["kda_layers"] = [n for n in range(1, layers + 1) if n not in latent]
    fields = _LATENT | {
        "num_attention_heads": 96,
        "mla_use_nope": True,
        "linear_attn_config": delta,
    }
    text = _config("kimi_linear", "KimiLinearForCausalLM", layers, **fields)
    return multimodal(text, "kimi_k3", "KimiK3ForConditionalGeneration")


def nemotron_h(pattern="M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"):
    """Return a config like that of Nemotron-H-8B."""
    fields = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    fields |= {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128}
    fields |= {"n_groups": 8, "conv_kernel": 4, "hybrid_override_pattern": pattern}
    return _config("nemotron_h", "NemotronHForCausalLM", len(pattern), **fields)


def multimodal(text, family, architecture):
    """Return the config of a multimodal model whose language model has the config `text`."""
    names = {"model_type": family, "architectures": [architecture]}
    return names | {"dtype": text["dtype"], "text_config": text}


def write_config(folder, config):
    """Write a config.json into a folder, which is made if need be, and return the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def without(config, *keys):
    """Return a config that lacks these keys."""
    return {name: value for name, value in config.items() if name not in keys}


_V4_KINDS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_QWEN_MOE = {"model_type": "qwen3_5_moe_text", "num_experts": 8, "num_experts_per_tok": 2}

# These have the other ways in which the families state their layers, and other mixes of layers.
VARIANTS = {
    "Qwen3-Next saved in float32": qwen3_next(8) | {"dtype": "float32"},
    "Qwen3-Next with a state dtype, which it ignores": qwen3_next(4)
    | {"mamba_ssm_dtype": "float32"},
    "Qwen3-Next with a padded group": qwen3_next(11),
    "Qwen3.5 with no state dtype": without(qwen3_5(8), "mamba_ssm_dtype"),
    "Qwen3.5 with experts and a vision tower": multimodal(
        qwen3_5(8) | _QWEN_MOE, "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"
    ),
    "Qwen3.5 with unequal keys and values": qwen3_5(4) | {"linear_value_head_dim": 64},
    "GLM-5 with listed indexers": glm_5(4) | {"indexer_types": ["full", "shared"] * 2},
    "GLM-5 with a pattern of indexers": glm_5(4) | {"index_topk_pattern": "FSSS"},
    "GLM-5 with periodic indexers": glm_5(14) | {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    "DeepSeek V3.2 with periodic indexers": deepseek_v32(9) | {"index_topk_freq": 3},
    "DeepSeek V4 as transformers saves it": without(deepseek_v4(6), "compress_ratios")
    | {"layer_types": _V4_KINDS * 2},
    "DeepSeek V4 with every layer compressed": deepseek_v4(61)
    | {"compress_ratios": [128, 128, *_every(2, 128, 4, 59)]},
    "DeepSeek V4 with few indexers": deepseek_v4(12) | {"compress_ratios": [128] * 10 + [4] * 2},
    "DeepSeek V4 with only indexers": deepseek_v4(3) | {"compress_ratios": [4] * 3},
    "Gemma 4 as transformers saves it": without(gemma_4(12), "global_head_dim")
    | {"per_layer_config": {n: {"head_dim": 512, "num_key_value_heads": 2} for n in ("05", "11")}},
    "Gemma 4 whose global heads are unused": gemma_4(12) | {"attention_k_eq_v": False},
    "Gemma 4 whose last layer is listed as sliding": gemma_4(9),
    "Gemma 4 with a padded page": gemma_4(6) | {"head_dim": 192},
    "Kimi Linear": kimi_k3(7)["text_config"],
    "Nemotron-H as transformers saves it": without(nemotron_h(), "hybrid_override_pattern")
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "mamba"]},
    "Nemotron-H with one group": nemotron_h("M*M-") | {"n_groups": 1},
    "Nemotron-H with older names": nemotron_h("M*") | {"mamba_n_groups": 64, "mamba_d_conv": 3},
    "Nemotron-H with a state of 16 bits": nemotron_h("M*") | {"mamba_ssm_cache_dtype": "float16"},
    "Nemotron-H with nearly equal counts": nemotron_h("M*M*M*M"),
}
