"""Behaviour that only workers with a GPU have. The other suites can be run with a GPU too."""

import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import kvferry
from kvferry import shared_array
from kvferry.memory import cuda
from tests import support
from tests.cuda import ipc_memory
from tests.cuda.arrays import GpuArray, free_gpu_bytes
from tests.support import BLOCK_BYTES, POOLS, disk, engine_mappings, restart, wait_until

LARGE = {"block_bytes": "128k", "segments": 4, "device_size": "8m", "host_size": "8m"}
ENGINE_BYTES = 256 << 20


def filled(shape, **where):
    array = GpuArray(shape, **where)
    array[...] = np.random.default_rng().integers(256, size=shape, dtype=np.uint8)
    return array


def test_status_shows_the_kind_of_memory(new_group, tmp_path):
    def kinds(group):
        return {name: pool.memory for name, pool in group.state().pools.items()}

    owner = new_group(**POOLS, **disk(tmp_path))
    assert kinds(owner) == {"device": "cuda", "host": "page-locked", "disk": "file"}
    plain = new_group(gpu=None, **POOLS)
    plain.client.attach("cpu", shared_array((1, BLOCK_BYTES)), group=plain.name)
    assert set(kinds(plain).values()) == {"ordinary"}
    plain.client.attach("gpu", GpuArray((1, BLOCK_BYTES)), group=plain.name)
    locked = dict.fromkeys(["device", "host"], "page-locked")
    assert kinds(plain) == locked | {"cpu": "ordinary", "gpu": "cuda"}


def test_blocks_go_between_engines_on_any_gpu_and_on_none(new_group, monkeypatch):
    last = cuda.call("cuDeviceGetCount") - 1
    if last and "CUDA_VISIBLE_DEVICES" not in os.environ:  # Swap the worker's ordinals.
        with monkeypatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", f"{last},0")
            group = new_group()
    else:
        group = new_group()
    shape = (100, BLOCK_BYTES)  # This is more than a staging buffer holds.
    engines = {
        "a": filled(shape),
        "b": GpuArray(shape, last),
        "c": shared_array(shape),
        "d": GpuArray(shape),
    }
    for name, memory in engines.items():
        group.client.attach(name, memory, group=group.name)
    for source, target in ("ab", "bc", "cd"):
        group.copy(source, range(100), target, range(99, -1, -1)).result()
    assert np.array_equal(engines["d"], np.asarray(engines["a"])[::-1])


def test_torch_tensors_are_held_back_until_their_stream_has_written_them(new_group):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch has no GPU")
    group, stream = new_group(host_size="64m"), torch.cuda.Stream()
    layers = [torch.zeros(2, 8, 4096, dtype=torch.bfloat16, device="cuda") for _ in range(3)]
    torch.cuda.synchronize()
    with group.client.attach("engine", layers, group=group.name, block_axis=1):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            for layer in layers:
                layer[:, 1] = 1.5
        group.copy("engine", [1], "host", [0], after=stream.record_event())
        group.copy("host", [0], "engine", [4]).result()
    assert all((layer[:, 4] == 1.5).all() for layer in layers)


def test_memory_that_cannot_be_shared_is_refused_with_the_cure(group):
    with pytest.raises(kvferry.InvalidLayout, match=r"no CUDA IPC handle.*expandable_segments"):
        group.client.attach("engine", GpuArray((2, BLOCK_BYTES), managed=True))
    halves = [GpuArray((2, BLOCK_BYTES // 2)), shared_array((2, BLOCK_BYTES // 2))]
    with pytest.raises(kvferry.InvalidLayout, match="one device"):
        group.client.attach("engine", halves)


def test_a_gpu_that_the_worker_cannot_see_is_named(stand_in, new_group, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "0")
        group = new_group()
    with pytest.raises(kvferry.InvalidLayout, match=r"GPU-f1f1f100-.*CUDA_VISIBLE_DEVICES"):
        group.client.attach("engine", GpuArray((2, BLOCK_BYTES), gpu=1), group=group.name)


@pytest.mark.parametrize(
    ("flags", "visible", "cause"),
    [
        ("--gpu 99", None, "there is no GPU 99"),
        ("--gpu 0", "", "CUDA_ERROR_NO_DEVICE"),
        ("--gpu 0 --device-size 100TiB", None, "CUDA_ERROR_OUT_OF_MEMORY"),
    ],
)
def test_a_gpu_that_is_not_there_or_too_small_stops_the_start(cluster, flags, visible, cause):
    env = os.environ | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    result = support.kvferry("worker", "--leader", cluster.address, *flags.split(), env=env)
    assert (result.returncode, cause in result.stderr) == (2, True)


def test_neighbours_are_merged_large_pieces_batched_and_small_ones_left_to_the_kernel(
    stand_in, new_group
):
    large, small = new_group(**LARGE), new_group()

    def calls(group, *sides):
        group.fill(sides[0], sides[1])
        stand_in.calls()
        group.copy(*sides).result()
        return stand_in.calls()

    assert calls(large, "device", [0, 1, 2], "host", [5, 6, 7]) == ["batch 12"]
    assert calls(large, "device", [0, 1, 2, 9], "device", [5, 6, 7, 8]) == ["batch 8"]
    assert calls(small, "host", [0, 2, 4], "device", [1, 2, 3]) == ["kernel 18"]
    assert calls(small, "device", [0], "host", [0]) == ["batch 6"]
    without = new_group(**POOLS, no_gpu_kernel=True)
    assert calls(without, "host", [0, 2, 4], "device", [1, 2, 3]) == ["batch 18"]
    with stand_in.having("old-driver"):
        restart(large.workers[0])
    assert calls(large, "device", [0], "host", [0]) == ["copy 32768"] * 4


def test_stores_use_the_copy_engines_in_batches_of_a_bounded_size(stand_in, new_group):
    def calls(group):
        data = group.fill("device", range(100))
        stand_in.calls()
        group.copy("device", range(100), "host", range(100)).result()
        made = stand_in.calls()
        assert group.read("host", range(100)) == data
        return made

    pools = {"block_bytes": 3200, "segments": 50, "device_size": "1m", "host_size": "1m"}
    assert calls(new_group(**pools)) == ["batch 4096", "batch 904"]
    assert calls(new_group(**pools, gpu_kernel_for_stores=True)) == ["kernel 5000"]


def test_an_offload_overlaps_a_load_whose_cancel_waits_for_the_gpu(stand_in, new_group):
    group, engine = new_group(**LARGE), filled((2, 128 << 10))
    group.client.attach("engine", engine, group=group.name)
    group.fill("host", [0])
    with stand_in.having("hang-loads"):
        load = group.copy("host", [0], "engine", [1])
        wait_until(lambda: "hanging 1" in stand_in.calls())
        load.cancel()
        offload = group.client.attach("other", other := filled((1, 128 << 10)), group=group.name)
        group.copy("other", [0], "host", [1]).result()
        assert (load.done(), offload.close()) == (False, True)
    assert load.wait_settled(30)
    assert group.read("host", [1]) == [np.asarray(other).tobytes()]


def test_an_error_fails_the_transfer_by_name_and_nothing_of_it_lands_later(stand_in, new_group):
    group, engine = new_group(**LARGE), GpuArray((4, 128 << 10))
    group.client.attach("engine", engine, group=group.name)
    [data] = group.fill("host", [0])
    with stand_in.having("fail-after-one"):
        error = group.copy("host", [0, 0], "engine", [0, 1]).exception()
    assert (error.reason, error.settled) == ("IO_ERROR", True)
    assert error.metadata["cuda_error"] == "CUDA_ERROR_OUT_OF_MEMORY"
    engine[:] = 7
    group.copy("host", [0], "engine", [3]).result()
    assert np.asarray(engine).tobytes() == b"\7" * 3 * len(data) + data


def test_an_error_that_breaks_the_context_ends_the_worker(stand_in, new_group):
    group = new_group()
    group.fill("device", [0])
    with stand_in.having("poison"):
        error = group.copy("device", [0], "host", [0]).exception()
        assert (error.reason, "CUDA_ERROR_ILLEGAL_ADDRESS" in str(error)) == ("IO_ERROR", True)
        assert group.workers[0].wait() == 1
    restart(group.workers[0])
    assert group.fill("device", [0]) == group.read("device", [0])


def test_a_handle_that_will_not_close_delays_nothing(stand_in, new_group):
    group = new_group()
    attachment = group.client.attach("engine", GpuArray((2, BLOCK_BYTES)), group=group.name)
    with stand_in.having("hang-close"):
        assert attachment.close(30)
        assert engine_mappings(group.workers[0]) == 1
        assert group.fill("device", [0]) == group.read("device", [0])
    wait_until(lambda: engine_mappings(group.workers[0]) == 0)


def test_the_tests_see_the_gpu_memory_that_a_worker_holds(new_group):
    group, size = new_group(host_size="64m"), 64 << 20
    [worker] = group.workers
    with group.client.attach("engine", GpuArray((4, size // 4)), group=group.name):
        [held] = ipc_memory.open_allocations(worker.pid)
        assert (size <= held < 2 * size, engine_mappings(worker)) == (True, 1)
    assert engine_mappings(worker) == 0


@contextlib.contextmanager
def attached_engine(cluster, group):
    """Run an engine that has attached ENGINE_BYTES of the GPU's memory."""
    script = f"""
import sys, kvferry
from tests.cuda.arrays import GpuArray
client = kvferry.Client({cluster.address!r})
client.attach("engine", GpuArray((4, {ENGINE_BYTES // 4})), group={group.name!r})
print(flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=support.ROOT, **pipes) as engine:
        engine.stdout.readline()
        yield engine


def test_a_dead_engines_memory_is_released(cluster, new_group):
    group = new_group(host_size="256m")
    # Half of the engine's memory is the margin for other users of the GPU.
    threshold = free_gpu_bytes() - ENGINE_BYTES // 2
    with attached_engine(cluster, group) as engine:
        assert (free_gpu_bytes() < threshold, engine_mappings(group.workers[0])) == (True, 1)
        engine.kill()
    wait_until(lambda: engine_mappings(group.workers[0]) == 0)
    wait_until(lambda: free_gpu_bytes() > threshold)


def test_both_measures_show_a_worker_that_keeps_a_dead_engines_memory(stand_in, cluster, new_group):
    group = new_group(host_size="256m")
    threshold = free_gpu_bytes() - ENGINE_BYTES // 2
    with stand_in.having("hang-close"):
        with attached_engine(cluster, group) as engine:
            engine.kill()
        wait_until(lambda: "hanging 1" in stand_in.calls())
        assert (free_gpu_bytes() < threshold, engine_mappings(group.workers[0])) == (True, 1)
    wait_until(lambda: free_gpu_bytes() > threshold)


def test_the_benchmark_runs():
    result = support.kvferry("bench", "--gpu", "0", "--quick", "--json")
    assert result.returncode == 0, result.stderr
    bars = {(f["name"], f["at_least"]) for f in json.loads(result.stdout)["figures"]}
    assert {("device to host, shape A", 0.9), ("host to device, shape B", 0.8)} <= bars
