"""The worker-side connector, which runs in each of vLLM's ranks."""

import contextlib
from dataclasses import replace
from typing import Any

import torch

from kvferry_engine.attachment import AttachmentKeeper, PoolNames
from kvferry_engine.private_daemons import start_private_leader, start_private_worker
from kvferry_vllm import ranks, versions
from kvferry_vllm.identity import compute_identity
from kvferry_vllm.kv_format import format_of
from kvferry_vllm.layers import Layers
from kvferry_vllm.memory import block_views
from kvferry_vllm.metadata import ConnectorMetadata, HandshakeMetadata, WorkerMetadata
from kvferry_vllm.settings import Settings
from kvferry_vllm.shards import sharding_of
from kvferry_vllm.speculation import has_draft_kv


class WorkerSideConnector:
    """Keeps one rank's KV cache attached to its worker, and reports each step to the scheduler.

    It owns the rank's client, its attachment and any private daemons, until `close`. It starts no
    transfer and copies nothing. The thread that runs the model calls it.
    """

    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, settings: Settings, kv_caches: dict[str, Any]
    ) -> None:
        """Attach `kv_caches`, which has each layer's tensor. All ranks must call this together."""
        self._rank = rank = ranks.own_rank()
        layers = Layers(vllm_config, kv_cache_config)
        kv_format = format_of(vllm_config, kv_cache_config, layers, kv_caches)
        tensors = block_views(kv_caches.values(), kv_cache_config.num_blocks)
        layout = kv_cache_config.kv_cache_layout
        sharding = sharding_of(vllm_config, layout, layers, kv_caches, tensors, rank)
        self._must_wait_for_draft_kv = (
            tensors[0].is_cuda
            and has_draft_kv(vllm_config)
            and not versions.output_waits_for_draft_model()
        )
        self._reported_generation = 0
        with contextlib.ExitStack() as cleanup:
            handshake = _start_handshake(vllm_config, settings, cleanup) if rank == 0 else None
            self.handshake: HandshakeMetadata = ranks.broadcast(handshake)
            private_leader = self.handshake.private_leader
            if private_leader:
                parallel, device = vllm_config.parallel_config, tensors[0].device
                worker = start_private_worker(
                    private_leader,
                    settings,
                    rank=rank,
                    ranks=ranks.count(),
                    replica=parallel.data_parallel_index,
                    gpu=device.index if device.type == "cuda" else None,
                    engine_cache_bytes=sum(tensor.numel() for tensor in tensors),
                    local_replicas=_count_local_replicas(parallel),
                )
                cleanup.callback(worker.close)
            client = cleanup.enter_context(settings.connect(private_leader))
            self._attachment = AttachmentKeeper(
                client,
                self.handshake.pool_names,
                tensors,
                replace(kv_format, model_id=self.handshake.identity),
                group=settings.group,
                rank=rank,
                ranks=ranks.count(),
                layer_groups=[group.kind for group in layers.cache_groups],
                shards=sharding.shards,
                replicas=sharding.replicas,
            )
            cleanup.callback(self._attachment.close)
            self._cleanup = cleanup.pop_all()

    def finish_step(self, metadata: ConnectorMetadata) -> WorkerMetadata | None:
        """Start any fence that the scheduler asks for, and return what there is to report.

        The GPU may still be computing the step, and nothing here waits for it. Stores are safe only
        because vLLM delivers this report with the step's output, which does wait for the GPU.
        """
        self._attachment.request_generation(metadata.attachment_generation)
        report = WorkerMetadata()
        if metadata.step:
            report.ranks_by_step[metadata.step] = 1
        generation = self._attachment.attachment_generation
        if generation > self._reported_generation:
            report.generation_by_rank[self._rank] = self._reported_generation = generation
        return report if report.ranks_by_step or report.generation_by_rank else None

    def wait_for_draft_kv(self) -> None:
        """Block until the GPU has written the step's draft KV, unless the step's output waits."""
        if self._must_wait_for_draft_kv:
            torch.cuda.current_stream().synchronize()

    def detach(self) -> None:
        """Make the worker let go of the KV cache, until `attach`."""
        self._attachment.suspend()

    def attach(self) -> None:
        """Attach the KV cache again after `detach`."""
        self.handshake = replace(self.handshake, attachment_generation=self._attachment.resume())

    def close(self) -> None:
        """Detach the KV cache, disconnect, and stop this rank's private daemons."""
        self._cleanup.close()


def _count_local_replicas(parallel_config: Any) -> int:
    """Return how many engines like this one may share the machine's memory.

    vLLM hides a dense model's replicas from each other, so every visible GPU counts as in use.
    """
    engines_that_fit = int(torch.cuda.device_count()) // ranks.count()
    return max(int(parallel_config.data_parallel_size_local), engines_that_fit, 1)


def _start_handshake(
    vllm_config: Any, settings: Settings, cleanup: contextlib.ExitStack
) -> HandshakeMetadata:
    """Make rank 0's decisions, and start a private leader if the settings name no leader."""
    identity = compute_identity(vllm_config, settings)
    private_leader = None
    if not settings.leader:
        replica = vllm_config.parallel_config.data_parallel_index
        daemon, private_leader = start_private_leader(settings, replica)
        cleanup.callback(daemon.close)
    return HandshakeMetadata(identity, PoolNames.unique("vllm"), private_leader)
