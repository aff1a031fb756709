"""Checks SGLang's version. Importing this module is safe in any version."""

import sglang

from kvferry_engine.versions import SupportedVersions

_CACHE = "sglang.srt.mem_cache"
SUPPORTED = SupportedVersions(
    "SGLang",
    oldest=(1, 0),
    newest_tested=(1, 0),
    interface={
        f"{_CACHE}.hicache_storage": "PoolHitPolicy.TRAILING_PAGES PoolTransferResult l3_page_span",
        f"{_CACHE}.hicache_storage:HiCacheStorage": """
            batch_exists batch_exists_v2 batch_get_v1 batch_get_v2 batch_set_v1 batch_set_v2 clear
            close get_stats on_host_pools_registered rank_keyed_mha_drafts
            register_mem_host_pool_v2 register_mem_pool_host requires_rank_local_backup
        """,
        f"{_CACHE}.memory_pool_host": "LogicalHostPool",
        f"{_CACHE}.pool_host.common": "ShmHostTensorAllocator",
        f"{_CACHE}.pool_host.mamba": "MambaPoolHost",
        f"{_CACHE}.pool_host.mha": "MHATokenToKVPoolHost.get_page_buffer_meta",
        f"{_CACHE}.pool_host.page_interleave": "PageInterleaveHostPool",
        "sglang.srt.arg_groups.arg_utils": "namespace_of",
        "sglang.srt.runtime_context": """
            RuntimeContext.overrides_log attention_backends process_model_config publish_role
        """,
    },
)


def check_version() -> None:
    """Raise Unsupported if the backend cannot work in this SGLang. Warn if it is untested."""
    SUPPORTED.check(sglang.__version__)
