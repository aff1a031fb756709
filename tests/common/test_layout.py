import os
from multiprocessing import shared_memory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry import InvalidLayout, LimitExceeded, shared_array
from kvferry.memory.layout import Layout, Segment
from kvferry.memory.tensors import describe

segments = st.builds(
    Segment,
    st.integers(0, 1),
    st.integers(0, 60),
    st.sampled_from([0, 3, 8, 16]),
    st.integers(1, 5),
)


def block_from_files(layout, mappings, block):
    descriptors = [mapping.open() for mapping in mappings]
    try:
        return b"".join(
            os.pread(descriptors[s.buffer], s.length, s.offset + block * s.stride)
            for s in layout.segments
        )
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def numbered(*shape):
    array = shared_array(shape, np.uint16)
    array.flat = np.arange(array.size)
    return array


@settings(max_examples=1000)
@given(st.integers(1, 5), st.lists(segments, min_size=1, max_size=4))
def test_a_layout_passes_exactly_if_its_bytes_are_inside_and_apart(blocks, segments):
    sizes = [80, 100]
    used = [
        (s.buffer, s.offset + block * s.stride + byte)
        for s in segments
        for block in range(blocks)
        for byte in range(s.length)
    ]
    layout = Layout(blocks, tuple(segments))
    if len(set(used)) == len(used) and all(at < sizes[buffer] for buffer, at in used):
        layout.check(sizes)
    else:
        with pytest.raises(InvalidLayout, match=r"overlap|outside"):
            layout.check(sizes)


def test_a_large_interleaved_layout_is_judged_without_listing_its_pieces():
    apart = [Segment(0, 64 * index, 64_000, 64) for index in range(1000)]
    Layout(1_000_000, tuple(apart)).check([64 * 10**9])
    with pytest.raises(InvalidLayout, match="overlap"):
        Layout(1_000_000, (*apart, Segment(0, 65, 64_000, 1))).check([64 * 10**9])


@pytest.mark.parametrize(
    ("tensors", "axis", "segments"),
    [
        pytest.param(lambda: [numbered(5, 4, 8)], 0, 1, id="contiguous"),
        pytest.param(lambda: [numbered(5, 8) for _ in range(3)], 0, 3, id="a file per layer"),
        pytest.param(lambda: list(numbered(3, 2, 5, 8)), 1, 6, id="keys and values apart"),
        pytest.param(lambda: [numbered(2, 4, 5, 8)], -2, 8, id="per head"),
        pytest.param(lambda: [numbered(7, 3, 10)[1:6, :, :8]], 0, 3, id="padded"),
        pytest.param(lambda: list(numbered(5, 3, 8).swapaxes(0, 1)), 0, 1, id="layers within"),
        pytest.param(lambda: [numbered(5, 3, 4).swapaxes(1, 2)], 0, 12, id="transposed"),
    ],
)
def test_a_layout_describes_the_tensors_it_came_from(tensors, axis, segments):
    tensors = tensors()
    layout, mappings = describe(tensors, axis)
    assert (layout.blocks, len(layout.segments)) == (5, segments)
    for block in range(5):
        expected = b"".join(tensor.take(block, axis).tobytes() for tensor in tensors)
        assert block_from_files(layout, mappings, block) == expected


def test_memory_that_others_have_shared_is_found_too(tmp_path):
    mapped = np.memmap(tmp_path / "a file", np.uint8, "w+", offset=8200, shape=(4, 16))
    named = shared_memory.SharedMemory(create=True, size=64)
    named.unlink()
    array = np.ndarray((4, 16), np.uint8, named.buf)
    mapped[2], array[2] = 7, 9
    assert block_from_files(*describe({"a": mapped, "b": array}), 2) == b"\7" * 16 + b"\11" * 16


def test_shared_memory_needs_nothing_that_condas_python_lacks(monkeypatch):
    for name in ("os.memfd_create", "os.MFD_CLOEXEC", "fcntl.F_ADD_SEALS"):
        monkeypatch.delattr(name, raising=False)
    assert shared_array(3).tolist() == [0, 0, 0]


def test_torch_tensors_of_any_dtype_are_understood():
    torch = pytest.importorskip("torch")
    cache = torch.randn(3, 2, 5, 8).bfloat16().share_memory_()
    layout, mappings = describe(list(cache), 1)
    expected = cache[:, :, 4].contiguous().view(torch.uint8).numpy().tobytes()
    assert block_from_files(layout, mappings, 4) == expected
    with pytest.raises(InvalidLayout, match="share_memory_"):
        describe(torch.zeros(4, 4))


@pytest.mark.parametrize(
    ("tensors", "error", "cause"),
    [
        (lambda: np.zeros((4, 4)), InvalidLayout, "not in shared memory"),
        (lambda: [numbered(4, 4), numbered(5, 4)], InvalidLayout, "differ in length"),
        (lambda: numbered(4, 4)[::-1], InvalidLayout, "negative stride"),
        (list, InvalidLayout, "one tensor or more"),
        (lambda: [b"bytes"], InvalidLayout, "not a numpy, torch or CuPy array"),
        (lambda: numbered(1, 300, 300).swapaxes(1, 2), LimitExceeded, "segments_per_block"),
    ],
)
def test_tensors_that_cannot_be_attached_are_refused_with_the_cause(tensors, error, cause):
    with pytest.raises(error, match=cause):
        describe(tensors())
