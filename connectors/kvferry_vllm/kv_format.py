"""Describes vLLM's KV cache in kvferry's terms: its block size, layer groups and format."""

import platform
from typing import Any

import torch
from vllm.v1 import kv_cache_interface as specs

from kvferry import Format, FullAttention, SlidingWindow

FULL_ATTENTION_SPECS = specs.FullAttentionSpec, specs.MLAAttentionSpec


def block_tokens(kv_cache_config: Any) -> int:
    """Return the number of tokens in a block, which is the same in every layer group."""
    return int(kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size)


def blocks_for(tokens: int, block_tokens: int) -> int:
    """Return the number of blocks that hold `tokens`, counting a partial last block."""
    return -(-tokens // block_tokens)


def layer_groups(kv_cache_config: Any) -> list[FullAttention | SlidingWindow]:
    """Return the kind of attention in each of vLLM's KV cache groups."""
    groups: list[FullAttention | SlidingWindow] = []
    for group in kv_cache_config.kv_cache_groups:
        spec = next(iter(specs.iter_layer_specs(group.kv_cache_spec)))
        if isinstance(spec, FULL_ATTENTION_SPECS):
            groups.append(FullAttention())
        else:
            # After a hit on the whole prompt, vLLM computes the last token again. That token's
            # window starts one token earlier than the next token's would.
            groups.append(SlidingWindow(spec.sliding_window + 1))
    return groups


def format_of(vllm_config: Any, kv_cache_config: Any, kv_caches: dict[str, Any]) -> Format:
    """Return the format of the engine's blocks, with no `model_id`.

    Disk pools record this text, so any change to it makes them refuse the engine.
    """
    model, cache_dtype = vllm_config.model_config, vllm_config.cache_config.cache_dtype
    layers, kv_heads = model.get_total_num_hidden_layers(), model.get_total_num_kv_heads()
    return Format(
        dtype=str(model.dtype if cache_dtype == "auto" else cache_dtype).removeprefix("torch."),
        block_tokens=block_tokens(kv_cache_config),
        shape=f"{layers} layers, {kv_heads} KV heads of {model.get_head_size()}",
        order=_describe_block_layout(vllm_config, kv_cache_config, kv_caches),
        split=f"tensor {vllm_config.parallel_config.tensor_parallel_size}",
    )


def _describe_block_layout(
    vllm_config: Any, kv_cache_config: Any, kv_caches: dict[str, Any]
) -> str:
    """Name everything that decides where in a block each value lies."""
    attention_layers = vllm_config.compilation_config.static_forward_context
    backends = {attention_layers[name].get_attn_backend().get_name() for name in kv_caches}
    tensor = next(iter(kv_caches.values()))
    # "in N" means that the attention kernel splits each of vLLM's blocks into N kernel blocks.
    kernel_blocks = len(tensor) // kv_cache_config.num_blocks
    words = ["vLLM", kv_cache_config.kv_cache_layout, *sorted(backends), f"in {kernel_blocks}"]
    if tensor.device.type == "cpu":
        # vLLM's CPU kernels pack the K tensor to suit the processor.
        words += [platform.machine(), "amx" if torch.cpu._is_amx_tile_supported() else "vec"]
    return " ".join(words)
