"""Finds the features in a Hugging Face config whose KV cache size kvferry cannot compute.

Configs carry many keys for features that are switched off, and they nest features in sections of
their own. So a key is judged by its value, at any depth. Vision and audio towers are skipped,
because they keep nothing in the language model's cache.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

# These describe the unsupported features in error messages.
RECURRENT = "recurrent layers"
CONVOLUTIONS = "convolutions with a state of their own"
CROSS_ATTENTION = "cross-attention"
INDEXER = "an indexer with a cache of its own"
SHARED = "layers that share their cache"
LOOPED = "layers that run more than once"
UNEQUAL = "unequal layers"

# These keys turn a feature on with any value that is not empty, zero or false.
_FEATURE_KEYS = {
    RECURRENT: r"(mamba|ssm|kda|lightning|recurrent)_.*|gated_delta.*|state_size|lru_width"
    r"|linear_(attn|attention|conv|key|head|num|layer)_.*|conv_L_cache|conv_layer_ids"
    r"|rescale_every",
    CONVOLUTIONS: r"(short_conv|sconv)_.*|use_sconv",
    CROSS_ATTENTION: r"is_encoder_decoder|add_cross_attention|cross_attention_layers",
    INDEXER: r"(.*_)?(indexer(_.*)?|index_(head_dim|dim|topk|n_heads|heads))|compress_ratios",
    SHARED: r"num_kv_shared_layers|kv_source_layers|kv_reuse_group|reuse_kv_layer_idx|use_cla",
    UNEQUAL: r"block_configs",
}
# These keys are counts or periods, and an ordinary model has them at one.
_COUNT_KEYS = {
    RECURRENT: r"full_attention_interval|layer_group_size|attn_layer_period",
    SHARED: r"key_value_group_size",
    LOOPED: r"total_ut_steps|loop_num|num_loops|n_recurrent_loops|[HL]_cycles",
}
# These keys list each layer's kind. MiniMax writes 1 for attention, and Nemotron-H writes "*".
_LAYER_KIND_KEYS = {
    *("layer_types", "layers_block_type", "block_types", "mixer_types", "attn_type_list"),
    "hybrid_override_pattern",
}
_ATTENTION_KIND = r"1|\*|attention|(full|global|local|(reference_)?sliding|chunked)(_attention)?"
# These prefixes and suffixes restate a size for some of the layers, as in swa_head_dim.
_SOME_LAYERS = r"(?<![a-z])(global|local|sliding|swa)_|_per_layer$"

# These keys describe something other than the language model, such as a vision tower.
_OTHER_MODELS = (
    r"(^|_)(vision|visual|vit|image|img|video|audio|speech|sound|codec|vq|talker|tts|token2wav"
    r"|code2wav|qformer|perceiver|resampler|projector|aligner|adapter|mtp|draft|eagle)(_|$)"
    r"|^(encoder(_config)?|(quantization|compression)_config|label2id|auto_map)$"
)
# A section with a model_type of its own describes another model, unless its name has one of these.
_PARTS_OF_A_LAYER = r"index|sparse|ssm|mamba|linear|attn|attention|mla"
# In these hybrid families each layer is of one kind. Others may run both kinds in every layer.
_ONE_KIND_PER_LAYER = r"granitemoehybrid|lfm2.*|qwen3_(next|5).*|nemotron_h|minimax.*|olmo_hybrid"


class Entry(NamedTuple):
    """One key of a config. `sections` holds the names of the objects that it is nested in."""

    sections: tuple[str, ...]
    key: str
    value: Any

    @property
    def name(self) -> str:
        """The key's dotted path, such as "text_config.head_dim"."""
        return ".".join((*self.sections, self.key))


def active_entries(
    section: Any, text_path: tuple[str, ...], sections: tuple[str, ...] = ()
) -> Iterator[Entry]:
    """Yield every key that is not switched off and does not describe another model.

    `text_path` names the sections that lead to the language model's own keys.
    """
    if isinstance(section, list):
        for index, item in enumerate(section):
            if isinstance(item, dict | list):
                yield from active_entries(item, text_path, (*sections, str(index)))
    if not isinstance(section, dict):
        return
    switched_off = _switched_off(section)
    for key, value in section.items():
        path = (*sections, key)
        if path != text_path[: len(path)] and (
            f"{key}_".startswith(switched_off) or _is_inactive(key, value)
        ):
            continue
        yield Entry(sections, key, value)
        yield from active_entries(value, text_path, path)


def unsupported_features(
    entries: list[Entry], family: str, layers: int
) -> Iterator[tuple[str, str]]:
    """Yield the name of each key that enables an unsupported feature, with that feature."""
    layer_kinds = {
        entry.name: entry.value
        for entry in entries
        if entry.key in _LAYER_KIND_KEYS and isinstance(entry.value, list | str)
    }
    # A list of every layer's kind overrules the settings of recurrent layers. Hybrid families
    # write those out even for a model that has only attention, as Granite 4.0 Micro does.
    kinds_are_listed = re.fullmatch(_ONE_KIND_PER_LAYER, family) and any(
        len(kinds) >= layers for kinds in layer_kinds.values()
    )
    for entry in entries:
        found = [
            feature
            for table, is_on in ((_FEATURE_KEYS, is_set), (_COUNT_KEYS, _is_above_one))
            for feature, pattern in table.items()
            if re.fullmatch(pattern, entry.key) and is_on(entry)
        ]
        if found and not (found[0] == RECURRENT and kinds_are_listed):
            yield entry.name, found[0]
    for name, kinds in layer_kinds.items():
        for kind in kinds:
            if not re.fullmatch(_ATTENTION_KIND, str(kind)):
                yield name, f"recurrent or unknown layers ({kind!r:.40})"


def unequal_layers(
    entries: list[Entry], text_path: tuple[str, ...], sizes: Mapping[str, int]
) -> Iterator[tuple[str, str]]:
    """Yield each key that makes some layers differ from the model's `sizes`, with the feature."""
    for entry in entries:
        if entry.sections[: len(text_path)] != text_path:
            continue  # The sizes that a multimodal wrapper states are not the language model's.
        key = re.sub(_SOME_LAYERS, "", entry.key)
        nested = entry.sections[len(text_path) :] not in ((), ("attn_config",))
        values = entry.value if isinstance(entry.value, list) else [entry.value]
        restates_a_size = key in sizes and (nested or key != entry.key)
        if key == "kv_lora_rank" and nested and key not in sizes and is_set(entry):
            yield entry.name, "latent attention in a section of its own"
        elif restates_a_size and any(value and value != sizes[key] for value in values):
            yield entry.name, UNEQUAL
        elif key == "skip" and "per_layer_config" in entry.sections and entry.value:
            yield entry.name, "layers that are skipped"


def _switched_off(section: dict[str, Any]) -> tuple[str, ...]:
    """Return the prefixes of keys that the section turns off, such as "cla_" for use_cla: false."""
    switches = (
        re.fullmatch(r"(?:use|enable)_(.+)|(.+)_enabled", key)
        for key, value in section.items()
        if value is False
    )
    return tuple(f"{switch[1] or switch[2]}_" for switch in switches if switch)


def _is_inactive(key: str, value: Any) -> bool:
    """Return whether a key describes another model, or is a section that switches itself off."""
    if re.search(_OTHER_MODELS, key):
        return True
    return isinstance(value, dict) and (
        (bool(value.get("model_type")) and not re.search(_PARTS_OF_A_LAYER, key))
        or any(value.get(switch) is False for switch in ("enable", "enabled"))
        or f"{key}_".startswith(_switched_off(value))
    )


def is_set(entry: Entry) -> bool:
    """Return whether a value turns its feature on. A list or a section does if any part does."""
    values = entry.value.values() if isinstance(entry.value, dict) else entry.value
    if not isinstance(entry.value, dict | list):
        values = [values]
    # Zero usually means off, but not where it is a layer's index.
    lists_layer_indices = isinstance(entry.value, list) and re.search(r"_(layers|ids)$", entry.key)
    if lists_layer_indices or entry.key.endswith("_idx"):
        return any(value is not None for value in values)
    return any(value and str(value).lower() != "none" for value in values)


def _is_above_one(entry: Entry) -> bool:
    return entry.value not in (None, 0, 1)
