"""How the SGLang backend cuts pages into blocks. None of this needs SGLang."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvferry import Unsupported
from kvferry_sglang.blocks import PageSegment, as_blocks, choose_block_bytes, page_size
from kvferry_sglang.hits import lengths_with_whole_window

LATENT, INDEX = [64 * 576 * 2 * 61], [64 * 132 * 61]
QWEN_KV, QWEN_STATE = [393_216] * 2, [37_748_736, 884_736]


def size_of(lengths):
    return page_size([PageSegment(0, length, length) for length in lengths])


@pytest.mark.parametrize(
    ("pools", "at_most", "block_bytes"),
    [
        ([LATENT], np.inf, 4_497_408),
        ([[100, 100]], np.inf, 200),
        ([LATENT, INDEX], np.inf, 562_176),
        ([QWEN_KV, QWEN_STATE], np.inf, 804_864),
        ([[3 << 18] * 2, [2 << 18] * 2], np.inf, 1 << 19),
        ([[4 << 20] * 2], 1 << 20, 1 << 20),
        ([[100, 100]], 10, 200),
    ],
)
def test_the_sizes_of_blocks_stay_as_stored_caches_have_them(pools, at_most, block_bytes):
    assert choose_block_bytes(list(map(size_of, pools)), at_most) == block_bytes


@given(st.lists(st.lists(st.integers(1, 300), min_size=1, max_size=3), min_size=1, max_size=3))
def test_the_blocks_of_a_page_cover_exactly_its_bytes(pools):
    pools = [[length * 512 for length in lengths] for lengths in pools]
    block_bytes = choose_block_bytes(list(map(size_of, pools)))
    for lengths in pools:
        memory = [np.zeros((3, length), np.uint8) for length in lengths]
        arrays = as_blocks(
            [PageSegment(m.ctypes.data, len(m[0]), len(m[0])) for m in memory], 3, block_bytes
        )
        assert sum(array.shape[1] for array in arrays) == block_bytes
        for array in arrays:
            np.split(array, 3)[1][:] += 1
        assert all((each == [[0], [1], [0]]).all() for each in memory)


def test_pages_with_gaps_between_them_are_never_cut():
    segments = [PageSegment(4096, 1 << 21, 1 << 20)]
    assert choose_block_bytes([page_size(segments), size_of([1 << 16])]) == 1 << 20
    with pytest.raises(Unsupported, match="cannot be cut"):
        as_blocks(segments, 1, 1 << 16)


@given(st.lists(st.booleans(), max_size=12), st.integers(1, 4))
def test_a_length_is_restorable_if_its_last_pages_are_cached(is_cached, window):
    lengths = range(1, len(is_cached) + 1)
    expected = {n for n in lengths if all(is_cached[max(n - window, 0) : n])}
    assert lengths_with_whole_window(np.array(is_cached, bool), window) == expected
