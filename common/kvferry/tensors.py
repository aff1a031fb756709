"""Works out a layout from numpy arrays or torch tensors, without importing torch."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvferry import limits
from kvferry.errors import InvalidLayout, Unsupported
from kvferry.layout import Layout, Segment
from kvferry.sharing import SharedMapping, shared_mappings


@dataclass(frozen=True)
class _View:
    """Either kind of tensor, measured in bytes."""

    address: int
    item_bytes: int
    axes: list[tuple[int, int]]  # count and stride

    @property
    def end(self) -> int:
        return self.address + self.item_bytes + sum((n - 1) * stride for n, stride in self.axes)


def describe(tensors: Any, block_axis: int = 0) -> tuple[Layout, list[SharedMapping]]:
    """The layout of one tensor or several, and a mapping of each file that it refers to.

    Block i is each tensor's slice i along `block_axis`, in row-major order, joined in turn.
    """
    if isinstance(tensors, Mapping):
        tensors = tensors.values()
    views = [_view(tensor) for tensor in ([tensors] if hasattr(tensors, "shape") else tensors)]
    if not views or not all(-len(view.axes) <= block_axis < len(view.axes) for view in views):
        raise InvalidLayout(f"attaching needs one tensor or more, each with an axis {block_axis}")
    counts = sorted({view.axes[block_axis][0] for view in views})
    if len(counts) > 1:
        raise InvalidLayout(f"the tensors differ in length along axis {block_axis}: {counts}")

    mappings = shared_mappings()
    files: dict[tuple[int, int], SharedMapping] = {}
    segments: list[Segment] = []
    for index, view in enumerate(views):
        mapping = next((m for m in mappings if m.start <= view.address < view.end <= m.end), None)
        if mapping is None:
            raise InvalidLayout(
                f"tensor {index} is not in shared memory: allocate it with kvferry.shared_array,"
                " or call share_memory_() on a torch tensor"
            )
        files.setdefault(mapping.file, mapping)
        buffer = list(files).index(mapping.file)
        offset = mapping.offset + view.address - mapping.start
        for segment in _segments(view, block_axis, buffer, offset):
            _append_or_join(segments, segment)
        limits.SEGMENTS_PER_BLOCK.check(len(segments))
    limits.BUFFERS_PER_POOL.check(len(files))
    return Layout(counts[0], tuple(segments)), list(files.values())


def _view(tensor: Any) -> _View:
    if isinstance(tensor, np.ndarray):
        address, item_bytes, strides = tensor.ctypes.data, tensor.itemsize, tensor.strides
    elif not hasattr(tensor, "data_ptr"):
        raise InvalidLayout(f"{type(tensor).__name__} is not a numpy array or a torch tensor")
    elif tensor.device.type != "cpu":
        raise Unsupported(f"only ordinary memory can be attached, not a tensor on {tensor.device}")
    else:
        address, item_bytes = tensor.data_ptr(), tensor.element_size()
        strides = tuple(stride * item_bytes for stride in tensor.stride())
    if 0 in tensor.shape or any(stride < 0 for stride in strides):
        raise InvalidLayout("a tensor that is empty or runs backwards cannot be attached")
    return _View(address, item_bytes, list(zip(tensor.shape, strides, strict=True)))


def _segments(view: _View, block_axis: int, buffer: int, offset: int) -> Iterator[Segment]:
    axes = list(view.axes)
    blocks, block_stride = axes.pop(block_axis)
    length = view.item_bytes
    while axes and (axes[-1][0] == 1 or axes[-1][1] == length):
        length *= axes.pop()[0]
    limits.SEGMENTS_PER_BLOCK.check(math.prod(count for count, _ in axes))
    steps = ([index * stride for index in range(count)] for count, stride in axes)
    for position in itertools.product(*steps):
        yield Segment(buffer, offset + sum(position), block_stride if blocks > 1 else 0, length)


def _append_or_join(segments: list[Segment], segment: Segment) -> None:
    if segments:
        last = segments[-1]
        if (last.buffer, last.offset + last.length, last.stride) == segment[:3]:
            segments[-1] = last._replace(length=last.length + segment.length)
            return
    segments.append(segment)
