"""vLLM's KV cache as memory that can be attached. Its blocks are taken as opaque bytes."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from kvferry import Unsupported, shared_array


class SharedZeros(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """While vLLM allocates its cache: zeroed bytes on the CPU come from shared memory."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        on_cpu = torch.device(kwargs.get("device", "meta")).type == "cpu"
        if function is torch.zeros and on_cpu and kwargs.get("dtype") is torch.int8:
            return torch.from_numpy(shared_array(args[0], np.int8))
        return function(*args, **kwargs)


def as_blocks(layers: Iterable[Any], blocks: int) -> list[Any]:
    """Views of blocks by bytes that cover every layer once, though layer groups overlay."""
    layers = list(layers)
    if len({layer.untyped_storage().data_ptr() for layer in layers}) != 1:
        raise Unsupported("kvferry needs all layers' KV in one allocation, as vLLM 0.33 has it")
    joined: list[list[int]] = []
    for stride, start, end in sorted({run for layer in layers for run in _runs(layer, blocks)}):
        last = joined[-1] if joined else None
        if last and last[0] == stride and start <= last[2] and end - last[1] <= stride:
            last[2] = max(last[2], end)
        else:
            joined.append([stride, start, end])
    whole = layers[0].new_empty(0, dtype=torch.uint8).set_(layers[0].untyped_storage())
    return [whole.as_strided((blocks, end - at), (stride, 1), at) for stride, at, end in joined]


def _runs(layer: Any, blocks: int) -> Iterator[tuple[int, int, int]]:
    """Of block 0: the stride between blocks, and where each run of its bytes starts and ends."""
    size, parts = layer.element_size(), len(layer) // blocks  # a kernel may split a block
    axes = zip((parts, *layer.shape[1:]), layer.stride(), strict=True)
    length, steps = size, []
    for stride, count in sorted((stride * size, count) for count, stride in axes if count > 1):
        if stride == length:
            length *= count
        else:
            steps.append(range(0, count * stride, stride))
    for position in itertools.product(*steps):
        start = layer.storage_offset() * size + sum(position)
        yield parts * layer.stride(0) * size, start, start + length
