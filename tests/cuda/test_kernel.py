"""Each method of copying on a GPU, run in this process and checked against plain Python."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry import IoError
from kvferry.memory import cuda
from kvferry.memory.layout import Layout, Segment
from kvferry.validation.ids import as_ids
from kvferry_worker.copy.copier import Copier
from kvferry_worker.copy.cuda import device, kernel
from kvferry_worker.copy.cuda.pieces import Pieces
from kvferry_worker.memory.gpu import allocate_on_gpu, page_lock
from kvferry_worker.memory.host import allocate
from tests.worker.test_copier import BLOCKS, byte_positions, regions


@pytest.fixture(scope="module")
def copier(pytestconfig):
    copier = Copier()
    if pytestconfig.getoption("cuda"):
        copier.gpus.open(0)
    return copier


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_kernel_compiles(architecture):
    image = kernel.compile_for(architecture)
    assert image.startswith(b"\x7fELF")
    # The header's flags name the architecture, in a byte that moved with version 8 of the format.
    version, flags = image[8], image[48:52]
    assert flags[1 if version >= 8 else 0] == architecture


def memory_with(content, location):
    if location != "gpu":
        (memory := allocate(len(content)))[:] = content
        return memory
    memory = allocate_on_gpu(0, len(content))
    with cuda.using(0):
        cuda.call("cuMemcpyHtoD", memory.address, content.ctypes.data, len(content))
        cuda.call("cuStreamSynchronize", 0)
    return memory


def content_of(memory):
    if isinstance(memory, np.ndarray):
        return memory.tobytes()
    with cuda.using(0):
        cuda.call("cuMemcpyDtoH", content := bytearray(len(memory)), memory.address, len(memory))
    return bytes(content)


ROUTES = [("gpu", "gpu"), ("gpu", "own"), ("own", "gpu"), ("gpu", "attached"), ("attached", "gpu")]


@pytest.mark.parametrize("method", ["kernel", "batch", "loop"])
@settings(max_examples=120)
@given(data=st.data())
def test_every_method_copies_as_plain_python_does_and_touches_nothing_else(copier, method, data):
    block_bytes = data.draw(st.integers(1, 600) | st.integers(600, 9000) | st.just(12288))
    dense = st.just((Layout.split(BLOCKS, block_bytes), [BLOCKS * block_bytes]))
    layouts, sizes = zip(*(data.draw(regions(block_bytes) | dense) for _ in "st"), strict=True)
    target_ids = data.draw(st.permutations(range(BLOCKS)))[: data.draw(st.integers(1, BLOCKS))]
    source_ids = [data.draw(st.just(n) | st.integers(0, BLOCKS - 1)) for n in target_ids]
    random, route = np.random.default_rng(0), data.draw(st.sampled_from(ROUTES))
    sources, expected = ([random.integers(256, size=n, dtype=np.uint8) for n in s] for s in sizes)
    source, target = (
        copier.region(
            [memory_with(content, location) for content in contents], layout, location == "own"
        )
        for contents, layout, location in zip((sources, expected), layouts, route, strict=True)
    )
    pairs = zip(
        byte_positions(layouts[0], source_ids), byte_positions(layouts[1], target_ids), strict=True
    )
    for (from_buffer, from_at), (to_buffer, to_at) in pairs:
        expected[to_buffer][to_at] = sources[from_buffer][from_at]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "_MANY_PIECES", 0 if method == "kernel" else 1 << 30)
        patch.setattr(device, "_SMALL_PIECE_BYTES", 1 << 30)
        patch.setattr(device, "_MAX_BATCH_COPIES", 5)
        patch.setattr(copier.gpus.open(0), "_kernel_use", device.KernelUse.ALWAYS)
        if method == "loop":
            patch.setattr(copier.gpus.open(0), "_memcpy_batch", None)
        spans = (source, as_ids(source_ids)), (target, as_ids(target_ids))
        copier.copy(*spans, 0, len(target_ids) * block_bytes)
    assert list(map(content_of, target.buffers)) == [content.tobytes() for content in expected]


def test_addresses_past_four_gibibytes_do_not_wrap():
    layout = Layout(1 << 26, (Segment(0, 0, 1 << 20, 1 << 20),))
    ids = as_ids([(1 << 26) - 2, (1 << 26) - 1])
    merged = Pieces((layout, [1 << 47]), (layout, [0]), ids, ids).merged()
    assert merged.T.tolist() == [
        [(1 << 46) - (2 << 20), (1 << 47) + (1 << 46) - (2 << 20), 2 << 20]
    ]


def test_the_stand_in_delays_copies_and_refuses_what_a_gpu_cannot_reach(stand_in):
    on_gpu, host = memory_with(np.ones(64, np.uint8), "gpu"), allocate(64)
    with cuda.using(0):
        stream = cuda.call("cuStreamCreate", 1)
        with pytest.raises(IoError, match="CUDA_ERROR_INVALID_VALUE"):
            cuda.call("cuMemcpyAsync", host.ctypes.data, on_gpu.address, 64, stream)
        page_lock(0, host)
        with pytest.raises(IoError, match="CUDA_ERROR_INVALID_VALUE"):
            cuda.call("cuMemcpyAsync", host.ctypes.data, on_gpu.address + 1, 64, stream)
        cuda.call("cuMemcpyAsync", host.ctypes.data, on_gpu.address, 64, stream)
        assert not host.any()
        cuda.call("cuStreamSynchronize", stream)
        assert host.all()
