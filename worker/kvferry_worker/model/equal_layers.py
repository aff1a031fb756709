"""Sizes the cache of a model in which every layer has the same attention, as most models do.

Disk pools record the sizes and the text that this gives, so they must not change.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from kvferry.types.shards import Shard
from kvferry_worker.model import config_keys
from kvferry_worker.model.config import CURE, LAYERS, Config, unsupported, whole_number
from kvferry_worker.model.dtypes import DTYPE_BYTES, default_dtype, parse_dtype
from kvferry_worker.model.layer_groups import FULL_ATTENTION, LayerGroup, ModelCache

# Each tuple lists the names that different model families use for the same key.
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


def size_cache(config: Config, ranks: int, block_tokens: int, dtype: str) -> ModelCache:
    """Return one rank's cache, or raise ValueError naming the key that prevents sizing it."""
    _check_supported(config)
    layers = _layers(config)
    # A layer caches `arrays` tensors: a latent, or else keys and values.
    if _uses_latent(config):
        arrays, heads, head_size = 1, 1, latent_size(config)
        shape = f"{layers} layers, a latent of {head_size}"
    else:
        arrays, (heads, head_size) = 2, attention_sizes(config)
        shape = f"{layers} layers, {heads} KV heads of {head_size}"
    rank_heads = split_kv_heads(heads, ranks)
    dtype = parse_dtype(default_dtype(config) if dtype == "auto" else dtype)
    index_values = _index_values(config, layers)
    if index_values and DTYPE_BYTES[dtype] != 2:
        raise ValueError(f"an engine gives the indexer's cache its own dtype, not {dtype}; {CURE}")
    values_per_token = layers * arrays * rank_heads * head_size + index_values
    block_bytes = values_per_token * block_tokens * DTYPE_BYTES[dtype]
    segments = 1 if index_values else layers * arrays  # The segments of a block must be equal.
    group = LayerGroup(FULL_ATTENTION, layers, block_tokens, 0, block_bytes)
    head_bytes = block_tokens * head_size * DTYPE_BYTES[dtype]
    shards = [
        Shard(layers=range(layers), heads=range(rank_heads), rows=arrays, head_bytes=head_bytes)
    ]
    if index_values:
        index_bytes = index_values * block_tokens * DTYPE_BYTES[dtype]
        shards.append(Shard(name="index", layers=range(1), head_bytes=index_bytes))
    cache = ModelCache(layers, rank_heads, head_size, shape, dtype, (group,), segments)
    return replace(cache, shards=tuple(shards), replicas=max(ranks // heads, 1))


def latent_size(config: Config) -> int:
    """Return the number of values that a layer of latent attention caches for a token."""
    sizes = {name: config.required(name) for name in ("kv_lora_rank", "qk_rope_head_dim")}
    _check_equal(config, sizes)
    return sum(sizes.values())


def attention_sizes(config: Config) -> tuple[int, int]:
    """Return the number of KV heads in a layer of attention, over all ranks, and their size."""
    heads, head_size = _kv_heads(config), _head_size(config)
    sizes = dict.fromkeys(_KV_HEADS, heads)
    sizes |= dict.fromkeys((*_HEAD_SIZE, "v_head_dim"), head_size)
    if not (config.number(*_KV_HEADS) and config.number(*_HEAD_SIZE)):
        # The query heads matter only when one of the other sizes is derived from them.
        sizes |= dict.fromkeys(_HEADS, config.number(*_HEADS) or 0)
    _check_equal(config, sizes)
    return heads, head_size


def split_kv_heads(heads: int, ranks: int) -> int:
    """Return one rank's number of KV heads. With more ranks than heads, heads are replicated."""
    if max(heads, ranks) % min(heads, ranks):
        raise ValueError(
            f"{heads} KV heads cannot be split evenly over {ranks} ranks; give --ranks a divisor or"
            f" a multiple of {heads}"
        )
    return max(heads // ranks, 1)


def _check_equal(config: Config, sizes: dict[str, int]) -> None:
    """Raise ValueError unless every layer has these values of these keys."""
    if found := next(config_keys.unequal_layers(config.entries, config.text_path, sizes), None):
        raise unsupported(*found)


def _check_supported(config: Config) -> None:
    """Raise ValueError if the config has an unsupported feature, or may have one by default."""
    if found := next(_unsupported_features(config), None):
        raise unsupported(*found)
    for families, names in _DECIDING_KEYS.items():
        if re.fullmatch(families, config.family) and all(config.keys.get(n) is None for n in names):
            raise config.missing(names[0])


def _unsupported_features(config: Config) -> Iterator[tuple[str, str]]:
    """Yield the name of each key that enables an unsupported feature, with that feature."""
    entries = config.entries
    if _is_minimax_m3(config):  # `_index_values` computes the size of its indexer.
        entries = [e for e in entries if not re.search(r"index|sparse|layer_types", e.name)]
    yield from config_keys.unsupported_features(entries, config.family, config.number(*LAYERS) or 1)
    if config.keys.get("conv_kernel_size"):  # In other sections, this key belongs to a projector.
        yield "conv_kernel_size", config_keys.CONVOLUTIONS
    for families, feature in _UNSUPPORTED_FAMILIES.items():
        if re.fullmatch(families, config.family):
            yield f"model_type {config.family}", feature


def _layers(config: Config) -> int:
    """Count the layers of attention. LongCat has two in each layer that `num_layers` counts."""
    names = f"{config.family} {config.keys.get('architectures')}"
    if "longcat" in names.lower() and (double_layers := config.number("num_layers")):
        return 2 * double_layers
    return config.required(*LAYERS)


def _uses_latent(config: Config) -> bool:
    """Return whether the model uses multi-head latent attention (MLA)."""
    if config.keys.get("use_mla") is False:
        return False
    if config.family.startswith("deepseek_v") and "kv_lora_rank" not in config.keys:
        raise config.missing("kv_lora_rank")
    return bool(config.keys.get("kv_lora_rank"))


def _is_minimax_m3(config: Config) -> bool:
    return config.family.startswith("minimax_m3")


def _index_values(config: Config, layers: int) -> int:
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
            raise unsupported("layer_types", "unknown layers")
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
        raise unsupported("sparse_attention_config", config_keys.INDEXER)
    size = section.get("sparse_index_dim")
    if size is None:
        return len(sparse_layers) * config.required("index_head_dim")
    return len(sparse_layers) * whole_number("sparse_index_dim", size)


def _kv_heads(config: Config) -> int:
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


def _head_size(config: Config) -> int:
    """Return the number of values in one head's key, which must equal that in its value."""
    size = config.number(*_HEAD_SIZE)
    if size is None:
        config.check_derivable(_HEAD_SIZE[0], _DIVIDED_HEADS_FAMILIES)
        size, rest = divmod(config.required(*_HIDDEN), config.required(*_HEADS))
        if rest:
            raise config.missing(_HEAD_SIZE[0])
    unused = config.keys.get("use_mla") is False  # v_head_dim is a setting of latent attention.
    if config.keys.get("v_head_dim") not in (None, 0, size) and not unused:
        raise ValueError(
            f"v_head_dim is {config.keys['v_head_dim']!r:.40}, which differs from a key's size of"
            f" {size}; give --block-bytes instead"
        )
    return size
