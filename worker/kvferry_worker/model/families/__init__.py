"""Sizes the model families whose layers differ, as vLLM 0.36 does on a Hopper GPU.

Each family has a function that lists its layers' pages and groups them. To add a family, write
that function, add a row to `_FAMILIES`, and add a case to tests/vllm/test_sizes.py.
"""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from kvferry_worker.model import config_keys
from kvferry_worker.model.config import Config, unsupported
from kvferry_worker.model.config_keys import CONVOLUTIONS, INDEXER, RECURRENT, SHARED
from kvferry_worker.model.dtypes import default_dtype, parse_dtype
from kvferry_worker.model.families import gemma, recurrent, sparse
from kvferry_worker.model.layer_groups import ModelCache, round_up

_VLLM_BLOCK_TOKENS = 64


class _Family(NamedTuple):
    """How to size a family.

    `size_cache` takes the config, the ranks, the block's tokens and the dtype. It accounts for
    `features`, and a config that enables any other is refused. The family's kernels need blocks
    of a multiple of `kernel_tokens`. With no --dtype, its cache has `dtype`, or else the model's.
    """

    size_cache: Callable[[Config, int, int, str], ModelCache]
    features: Collection[str]
    kernel_tokens: int = 16
    dtype: str | None = None


_FAMILIES = {
    r"qwen3_next": _Family(recurrent.qwen3_next, {RECURRENT}),
    r"qwen3_5(_moe)?(_text)?": _Family(recurrent.qwen3_5, {RECURRENT}),
    r"kimi_(k3|linear)": _Family(recurrent.kimi, {RECURRENT, CONVOLUTIONS}),
    r"nemotron_h": _Family(recurrent.nemotron_h, {RECURRENT}),
    r"gemma4(_unified)?(_text)?": _Family(gemma.gemma_4, {SHARED}),
    r"deepseek_v32|glm_moe_dsa": _Family(sparse.deepseek_v32, {INDEXER}, sparse.V32_KERNEL_TOKENS),
    r"deepseek_v4": _Family(sparse.deepseek_v4, {INDEXER}, sparse.V4_KERNEL_TOKENS, "fp8_e4m3"),
}
# A family's function checks the kinds in these lists itself.
_LAYER_LISTS = "layer_types", "layers_block_type", "hybrid_override_pattern"


def is_known(config: Config) -> bool:
    """Return whether the config is of one of these families."""
    return any(re.fullmatch(names, config.family) for names in _FAMILIES)


def size_cache(config: Config, ranks: int, block_tokens: int | None, dtype: str) -> ModelCache:
    """Return one rank's cache, or raise ValueError naming the key that prevents sizing it."""
    [family] = (row for names, row in _FAMILIES.items() if re.fullmatch(names, config.family))
    entries = [
        e for e in config.entries if e.key not in _LAYER_LISTS or e.sections != config.text_path
    ]
    for name, feature in config_keys.unsupported_features(entries, config.family, 1):
        if feature not in family.features:
            raise unsupported(name, feature)
    if dtype == "auto":
        # vLLM runs a float32 checkpoint in 16 bits, unless it is told otherwise.
        dtype = family.dtype or parse_dtype(default_dtype(config)).replace("float32", "bfloat16")
    tokens = round_up(block_tokens or _VLLM_BLOCK_TOKENS, family.kernel_tokens)
    return family.size_cache(config, ranks, tokens, parse_dtype(dtype))
