"""A client frees its caller's objects without the cycle collector, even after a failure."""

import asyncio
import contextlib
import gc
import os
import threading
import weakref

import numpy as np
import pytest

import kvferry
from kvferry import AsyncClient, Blocks, Client
from kvferry_bench.footprint import footprint_of
from tests.service.test_cuda_gate import Event
from tests.support import BLOCK_BYTES, frozen, wait_until

NOWHERE = Blocks("absent", [0])


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def write_that_is_refused(client, address, array):
    client.write(NOWHERE, [array, array])


def read_that_is_refused(client, address, array):
    client.read(NOWHERE)


def transfer_that_is_refused(client, address, array):
    future = client.transfer(NOWHERE, Blocks("host", [0]))
    future.result()


def transfer_with_a_callback(client, address, array):
    future = client.transfer(Blocks("device", [0]), Blocks("host", [0]), after=(gate := Event()))
    future.add_done_callback(lambda _: (array, future))
    gate.set()
    future.result()


def wait_for_a_group_that_is_absent(client, address, array):
    client.wait_ready("absent", timeout=0)


def attach_that_is_refused(client, address, array):
    client.attach("host", array)


def async_write_that_is_refused(client, address, array):
    async def main():
        async with AsyncClient(address) as async_client:
            with contextlib.suppress(kvferry.KvferryError):
                await async_client.write(NOWHERE, [array, array])
            with contextlib.suppress(kvferry.KvferryError):
                await async_client.attach("host", array)

    asyncio.run(main())


@pytest.mark.parametrize(
    "use",
    [
        write_that_is_refused,
        read_that_is_refused,
        transfer_that_is_refused,
        transfer_with_a_callback,
        wait_for_a_group_that_is_absent,
        attach_that_is_refused,
        async_write_that_is_refused,
    ],
)
def test_a_call_keeps_no_reference_to_its_callers_objects(cluster, group, use):
    group.fill("device", [0])
    array = kvferry.shared_array((1, BLOCK_BYTES))
    with contextlib.suppress(kvferry.KvferryError):
        use(group.client, cluster.address, array)
    alive = weakref.ref(array)
    del array
    wait_until(lambda: alive() is None, 10)


def test_an_error_that_is_kept_leaves_the_buffers_of_its_write_free_to_resize(group):
    def can_be_resized():
        with contextlib.suppress(BufferError):
            buffer.clear()
        return not buffer

    buffer = bytearray(BLOCK_BYTES)
    with pytest.raises(kvferry.UnknownPool) as kept:
        group.client.write(NOWHERE, [buffer, buffer])
    wait_until(can_be_resized, 10)
    assert kept.value.settled


def test_a_future_gives_the_same_error_however_it_is_asked(group):
    future = group.client.transfer(NOWHERE, Blocks("host", [0]))
    with pytest.raises(kvferry.UnknownPool) as raised:
        future.result()
    assert raised.value is future.exception()


def test_a_lookup_does_not_keep_its_prompt(new_group):
    cache = new_group().open_cache()
    cache.lookup(prompt := cache.prompt(range(64))).result()
    alive = weakref.ref(prompt)
    del prompt
    wait_until(lambda: alive() is None, 10)


def test_a_closed_attachment_and_a_cancelled_attach_release_their_memory(cluster, group):
    arrays = [kvferry.shared_array((1, BLOCK_BYTES)) for _ in range(2)]
    alive = list(map(weakref.ref, arrays))

    async def main(client):
        async with client.attach("closed", arrays.pop()) as kept:
            pass
        with frozen(group.workers[0]):
            task = asyncio.ensure_future(client.attach("cancelled", arrays.pop()))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        return kept

    kept = asyncio.run(main(client := AsyncClient(cluster.address)))
    wait_until(lambda: not any(array() is not None for array in alive), 10)
    assert kept.closed
    asyncio.run(client.close())


def test_a_closed_client_leaves_no_session_thread_or_descriptor(cluster, group):
    group.state()
    before, descriptors = set(threading.enumerate()), footprint_of(os.getpid()).descriptors
    with Client(cluster.address) as client:
        client.attach("engine", kvferry.shared_array((1, BLOCK_BYTES)))
        client.write(Blocks("host", [0]), [np.zeros(BLOCK_BYTES, np.uint8)] * 2)
        assert client.transfer(NOWHERE, Blocks("host", [0])).exception()
        with contextlib.suppress(kvferry.UnknownPool):
            client.read(NOWHERE)
    session = weakref.ref(client._core.session)
    del client
    wait_until(lambda: session() is None and set(threading.enumerate()) <= before, 10)
    wait_until(lambda: footprint_of(os.getpid()).descriptors <= descriptors, 10)
