"""Engines attach their memory to real workers."""

import asyncio
import contextlib
import os
import shutil
import socket
import stat
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import kvferry
from kvferry import AsyncClient, Client, Format, shared_array
from kvferry.errors import decode_error
from kvferry.memory.shared import memory_file
from kvferry.protocol.frames import receive_frame, send_frame, socket_address
from kvferry.v1.attach_pb2 import AttachRequest, AttachResponse, Segment
from tests.support import (
    BLOCK_BYTES,
    LATER_FIELD,
    engine_mappings,
    frozen,
    http_get,
    metric,
    restart,
    wait_until,
)


@pytest.fixture
def random_cache(engine_array):
    def make(*shape):
        cache = engine_array(shape)
        cache[...] = np.random.default_rng().integers(256, size=shape, dtype=np.uint8)
        return cache

    return make


def test_blocks_go_between_engines_of_different_layouts(group, random_cache, engine_array):
    # The axes are (layers, keys and values, blocks, bytes) and (blocks, heads, padded bytes).
    per_layer = [random_cache(3, 2, 8, BLOCK_BYTES // 6) for _ in range(2)]
    padded = [engine_array((8, 4, BLOCK_BYTES // 4 + 5)) for _ in range(2)]
    for rank in range(2):
        group.client.attach("engine-a", list(per_layer[rank]), rank=rank, block_axis=1)
        group.client.attach("engine-b", padded[rank][:, :, 3:-2], rank=rank)
    group.copy("engine-a", [6, 1], "host", [0, 1])
    group.copy("host", [0, 1], "engine-b", [2, 3]).result()
    group.copy("engine-a", [4], "engine-b", [4]).result()
    for ours, theirs in zip(per_layer, padded, strict=True):
        expected = np.zeros_like(theirs)
        expected[2:5, :, 3:-2] = np.moveaxis(ours, 2, 0)[[6, 1, 4]].reshape(3, 4, -1)
        assert np.array_equal(theirs, expected)


def test_torch_tensors_are_attached_without_a_copy(new_group):
    torch = pytest.importorskip("torch")
    group = new_group(host_size="1m")
    layers = {f"layer.{n}": torch.randn(2, 6, 16, 8).bfloat16().share_memory_() for n in range(3)}
    with group.client.attach("engine", layers, group=group.name, block_axis=1):
        group.copy("engine", [1], "host", [0])
        group.copy("host", [0], "engine", [4]).result()
    assert all(torch.equal(layer[:, 1], layer[:, 4]) for layer in layers.values())


def test_a_worker_with_no_format_takes_it_from_the_first_to_attach(new_group):
    group, format = new_group(host_size=10_000), Format(model_id="m", dtype="float16")

    def attach(name, block_bytes, format):
        return group.client.attach(
            name, shared_array((4, block_bytes)), group=group.name, format=format
        )

    assert not group.state().pools
    with pytest.raises(kvferry.InvalidLayout, match="less than one block"):
        attach("too-large", 20_000, format)
    attach("first", 1000, format).close()
    assert (group.state().format, group.state().pools["host"].capacity) == (format, 10)
    with pytest.raises(kvferry.FormatMismatch, match="dtype"):
        attach("second", 1000, Format(dtype="bfloat16"))
    with pytest.raises(kvferry.FormatMismatch, match="block_bytes"):
        attach("second", 500, format)


def test_ranks_cannot_take_formats_that_disagree(new_group):
    group = new_group(2, host_size=10_000)
    where = {"pool": "engine", "tensors": shared_array((4, 100)), "group": group.name}
    group.client.attach(**where, rank=0, format=Format(model_id="a"))
    with pytest.raises(kvferry.FormatMismatch, match="model_id"):
        group.client.attach(**where, rank=1, format=Format(model_id="b"))
    assert group.state().workers[1].block_bytes == 0


def test_a_name_in_use_or_a_rank_that_cannot_exist_is_refused(group):
    with pytest.raises(kvferry.PoolExists):
        group.client.attach("host", shared_array((1, BLOCK_BYTES)))
    with pytest.raises(kvferry.InvalidRequest, match="there is no rank 2"):
        group.client.attach("engine", shared_array((1, BLOCK_BYTES)), rank=2)


def test_tensors_whose_blocks_overlap_are_refused(group, engine_array):
    half = engine_array((4, BLOCK_BYTES // 2))
    with pytest.raises(kvferry.InvalidLayout, match="overlap"):
        group.client.attach("engine", [half, half])


@pytest.mark.parametrize(
    ("segment", "copies", "cause"),
    [
        (Segment(offset=1, stride=BLOCK_BYTES, length=BLOCK_BYTES), 1, "outside"),
        (Segment(stride=2**64 - 1, length=BLOCK_BYTES), 1, "outside"),
        (Segment(buffer=1, stride=BLOCK_BYTES, length=BLOCK_BYTES), 1, "no buffer"),
        (Segment(stride=BLOCK_BYTES - 1, length=BLOCK_BYTES), 1, "overlap"),
        (Segment(stride=BLOCK_BYTES, length=BLOCK_BYTES), 2, "of one file"),
        (Segment.FromString(LATER_FIELD), 1, "from a later version"),
    ],
)
def test_the_worker_checks_a_layout_itself(group, tmp_path, segment, copies, cause):
    request = AttachRequest(group="default", pool="raw", memory_id=1, blocks=2, segments=[segment])
    with (tmp_path / "memory").open("w+b") as file, socket.socket(socket.AF_UNIX) as connection:
        file.truncate(2 * BLOCK_BYTES)
        with socket_address(Path(group.workers[0].address)) as address:
            connection.connect(address)
        send_frame(connection, request.SerializeToString(), [file.fileno()] * copies)
        with receive_frame(connection) as (answer, _):
            error = decode_error(AttachResponse.FromString(answer).error)
    assert error.reason == ("UNSUPPORTED" if "later" in cause else "INVALID_LAYOUT")
    assert cause in str(error)


def test_nothing_is_written_after_a_cancelled_load_has_settled(new_group, engine_array):
    group = new_group(copy_threads=1, block_bytes="4m", host_size="4m")
    group.fill("host", [0])
    cache = engine_array((100, 4 << 20))
    with group.client.attach("engine", cache, group=group.name):
        with frozen(group.workers[0]):
            future = group.copy("host", [0] * 100, "engine", range(100))
            future.cancel()
            group.copy("nowhere", [0], "host", [0]).exception()  # The cancel has arrived by now.
            assert not future.done()
        error = future.exception()
        cache[:] = 7
        group.copy("host", [0], "engine", [0], priority=-1).result()  # It runs after any leftovers.
    assert (error.reason, error.settled) == ("CANCELLED", True)
    assert (np.asarray(cache)[1:] == 7).all()


def test_detaching_fails_what_was_bound_to_the_pool_and_releases_the_memory(group, engine_array):
    group.fill("device", [0])
    caches = [engine_array((4, BLOCK_BYTES)) for _ in range(2)]
    first, _ = (group.client.attach("engine", caches[rank], rank=rank) for rank in range(2))
    with frozen(group.workers[1]):
        group.copy("device", [0], "host", [0])
        bound = group.copy("host", [0], "engine", [0])
        group.wait_for(waiting=1)
        assert first.close()
        assert engine_mappings(group.workers[0]) == 0
        assert bound.exception().reason == "POOL_DETACHED"
    assert not np.asarray(caches[0]).any()


@pytest.mark.parametrize("successor", ["the same memory", "another engine"])
def test_what_was_submitted_before_a_fence_is_never_written_after_it(
    cluster, new_group, engine_array, successor
):
    group, cache = new_group(block_bytes=8, host_size=8), engine_array((5000, 8))
    group.fill("host", [0])
    attachment = group.client.attach("engine", cache, group=group.name)
    with Client(cluster.address) as other:
        with frozen(cluster.leader):
            futures = [group.copy("host", [0], "engine", [block]) for block in range(5000)]
            assert attachment.fence(30) if successor == "the same memory" else attachment.close(30)
        if successor == "another engine":
            other.attach("engine", cache, group=group.name)
        assert {future.exception().reason for future in futures} == {"POOL_DETACHED"}
    assert not np.asarray(cache).any()


def test_blocks_made_under_no_stated_format_are_not_given_one_later(new_group):
    group = new_group(block_bytes=100, host_size=100)
    group.fill("host", [0])
    with pytest.raises(kvferry.FormatMismatch, match="dtype: expected no value, got 'float32'"):
        group.client.attach(
            "engine", shared_array((1, 100)), group=group.name, format=Format(dtype="float32")
        )


def test_a_dead_engine_is_detached_even_if_its_forked_child_lives(cluster, new_group):
    group = new_group(host_size="1m")
    script = f"""
import os, sys, kvferry
client = kvferry.Client({cluster.address!r})
client.attach("engine", kvferry.shared_array((4, 100)), group={group.name!r})
if os.fork():
    print(flush=True)
sys.stdin.read()
os._exit(0)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as engine:
        engine.stdout.readline()
        assert engine_mappings(group.workers[0]) == 1
        engine.kill()
        wait_until(lambda: engine_mappings(group.workers[0]) == 0)
        assert group.client.attach("engine", shared_array((4, 100)), group=group.name).attached


def test_an_engine_attaches_again_after_its_worker_restarts(new_group, random_cache):
    group, cache = new_group(host_size="1m"), random_cache(4, 100)
    with group.client.attach("engine", cache, group=group.name):
        with frozen(group.workers[0]):
            lost = group.copy("engine", [0], "engine", [1])
            group.wait_for(running=1)
            restart(group.workers[0])
        assert (lost.exception().reason, lost.wait_settled(30)) == ("WORKER_LOST", True)
        group.copy("engine", [0], "host", [0]).result()
        assert group.read("host", [0]) == [np.asarray(cache[0]).tobytes()]


def test_an_engine_can_fence_its_worker_without_the_leader(fragile, engine_array):
    cluster, group = fragile
    attachment = group.client.attach("engine", engine_array((4, BLOCK_BYTES)))
    cluster.leader.kill()
    with frozen(group.workers[0]):
        assert not attachment.fence(0.1)
    assert attachment.fence(30)
    assert engine_mappings(group.workers[0]) == 0
    restart(cluster.leader)
    assert attachment.wait_attached(30)


def test_only_a_running_worker_that_has_the_memory_answers_a_ping(new_group, engine_array):
    group = new_group()
    with group.client.attach("engine", engine_array((1, BLOCK_BYTES)), group=group.name) as pool:
        assert pool.ping(30)
        with frozen(group.workers[0]):
            assert not pool.ping(0.1)
        group.workers[0].kill()
        assert not pool.ping(30)


def test_a_fence_can_rename_the_pool_and_settles_what_a_dead_worker_left(new_group, engine_array):
    group = new_group()
    attachment = group.client.attach("old", engine_array((1, BLOCK_BYTES)), group=group.name)
    group.fill("host", [0])
    group.workers[0].freeze()
    load = group.copy("host", [0], "old", [0])
    group.wait_for(running=1)
    group.workers[0].kill()
    assert (load.exception().settled, attachment.fence(30, pool="new")) == (False, True)
    restart(group.workers[0])
    assert (attachment.wait_attached(30), load.wait_settled(30)) == (True, True)
    assert set(group.state().pools) == {"device", "host", "new"}


def test_the_asyncio_client_attaches_too(cluster, new_group, random_cache):
    group, cache = new_group(host_size="1m"), random_cache(2, 100)

    async def main():
        async with (
            AsyncClient(cluster.address) as client,
            client.attach("engine", cache, group=group.name),
        ):
            await client.transfer(group.blocks("engine", [0]), group.blocks("engine", [1]))

    asyncio.run(main())
    assert np.array_equal(cache[0], cache[1])


def test_the_socket_is_private_to_its_owner_and_stale_ones_are_removed(new_group, tmp_path):
    folder = tmp_path / ("deep " * 30)
    group = new_group(host_size="1m", socket_dir=folder)
    restart(group.workers[0])
    (path,) = folder.iterdir()
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_uid) == (0o600, os.getuid())
    assert group.client.attach("engine", shared_array((1, 100)), group=group.name).close()
    group.workers[0].terminate()
    assert (group.workers[0].wait(), list(folder.iterdir())) == (0, [])


def connect(worker):
    connection = socket.socket(socket.AF_UNIX)
    with socket_address(Path(worker.address)) as address:
        connection.connect(address)
    return connection


def test_silent_connections_block_neither_an_attach_nor_a_detach(group, engine_array):
    first = group.client.attach("first", engine_array((1, BLOCK_BYTES)))
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(connect(group.workers[0])) for _ in range(100)]
        done = threading.Event()

        def drip():
            """Send a byte every second, so that the connections do not time out."""
            for connection in silent:
                with contextlib.suppress(OSError):
                    connection.send(struct.pack("<II", 1000, 0))
            while not done.wait(1):
                for connection in silent:
                    with contextlib.suppress(OSError):
                        connection.send(b"\0")

        (dripping := threading.Thread(target=drip)).start()
        stack.callback(dripping.join)
        stack.callback(done.set)
        assert first.close(20)
        assert group.client.attach("second", engine_array((1, BLOCK_BYTES)), timeout=20).close(20)


def test_an_engine_that_disconnects_while_its_attach_is_queued_is_detached(cluster, group):
    worker, segment = group.workers[0], Segment(stride=BLOCK_BYTES, length=BLOCK_BYTES)

    def offer(connection, pool):
        request = AttachRequest(
            group="default", pool=pool, memory_id=1, blocks=1, segments=[segment]
        )
        file = memory_file("kvferry", BLOCK_BYTES)
        send_frame(connection, request.SerializeToString(), [file])
        os.close(file)

    # With the leader frozen, one attach waits for its answer and the other is queued behind it.
    with connect(worker) as first, connect(worker) as second, frozen(cluster.leader):
        offer(first, "first")
        offer(second, "second")
        wait_until(lambda: engine_mappings(worker) == 2)
        first.shutdown(socket.SHUT_WR)
        second.shutdown(socket.SHUT_WR)
        wait_until(lambda: engine_mappings(worker) <= 1)
    wait_until(lambda: engine_mappings(worker) == 0)


def test_a_worker_answers_while_it_maps_an_engines_untouched_memory(new_group):
    group, size = new_group(block_bytes="1m", host_size="1m"), 128 << 20

    def resident_bytes():
        """Return the worker's resident memory, which it measures on its event loop."""
        return metric(group.workers[0], "kvferry_process_resident_memory_bytes")

    def answered_halfway():
        before, growth, memory = resident_bytes(), [], shared_array((size >> 20, 1 << 20))
        with ThreadPoolExecutor(1) as thread:
            attaching = thread.submit(group.client.attach, "engine", memory, group=group.name)
            while not attaching.done():
                growth.append(resident_bytes() - before)
        with attaching.result():
            assert resident_bytes() - before > 0.9 * size
        return any(0.1 * size < grown < 0.9 * size for grown in growth)

    # On a busy machine, this process may not be scheduled at all during one attach.
    assert any(answered_halfway() for _ in range(10))


@pytest.mark.slow
def test_a_socket_that_is_removed_or_replaced_is_recreated(new_group, tmp_path):
    group = new_group(host_size="1m", socket_dir=(folder := tmp_path / "sockets"))
    worker, path = group.workers[0], Path(group.workers[0].address)

    def attach():
        return group.client.attach("engine", shared_array((1, 100)), group=group.name, timeout=20)

    path.unlink()
    assert attach().close()
    (tmp_path / "impostor").touch()
    (tmp_path / "impostor").rename(path)
    attachment = attach()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    # A file in the folder's place keeps the worker from making it again.
    with frozen(worker):
        shutil.rmtree(folder)
        folder.touch()
    wait_until(lambda: http_get(worker.metrics, "/readyz")[0] == 503)
    assert attachment.attached
    folder.unlink()
    wait_until(lambda: http_get(worker.metrics, "/readyz")[0] == 200)
    assert attachment.fence(30)
    assert attachment.wait_attached(30)
