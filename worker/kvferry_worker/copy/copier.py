"""One interface over every copy path. All give the same bytes, at any alignment and length."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from kvferry.memory.layout import Layout
from kvferry.validation.ids import ID, Ids
from kvferry_worker.copy.cpu import strided
from kvferry_worker.copy.cuda.gpus import Gpus
from kvferry_worker.memory.host import allocate
from kvferry_worker.memory.region import Region, Span

try:
    from kvferry_worker.copy.cpu import _native

    _KERNELS = _native.kernels()
except ImportError:
    _KERNELS = ()

PATHS = (*_KERNELS, "numpy")  # fastest first
_STAGE_BYTES = 4 << 20
_ONLY_BLOCK = np.zeros(1, ID)


class Copier:
    def __init__(self, path: str = PATHS[0], gpus: Gpus | None = None) -> None:
        self.path = path
        self.gpus = gpus or Gpus()
        self._thread = threading.local()
        self._copy: Callable[..., None] = (
            strided.copy if path == "numpy" else partial(_native.copy, _KERNELS.index(path))
        )

    @cached_property
    def caching(self) -> "Copier":
        """A copier for the same regions that leaves what it writes in the processor's cache, for
        bytes whose checksum comes next."""
        return self if self.path == "numpy" else Copier("portable", self.gpus)

    def region(self, buffers: Sequence[Any], layout: Layout, lockable: bool = False) -> Region:
        region = Region(buffers, layout, lockable)
        if region.gpu is None and self.path == "numpy":
            region.prepared = strided.StridedRegion(buffers, layout)
        elif region.gpu is None:
            region.prepared = _native.region(tuple(buffers), layout.table.tobytes(), layout.blocks)
        return region

    def copy(self, source: Span, target: Span, start: int, length: int) -> None:
        """To or from a GPU, the range must be of whole blocks."""
        (ours, source_ids), (theirs, target_ids) = source, target
        if ours.gpu is None and theirs.gpu is None:
            self._copy(ours.prepared, source_ids, start, theirs.prepared, target_ids, start, length)
        else:
            size = ours.layout.block_bytes
            blocks = slice(start // size, (start + length) // size)
            spans = (ours, source_ids[blocks]), (theirs, target_ids[blocks])
            if not self.gpus.try_copy(*spans):
                self._copy_through_stage(*spans)

    def gather(self, source: Span, start: int, buffer: Any) -> None:
        """Fill a flat buffer from byte `start` of `source`, which is ordinary memory."""
        self._copy(source[0].prepared, source[1], start, *self._flat(buffer), 0, len(buffer))

    def scatter(self, buffer: Any, target: Span, start: int) -> None:
        self._copy(*self._flat(buffer), 0, target[0].prepared, target[1], start, len(buffer))

    def _copy_through_stage(self, source: Span, target: Span) -> None:
        size, stage = source[0].layout.block_bytes, getattr(self._thread, "stage", None)
        if stage is None or stage.layout.block_bytes != size:
            layout = Layout.split(blocks := max(_STAGE_BYTES // size, 1), size)
            stage = self._thread.stage = self.region([allocate(blocks * size)], layout, True)
        for first in range(0, len(source[1]), stage.layout.blocks):
            sources, targets = (ids[first:][: stage.layout.blocks] for _, ids in (source, target))
            staged = stage, np.arange(len(sources), dtype=ID)
            self.copy((source[0], sources), staged, 0, len(sources) * size)
            self.copy(staged, (target[0], targets), 0, len(sources) * size)

    def _flat(self, buffer: Any) -> tuple[object, Ids]:
        return self.region([buffer], Layout.split(1, len(buffer))).prepared, _ONLY_BLOCK
