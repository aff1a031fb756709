"""Transfers that wait for an engine's stream."""

import threading

import pytest

import kvferry
from tests.support import BLOCK_BYTES


class Stream(threading.Event):
    def synchronize(self):
        assert self.wait(60)


def test_it_keeps_its_place_holds_up_nothing_else_and_copies_what_was_written_later(
    group, engine_array
):
    engines, stream = [engine_array((1, BLOCK_BYTES)) for _ in range(2)], Stream()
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


def test_it_ends_by_cancel_or_deadline_though_the_stream_hangs_or_fails(group, caplog):
    class Broken:
        def synchronize(self):
            raise RuntimeError("an illegal memory access")

    group.fill("device", [0])
    afters = Broken(), (stream := Stream()), stream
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


def test_stores_and_loads_are_held_too(new_group):
    group = new_group()
    cache, data, first, second = group.open_cache(), group.fill("device", [0]), Stream(), Stream()
    store = cache.sequence(prompt := cache.prompt(range(4))).step(4, [0], after=first)
    assert cache.lookup(prompt).result().tokens == 0
    first.set()
    store.result()
    with cache.lookup(prompt).result() as lease:
        load = lease.load([1], after=second)
    group.wait_for(waiting=1, running=0)
    second.set()
    assert (load.result().good_tokens, group.read("device", [1])) == (4, data)
