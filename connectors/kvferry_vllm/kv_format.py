"""Describes the bytes of vLLM's blocks as a kvferry `Format`."""

import platform
from typing import Any

import torch
from xxhash import xxh3_64_hexdigest

from kvferry import Format
from kvferry_vllm import ranks
from kvferry_vllm.layers import RECURRENT, Layers


def format_of(
    vllm_config: Any, kv_cache_config: Any, layers: Layers, kv_caches: dict[str, Any]
) -> Format:
    """Return the format of the engine's blocks, with no `model_id`. All ranks must call this.

    Disk pools record this text, so any change to it costs them their blocks.
    """
    model, cache_dtype = vllm_config.model_config, vllm_config.cache_config.cache_dtype
    layer_count, kv_heads = model.get_total_num_hidden_layers(), model.get_total_num_kv_heads()
    parallel = vllm_config.parallel_config
    order = _describe_block_layout(vllm_config, kv_cache_config, kv_caches)
    # There is too much to say of the layers in one field, and every stage must state the same.
    stages = ranks.gather_from_stages((order, _describe_layers(layers)))
    digest = xxh3_64_hexdigest(repr(stages).encode())
    split = f"tensor {parallel.tensor_parallel_size}"
    if parallel.pipeline_parallel_size > 1:
        split += f", pipeline {parallel.pipeline_parallel_size}, layers {digest}"
    is_uniform = all(group.block_tokens == layers.block_tokens for group in layers.groups)
    if layers.is_recurrent or not is_uniform or any(other != order for other, _ in stages):
        order = f"vLLM {kv_cache_config.kv_cache_layout} layers {digest}"
    return Format(
        dtype=str(model.dtype if cache_dtype == "auto" else cache_dtype).removeprefix("torch."),
        block_tokens=layers.block_tokens,
        shape=f"{layer_count} layers, {kv_heads} KV heads of {model.get_head_size()}",
        order=order,
        split=split,
    )


def _describe_block_layout(
    vllm_config: Any, kv_cache_config: Any, kv_caches: dict[str, Any]
) -> str:
    """Name everything that decides where in a block each value lies."""
    attention_layers = vllm_config.compilation_config.static_forward_context
    backends = {attention_layers[name].get_attn_backend().get_name() for name in kv_caches}
    # "in N" means that the attention kernel splits each of vLLM's blocks into N kernel blocks.
    kernel_blocks = max(map(len, kv_caches.values())) // kv_cache_config.num_blocks
    words = ["vLLM", kv_cache_config.kv_cache_layout, *sorted(backends), f"in {kernel_blocks}"]
    if next(iter(kv_caches.values())).device.type == "cpu":
        # vLLM's CPU kernels pack the K tensor to suit the processor.
        words += [platform.machine(), "amx" if torch.cpu._is_amx_tile_supported() else "vec"]
    return " ".join(words)


def _describe_layers(layers: Layers) -> list[object]:
    """List the layers that this rank has in each group, with the size or the shape of a page.

    The shape of a recurrent state varies within a page of the same size, for example with the
    number of speculative tokens.
    """
    return [
        [(name, spec.shapes, spec.dtypes) for name, spec in group.specs.items()]
        if group.manager == RECURRENT
        else [(name, spec.block_size, spec.page_size_bytes) for name, spec in group.specs.items()]
        for group in layers.groups
    ]
