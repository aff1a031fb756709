"""No request, burst or loss keeps the leader's loop to itself."""

import asyncio
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvferry import InvalidRequest, LimitExceeded
from kvferry.v1 import cache_pb2
from kvferry.v1 import transfer_pb2 as pb
from kvferry.v1.types_pb2 import Blocks
from kvferry.validation import limits
from kvferry_leader.core.transfers import scheduler
from kvferry_leader.rpc import decoding, pacing
from tests.cache.scripted import ScriptedCache
from tests.leader.script import Script

MANY = limits.FIELDS_PER_REQUEST.maximum + 1


@pytest.mark.parametrize("event", ["lost worker", "deadline"])
def test_thousands_of_transfers_that_fail_at_once_are_ended_over_many_ticks(script, event):
    other = ScriptedCache(script, "other")
    transfers = [script.submit("device", [0], "host", [0], timeout_s=1) for _ in range(3000)]
    script.finish(transfers[0])
    if event == "deadline":
        script.now = 2
        script.core.tick(script.now)
    else:
        script.lose(1)
    assert sum(transfer.ended for transfer in transfers) <= scheduler.STEPS_PER_EVENT + 1
    assert script.fill("device", [1], other.name).ended
    assert script.finish_deferred_work() > 1
    assert all(transfer.ended for transfer in transfers[2:])


def test_many_caches_are_restored_a_few_at_a_time():
    script = Script()
    caches = [ScriptedCache(script, f"g{n}", host=50_000) for n in range(12)]
    for cache in caches:
        cache.call(open=cache_pb2.Open())
    before = [cache.state.restoring for cache in caches]
    script.core.tick(script.now)
    assert 0 < sum(c.state.restoring < b for c, b in zip(caches, before, strict=True)) <= 4
    script.finish_deferred_work()
    assert not any(cache.state.restoring for cache in caches)


@pytest.mark.parametrize("packed", [True, False])
def test_a_list_of_ids_counts_as_one_field(packed):
    blocks = Blocks(ids=range(MANY))
    one_by_one = b"".join(b"\x7d" + n.to_bytes(4, "little") for n in range(MANY))
    assert decoding.decode(Blocks, blocks.SerializeToString() if packed else one_by_one) == blocks


@given(st.binary(max_size=40))
def test_any_end_of_a_large_message_is_decoded_or_refused(end):
    data = pb.ReadRequest(attachments=range(MANY)).SerializeToString() + end
    try:
        decoded = decoding.decode(pb.ReadRequest, data)
    except InvalidRequest:
        return
    assert decoded == pb.ReadRequest.FromString(data)


def test_a_large_batch_is_split_between_calls_and_keeps_their_order():
    calls = [pb.Call(tag=tag) for tag in range(1, 40_000)]
    calls[7].cache.spec.layer_groups.extend([cache_pb2.LayerGroup()] * MANY)
    data, tags = pb.SessionRequest(calls=calls).SerializeToString(), []
    for batch in decoding.split_batch(pb.SessionRequest, data):
        try:
            tags += [call.tag for call in decoding.decode(pb.SessionRequest, batch).calls]
        except LimitExceeded:
            tags.append(-decoding.first_tag(batch))
    assert tags == [*range(1, 8), -8, *range(9, 40_000)]


def test_connections_take_turns_once_the_time_slice_is_spent(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pacing, "time", clock)
    pacer, served = pacing.Pacer(), []

    async def request(peer, number):
        await pacer.wait(peer)
        clock.now += 0.015
        served.append(f"{peer}{number}")

    async def main():
        burst = [asyncio.create_task(request("a", number)) for number in range(6)]
        asyncio.get_running_loop().call_soon(served.append, "heartbeat")
        others = [asyncio.create_task(request(peer, 0)) for peer in "bc"]
        await asyncio.sleep(0)
        burst.pop(3).cancel()
        await asyncio.gather(*burst, *others)

    asyncio.run(main())
    assert served == ["a0", "a1", "heartbeat", "a2", "b0", "c0", "a4", "a5"]
