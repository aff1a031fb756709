"""vLLM's interface. It makes one of these in its scheduler, and one in each rank."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
    SupportsHMA,
)

from kvferry_vllm import memory, model
from kvferry_vllm.link import Link
from kvferry_vllm.messages import Greeting, News, Orders
from kvferry_vllm.prompts import Prompts
from kvferry_vllm.rank import Rank
from kvferry_vllm.scheduling import Scheduling
from kvferry_vllm.settings import Settings


class KvferryConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """vLLM's KV connector. It passes each call on to `Scheduling`, or in a rank to `Rank`."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.read(self._kv_transfer_config.kv_connector_extra_config)
        model.check_servable(vllm_config, kv_cache_config, self._settings)
        self._to_close: list[Link | Rank | Scheduling] = []

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        """Its memory has no CUDA IPC handle."""
        return False

    def shutdown(self) -> None:
        while self._to_close:
            self._to_close.pop().close()

    # In each rank

    def get_mem_pool_context(self) -> memory.SharedZeros | None:
        on_cpu = self._vllm_config.device_config.device_type == "cpu"
        return memory.SharedZeros() if on_cpu else None

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._rank = Rank(self._vllm_config, self._kv_cache_config, self._settings, kv_caches)
        self._to_close.append(self._rank)

    def get_handshake_metadata(self) -> Greeting:
        return self._rank.greeting

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        """vLLM hears of loads only from its ranks, so they repeat what the scheduler has seen."""
        loaded = self._get_connector_metadata().loaded
        failed = {name for name, arrived in loaded.items() if not arrived}
        return KVConnectorTransferResults(finished_recving=set(loaded), failed_recving=failed)

    def build_connector_worker_meta(self) -> News | None:
        return self._rank.obey(self._get_connector_metadata())

    def _leave_it_to_the_workers(self, *_: object, **__: object) -> None:
        """They copy whole blocks, between steps, on the scheduler's word."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _leave_it_to_the_workers

    # In the scheduler

    def set_xfer_handshake_metadata(self, metadata: dict[int, Greeting]) -> None:
        if hasattr(self, "_scheduling"):  # vLLM greets again whenever it wakes up
            return
        greeting, settings, cache = metadata[0], self._settings, self._kv_cache_config
        spec = {
            "block_tokens": model.block_tokens(cache),
            "layer_groups": model.layer_groups(cache),
        }
        link = Link(settings.connect(greeting.private), settings.group, greeting, **spec)
        self._to_close.append(link)
        self._scheduling = Scheduling(
            link,
            Prompts(
                greeting.identity, model.block_tokens(cache), model.hashes_media(self._vllm_config)
            ),
            self._kv_cache_manager,
            len(metadata),
            self._kv_transfer_config,
            settings.handoff_timeout,
        )
        self._to_close.append(self._scheduling)

    def on_new_request(self, request: Any) -> None:
        self._scheduling.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduling.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduling.allocated(request, blocks.blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduling.plan(scheduler_output.num_scheduled_tokens)

    def update_connector_output(self, connector_output: Any) -> None:
        if news := connector_output.kv_connector_worker_meta:
            self._scheduling.hear(news)

    def request_finished_all_groups(
        self, request: Any, block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        """Its blocks may go at once, since jobs hold their own."""
        return False, self._scheduling.finish(request)

    def has_pending_block_frees(self) -> bool:
        return self._scheduling.jobs.will_free_blocks()

    def has_pending_push_work(self) -> bool:
        return len(self._scheduling.jobs) > 0

    def reset_cache(self) -> bool:
        self._scheduling.reset()
        return True
