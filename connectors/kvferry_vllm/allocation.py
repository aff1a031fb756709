"""Has vLLM allocate its KV cache in memory that a worker can map, and in a layout that suits it."""

from typing import Any

import numpy as np
import torch

from kvferry import shared_array
from kvferry.memory.cuda_remappable import RemappableMemory
from kvferry_vllm.versions import may_request_layout


class Allocator(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A context that makes vLLM allocate its KV cache in memory that a worker can map.

    It is needed on a CPU, and on a GPU in sleep mode. vLLM allocates the cache as `torch.zeros`
    of int8, so that is the one call that is replaced. vLLM cannot free the GPU memory that is
    allocated here, so the connector must call `free` and `restore` around each sleep.
    """

    def __init__(self) -> None:
        super().__init__()
        self._gpu_memory: list[RemappableMemory] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.zeros and kwargs.get("dtype") is torch.int8:
            device = torch.device(kwargs.get("device", "meta"))
            if device.type == "cpu":
                return torch.from_numpy(shared_array(args[0], np.int8))
            if device.type == "cuda":
                self._gpu_memory.append(RemappableMemory(device.index, args[0]))
                return torch.as_tensor(self._gpu_memory[-1], device=device)
        return function(*args, **kwargs)

    def free(self) -> None:
        """Give up the GPU memory, but keep its addresses."""
        for memory in self._gpu_memory:
            memory.unmap()

    def restore(self) -> None:
        """Put new GPU memory at the same addresses."""
        for memory in self._gpu_memory:
            memory.map()


def needs_allocator(vllm_config: Any) -> bool:
    """Return whether vLLM would otherwise allocate memory that no other process can map."""
    device_type = vllm_config.device_config.device_type
    uses_virtual_memory = device_type == "cuda" and vllm_config.model_config.enable_cumem_allocator
    return bool(device_type == "cpu" or uses_virtual_memory)


def contiguous_layout(vllm_config: Any) -> str | None:
    """Return the layout that keeps all layers of a block together, or None if it may not work.

    A block is then one copy for the worker, and not one for each layer.
    """
    # The CPU's attention backend has one layout, and vLLM would warn of a request for another.
    if vllm_config.device_config.device_type == "cpu" or not may_request_layout():
        return None
    # In this layout vLLM fails to start if a block is too long for its attention kernel. That can
    # be so when a recurrent state or the user has set the length.
    model = vllm_config.model_config
    if model.is_hybrid or vllm_config.cache_config.user_specified_block_size:
        return None
    return "BLHNC"
