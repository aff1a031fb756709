"""Computes the shape of a model's KV cache from its Hugging Face config.json.

A config leaves out what equals its family's default, and the defaults differ between families. So
a missing key is derived only for families known to derive it; otherwise it is refused by name.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvferry.daemon.logs import printable
from kvferry.daemon.settings import StartupError
from kvferry.daemon.text import read_text
from kvferry.types.format import Format
from kvferry_worker.model import config_keys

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

# Each tuple lists the names that different model families use for the same key.
_NESTED = "text_config", "llm_config", "language_config", "thinker_config"
_LAYERS = "num_hidden_layers", "n_layer", "n_layers", "num_layers"
_HEADS = "num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"
_HIDDEN = "hidden_size", "n_embd", "n_embed", "d_model"
_KV_HEADS = "num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads", "num_attention_groups"
_HEAD_SIZE = "head_dim", "kv_channels", "head_size", "hidden_size_per_head", "attention_head_dim"

# With no count of KV heads, these have one for each attention head. A config that names no family
# has no defaults to fall back on, and is read the same way.
_ALL_HEADS_FAMILIES = {
    *("", "baichuan", "biogpt", "bloom", "codegen", "cohere", "cohere2", "falcon", "gpt2"),
    *("gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "granite", "granitemoe", "internlm", "llama"),
    *("mpt", "nemotron", "olmo", "olmo2", "olmo3", "olmoe", "opt", "persimmon", "phi", "phi3"),
    *("qwen", "xglm", "gpt_neox_japanese"),
}
# With no head size, these divide the hidden size by the attention heads.
_DIVIDED_HEADS_FAMILIES = _ALL_HEADS_FAMILIES | {
    *("bitnet", "dbrx", "deepseek", "dots1", "ernie4_5_moe", "exaone", "exaone4", "glm4_moe"),
    *("internlm2", "minicpm", "ministral", "mistral", "mixtral", "phi4_multimodal", "phimoe"),
    *("qwen2", "qwen2_5_omni_text", "qwen2_5_vl", "qwen2_5_vl_text", "qwen2_moe", "qwen2_vl"),
    *("qwen2_vl_text", "qwen3_moe", "smollm3", "stablelm", "starcoder2"),
    *("apertus", "chameleon", "deepseek_v2", "deepseek_vl_v2", "doge", "emu3_text_model"),
    *("ernie4_5_vl_moe_text", "exaone_moe", "flex_olmo", "glm4v", "glm4v_text", "glm4v_moe_text"),
    *("glm_ocr_text", "granite4_vision_text", "granite_swa", "granitemoe_swa", "granitemoehybrid"),
    *("granitemoeshared", "lfm2", "nanochat"),
}

# These families have an unsupported feature, whatever their keys say.
_UNSUPPORTED_FAMILIES = {
    r"falcon_h1|hymba|zamba2?|zaya": config_keys.RECURRENT,
    r"inkling.*": config_keys.CONVOLUTIONS,
    r"deepseek_v(32|4\d*)|glm_moe_dsa|step5": config_keys.INDEXER,
}
# These families have an unsupported feature by default, so one of these keys must rule it out.
_DECIDING_KEYS = {
    r"gemma4(_unified)?(_text)?|diffusion_gemma(_text)?": ("global_head_dim", "per_layer_config"),
    r"gemma3n(_text)?": ("num_kv_shared_layers",),
    r"mllama.*": ("cross_attention_layers",),
    r"minimax_m3.*": ("sparse_attention_config", "layer_types"),
    r"bamba|jamba|granitemoehybrid|lfm2.*|minimax|nemotron_h|olmo_hybrid|qwen3_(5.*|next)": (
        *("layer_types", "layers_block_type", "attn_type_list", "hybrid_override_pattern"),
        *("full_attention_interval", "attn_layer_period"),
    ),
}
_CURE = "give --block-bytes instead, or let the first engine to attach set the format"


@dataclass(frozen=True)
class BlockShape:
    """The shape of one rank's share of one block, over all layers.

    `kv_heads` counts this rank's heads. `segments` is the number of equal pieces that a block has
    in device memory: usually a key and a value for each layer.
    """

    layers: int
    kv_heads: int
    head_size: int
    segments: int
    block_bytes: int
    format: Format


def read_model(path: Path, ranks: int, block_tokens: int, dtype: str) -> BlockShape:
    """Return the block shape for a config.json, or for the folder that holds one.

    The ranks split the KV heads between them. Raise StartupError if the size cannot be computed.
    """
    # Unlike Path.is_dir, os.path.isdir never raises, so `read_text` reports any bad path.
    file = path / "config.json" if os.path.isdir(path) else path  # noqa: PTH112
    try:
        return _block_shape(_Config(json.loads(read_text(file))), ranks, block_tokens, dtype)
    except (json.JSONDecodeError, RecursionError) as error:
        raise StartupError(f"{file} is not valid JSON: {error}") from None
    except ValueError as error:
        raise StartupError(f"{file}: {error}") from None


def parse_dtype(name: str) -> str:
    """Return the canonical name of a dtype, such as "float16" for "half" or "torch.float16"."""
    dtype = name.strip().lower().removeprefix("torch.")
    dtype = _DTYPE_ALIASES.get(dtype, dtype)
    if dtype not in _DTYPE_BYTES:
        raise ValueError(f"the dtype {name!r} is unknown; use one of {', '.join(_DTYPE_BYTES)}")
    return dtype


class _Config:
    """The language model's part of a config, which a multimodal model nests in a section.

    `keys` holds that part, `text_path` names the sections that lead to it, and `family` is its
    model_type. `entries` lists the active keys of the whole document, at any depth.
    """

    def __init__(self, document: Any) -> None:
        if not isinstance(document, dict):
            raise ValueError("expected a JSON object")
        self.dtype, self.family = None, ""
        self.text_path: tuple[str, ...] = ()
        self.whole = document
        while True:
            self.family = str(document.get("model_type") or self.family)
            # The outermost dtype counts. If that is float32, a nested section's is preferred.
            if self.dtype in (None, "float32"):
                self.dtype = document.get("dtype") or document.get("torch_dtype") or self.dtype
            inner = [key for key in _NESTED if isinstance(document.get(key), dict)]
            if not inner:
                break
            self.text_path += (inner[0],)
            document = document[inner[0]]
        attention = document.get("attn_config")
        self.keys: dict[str, Any] = (attention if isinstance(attention, dict) else {}) | document
        self.entries = list(config_keys.active_entries(self.whole, self.text_path))

    def number(self, *names: str) -> int | None:
        """Return the value of the first of `names` that is set, or None."""
        for name in names:
            if (value := self.keys.get(name)) is not None:
                return _whole_number(name, value)
        return None

    def required(self, *names: str) -> int:
        """Return the value of the first of `names` that is set, or raise ValueError."""
        value = self.number(*names)
        if value is None:
            raise self.missing(names[0])
        return value

    def check_derivable(self, name: str, families: set[str]) -> None:
        """Raise ValueError unless `name` is an explicit null, or the family derives it."""
        if self.family not in families and name not in self.keys:
            raise self.missing(name)

    def missing(self, name: str) -> ValueError:
        """Return the error for a key that is needed and absent."""
        return ValueError(
            f"{name} is left to a default that kvferry will not guess; add it to the file, {_CURE}"
        )


def _whole_number(name: str, value: Any) -> int:
    if isinstance(value, list) and value and value.count(value[0]) == len(value):
        value = value[0]  # The value is listed for each layer, and all layers agree.
    if type(value) not in (int, float) or not 0 < value < 1 << 31 or value % 1:
        raise ValueError(f"{name} must be one positive whole number, not {value!r:.60}")
    return int(value)


def _block_shape(config: _Config, ranks: int, block_tokens: int, dtype: str) -> BlockShape:
    """Compute the block shape, or raise ValueError naming the key that prevents it."""
    _check_supported(config)
    layers = _layers(config)
    # A layer caches `arrays` tensors: a latent, or else keys and values. `sizes` maps config keys
    # to the values that every layer must have.
    if _uses_latent(config):
        sizes = {name: config.required(name) for name in ("kv_lora_rank", "qk_rope_head_dim")}
        arrays, heads, head_size = 1, 1, sum(sizes.values())
        shape = f"{layers} layers, a latent of {head_size}"
    else:
        arrays, heads, head_size = 2, _kv_heads(config), _head_size(config)
        shape = f"{layers} layers, {heads} KV heads of {head_size}"
        sizes = dict.fromkeys(_KV_HEADS, heads)
        sizes |= dict.fromkeys((*_HEAD_SIZE, "v_head_dim"), head_size)
        if not (config.number(*_KV_HEADS) and config.number(*_HEAD_SIZE)):
            # The query heads matter only when one of the other sizes is derived from them.
            sizes |= dict.fromkeys(_HEADS, config.number(*_HEADS) or 0)
    if found := next(config_keys.unequal_layers(config.entries, config.text_path, sizes), None):
        raise _unsupported(*found)
    if max(heads, ranks) % min(heads, ranks):
        raise ValueError(f"{heads} KV heads cannot be split evenly over {ranks} ranks")
    dtype = parse_dtype(_default_dtype(config) if dtype == "auto" else dtype)
    rank_heads = max(heads // ranks, 1)  # With more ranks than heads, heads are replicated.
    index_values = _index_values(config, layers)
    if index_values and _DTYPE_BYTES[dtype] != 2:
        raise ValueError(f"an engine gives the indexer's cache its own dtype, not {dtype}; {_CURE}")
    values_per_token = layers * arrays * rank_heads * head_size + index_values
    block_bytes = values_per_token * block_tokens * _DTYPE_BYTES[dtype]
    segments = 1 if index_values else layers * arrays  # The segments of a block must be equal.
    format = Format(dtype=dtype, block_tokens=block_tokens, shape=shape, split=f"tensor {ranks}")
    return BlockShape(layers, rank_heads, head_size, segments, block_bytes, format)


def _check_supported(config: _Config) -> None:
    """Raise ValueError if the config has an unsupported feature, or may have one by default."""
    if found := next(_unsupported_features(config), None):
        raise _unsupported(*found)
    for families, names in _DECIDING_KEYS.items():
        if re.fullmatch(families, config.family) and all(config.keys.get(n) is None for n in names):
            raise config.missing(names[0])


def _unsupported(name: str, feature: str) -> ValueError:
    return ValueError(
        f"{printable(name):.200} means that the model has {feature}, whose size cannot be"
        f" computed from a config; {_CURE}"
    )


def _unsupported_features(config: _Config) -> Iterator[tuple[str, str]]:
    """Yield the name of each key that enables an unsupported feature, with that feature."""
    entries = config.entries
    if _is_minimax_m3(config):  # `_index_values` computes the size of its indexer.
        entries = [e for e in entries if not re.search(r"index|sparse|layer_types", e.name)]
    yield from config_keys.unsupported_features(
        entries, config.family, config.number(*_LAYERS) or 1
    )
    if config.keys.get("conv_kernel_size"):  # In other sections, this key belongs to a projector.
        yield "conv_kernel_size", config_keys.CONVOLUTIONS
    for families, feature in _UNSUPPORTED_FAMILIES.items():
        if re.fullmatch(families, config.family):
            yield f"model_type {config.family}", feature


def _layers(config: _Config) -> int:
    """Count the layers of attention. LongCat has two in each layer that `num_layers` counts."""
    names = f"{config.family} {config.keys.get('architectures')}"
    if "longcat" in names.lower() and (double_layers := config.number("num_layers")):
        return 2 * double_layers
    return config.required(*_LAYERS)


def _uses_latent(config: _Config) -> bool:
    """Return whether the model uses multi-head latent attention (MLA)."""
    if config.keys.get("use_mla") is False:
        return False
    if config.family.startswith("deepseek_v") and "kv_lora_rank" not in config.keys:
        raise config.missing("kv_lora_rank")
    return bool(config.keys.get("kv_lora_rank"))


def _default_dtype(config: _Config) -> str:
    """Return the cache's dtype according to the config, for use when --dtype is auto."""
    names = "quantization_config", "compression_config"
    quantization = [section.get(name) for section in (config.whole, config.keys) for name in names]
    for entry in config_keys.active_entries(quantization, ()):
        if entry.key in ("kv_cache_scheme", "kv_cache_quant_algo") and config_keys.is_set(entry):
            raise ValueError(
                f"{entry.key} lets an engine quantize the cache; give the cache's dtype as --dtype"
            )
    if config.dtype is None:
        raise ValueError("the config has no dtype or torch_dtype; give --dtype")
    return str(config.dtype)


def _is_minimax_m3(config: _Config) -> bool:
    return config.family.startswith("minimax_m3")


def _index_values(config: _Config, layers: int) -> int:
    """Count the values that MiniMax-M3's indexer caches for a token: a key in each sparse layer.

    Every rank holds all of them. The checkpoint describes the indexer in sparse_attention_config,
    and transformers rewrites that as layer_types and index_head_dim.
    """
    if not _is_minimax_m3(config):
        return 0
    section = config.keys.get("sparse_attention_config")
    section = section if isinstance(section, dict) else {}
    sparse, kinds = section.get("sparse_attention_freq"), config.keys.get("layer_types")
    if sparse is None and isinstance(kinds, list):
        sparse = [kind == "minimax_m3_sparse" for kind in kinds]
        if sum(sparse) + kinds.count("full_attention") < len(kinds):
            raise _unsupported("layer_types", "unknown layers")
    if not isinstance(sparse, list):
        raise config.missing("sparse_attention_config.sparse_attention_freq")
    sparse_layers = [layer for layer, is_on in enumerate(sparse[:layers]) if is_on]
    if not sparse_layers:
        return 0
    # vLLM and transformers ignore these two switches, but another engine may obey them.
    keys_only = section.get("sparse_disable_index_value", sparse)
    if section.get("use_sparse_attention") is False or not (
        isinstance(keys_only, list) and all(any(keys_only[n : n + 1]) for n in sparse_layers)
    ):
        raise _unsupported("sparse_attention_config", config_keys.INDEXER)
    size = section.get("sparse_index_dim")
    if size is None:
        return len(sparse_layers) * config.required("index_head_dim")
    return len(sparse_layers) * _whole_number("sparse_index_dim", size)


def _kv_heads(config: _Config) -> int:
    """Return the number of KV heads in a layer, over all ranks."""
    keys = config.keys
    if keys.get("multi_query_attention"):
        return config.required("multi_query_group_num")
    if keys.get("multi_query_attention") is False and config.family == "chatglm":
        return config.required(*_HEADS)
    if not keys.get("new_decoder_architecture"):
        if config.family in ("falcon", "gpt_bigcode") and "multi_query" not in keys:
            raise config.missing("multi_query")
        if keys.get("multi_query") or keys.get("attn_type") == "multiquery_attention":
            return 1
    if heads := config.number(*_KV_HEADS):
        return heads
    config.check_derivable(_KV_HEADS[0], _ALL_HEADS_FAMILIES)
    return config.required(*_HEADS)


def _head_size(config: _Config) -> int:
    """Return the number of values in one head's key, which must equal that in its value."""
    size = config.number(*_HEAD_SIZE)
    if size is None:
        config.check_derivable(_HEAD_SIZE[0], _DIVIDED_HEADS_FAMILIES)
        size, rest = divmod(config.required(*_HIDDEN), config.required(*_HEADS))
        if rest:
            raise config.missing(_HEAD_SIZE[0])
    unused = config.keys.get("use_mla") is False  # v_head_dim is a setting of latent attention.
    if config.keys.get("v_head_dim") not in (None, 0, size) and not unused:
        raise ValueError("v_head_dim differs from the size of a key; give --block-bytes instead")
    return size
