"""The CPU copy kernels, checked against a byte-by-byte copy in Python."""

import shutil
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.daemon import free_memory
from kvferry.memory.layout import Layout, Segment
from kvferry.validation.ids import as_ids
from kvferry_worker.copy.copier import PATHS, Copier
from kvferry_worker.memory import host

native = pytest.mark.skipif(PATHS == ("numpy",), reason="the C extension was not built")
BLOCKS = 4


@st.composite
def regions(draw, block_bytes):
    """Draw a layout with odd alignments and gaps, together with the sizes of its two buffers."""
    if draw(st.booleans()):
        count = draw(st.sampled_from([n for n in (1, 2, 3, 4, 6) if block_bytes % n == 0]))
        lengths, gaps = [block_bytes // count] * count, st.just(draw(st.integers(0, 70)))
        buffers = st.just(0)
    else:
        cuts = sorted({0, block_bytes, *draw(st.lists(st.integers(0, block_bytes), max_size=5))})
        lengths, gaps, buffers = np.diff(cuts).tolist(), st.integers(0, 70), st.integers(0, 1)
    sizes, segments = [1, 1], []
    for length in lengths:
        buffer, stride = draw(buffers), length + draw(gaps)
        segments.append(Segment(buffer, sizes[buffer] + draw(gaps), stride, length))
        sizes[buffer] = segments[-1].end(BLOCKS)
    order = draw(st.sampled_from([1, -1]))
    return Layout(BLOCKS, tuple(segments[::order])), sizes


def byte_positions(layout, ids):
    """Return the buffer and the offset of every byte of these blocks, in order."""
    return [
        (s.buffer, s.offset + block * s.stride + byte)
        for block in ids
        for s in layout.segments
        for byte in range(s.length)
    ]


@pytest.mark.parametrize("path", PATHS)
@settings(max_examples=150)
@given(st.data())
def test_every_path_copies_as_plain_python_does_and_touches_nothing_else(path, data):
    block_bytes = data.draw(st.integers(1, 600) | st.integers(600, 9000) | st.just(12288))
    (source, source_sizes), (target, target_sizes) = (data.draw(regions(block_bytes)) for _ in "st")
    target_ids = data.draw(st.permutations(range(BLOCKS)))[: data.draw(st.integers(1, BLOCKS))]
    source_ids = [data.draw(st.integers(0, BLOCKS - 1)) for _ in target_ids]
    total = len(target_ids) * block_bytes
    start = data.draw(st.just(0) | st.integers(0, total - 1))
    length = data.draw(st.just(total - start) | st.integers(1, total - start))
    random = np.random.default_rng(0)
    sources, targets = (
        [bytearray(random.bytes(size)) for size in sizes] for sizes in (source_sizes, target_sizes)
    )

    expected = [bytearray(buffer) for buffer in targets]
    pairs = list(
        zip(byte_positions(source, source_ids), byte_positions(target, target_ids), strict=True)
    )
    for (from_buffer, from_at), (to_buffer, to_at) in pairs[start : start + length]:
        expected[to_buffer][to_at] = sources[from_buffer][from_at]

    copier = Copier(path)
    spans = (
        (copier.region(sources, source), as_ids(source_ids)),
        (copier.region(targets, target), as_ids(target_ids)),
    )
    copier.copy(*spans, start, length)
    assert targets == expected

    gathered = bytearray(length)
    copier.gather(spans[0], start, gathered)
    assert gathered == bytes(sources[b][at] for (b, at), _ in pairs[start : start + length])
    copier.scatter(bytes(length), spans[1], start)
    for _, (buffer, at) in pairs[start : start + length]:
        expected[buffer][at] = 0
    assert targets == expected


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no compiler")
def test_the_extension_is_built_where_there_is_a_compiler():
    assert PATHS[-2:] == ("portable", "numpy")


@native
@pytest.mark.parametrize(
    "segment",
    [(0, 1, 16, 16), (0, 0, 17, 16), (1, 0, 16, 16), (0, 0, 16, 0), (0, 16, (2**64 - 1) // 3, 1)],
)
def test_the_extension_checks_a_layout_itself(segment):
    with pytest.raises(ValueError, match="segment"):
        Copier().region([bytearray(64)], Layout(4, (Segment(*segment),)))


@native
@pytest.mark.parametrize(
    ("ids", "start", "length"), [([0, 4], 0, 32), ([0], 0, 17), ([0], 16, 1), ([0], -1, 2)]
)
def test_the_extension_checks_ids_and_ranges_itself(ids, start, length):
    copier, buffer = Copier(), bytearray(64)
    with pytest.raises(ValueError, match=r"range|outside"):
        copier.scatter(
            b"x" * length, (copier.region([buffer], Layout.split(4, 16)), as_ids(ids)), start
        )
    assert not any(buffer)


@native
def test_the_extension_does_not_write_to_read_only_memory():
    copier = Copier()
    with pytest.raises(ValueError, match="read-only"):
        copier.scatter(b"x", (copier.region([bytes(16)], Layout.split(1, 16)), as_ids([0])), 0)


@native
def test_the_extension_releases_the_gil_while_it_copies():
    copier, blocks, size = Copier(), 2048, 1 << 20
    ones, target = np.ones(size, np.uint8), np.zeros(2 * size, np.uint8)
    # Block 0 is written over and over, and block 1 last of all.
    source = copier.region([ones], Layout.split(1, size)), as_ids([0] * blocks)
    into = copier.region([target], Layout.split(2, size)), as_ids([0] * (blocks - 1) + [1])
    thread = threading.Thread(target=copier.copy, args=(source, into, 0, blocks * size))
    thread.start()
    seen_midway = False
    while thread.is_alive():
        seen_midway |= bool(target[0] and not target[-1])
    assert seen_midway


def test_owned_memory_is_aligned_and_resident():
    def resident():
        return free_memory._read_number(host.Path("/proc/self/status"), "RssAnon:") << 10

    before = resident()
    pool = host.allocate(64 << 20)
    assert pool.ctypes.data % (2 << 20) == 0
    assert resident() - before >= 60 << 20
