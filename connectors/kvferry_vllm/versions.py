"""Checks vLLM's version, and hides how the supported versions differ from each other.

No other module of the connector asks which version it runs in. Importing this one is safe in any
version, so the package checks the version before it imports the rest.
"""

from dataclasses import dataclass
from typing import Any

import vllm

from kvferry_engine.versions import SupportedVersions, parse_version

OLDEST, NEWEST_TESTED = (0, 33), (0, 36)

_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
# The connector overrides or calls each of these.
_INTERFACE = {
    _BASE: """
        KVConnectorHandshakeMetadata KVConnectorMetadata KVConnectorTransferResults
        KVConnectorWorkerMetadata SupportsHMA.request_finished_all_groups
    """,
    f"{_BASE}:KVConnectorBase_V1": """
        bind_kv_cache_manager build_connector_meta build_connector_worker_meta
        get_handshake_metadata get_mem_pool_context get_num_new_matched_tokens
        get_required_kvcache_layout get_transfer_results has_pending_block_frees
        has_pending_push_work kv_cache_access may_load_async on_new_request register_kv_caches
        reset_cache restore_kv_caches set_xfer_handshake_metadata_pp_aware
        supports_lookahead_block_hashes supports_sleep_mode unregister_kv_caches
        update_connector_output update_state_after_alloc wait_for_save
    """,
    "vllm.config": "VllmConfig.num_prefill_lookahead_tokens",
    "vllm.config.kv_transfer": "KVCacheAccess.LEGACY_IPC",
    "vllm.config.utils": "get_field normalize_value",
    "vllm.distributed.parallel_state": "get_pp_group get_tp_group",
    "vllm.v1.core.block_pool:BlockPool": "free_blocks get_cached_block touch",
    "vllm.v1.core.kv_cache_manager:KVCacheManager": "get_blocks",
    "vllm.v1.kv_cache_interface:KVCacheGroup": "block_size kv_cache_specs manager_config",
    "vllm.v1.request:Request": "skip_reading_external_kv update_block_hashes",
}

# Up to 0.34 the class of a layer's spec tells its kind. Later, the class of its manager does.
_MANAGER_OF_SPEC = {
    "FullAttentionSpec": "FullAttentionManager",
    "MLAAttentionSpec": "FullAttentionManager",
    "SlidingWindowSpec": "SlidingWindowManager",
    "SlidingWindowMLASpec": "SlidingWindowManager",
    "ChunkedLocalAttentionSpec": "ChunkedLocalAttentionManager",
    "MambaSpec": "MambaManager",
    "CircularBufferSpec": "CircularBufferManager",
}
KNOWN_SPECS = {*_MANAGER_OF_SPEC, "AttentionSpec"}


@dataclass(frozen=True)
class KVCacheGroup:
    """One of vLLM's KV cache groups, as every version can describe it."""

    # The name of the class that allocates its blocks, such as "SlidingWindowManager".
    manager: str
    # An object with the manager's parameters, such as `sliding_window`.
    params: Any
    block_tokens: int
    # The spec of each layer, by name. A pipeline stage sees only its own layers.
    specs: dict[str, Any]


def check_version() -> None:
    """Raise Unsupported if the connector cannot work in this vLLM. Warn if it is untested."""
    SupportedVersions("vLLM", OLDEST, NEWEST_TESTED, _INTERFACE).check(vllm.__version__)


def read_groups(kv_cache_config: Any) -> list[KVCacheGroup]:
    """Return the engine's KV cache groups, in the order of its block tables."""
    read = _read_group if _installed() >= (0, 35) else _read_group_of_specs
    return [read(group) for group in kv_cache_config.kv_cache_groups]


def allows_external_kv(request: Any) -> bool:
    """Return whether vLLM lets the request use KV from outside, and need not compute each token."""
    if _installed() >= (0, 34):
        return not request.skip_reading_external_kv
    return not request.skip_reading_prefix_cache


def allow_another_load(request: Any) -> None:
    """Let a request whose load has failed load again, such as the blocks before a damaged one.

    vLLM 0.36 forbids that, in case a connector reports the same bad hit for ever. `CachedRequest`
    stops after two failures.
    """
    request.has_failed_kv_load = False


def output_waits_for_draft_model() -> bool:
    """Return whether a step's output reaches the scheduler only after its draft KV is written."""
    return _installed() >= (0, 36)


def may_request_layout() -> bool:
    """Return whether the connector may ask for a KV cache layout other than vLLM's default.

    kvferry 0.1.0 ran in vLLM up to 0.34 and took the default, which its disk pools have recorded.
    """
    return _installed() >= (0, 35)


def _installed() -> tuple[int, ...]:
    return parse_version(vllm.__version__)


def _read_group(group: Any) -> KVCacheGroup:
    manager, params = group.manager_cls.__name__, group.manager_config.params
    return KVCacheGroup(manager, params, group.block_size, group.kv_cache_specs)


def _read_group_of_specs(group: Any) -> KVCacheGroup:
    spec = group.kv_cache_spec
    # A group whose layers differ in width has a wrapper with the spec of each layer.
    specs = getattr(spec, "kv_cache_specs", dict.fromkeys(group.layer_names, spec))
    first = next(iter(specs.values()), spec)
    name = type(first).__name__
    return KVCacheGroup(_MANAGER_OF_SPEC.get(name, name), first, spec.block_size, specs)
