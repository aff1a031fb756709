"""Derives a pool's layout from numpy, torch or CuPy arrays, without importing torch or CuPy."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvferry.errors import InvalidLayout, IoError, Unsupported
from kvferry.memory import cuda, cuda_virtual
from kvferry.memory.layout import Layout, Segment
from kvferry.memory.shared import SharedMapping, shared_mappings
from kvferry.validation import limits

Buffer = SharedMapping | cuda.Allocation | cuda_virtual.VirtualBuffer


@dataclass(frozen=True)
class _View:
    """A tensor's address and strides in bytes, whichever library it comes from."""

    address: int
    item_bytes: int
    axes: list[tuple[int, int]]  # The length and the stride of each axis.
    on_gpu: bool

    @property
    def end(self) -> int:
        return self.address + self.item_bytes + sum((n - 1) * stride for n, stride in self.axes)


def as_list(tensors: Any) -> list[Any]:
    """Return a list of tensors, given one tensor, an iterable of them or a mapping to them."""
    if hasattr(tensors, "shape") or not isinstance(tensors, Iterable):
        return [tensors]
    return list(tensors.values() if isinstance(tensors, Mapping) else tensors)


def describe(tensors: Any, block_axis: int = 0) -> tuple[Layout, list[Buffer]]:
    """Return the layout of one tensor or several, and the buffers that its segments refer to.

    Block i is slice i along `block_axis` of every tensor, each in row-major order, concatenated.
    """
    views = list(map(_view, as_list(tensors)))
    if not views or not all(-len(view.axes) <= block_axis < len(view.axes) for view in views):
        raise InvalidLayout(f"attaching needs one tensor or more, each with an axis {block_axis}")
    counts = sorted({view.axes[block_axis][0] for view in views})
    if len(counts) > 1:
        raise InvalidLayout(f"the tensors differ in length along axis {block_axis}: {counts}")

    buffers: dict[object, Buffer] = {}
    segments: list[Segment] = []
    for view, (identity, buffer, offset) in zip(views, _locate(views), strict=True):
        buffers.setdefault(identity, buffer)
        for segment in _segments(view, block_axis, list(buffers).index(identity), offset):
            _append_or_join(segments, segment)
        limits.SEGMENTS_PER_BLOCK.check(len(segments))
    limits.BUFFERS_PER_POOL.check(len(buffers))
    return Layout(counts[0], tuple(segments)), list(buffers.values())


def _locate(views: list[_View]) -> Iterator[tuple[object, Buffer, int]]:
    """Yield, for each view, its buffer's identity, that buffer, and the view's offset in it."""
    if any(view.on_gpu for view in views):
        try:
            yield from _locate_on_gpu(views)
        except IoError as error:
            raise InvalidLayout(f"the GPU's memory cannot be shared: {error}") from None
        return
    mappings = shared_mappings()
    for index, view in enumerate(views):
        mapping = next((m for m in mappings if m.start <= view.address < view.end <= m.end), None)
        if mapping is None:
            raise InvalidLayout(
                f"tensor {index} is not in shared memory: allocate it with kvferry.shared_array,"
                " or call share_memory_() on a torch tensor"
            )
        yield mapping.file, mapping, mapping.offset + view.address - mapping.start


def _locate_on_gpu(views: list[_View]) -> Iterator[tuple[object, Buffer, int]]:
    """Do the work of `_locate` for GPU memory, which is shared by IPC handle or by descriptor."""
    ordinal, *others = {cuda.ordinal_of(view.address) for view in views if view.on_gpu}
    if others or not all(view.on_gpu for view in views):
        raise InvalidLayout("a pool's tensors must lie on one device; attach a pool for each")
    virtual = [view for view in views if not cuda.has_ipc_handle(ordinal, view.address)]
    if not virtual:
        for view in views:
            allocation = cuda.export(ordinal, view.address)
            yield allocation.start, allocation, view.address - allocation.start
        return
    buffer = cuda_virtual.find_allocations(ordinal, [(view.address, view.end) for view in virtual])
    if len(virtual) < len(views):
        raise InvalidLayout(
            "some tensors come from cudaMalloc and others from cuMemCreate: allocate them all in"
            " one way, or attach a pool for each kind"
        )
    for view in views:
        yield "the only buffer", buffer, buffer.offset_of(view.address)


def _view(tensor: Any) -> _View:
    if isinstance(tensor, np.ndarray):
        address, item_bytes, strides = tensor.ctypes.data, tensor.itemsize, tensor.strides
        on_gpu = False
    elif hasattr(tensor, "data_ptr"):
        if tensor.device.type not in ("cpu", "cuda"):
            raise Unsupported(f"a tensor on {tensor.device} cannot be attached")
        address, item_bytes = tensor.data_ptr(), tensor.element_size()
        strides = tuple(stride * item_bytes for stride in tensor.stride())
        on_gpu = tensor.device.type == "cuda"
    elif interface := getattr(tensor, "__cuda_array_interface__", None):
        address, item_bytes = interface["data"][0], np.dtype(interface["typestr"]).itemsize
        on_gpu = True
        dense = (item_bytes * math.prod(tensor.shape[n + 1 :]) for n in range(len(tensor.shape)))
        strides = interface.get("strides") or tuple(dense)
    else:
        raise InvalidLayout(f"{type(tensor).__name__} is not a numpy, torch or CuPy array")
    if 0 in tensor.shape or any(stride < 0 for stride in strides):
        raise InvalidLayout("a tensor that is empty or has a negative stride cannot be attached")
    return _View(address, item_bytes, list(zip(tensor.shape, strides, strict=True)), on_gpu)


def _segments(view: _View, block_axis: int, buffer: int, offset: int) -> Iterator[Segment]:
    """Yield one segment for each contiguous piece of a block of the tensor."""
    axes = list(view.axes)
    blocks, block_stride = axes.pop(block_axis)
    length = view.item_bytes
    # Trailing axes that are contiguous in memory belong to a single piece.
    while axes and (axes[-1][0] == 1 or axes[-1][1] == length):
        length *= axes.pop()[0]
    limits.SEGMENTS_PER_BLOCK.check(math.prod(count for count, _ in axes))
    steps = ([index * stride for index in range(count)] for count, stride in axes)
    for position in itertools.product(*steps):
        yield Segment(buffer, offset + sum(position), block_stride if blocks > 1 else 0, length)


def _append_or_join(segments: list[Segment], segment: Segment) -> None:
    """Append `segment`, or extend the last segment if the two are adjacent in every block."""
    if segments:
        last = segments[-1]
        if (last.buffer, last.offset + last.length, last.stride) == segment[:3]:
            segments[-1] = last._replace(length=last.length + segment.length)
            return
    segments.append(segment)
