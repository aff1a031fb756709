"""Presents vLLM's KV cache as memory that a worker can attach, with each block as opaque bytes."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from kvferry import Unsupported


class _Segment(NamedTuple):
    """A contiguous range of block 0's bytes. Block n has the same range, n strides further on."""

    block_stride: int
    start: int
    end: int


def block_views(layers: Iterable[Any], num_blocks: int) -> list[Any]:
    """Return byte tensors of shape (blocks, bytes) that cover the layers' KV exactly once.

    The layers' own tensors cannot be attached, because those of different layer groups overlap.
    """
    layers = list(layers)
    allocations = len({layer.untyped_storage().data_ptr() for layer in layers})
    if allocations != 1:
        raise Unsupported(
            f"kvferry needs all layers' KV in one allocation, and this engine has {allocations}."
            " Serve this model without the connector"
        )
    segments = _merge({segment for layer in layers for segment in _segments_of(layer, num_blocks)})
    all_bytes = layers[0].new_empty(0, dtype=torch.uint8).set_(layers[0].untyped_storage())
    return [
        all_bytes.as_strided(
            (num_blocks, segment.end - segment.start), (segment.block_stride, 1), segment.start
        )
        for segment in segments
    ]


def offset_in_block(layer: Any, views: list[Any]) -> int | None:
    """Return where a layer's bytes start in a block of `views`, or None if they have gaps."""
    (segment, *others), position = _segments_of(layer, len(views[0])), 0
    for view in views:
        start = segment.start - view.storage_offset()
        if not others and 0 <= start < view.shape[1]:
            return int(position + start)
        position += view.shape[1]
    return None


def _merge(segments: Iterable[_Segment]) -> list[_Segment]:
    """Join the segments that touch or overlap, unless the result would reach the next block."""
    merged: list[_Segment] = []
    for segment in sorted(segments):
        if (
            merged
            and segment.block_stride == merged[-1].block_stride
            and segment.start <= merged[-1].end
            and segment.end - merged[-1].start <= segment.block_stride
        ):
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, segment.end))
        else:
            merged.append(segment)
    return merged


def _segments_of(layer: Any, num_blocks: int) -> Iterator[_Segment]:
    """Yield the ranges of bytes that block 0 occupies in one layer's tensor."""
    element_bytes = layer.element_size()
    # An attention kernel may split each of vLLM's blocks into several kernel blocks on axis 0.
    kernel_blocks = len(layer) // num_blocks
    block_shape = kernel_blocks, *layer.shape[1:]
    axes = sorted(
        (stride * element_bytes, count)
        for count, stride in zip(block_shape, layer.stride(), strict=True)
        if count > 1
    )
    # From the innermost outwards, an axis either lengthens the segment or repeats it after a gap.
    segment_bytes, offsets_by_axis = element_bytes, []
    for stride, count in axes:
        if stride == segment_bytes:
            segment_bytes *= count
        else:
            offsets_by_axis.append(range(0, count * stride, stride))
    block_stride = kernel_blocks * layer.stride(0) * element_bytes
    for offsets in itertools.product(*offsets_by_axis):
        start = layer.storage_offset() * element_bytes + sum(offsets)
        yield _Segment(block_stride, start, start + segment_bytes)
