"""Engines attach memory from the driver's virtual-memory API, and free it to sleep."""

import os
import resource
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import kvferry
from kvferry.errors import decode_error
from kvferry.memory import cuda, cuda_virtual
from kvferry.memory.cuda_remappable import RemappableMemory
from kvferry.memory.tensors import describe
from kvferry.protocol.frames import receive_frame, send_frame, socket_address
from kvferry.v1.attach_pb2 import AttachRequest, AttachResponse, Segment
from kvferry.validation import limits
from tests.cuda.arrays import GpuArray, VirtualArray, free_gpu_bytes
from tests.support import BLOCK_BYTES, ROOT, engine_mappings, restart, wait_until

MIB = 1 << 20
# A large array lies in two allocations of this size. Half of one is the margin for other users of
# the GPU, so the tests notice if either allocation stays behind.
PART_BYTES = 256 * MIB
LARGE_SHAPE, ALMOST_ALL = (511, MIB), 2 * PART_BYTES - PART_BYTES // 2


def filled(shape):
    array = VirtualArray(shape)
    array[...] = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    return array


def assert_bytes_cross(group, array):
    """Store every block of the attached array, and then load new bytes into every block."""
    ids = range(len(array))
    group.copy("engine", ids, "host", ids).result()
    assert group.read("host", ids) == [np.asarray(array).tobytes()]
    [data] = group.fill("host", ids)
    group.copy("host", ids, "engine", ids).result()
    assert np.asarray(array).tobytes() == data


@pytest.mark.parametrize("segments", [1, 6], ids=["copy engines", "kernel"])
def test_bytes_cross_both_ways_in_a_tensor_that_spans_several_allocations(new_group, segments):
    group = new_group(block_bytes=BLOCK_BYTES, segments=segments, host_size="8m")
    array = filled((100, BLOCK_BYTES))
    with group.client.attach("engine", array, group=group.name):
        assert engine_mappings(group.workers[0]) == 3
        assert_bytes_cross(group, array)


def test_only_the_allocations_under_the_tensors_are_shared_and_each_of_them_once(new_group):
    group, array, other = new_group(host_size="8m"), filled((11, 4, MIB // 4)), filled((4, 1000))
    expected = np.asarray(array)
    array.unmap(slice(2, 3))  # vLLM leaves such holes between layers.
    # These lie in the array's allocations 4, 0 and 1, 1, and 3 and 4.
    layers = [8, 1, 2, 7]
    tensors = [other, *(array[layer] for layer in layers)]
    with group.client.attach("engine", tensors, group=group.name):
        assert engine_mappings(group.workers[0]) == 5
        group.copy("engine", range(4), "host", range(4)).result()
    assert group.read("host", range(4)) == [np.hstack([other, *expected[layers]]).tobytes()]


def test_memory_is_freed_by_closing_and_unmapping(new_group):
    group, array = new_group(host_size="1m"), VirtualArray(LARGE_SHAPE, PART_BYTES)
    attachment = group.client.attach("engine", array, group=group.name)
    group.copy("engine", [0], "engine", [510]).result()
    before = free_gpu_bytes()
    assert attachment.close()
    array.unmap()
    assert (free_gpu_bytes() - before > ALMOST_ALL, engine_mappings(group.workers[0])) == (True, 0)


def test_unmapping_frees_nothing_while_the_memory_is_attached(new_group):
    group, array = new_group(host_size="1m"), VirtualArray(LARGE_SHAPE, PART_BYTES)
    with group.client.attach("engine", array, group=group.name):
        before = free_gpu_bytes()
        array.unmap()
        assert free_gpu_bytes() - before < PART_BYTES // 2
    assert free_gpu_bytes() - before > ALMOST_ALL


def test_the_same_tensor_is_attached_again_after_it_is_remapped(new_group):
    group, array = new_group(host_size="8m"), filled((100, BLOCK_BYTES))
    with group.client.attach("engine", array, group=group.name):
        assert_bytes_cross(group, array)
    stored = np.asarray(array)
    array.unmap()
    with pytest.raises(kvferry.InvalidLayout, match="mapped"):
        group.client.attach("engine", array, group=group.name)
    array.map(part_bytes=6 * MIB)
    array[...] = 0
    with group.client.attach("engine", array, group=group.name):
        group.copy("host", range(100), "engine", range(100)).result()
        assert np.array_equal(array, stored)
        assert_bytes_cross(group, array)


def test_the_memory_is_attached_again_after_the_worker_restarts(new_group):
    group, array = new_group(host_size="8m"), filled((100, BLOCK_BYTES))
    with group.client.attach("engine", array, group=group.name) as attachment:
        restart(group.workers[0])
        wait_until(lambda: engine_mappings(group.workers[0]) == 3)
        assert attachment.wait_attached(30)
        assert_bytes_cross(group, array)


def test_a_killed_engines_memory_is_freed(cluster, new_group):
    group = new_group(host_size="1m")
    script = f"""
import sys, kvferry
from tests.cuda.arrays import VirtualArray
client = kvferry.Client({cluster.address!r})
client.attach("engine", VirtualArray({LARGE_SHAPE}, {PART_BYTES}), group={group.name!r})
print(flush=True)
sys.stdin.read()
"""
    # The engine's own CUDA context is freed too, so the comparison is with the time before it.
    threshold = free_gpu_bytes() - PART_BYTES // 2
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as engine:
        engine.stdout.readline()
        assert (free_gpu_bytes() < threshold, engine_mappings(group.workers[0])) == (True, 2)
        engine.kill()
    wait_until(lambda: engine_mappings(group.workers[0]) == 0)
    wait_until(lambda: free_gpu_bytes() > threshold)


def test_an_attach_that_the_worker_refuses_keeps_no_memory(group):
    array = VirtualArray(LARGE_SHAPE, PART_BYTES)
    with pytest.raises(kvferry.FormatMismatch, match="block_bytes"):
        group.client.attach("engine", array)
    before = free_gpu_bytes()
    array.unmap()
    assert free_gpu_bytes() - before > ALMOST_ALL


def test_memory_that_was_not_created_exportable_is_refused_with_the_cure_and_not_kept(group):
    array = VirtualArray(LARGE_SHAPE, PART_BYTES, exportable=False)
    with pytest.raises(kvferry.InvalidLayout, match=r"not created for that.*POSIX_FILE_DESCRIPTOR"):
        group.client.attach("engine", array)
    before = free_gpu_bytes()
    array.unmap()
    assert free_gpu_bytes() - before > ALMOST_ALL


def test_a_tensor_with_a_hole_is_refused(group):
    array = VirtualArray((100, BLOCK_BYTES))
    array.unmap(slice(1, 2))
    with pytest.raises(kvferry.InvalidLayout, match="not all mapped"):
        group.client.attach("engine", array)


def test_the_two_kinds_of_gpu_memory_cannot_be_in_one_pool(group):
    halves = [kind((2, BLOCK_BYTES // 2)) for kind in (GpuArray, VirtualArray)]
    with pytest.raises(kvferry.InvalidLayout, match="a pool for each kind"):
        group.client.attach("engine", halves)


def test_an_allocation_that_is_mapped_twice_is_refused(group):
    array = VirtualArray((80, BLOCK_BYTES))
    (_, (handle, size)), (second, _) = array.parts.items()
    array.unmap(slice(1, 2))
    with cuda.using(0), ExitStack() as undo:
        cuda_virtual.map_allocation(0, handle, cuda_virtual.Mapping(second, size), undo)
        with pytest.raises(kvferry.InvalidLayout, match="mapped at two addresses"):
            group.client.attach("engine", array)


def test_the_allocations_behind_a_pool_are_bounded(group, monkeypatch):
    monkeypatch.setattr(limits, "BUFFERS_PER_POOL", limits.Limit("buffers_per_pool", 2))
    with pytest.raises(kvferry.LimitExceeded, match="buffers_per_pool"):
        group.client.attach("engine", VirtualArray((100, BLOCK_BYTES)))


def test_memory_that_was_remapped_in_other_sizes_is_not_sent_as_if_it_were_the_same():
    array = VirtualArray((100, BLOCK_BYTES))
    _, [buffer] = describe(array)
    array.unmap()
    array.map(part_bytes=6 * MIB)
    with pytest.raises(kvferry.InvalidLayout, match="remapped while"), buffer.exported():
        pass


def test_an_engine_that_is_out_of_descriptors_is_told_the_cure():
    array = VirtualArray((100, BLOCK_BYTES))
    _, [buffer] = describe(array)
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack, pytest.raises(kvferry.InvalidLayout, match="ulimit -n"):  # noqa: PT012
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, usual)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, usual[1]))
        stack.enter_context(buffer.exported())


def test_no_child_process_inherits_a_descriptor():
    script = """
import os
from kvferry.memory.tensors import describe
from tests.cuda.arrays import VirtualArray
array = VirtualArray((1, 1))
with describe(array)[1][0].exported() as [descriptor]:
    path = f"/proc/self/fd/{descriptor}"
    assert os.path.exists(path) and not os.get_inheritable(descriptor)
    if not os.fork():
        os._exit(os.path.exists(path))
    assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("sizes", "fields", "cause"),
    [
        ([2 * MIB], {}, "1 cuda_allocation_bytes, but 2 descriptors"),
        ([2 * MIB] * 2, {"cuda_handles": [bytes(64)]}, "both"),
        ([2 * MIB] * 2, {"blocks": 100}, "outside its buffer"),
        ([1 << 63] * 2, {}, "address space"),
        ([2 * MIB, 4 * MIB], {}, "cuMemMap failed"),
    ],
)
def test_the_worker_checks_a_request_itself_and_keeps_nothing_of_it(group, sizes, fields, cause):
    array, [worker, _] = VirtualArray((80, BLOCK_BYTES)), group.workers
    _, [buffer] = describe(array)
    request = AttachRequest(
        **{"group": "default", "pool": "raw", "memory_id": 1, "blocks": 2} | fields,
        segments=[Segment(stride=BLOCK_BYTES, length=BLOCK_BYTES)],
        gpu_uuid=buffer.gpu_uuid,
        cuda_allocation_bytes=sizes,
    )
    with buffer.exported() as descriptors, socket.socket(socket.AF_UNIX) as connection:
        with socket_address(Path(worker.address)) as address:
            connection.connect(address)
        send_frame(connection, request.SerializeToString(), descriptors)
        with receive_frame(connection) as (answer, _):
            error = decode_error(AttachResponse.FromString(answer).error)
    assert (cause in str(error), engine_mappings(worker)) == (True, 0)


def test_sleeping_again_and_again_leaves_no_descriptors_or_addresses(stand_in, new_group):
    group, array = new_group(), VirtualArray((100, BLOCK_BYTES))
    stand_in.calls()
    for _ in range(3):
        assert group.client.attach("engine", array, group=group.name).close()
        array.unmap()
        array.map()
    assert stand_in.calls() == [f"reserved {6 * MIB}", f"unreserved {6 * MIB}"] * 3
    files = Path(f"/proc/{group.workers[0].pid}/fd").iterdir()
    assert not [file for file in files if "-gpu0-" in os.path.realpath(file)]


class Blocks:
    """A view of `RemappableMemory` as blocks of one MiB."""

    def __init__(self, memory):
        self.memory, interface = memory, memory.__cuda_array_interface__
        self.shape = interface["shape"][0] // MIB, MIB
        self.__cuda_array_interface__ = interface | {"shape": self.shape}

    def read(self, block):
        data = np.empty(MIB, np.uint8)
        address = self.memory.__cuda_array_interface__["data"][0] + block * MIB
        with cuda.using(0):
            cuda.call("cuMemcpyDtoH", data.ctypes.data, address, MIB)
        return data.tobytes()


def test_remappable_memory_is_freed_in_sleep_and_takes_a_hit_after_waking(new_group):
    group, memory = new_group(block_bytes="1m", host_size="2m"), RemappableMemory(0, 511 * MIB)
    blocks, [data] = Blocks(memory), group.fill("host", [0])
    for _ in range(2):
        assert blocks.read(0) == blocks.read(510) == bytes(MIB)
        with group.client.attach("engine", blocks, group=group.name):
            group.copy("host", [0], "engine", [510]).result()
        memory.map()  # vLLM may wake an engine that is awake, or put it to sleep twice.
        assert blocks.read(510) == data
        before = free_gpu_bytes()
        memory.unmap()
        memory.unmap()
        assert free_gpu_bytes() - before > ALMOST_ALL
        memory.map()


def test_remappable_memory_is_freed_with_its_last_reference():
    memory = RemappableMemory(0, 511 * MIB)
    before = free_gpu_bytes()
    del memory
    assert free_gpu_bytes() - before > ALMOST_ALL


def test_torch_uses_remappable_memory_without_a_copy(new_group):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch has no GPU")
    group, memory = new_group(host_size="1m"), RemappableMemory(0, 4 * MIB)
    tensor = torch.as_tensor(memory, device="cuda:0").view(4, MIB)
    memory.unmap()
    memory.map()
    tensor[1] = 7
    torch.cuda.synchronize()
    with group.client.attach("engine", tensor, group=group.name):
        group.copy("engine", [1], "engine", [3]).result()
    assert Blocks(memory).read(3) == b"\7" * MIB
