"""Makes SGLang's real host pools and storage backends without an engine. This needs SGLang."""

from typing import Any

import torch
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

PAGE_TOKENS = 64


def attention_pool(
    pages: int, layers: int, heads: int, layout: str = "page_first", allocator: str = "shm"
) -> Any:
    """Return a host pool of at least this many pages, for heads of 128 values in bfloat16."""
    layer = torch.zeros(PAGE_TOKENS, heads, 128, dtype=torch.bfloat16)
    addresses = torch.tensor([layer.data_ptr()] * layers, dtype=torch.uint64)
    on_device = info.KVBuffers(
        k=(layer,) * layers,
        v=(layer,) * layers,
        k_data_ptrs=addresses,
        v_data_ptrs=addresses,
        layout=info.KVBufferLayout.NHD,
    )
    shape = {"head_num": heads, "head_dim": 128, "v_head_dim": 128, "page_size": PAGE_TOKENS}
    return MHATokenToKVPoolHost(
        info.MHABufferInfo(buffers=on_device, dtype=layer.dtype, device=layer.device, **shape),
        host_to_device_ratio=pages,
        host_size=0,
        page_size=PAGE_TOKENS,
        layout=layout,
        pin_memory=False,
        allocator_type=allocator,
        device_capacity_tokens=PAGE_TOKENS,
        start_layer=0,
        end_layer=layers,
    )


def start_backend(
    backend: type, pools: dict[str, Any], extra_config: dict[str, object], **config: object
) -> Any:
    """Create a backend and register its host pools, as SGLang does. The main pool is called kv."""
    defaults = {
        **dict.fromkeys(["tp_rank", "pp_rank", "attn_cp_rank"], 0),
        **dict.fromkeys(["tp_size", "pp_size", "attn_cp_size"], 1),
        "is_mla_model": False,
        "enable_storage_metrics": True,
        "is_page_first_layout": pools["kv"].layout == "page_first",
        "model_name": "model",
    }
    storage = backend(HiCacheStorageConfig(extra_config=extra_config, **defaults | config))
    storage.register_mem_pool_host(pools["kv"])
    for name, pool in pools.items():
        storage.register_mem_host_pool_v2(pool, name)
    storage.on_host_pools_registered()
    return storage


def slots_of(pages: Any, slots_per_page: int = PAGE_TOKENS) -> Any:
    """Return the `host_indices` of these pages."""
    return (torch.tensor(pages)[:, None] * slots_per_page + torch.arange(slots_per_page)).ravel()
