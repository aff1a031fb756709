"""Gets a model's real KV cache specs from vLLM 0.36, with no GPU and no weights.

vLLM's CPU build has no sparse attention, and chooses other block sizes than a GPU does. So this
module makes vLLM take the machine for an H100, and builds the model on torch's meta device. Only
the kernels, the device and the other ranks are stand-ins. vLLM's own code reads the config, chooses
the attention backends and the block size, and gives each layer's spec.

It needs vLLM's Python. Import it before anything else that imports vLLM, which picks its platform
only once. No model can run in that process afterwards, but vLLM's scheduler can.
"""

# ruff: noqa: E402

import sys
from unittest import mock

import torch

from tests.vllm import without_torchvision

_KERNELS = (
    *("_C_stable_libtorch", "_flashmla_C", "_flashmla_extension_C", "_flashkda_C"),
    *("vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"),
    "third_party.flashmla.flash_mla_interface",
    "model_executor.kernels.linear.cute_dsl.gemm_rs_ar",
)


def _pretend_to_have_an_h100():
    sys.modules.update({f"vllm.{name}": mock.MagicMock() for name in _KERNELS})
    torch.ops._C = torch.ops._flashkda_C = mock.MagicMock()
    torch.library.register_fake = mock.MagicMock()  # It would look for the kernels themselves.
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class H100(NonNvmlCudaPlatform):
        get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
        get_device_name = classmethod(lambda *_, **__: "NVIDIA H100")
        get_device_total_memory = classmethod(lambda *_, **__: 80 << 30)
        num_compute_units = classmethod(lambda *_, **__: 132)
        device_count = classmethod(lambda _: 64)
        is_pin_memory_available = classmethod(lambda _: False)
        is_cumem_allocator_available = classmethod(lambda _: True)

    vllm.platforms.current_platform = H100()
    from vllm.triton_utils import triton
    from vllm.utils import import_utils
    from vllm.vllm_flash_attn import flash_attn_interface

    triton.Config = lambda *_, **__: mock.MagicMock(num_stages=1)
    import_utils.has_deep_gemm = lambda: True
    flash_attn_interface.FA4_AVAILABLE = True
    without_torchvision.install()


_pretend_to_have_an_h100()

from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.worker import workspace
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs


class _GpuIsMeta(torch.overrides.TorchFunctionMode):
    """Puts on the meta device each tensor that is meant for the GPU."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        def redirect(value):
            is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
            return "meta" if is_gpu else value

        options = {name: redirect(value) for name, value in (options or {}).items()}
        return function(*map(redirect, arguments), **options)


def first_rank_of(ranks):
    """Let vLLM build layers as the first of `ranks` tensor-parallel workers."""

    def group(size):
        place = {"rank": 0, "rank_in_group": 0, "is_first_rank": True, "is_last_rank": size == 1}
        return mock.MagicMock(world_size=size, broadcast_object=lambda obj, src=0: obj, **place)

    groups = {name: group(ranks) for name in ("_WORLD", "_TP", "_EP")}
    groups |= {name: group(1) for name in ("_PP", "_DP", "_DCP", "_PCP")}
    return mock.patch.multiple(parallel_state, **groups)


def build_model(config):
    """Build the model and any draft model on the meta device, which registers their layers."""
    # This would set up buffers with the other ranks. It has no effect on the cache.
    config.attention_config.sparse_mla_shard_q = False
    cuda = {"Stream": mock.MagicMock(), "Event": mock.MagicMock(), "current_device": lambda: "meta"}
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch.accelerator, "current_device_index", return_value=0),
        mock.patch.object(workspace, "_manager", mock.MagicMock()),
        torch.device("meta"),
        _GpuIsMeta(),
    ):
        initialize_model(config)
        if speculative := config.speculative_config:
            layers = config.compilation_config.static_forward_context
            target_layers = set(layers)
            initialize_model(config, model_config=speculative.draft_model_config)
            for name in layers.keys() - target_layers:
                layers[name].is_draft_layer = True


def layer_specs(folder, **options):
    """Return the VllmConfig, and each layer's KVCacheLayerConfig by name, as one rank has them.

    `options` are those of vLLM's EngineArgs. A KVCacheLayerConfig has the layer's `spec` and its
    `manager_config`. Layers that keep no cache of their own are left out.
    """
    defaults = {"skip_tokenizer_init": True, "enforce_eager": True, "language_model_only": True}
    config = EngineArgs(model=str(folder), **defaults | options).create_engine_config()
    with set_current_vllm_config(config), first_rank_of(config.parallel_config.world_size):
        build_model(config)
        current_platform.update_block_size_for_backend(config)
        layers = get_kv_cache_layer_configs(config)
        modules = config.compilation_config.static_forward_context
        backends = [modules[name].get_attn_backend() for name in layers]
        layouts = [layout.name for layout in get_supported_kv_cache_layouts(backends)]
        resolve_kv_cache_layout(config, [layouts], layers.values())
    return config, layers


def plan_cache(config, layers, memory_bytes=1 << 40):
    """Group the layers as vLLM's engine does, and return the scheduler's and a worker's configs.

    The engine option `num_gpu_blocks_override` sets the number of blocks directly.
    """
    ranks = config.parallel_config.world_size
    with set_current_vllm_config(config):
        groups = kv_cache_planning.get_global_kv_cache_groups(config, [layers] * ranks)
        scheduler, workers = kv_cache_planning.plan_kv_cache(
            config, [layers] * ranks, [memory_bytes] * ranks, groups
        )
    config.cache_config.num_gpu_blocks = scheduler.num_blocks
    config.cache_config.block_size = min(g.block_size for g in groups if g.prefix_cacheable)
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(scheduler, config)
    alignment = kv_cache_utils.resolve_cache_hit_alignment_tokens(scheduler, config, *sizes)
    for cache in (scheduler, workers[0]):
        cache.hash_block_size, cache.cache_hit_alignment_tokens = sizes[1], alignment
    return scheduler, workers[0]
