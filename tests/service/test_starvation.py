"""A client's slow calls do not block its other calls."""

import asyncio
import concurrent.futures
import dataclasses
import threading
import weakref

import pytest

import kvferry
from kvferry import AsyncClient, Blocks, Client
from kvferry.validation import limits
from tests.service.test_cuda_gate import Event
from tests.support import BLOCK_BYTES, frozen, wait_until


def lower(monkeypatch, name, maximum):
    monkeypatch.setattr(limits, name, dataclasses.replace(getattr(limits, name), maximum=maximum))


def test_slow_reads_block_nothing_and_those_past_the_limit_are_refused(cluster, group):
    most, gate, data = limits.READS_AND_WRITES_IN_FLIGHT.maximum, Event(), group.fill("host", [0])

    async def main(client):
        client.transfer(Blocks("host", [0]), Blocks("device", [0]), after=gate)
        reads = [asyncio.create_task(client.read(Blocks("device", [0]))) for _ in range(most + 9)]
        try:
            async with asyncio.timeout(30):
                refusals = await asyncio.gather(*reads[most:], return_exceptions=True)
                await client.transfer(Blocks("host", [0]), Blocks("host", [1]))
                assert (await client.wait_ready()).waiting == most + 1
        finally:
            gate.set()
        assert {error.metadata["limit"] for error in refusals} == {"reads_and_writes_in_flight"}
        assert await asyncio.gather(*reads[:most]) == [data] * most
        await client.close()

    asyncio.run(main(AsyncClient(cluster.address)))


def test_a_call_that_expires_behind_a_read_fails_alone(client, group):
    data, before = group.fill("host", [0]), group.fill("host", [1])
    read = client._begin_read(Blocks("host", [0]), 60, 0)  # Its barrier stays until it is run.
    late = group.copy("host", [0], "host", [1], timeout=0.01)
    patient = group.copy("host", [0], "host", [2])
    error = late.exception(30)
    assert (error.reason, error.settled, error.result) == ("DEADLINE_EXCEEDED", True, None)
    assert (read.run(), patient.exception()) == (data, None)
    assert group.read("host", [1]) == before


def test_slow_waits_block_nothing_and_those_past_the_limit_are_refused(cluster, group, monkeypatch):
    lower(monkeypatch, "ASYNC_WAITS", 100)
    memory = kvferry.shared_array((1, BLOCK_BYTES))

    async def main(client):
        attachment = await client.attach("engine", memory)

        async def start_waits(count):
            tasks = [asyncio.create_task(attachment.wait_attached(60)) for _ in range(count)]
            await asyncio.sleep(0)
            return tasks

        with frozen(group.workers[0]):
            assert not await attachment.fence(0)
            waits = await start_waits(99)
            async with asyncio.timeout(30):
                assert await asyncio.to_thread(lambda: "the loop's executor is free")
                assert (await client.state()).epoch
                waits += await start_waits(1)
                with pytest.raises(kvferry.LimitExceeded, match="async_waits"):
                    await client.state()
                assert not await attachment.close(0)
                assert await asyncio.gather(*waits) == [False] * 100
        assert await attachment.close(30)
        await client.close()

    asyncio.run(main(AsyncClient(cluster.address)))


def test_events_that_hang_block_no_other(group):
    group.fill("device", [0])
    hung, ready = [Event() for _ in range(100)], Event()
    try:
        for event in hung:
            group.copy("device", [0], "host", [0], after=event)
        ready.set()
        group.copy("device", [0], "host", [1], after=ready).result(30)
    finally:
        for event in hung:
            event.set()


def test_one_event_too_many_is_refused_and_changes_nothing(group, monkeypatch):
    lower(monkeypatch, "EVENTS_IN_FLIGHT", 1)
    group.fill("device", [0])
    data, shared = group.fill("host", [1]), Event()
    futures = [group.copy("device", [0], "host", [0], after=shared) for _ in range(5)]
    with pytest.raises(kvferry.LimitExceeded, match="events_in_flight"):
        group.copy("device", [0], "host", [1], after=Event())
    shared.set()
    assert [future.exception(30) for future in futures] == [None] * 5
    assert group.read("host", [1]) == data


def test_a_callback_that_blocks_does_not_stall_the_client(group):
    group.fill("device", [0])
    gate, blocked, hung = Event(), threading.Event(), Event()
    group.copy("device", [0], "host", [0], after=gate).add_done_callback(lambda _: blocked.wait(60))
    gate.set()
    try:
        future = group.copy("device", [0], "host", [0], after=hung)
        future.cancel()
        assert future.exception(30).reason == "CANCELLED"
        ended = weakref.ref(future)
        del future
        wait_until(lambda: ended() is None)
    finally:
        blocked.set()
        hung.set()


def test_a_read_that_is_interrupted_before_its_barrier_blocks_no_later_call(
    cluster, group, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    client, data = group.client, group.fill("host", [0])
    with frozen(cluster.leader):
        earlier = client._begin_read(Blocks("host", [0]), 60, 0)
        with monkeypatch.context() as patch:
            patch.setattr(concurrent.futures.Future, "result", interrupt)
            patch.setattr(concurrent.futures.Future, "exception", interrupt)
            with pytest.raises(KeyboardInterrupt):
                group.read("host", [0])
    assert earlier.run() == data
    group.copy("host", [0], "host", [1]).result(30)


def test_calls_of_every_kind_count_towards_the_clients_limit(cluster, group, monkeypatch):
    lower(monkeypatch, "TRANSFERS_IN_FLIGHT", 3)
    with Client(cluster.address) as client, frozen(cluster.leader):
        for _ in range(3):
            client.locate([])
        for call in (lambda: client.locate([]), lambda: client.read(Blocks("host", [0]))):
            with pytest.raises(kvferry.LimitExceeded, match="transfers_in_flight"):
                call()
