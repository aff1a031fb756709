"""Works out the shape of a model's KV cache from its Hugging Face config.json.

A config leaves out what equals its family's default, and the defaults differ between families. So
a missing key is derived only for families known to derive it; otherwise it is refused by name.
"""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvferry.daemon.settings import StartupError
from kvferry.daemon.text import read_text
from kvferry.format import Format

_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1, "int8": 1}
_DTYPE_ALIASES = {
    "float": "float32",
    "fp32": "float32",
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "fp8_e4m3",
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
}

_NESTED = "text_config", "llm_config", "language_config", "thinker_config"
_LAYERS = "num_hidden_layers", "n_layer", "n_layers", "num_layers"
_HEADS = "num_attention_heads", "n_head", "n_heads", "num_heads"
_HIDDEN = "hidden_size", "n_embd", "n_embed", "d_model"
_KV_HEADS = "num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads"
_HEAD_SIZE = "head_dim", "kv_channels", "head_size"

# With no count of KV heads, these have one for each attention head. A config that names no family
# has no defaults to fall back on, and is read the same way.
_ALL_HEADS_FAMILIES = {
    *("", "baichuan", "biogpt", "bloom", "codegen", "cohere", "cohere2", "falcon", "gpt2"),
    *("gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "granite", "granitemoe", "internlm", "llama"),
    *("mpt", "nemotron", "olmo", "olmo2", "olmo3", "olmoe", "opt", "persimmon", "phi", "phi3"),
    *("qwen", "xglm"),
}
# With no head size, these divide the hidden size by the attention heads.
_DIVIDED_HEADS_FAMILIES = _ALL_HEADS_FAMILIES | {
    *("bitnet", "dbrx", "deepseek", "dots1", "ernie4_5_moe", "exaone", "exaone4", "glm4_moe"),
    *("internlm2", "minicpm", "ministral", "mistral", "mixtral", "phi4_multimodal", "phimoe"),
    *("qwen2", "qwen2_5_omni_text", "qwen2_5_vl", "qwen2_5_vl_text", "qwen2_moe", "qwen2_vl"),
    *("qwen2_vl_text", "qwen3_moe", "smollm3", "stablelm", "starcoder2"),
}

# Keys that, when set, mean a cache which is not one equal array of keys and values for each layer.
_UNSUPPORTED_KEYS = {
    r"mamba_.*|ssm_.*|state_size|lru_width|conv_L_cache|hybrid_override_pattern|attn_type_list"
    r"|linear_(attn|conv|key|head|num)_.*|full_attention_interval|recurrent_.*|short_conv_.*"
    r"|conv_kernel_size|rescale_every": "recurrent layers",
    r"is_encoder_decoder|add_cross_attention|cross_attention_layers": "cross-attention",
    r"index_head_dim|index_topk|indexer_.*": "an indexer with a cache of its own",
    r"num_kv_shared_layers|kv_source_layers|use_cla": "layers that share their cache",
    r"(global|swa)_(head_dim|num_key_value_heads)|num_global_key_value_heads|block_configs"
    r"|.*heads_per_layer": "unequal layers",
}
_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}


@dataclass(frozen=True)
class BlockShape:
    """One rank's share of one block, over all layers."""

    layers: int
    kv_heads: int
    head_size: int
    segments: int
    block_bytes: int
    format: Format


def read_model(path: Path, ranks: int, block_tokens: int, dtype: str) -> BlockShape:
    """`path` is a config.json or its folder. The ranks split the KV heads between them."""
    file = path / "config.json" if os.path.isdir(path) else path  # noqa: PTH112 (it never raises)
    try:
        return _block_shape(_Config(json.loads(read_text(file))), ranks, block_tokens, dtype)
    except (json.JSONDecodeError, RecursionError) as error:
        raise StartupError(f"{file} is not valid JSON: {error}") from None
    except ValueError as error:
        raise StartupError(f"{file}: {error}") from None


def parse_dtype(name: str) -> str:
    plain = name.strip().lower().removeprefix("torch.")
    if (plain := _DTYPE_ALIASES.get(plain, plain)) not in _DTYPE_BYTES:
        raise ValueError(f"the dtype {name!r} is none of {', '.join(_DTYPE_BYTES)}")
    return plain


class _Config:
    """The language model's part of a config."""

    def __init__(self, document: Any) -> None:
        if not isinstance(document, dict):
            raise ValueError("expected a JSON object")
        self.dtype, self.family = None, ""
        while True:
            self.family = str(document.get("model_type") or self.family)
            self.dtype = document.get("dtype") or document.get("torch_dtype") or self.dtype
            inner = [document[key] for key in _NESTED if isinstance(document.get(key), dict)]
            if not inner:
                break
            document = inner[0]
        attention = document.get("attn_config")
        self.keys: dict[str, Any] = (attention if isinstance(attention, dict) else {}) | document

    def number(self, *names: str) -> int | None:
        for name in names:
            if (value := self.keys.get(name)) is not None:
                if type(value) not in (int, float) or not 0 < value < 1 << 31 or value % 1:
                    raise ValueError(f"{name} must be one positive whole number, not {value!r:.60}")
                return int(value)
        return None

    def required(self, *names: str) -> int:
        if (value := self.number(*names)) is None:
            raise self.missing(names[0])
        return value

    def may_derive(self, name: str, families: set[str]) -> None:
        if self.family not in families and name not in self.keys:  # null asks for it
            raise self.missing(name)

    def missing(self, name: str) -> ValueError:
        return ValueError(
            f"{name} is left to a default that kvferry will not guess; add it to the file,"
            " give --block-bytes instead, or let the first engine to attach set the format"
        )


def _block_shape(config: _Config, ranks: int, block_tokens: int, dtype: str) -> BlockShape:
    _refuse_unsupported(config)
    layers = config.required(*_LAYERS)
    if latent := config.number("kv_lora_rank"):
        arrays, heads, head_size = 1, 1, latent + config.required("qk_rope_head_dim")
        shape = f"{layers} layers, a latent of {head_size}"
    else:
        arrays, heads, head_size = 2, _kv_heads(config), _head_size(config)
        shape = f"{layers} layers, {heads} KV heads of {head_size}"
    if max(heads, ranks) % min(heads, ranks):
        raise ValueError(f"{heads} KV heads cannot be split evenly over {ranks} ranks")
    if dtype == "auto" and config.dtype is None:
        raise ValueError("it has no dtype or torch_dtype; give --dtype")
    dtype = parse_dtype(str(config.dtype) if dtype == "auto" else dtype)
    own_heads = max(heads // ranks, 1)  # with more ranks than heads, each has a copy of one
    block_bytes = layers * arrays * own_heads * head_size * block_tokens * _DTYPE_BYTES[dtype]
    format = Format(dtype=dtype, block_tokens=block_tokens, shape=shape, split=f"tensor {ranks}")
    return BlockShape(layers, own_heads, head_size, layers * arrays, block_bytes, format)


def _refuse_unsupported(config: _Config) -> None:
    found = [
        (key, what)
        for pattern, what in _UNSUPPORTED_KEYS.items()
        for key, value in config.keys.items()
        if value and re.fullmatch(pattern, key)
    ]
    for key in ("layer_types", "layers_block_type", "block_types"):
        kinds = config.keys.get(key)
        for kind in kinds if isinstance(kinds, list) else []:
            if str(kind) not in _ATTENTION_LAYERS:
                found.append((key, f"recurrent or unknown layers ({kind!r:.40})"))
    if found:
        raise ValueError(
            f"{found[0][0]} shows {found[0][1]}, whose size cannot be worked out from a config;"
            " give --block-bytes instead, or let the first engine to attach set the format"
        )


def _kv_heads(config: _Config) -> int:
    keys = config.keys
    if keys.get("multi_query_attention"):
        return config.required("multi_query_group_num")
    if not keys.get("new_decoder_architecture"):
        if config.family in ("falcon", "gpt_bigcode") and "multi_query" not in keys:
            raise config.missing("multi_query")
        if keys.get("multi_query") or keys.get("attn_type") == "multiquery_attention":
            return 1
    if heads := config.number(*_KV_HEADS):
        return heads
    config.may_derive(_KV_HEADS[0], _ALL_HEADS_FAMILIES)
    return config.required(*_HEADS)


def _head_size(config: _Config) -> int:
    if config.family.startswith("deepseek_v") and "kv_lora_rank" not in config.keys:
        raise config.missing("kv_lora_rank")
    if (size := config.number(*_HEAD_SIZE)) is None:
        config.may_derive(_HEAD_SIZE[0], _DIVIDED_HEADS_FAMILIES)
        size, rest = divmod(config.required(*_HIDDEN), config.required(*_HEADS))
        if rest:
            raise config.missing(_HEAD_SIZE[0])
    if config.keys.get("v_head_dim") not in (None, 0, size):
        raise ValueError("v_head_dim differs from the size of a key; give --block-bytes instead")
    return size
