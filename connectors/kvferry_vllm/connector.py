"""Implements vLLM's KV connector interface."""

from typing import Any

from vllm.config import kv_transfer
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
    SupportsHMA,
)

from kvferry_vllm.allocation import Allocator, contiguous_layout, needs_allocator
from kvferry_vllm.compatibility import check_supported
from kvferry_vllm.metadata import ConnectorMetadata, HandshakeMetadata, WorkerMetadata
from kvferry_vllm.scheduler_side import SchedulerSideConnector
from kvferry_vllm.settings import Settings
from kvferry_vllm.worker_side import WorkerSideConnector


class KvferryConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """The KV connector that vLLM loads. vLLM makes one in its scheduler, and one in each rank.

    Each instance owns either a `SchedulerSideConnector` or a `WorkerSideConnector`, and passes
    vLLM's calls on to it.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        settings = Settings.read(self._kv_transfer_config.kv_connector_extra_config)
        self._settings = settings.for_replica(vllm_config.parallel_config.data_parallel_index)
        check_supported(vllm_config, kv_cache_config, self._settings)
        self._allocator = Allocator()
        self._scheduler_side: SchedulerSideConnector
        self._to_close: list[SchedulerSideConnector | WorkerSideConnector] = []

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Ask for GPU memory that has a CUDA IPC handle. vLLM calls this from 0.34."""
        return kv_transfer.KVCacheAccess.LEGACY_IPC

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        """Return True, because the connector lets go of the KV cache's memory for each sleep."""
        return True

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        """Return True, because the connector's keys do not depend on vLLM's block hashes."""
        return True

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Ask for a layout in which a block is contiguous. vLLM declines if a backend lacks it."""
        return contiguous_layout(vllm_config)

    def shutdown(self) -> None:
        """Disconnect from kvferry, and stop any private daemons."""
        while self._to_close:
            self._to_close.pop().close()

    # Worker-side methods, which vLLM calls in each rank.

    def get_mem_pool_context(self) -> Allocator | None:
        """Return the context in which vLLM must allocate its KV cache, if it needs one."""
        return self._allocator if needs_allocator(self._vllm_config) else None

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        """Attach this rank's KV cache to its worker."""
        self._worker_side = WorkerSideConnector(
            self._vllm_config, self._kv_cache_config, self._settings, kv_caches
        )
        self._to_close.append(self._worker_side)

    def unregister_kv_caches(self) -> None:
        """Detach and free the KV cache, because the engine is going to sleep."""
        self._worker_side.detach()
        self._allocator.free()

    def restore_kv_caches(self) -> None:
        """Allocate and attach the KV cache again, because the engine is waking up."""
        self._allocator.restore()
        self._worker_side.attach()

    def get_handshake_metadata(self) -> HandshakeMetadata:
        """Return what the scheduler side needs to reach the same leader and pools."""
        return self._worker_side.handshake

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        """Report the loads that have ended.

        The scheduler side sees a load end, but vLLM takes that news only from its ranks. So the
        ranks repeat what the connector metadata says.
        """
        ended_loads = self._get_connector_metadata().ended_loads
        failed = {request_id for request_id, succeeded in ended_loads.items() if not succeeded}
        return KVConnectorTransferResults(finished_recving=set(ended_loads), failed_recving=failed)

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        """Return what this rank has to tell the scheduler side after a step, if anything."""
        return self._worker_side.finish_step(self._get_connector_metadata())

    def wait_for_save(self) -> None:
        """Wait for the draft model, if vLLM does not. vLLM calls this at the very end of a step."""
        self._worker_side.wait_for_draft_kv()

    def _do_nothing(self, *_: object, **__: object) -> None:
        """Ignore a hook of the forward pass, since workers copy whole blocks outside of it."""

    start_load_kv = wait_for_layer_load = save_kv_layer = _do_nothing

    # Scheduler-side methods.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], HandshakeMetadata]
    ) -> None:
        """Start the scheduler side, now that every rank has registered its KV cache."""
        # vLLM repeats the handshake each time that the engine wakes up.
        if hasattr(self, "_scheduler_side"):
            self._scheduler_side.resume(max(m.attachment_generation for m in metadata.values()))
            return
        self._scheduler_side = SchedulerSideConnector(
            self._vllm_config,
            self._kv_cache_config,
            self._kv_cache_manager,
            self._settings,
            handshake=metadata[0, 0],
            ranks=len(metadata),
        )
        self._to_close.append(self._scheduler_side)

    def on_new_request(self, request: Any) -> None:
        """Start the request's lookup, so that the answer is there when vLLM schedules it."""
        self._scheduler_side.on_new_request(request)

    def may_load_async(self, request: Any) -> bool:
        """Return whether the request may have a load, which vLLM can start before it has a slot."""
        return bool(self._kv_transfer_config.is_kv_consumer)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """Return how many more tokens can be loaded, and that any load is asynchronous."""
        tokens = self._scheduler_side.count_loadable_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        """Start loading into the blocks that vLLM has allocated for the request."""
        self._scheduler_side.on_blocks_allocated(request, blocks.blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> ConnectorMetadata:
        """Plan the stores of the step that is about to run, and return the ranks' metadata."""
        return self._scheduler_side.plan_step(scheduler_output.num_scheduled_tokens)

    def update_connector_output(self, connector_output: Any) -> None:
        """Act on what the ranks have reported after a step."""
        if metadata := connector_output.kv_connector_worker_meta:
            self._scheduler_side.on_worker_metadata(metadata)

    def request_finished_all_groups(
        self, request: Any, block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        """End the request, and return the `kv_transfer_params` of its response.

        vLLM may free the request's blocks at once, since each transfer has pinned those it needs.
        """
        return False, self._scheduler_side.on_request_finished(request)

    def has_pending_block_frees(self) -> bool:
        """Return whether blocks will be free so soon that vLLM should wait and not preempt."""
        return self._scheduler_side.will_free_blocks_soon()

    def has_pending_push_work(self) -> bool:
        """Return whether vLLM must keep stepping, so that open transfers are seen to end."""
        return self._scheduler_side.has_open_transfers()

    def reset_cache(self) -> bool:
        """Switch to a random salt, so that this engine shares no blocks until it restarts.

        Nothing is erased, and other engines still hit the blocks that were stored so far.
        """
        self._scheduler_side.reset()
        return True
