"""A call that is refused changes nothing, even if it would have opened the cache."""

import pytest

from kvferry import KvferryError
from kvferry.v1 import cache_pb2 as pb
from kvferry.validation import limits
from tests.cache.scripted import ScriptedCache
from tests.leader.script import Script

KEY, ONE = bytes(16), [pb.BlockTable(positions=[0], ids=[0])]


def store(**fields):
    return {"store": pb.Store(**{"keys": KEY, "pool": "device", "tables": ONE} | fields)}


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"lookup": pb.Lookup(keys=b"short")}, "INVALID_REQUEST"),
        ({"lookup": pb.Lookup(root=b"short")}, "INVALID_REQUEST"),
        ({"lookup": pb.Lookup(lease_s=1e9)}, "LIMIT_EXCEEDED"),
        ({"lookup": pb.Lookup(tails=[pb.Tail(tokens=99)])}, "INVALID_REQUEST"),
        ({"load": pb.Load(lease=1, pool="device", tables=ONE)}, "LEASE_ENDED"),
        (store(pool="none"), "UNKNOWN_POOL"),
        (store(pool="host"), "BLOCK_IN_CACHE"),
        (store(tables=[]), "INVALID_REQUEST"),
        (store(tables=[pb.BlockTable(positions=[0], ids=[5])]), "BLOCK_EMPTY"),
        (store(retention=[pb.Retention(priority=101)]), "INVALID_REQUEST"),
        (store(), "LIMIT_EXCEEDED"),
    ],
)
def test_a_refused_call_with_a_spec_opens_no_cache_and_erases_no_block(call, reason, monkeypatch):
    cache = ScriptedCache(script := Script())
    script.fill("host", [0])
    script.core.effects.clear()
    monkeypatch.setattr(limits, "IDS_IN_FLIGHT", limits.Limit("ids_in_flight", 1))
    with pytest.raises(KvferryError) as raised:
        cache.call(**call)
    assert raised.value.reason == reason
    assert not script.core.describe().groups[0].HasField("cache")
    assert (script.used("host"), script.core.effects) == (1, [])
