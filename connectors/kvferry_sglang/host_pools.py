"""Finds where the pages of one of SGLang's host pools lie in memory, whatever its layout."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.hicache_storage import l3_page_span
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.common import ShmHostTensorAllocator
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from kvferry import InvalidRequest, Unsupported
from kvferry_sglang.blocks import PageSegment
from kvferry_sglang.settings import Settings


def has_bytes(pool: Any) -> bool:
    """Return whether a pool has memory. DeepSeek V4's main pool only numbers others' pages."""
    return not isinstance(pool, LogicalHostPool)


class HostPool:
    """Describes one of SGLang's host pools, and keeps its memory alive."""

    def __init__(self, name: str, pool: Any) -> None:
        """Find the pool's pages. Raise Unsupported if a worker could not copy them in place."""
        if not isinstance(pool.allocator, ShmHostTensorAllocator):
            raise Unsupported(
                f"SGLang's host pool {name} is not in shared memory, so kvferry cannot attach it."
                f' Start SGLang with "allocator": "shm" in {Settings.source}, and give that flag'
                " as inline JSON, since SGLang does not read this key from an @file"
            )
        self.name, self._pool = name, pool
        self.slots_per_page = l3_page_span(pool)
        self.page_count = pool.size // self.slots_per_page
        self.segments = self._find_segments()
        self.page_bytes = sum(segment.length for segment in self.segments)
        # This is all that decides the meaning of a page's bytes, besides the engine's identity.
        self.layout = (
            name,
            type(pool).__name__,
            pool.layout,
            self.slots_per_page,
            [segment.length for segment in self.segments],
        )

    def is_replicated(self, storage_config: Any) -> bool:
        """Return whether all tensor-parallel ranks have the same bytes in a page."""
        # These are split by head even in a model whose main KV is latent.
        is_split = isinstance(self._pool, MambaPoolHost | MHATokenToKVPoolHost)
        return bool(storage_config.is_rank_replicated) and not is_split

    def page_numbers(self, host_indices: Any, count: int) -> NDArray[np.int64]:
        """Return the numbers of `count` pages, given a tensor with all of their slots."""
        slots = host_indices.cpu().numpy()
        pages: NDArray[np.int64] = slots[:: self.slots_per_page] // self.slots_per_page
        whole_pages = pages[:, None] * self.slots_per_page + np.arange(self.slots_per_page)
        if len(pages) != count or not np.array_equal(slots, whole_pages.ravel()):
            raise InvalidRequest(
                f"{len(slots)} slots of host pool {self.name} are not {count} whole pages of"
                f" {self.slots_per_page}"
            )
        return pages

    def _find_segments(self) -> list[PageSegment]:
        """Work out the segments from the first two pages, and check them against the last page."""
        last = self.page_count - 1
        pieces = (self._pieces(page) for page in (0, min(1, last), last))
        segments = []
        for (address, length), (second, _), piece_of_last in zip(*pieces, strict=True):
            segments.append(segment := PageSegment(address, second - address or length, length))
            if piece_of_last != (address + last * segment.stride, length):
                raise Unsupported(
                    f"the pages of SGLang's host pool {self.name} do not lie at equal distances in"
                    f" the layout {self._pool.layout}. Try --hicache-mem-layout page_first"
                )
        return [segment for segment in segments if segment.length]

    def _pieces(self, page: int) -> list[tuple[int, int]]:
        """Return the address and the length of each contiguous piece of a page."""
        first = page * self.slots_per_page
        try:
            slots = torch.arange(first, first + self.slots_per_page)
            return list(zip(*self._pool.get_page_buffer_meta(slots), strict=True))
        except (ValueError, NotImplementedError) as error:
            # SGLang gives no addresses for some pools in layer_first, but has a view of the page.
            view = self._pool.get_data_page(first, flat=False)
            if view.untyped_storage().nbytes() >= self.page_count * view.nbytes:
                return list(_contiguous_pieces(view))
            raise Unsupported(
                f"kvferry cannot attach SGLang's host pool {self.name}, in the layout"
                f" {self._pool.layout}. SGLang says: {error}"
            ) from None


def _contiguous_pieces(view: Any) -> Iterator[tuple[int, int]]:
    if view.is_contiguous():
        yield view.data_ptr(), view.nbytes
    else:
        for row in view:
            yield from _contiguous_pieces(row)
