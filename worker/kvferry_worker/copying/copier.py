"""One interface over every copy path. All give the same bytes, at any alignment and length."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from kvferry.ids import ID, Ids
from kvferry.layout import Layout
from kvferry_worker.copying import strided

try:
    from kvferry_worker.copying import _native

    _KERNELS = _native.kernels()
except ImportError:
    _KERNELS = ()

PATHS = (*_KERNELS, "numpy")  # fastest first
_ONLY_BLOCK = np.zeros(1, ID)

Span = tuple[object, Ids]  # a region and blocks of it, seen as one run of bytes


class Copier:
    def __init__(self, path: str = PATHS[0]) -> None:
        self.path = path
        self._copy: Callable[..., None] = (
            strided.copy if path == "numpy" else partial(_native.copy, _KERNELS.index(path))
        )

    @cached_property
    def caching(self) -> "Copier":
        """A copier for the same regions that leaves what it writes in the processor's cache, for
        bytes whose checksum comes next."""
        return self if self.path == "numpy" else Copier("portable")

    def region(self, buffers: Sequence[Any], layout: Layout) -> object:
        """Prepare memory for copying. The result keeps the buffers alive."""
        if self.path == "numpy":
            return strided.StridedRegion(buffers, layout)
        rows = np.array(layout.segments, np.uint64).tobytes()
        return _native.region(tuple(buffers), rows, layout.blocks)

    def copy(self, source: Span, target: Span, start: int, length: int) -> None:
        self._copy(*source, start, *target, start, length)

    def gather(self, source: Span, start: int, buffer: Any) -> None:
        """Fill a flat buffer from byte `start` of `source`."""
        self._copy(*source, start, *self.flat(buffer), 0, len(buffer))

    def scatter(self, buffer: Any, target: Span, start: int) -> None:
        self._copy(*self.flat(buffer), 0, *target, start, len(buffer))

    def flat(self, buffer: Any) -> Span:
        return self.region([buffer], Layout.split(1, len(buffer))), _ONLY_BLOCK
