"""Transfers that are held until a CUDA event has fired."""

import threading
from types import SimpleNamespace

import pytest

import kvferry
from tests.support import BLOCK_BYTES


class Event(threading.Event):
    """A fake CUDA event, which fires when it is set."""

    def synchronize(self):
        assert self.wait(60)


def test_a_held_transfer_keeps_its_place_blocks_nothing_else_and_copies_what_was_written_later(
    group, engine_array
):
    engines, stream = [engine_array((1, BLOCK_BYTES)) for _ in range(2)], Event()
    for rank, engine in enumerate(engines):
        group.client.attach("engine", engine, rank=rank)
    group.copy("engine", [0], "host", [0], after=stream)
    behind = group.copy("host", [0], "host", [1])
    assert group.fill("host", [2]) == group.read("host", [2])
    group.wait_for(waiting=2, running=0)
    for engine in engines:
        engine[:] = 9
    stream.set()
    behind.result()
    assert group.read("host", [1]) == [b"\t" * BLOCK_BYTES] * 2


def test_a_held_transfer_ends_by_cancel_or_deadline_though_the_stream_hangs_or_fails(group, caplog):
    class Broken:
        def synchronize(self):
            raise RuntimeError("an illegal memory access")

    group.fill("device", [0])
    afters = Broken(), (stream := Event()), stream
    futures = [
        group.copy("device", [0], "host", [block], after=after, timeout=timeout)
        for block, (after, timeout) in enumerate(zip(afters, (60, 60, 0.1), strict=True))
    ]
    futures[1].cancel()
    reasons = [future.exception().reason for future in futures]
    stream.set()
    assert reasons == ["CANCELLED", "CANCELLED", "DEADLINE_EXCEEDED"]
    assert "illegal memory access" in caplog.text
    with pytest.raises(kvferry.InvalidRequest, match="event or stream"):
        group.copy("device", [0], "host", [0], after=7)


@pytest.mark.parametrize("record", ["record_event", "record"], ids=["torch", "CuPy"])
def test_a_stream_is_waited_for_as_it_is_now_and_a_hung_one_blocks_no_other(group, record):
    hung, mark = Event(), Event()
    stream = SimpleNamespace(
        wait_event=None, synchronize=hung.synchronize, **{record: lambda: mark}
    )
    group.fill("device", [0])
    first = group.copy("device", [0], "host", [0], after=hung)
    second = group.copy("device", [0], "host", [1], after=stream)
    group.wait_for(waiting=2, running=0)
    mark.set()
    second.result(30)
    assert not first.done()
    hung.set()
    first.result()


def test_stores_and_loads_are_held_too(new_group):
    group = new_group()
    cache, data, first, second = group.open_cache(), group.fill("device", [0]), Event(), Event()
    store = cache.sequence(prompt := cache.prompt(range(4))).step(4, [0], after=first)
    assert cache.lookup(prompt).result().tokens == 0
    first.set()
    store.result()
    with cache.lookup(prompt).result() as lease:
        load = lease.load([1], after=second)
    group.wait_for(waiting=1, running=0)
    second.set()
    assert (load.result().good_tokens, group.read("device", [1])) == (4, data)
