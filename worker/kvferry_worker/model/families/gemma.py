"""Sizes Gemma 4, whose sliding and full layers have different heads and may share their KV."""

from collections import Counter

from kvferry_worker.model import config_keys
from kvferry_worker.model.config import Config, unsupported, whole_number
from kvferry_worker.model.dtypes import DTYPE_BYTES
from kvferry_worker.model.equal_layers import split_kv_heads
from kvferry_worker.model.layer_groups import (
    FULL_ATTENTION,
    SLIDING_WINDOW,
    ModelCache,
    Page,
    group_by_layer,
)

_KINDS = {"full_attention": FULL_ATTENTION, "sliding_attention": SLIDING_WINDOW}
_SIZES = "num_key_value_heads", "head_dim"


def gemma_4(config: Config, ranks: int, block_tokens: int, dtype: str) -> ModelCache:
    """Size Gemma 4. Its last `num_kv_shared_layers` layers read the caches of earlier ones."""
    if config.keys.get("use_bidirectional_attention") == "all":
        raise unsupported("use_bidirectional_attention", "attention that is not causal")
    if config.keys.get("per_layer_config") is None:
        config.required("global_head_dim")
    layers = config.layer_count()
    kinds = config.per_layer("layer_types", _KINDS, layers)
    kinds[-1] = FULL_ATTENTION  # transformers makes it so, whatever the list says.
    shared = config.keys.get("num_kv_shared_layers")
    own = max(layers - whole_number("num_kv_shared_layers", shared), 0) if shared else layers
    if FULL_ATTENTION not in kinds[:own]:
        raise ValueError(
            f"num_kv_shared_layers is {shared} of {layers} layers, which leaves no layer of full"
            " attention with a cache of its own. For a draft model, give its target's config"
        )
    caches = list(zip(kinds, _layer_sizes(config, kinds), strict=True))[:own]
    window = config.required("sliding_window")
    pages = []
    for kind, (heads, size) in caches:
        page_bytes = block_tokens * 2 * split_kv_heads(heads, ranks) * size * DTYPE_BYTES[dtype]
        pages.append(Page(kind, block_tokens, page_bytes, window * (kind == SLIDING_WINDOW)))
    shape = "; ".join(
        f"{count} layers, {heads} KV heads of {size}"
        + (f", a window of {window}" if kind == SLIDING_WINDOW else "")
        for (kind, (heads, size)), count in sorted(Counter(caches).items())
    )
    heads, size = dict(caches)[FULL_ATTENTION]
    return ModelCache(
        layers, split_kv_heads(heads, ranks), size, shape, dtype, *group_by_layer(pages)
    )


def _layer_sizes(config: Config, kinds: list[str]) -> list[tuple[int, int]]:
    """Return each layer's number of KV heads and their size.

    A checkpoint gives those of its full layers in keys with "global" in their names, and
    transformers rewrites these as per_layer_config.
    """
    heads, size = map(config.required, _SIZES)
    if config.keys.get("per_layer_config") is None:
        count = config.keys.get("attention_k_eq_v") and config.number("num_global_key_value_heads")
        full = count or heads, config.required("global_head_dim")
        return [full if kind == FULL_ATTENTION else (heads, size) for kind in kinds]
    sizes = [(heads, size)] * len(kinds)
    section = config.section("per_layer_config")
    for index in section.keys:
        if not (index.isdecimal() and int(index) < len(kinds)):
            raise ValueError(f"per_layer_config has {index!r:.40}, which is not a layer's index")
        layer = section.section(index)
        for name in ("skip", "sliding_window", "v_head_dim"):
            if layer.keys.get(name):
                raise unsupported(f"per_layer_config.{index}.{name}", config_keys.UNEQUAL)
        sizes[int(index)] = layer.number(_SIZES[0]) or heads, layer.number(_SIZES[1]) or size
    if len(set(zip(kinds, sizes, strict=True))) > len(set(kinds)):
        raise unsupported("per_layer_config", "unequal layers of one kind")
    return sizes
