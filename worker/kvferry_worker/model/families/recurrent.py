"""Sizes the families that mix attention with recurrent layers: Qwen, Kimi and Nemotron-H.

A recurrent layer's page is one whole state: the last inputs of a short convolution, and a matrix
for each head. vLLM puts enough tokens in a block to make a page of attention at least as large.
"""

import math
from typing import NamedTuple

from kvferry.validation.arguments import MAX_UINT32
from kvferry_worker.model import config_keys
from kvferry_worker.model.config import CURE, Config, unsupported, whole_number
from kvferry_worker.model.dtypes import DTYPE_BYTES, parse_dtype
from kvferry_worker.model.equal_layers import attention_sizes, latent_size, split_kv_heads
from kvferry_worker.model.layer_groups import (
    FULL_ATTENTION,
    RECURRENT_STATE,
    ModelCache,
    Page,
    group_by_layer,
    round_up,
)

_NO_CACHE = "no cache"
_KINDS = {
    **dict.fromkeys(("full_attention", "attention"), FULL_ATTENTION),
    **dict.fromkeys(("linear_attention", "mamba"), RECURRENT_STATE),
}
_NEMOTRON_KINDS = _KINDS | {"mlp": _NO_CACHE, "moe": _NO_CACHE}
_NEMOTRON_LETTERS = {"*": FULL_ATTENTION, "M": RECURRENT_STATE, "-": _NO_CACHE, "E": _NO_CACHE}

# The kernel of a gated delta network can save its state only at multiples of this many tokens.
_DELTA_NET_CHUNK_TOKENS = 64
# Beside recurrent layers, vLLM's blocks of latent attention grow in steps of at least this.
_LATENT_STEP_TOKENS = 128


class _Attention(NamedTuple):
    """One rank's share of a layer of attention. `text` describes the whole layer in a format."""

    kv_heads: int
    head_size: int
    token_values: int
    text: str


class _State(NamedTuple):
    """One rank's share of a recurrent state. With no `matrix_dtype`, all is in the model's."""

    convolution_values: int
    matrix_values: int
    matrix_dtype: str | None


def qwen3_next(config: Config, ranks: int, block_tokens: int, dtype: str) -> ModelCache:
    """Size Qwen3-Next, whose recurrent layers are gated delta networks."""
    return _qwen(config, ranks, block_tokens, dtype, None)


def qwen3_5(config: Config, ranks: int, block_tokens: int, dtype: str) -> ModelCache:
    """Size Qwen3.5, which is like Qwen3-Next but may give its state a dtype of its own."""
    return _qwen(
        config, ranks, block_tokens, dtype, _state_dtype(config, "mamba_ssm_dtype", "auto")
    )


def _qwen(
    config: Config, ranks: int, block_tokens: int, dtype: str, matrix_dtype: str | None
) -> ModelCache:
    layers = config.layer_count()
    if config.keys.get("layer_types") is None and (n := config.number("full_attention_interval")):
        kinds = [RECURRENT_STATE if (layer + 1) % n else FULL_ATTENTION for layer in range(layers)]
    else:
        kinds = config.per_layer("layer_types", _KINDS, layers)
    key_size = config.required("linear_key_head_dim")
    keys = _count_per_rank(config, "linear_num_key_heads", ranks) * key_size
    values = _count_per_rank(config, "linear_num_value_heads", ranks)
    values *= config.required("linear_value_head_dim")
    past_tokens = config.required("linear_conv_kernel_dim") - 1
    state = _State((2 * keys + values) * past_tokens, values * key_size, matrix_dtype)
    step_tokens = math.lcm(block_tokens, _DELTA_NET_CHUNK_TOKENS)
    return _hybrid(kinds, _attention(config, ranks), state, step_tokens, dtype)


def kimi(config: Config, ranks: int, block_tokens: int, dtype: str) -> ModelCache:
    """Size Kimi K3 and Kimi Linear, which mix latent attention with Kimi delta attention."""
    if config.keys.get("dsa_config") is not None:
        raise unsupported("dsa_config", config_keys.INDEXER)
    layers, section = config.layer_count(), config.section("linear_attn_config")
    if config.keys.get("layer_types") is not None:
        config.per_layer("layer_types", _KINDS, layers)
    numbers = section.keys.get("kda_layers")
    if not isinstance(numbers, list):
        raise section.missing("kda_layers")
    recurrent = {whole_number("each of kda_layers", number) for number in numbers}
    kinds = [RECURRENT_STATE if n + 1 in recurrent else FULL_ATTENTION for n in range(layers)]
    head_size = section.required("head_dim")
    width = _count_per_rank(section, "num_heads", ranks) * head_size
    past_tokens = section.required("short_conv_kernel_size") - 1
    state = _State(3 * width * past_tokens, width * head_size, "float32")
    size = latent_size(config)
    attention = _Attention(1, size, size, f"a latent of {size}")
    return _hybrid(kinds, attention, state, max(block_tokens, _LATENT_STEP_TOKENS), dtype)


def nemotron_h(config: Config, ranks: int, block_tokens: int, dtype: str) -> ModelCache:
    """Size Nemotron-H, in which each layer is Mamba 2, attention or only feed-forward."""
    if config.keys.get("sliding_window"):
        raise unsupported("sliding_window", "a sliding window beside recurrent layers")
    # The list says how many layers there are, whatever num_hidden_layers says.
    lists = [name for name in ("layer_types", "layers_block_type") if config.keys.get(name)]
    if lists:
        kinds = config.per_layer(lists[0], _NEMOTRON_KINDS)
    else:
        kinds = config.per_layer("hybrid_override_pattern", _NEMOTRON_LETTERS)
    state_size = config.required("ssm_state_size")
    width = _count_per_rank(config, "mamba_num_heads", ranks) * config.required("mamba_head_dim")
    # Older configs have the names that start with "mamba_", which then take precedence.
    groups_key = "mamba_n_groups" if config.number("mamba_n_groups") else "n_groups"
    groups = 1 if config.required(groups_key) == 1 else _count_per_rank(config, groups_key, ranks)
    past_tokens = (config.number("mamba_d_conv") or config.required("conv_kernel")) - 1
    state = _State(
        (width + 2 * groups * state_size) * past_tokens,
        width * state_size,
        _state_dtype(config, "mamba_ssm_cache_dtype", "float32"),
    )
    return _hybrid(kinds, _attention(config, ranks), state, block_tokens, dtype)


def _hybrid(
    kinds: list[str], attention: _Attention, state: _State, step_tokens: int, dtype: str
) -> ModelCache:
    """Return the cache of these layers, whose blocks hold a multiple of `step_tokens`."""
    if FULL_ATTENTION not in kinds:
        raise ValueError(f"the model has no layer of attention to set a block's tokens; {CURE}")
    # A state is never quantized with the cache. It stays in the model's 16 or 32 bits.
    model_bytes = max(DTYPE_BYTES[dtype], 2)
    matrix_bytes = DTYPE_BYTES[state.matrix_dtype] if state.matrix_dtype else model_bytes
    state_bytes = state.convolution_values * model_bytes + state.matrix_values * matrix_bytes
    token_bytes = attention.token_values * DTYPE_BYTES[dtype]
    page_bytes = round_up(state_bytes, step_tokens * token_bytes)
    if (tokens := page_bytes // token_bytes) > MAX_UINT32:
        raise ValueError(
            f"a state of {state_bytes} bytes would need blocks of {tokens} tokens, and a block"
            f" holds at most {MAX_UINT32}; check the sizes of the recurrent layers"
        )
    pages = [Page(kind, tokens, page_bytes) for kind in kinds if kind != _NO_CACHE]
    shape = (
        f"{kinds.count(FULL_ATTENTION)} layers, {attention.text};"
        f" {kinds.count(RECURRENT_STATE)} layers, a state of {state_bytes} bytes on each rank"
    )
    return ModelCache(
        len(kinds), attention.kv_heads, attention.head_size, shape, dtype, *group_by_layer(pages)
    )


def _attention(config: Config, ranks: int) -> _Attention:
    heads, size = attention_sizes(config)
    rank_heads = split_kv_heads(heads, ranks)
    return _Attention(rank_heads, size, 2 * rank_heads * size, f"{heads} KV heads of {size}")


def _count_per_rank(config: Config, name: str, ranks: int) -> int:
    """Return one rank's share of a count of heads that cannot be replicated."""
    count = config.required(name)
    if count % ranks:
        raise ValueError(
            f"{name} is {count}, which cannot be split evenly over {ranks} ranks; give --ranks a"
            f" divisor of {count}"
        )
    return count // ranks


def _state_dtype(config: Config, name: str, default: str) -> str | None:
    """Return the dtype that a key gives the state's matrices, or None for the model's own."""
    value = config.keys.get(name) or default
    if value not in ("auto", "float32", "float16", "bfloat16"):
        raise unsupported(name, f"a state of the dtype {value!r:.40}")
    return None if value == "auto" else parse_dtype(value)
