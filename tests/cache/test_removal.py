"""Resetting one tenant and erasing, on the leader's core alone."""

from functools import partial

import pytest

from kvferry import (
    CacheNotOpen,
    InvalidRequest,
    LimitExceeded,
    UnknownGroup,
    UnknownPool,
    Unsupported,
)
from kvferry.types.tenants import tenant_tag
from kvferry.v1 import cache_pb2 as pb
from kvferry.validation import limits
from tests.cache.scripted import ScriptedCache, keys_of
from tests.leader.script import EPOCH, Script

ALICE, BOB = tenant_tag("alice"), tenant_tag("bob")
ALICES, BOBS, UNTAGGED = keys_of("alice", 4), keys_of("bob", 4), keys_of("unknown", 4)

new_cache = partial(ScriptedCache, from_engines=["none"])


def fill(cache):
    for keys, tenant in ((ALICES, ALICE), (BOBS, BOB), (UNTAGGED, 0)):
        cache.store(keys, tenant=tenant)
    cache.finish()
    return cache


def hits(cache):
    return [cache.lookup(keys) for keys in (ALICES, BOBS, UNTAGGED)]


def remove(cache, **call):
    operation = cache.call(**call)
    cache.finish(route="")
    assert (operation.ended, operation.error) == (True, None)
    return operation.result.removed


def test_a_tenants_reset_spares_other_tenants_and_outlasts_the_leader():
    cache = fill(new_cache(Script(), disk=64))
    assert remove(cache, reset=pb.Reset(tenant=ALICE)) == 16
    assert hits(cache) == [0, 4, 0]
    restarted = new_cache(Script(2 * EPOCH), disk=64, saved=[cache.save("host", "disk")])
    assert hits(restarted) == [0, 4, 0]
    restarted.store(ALICES, tenant=ALICE)
    assert hits(restarted) == [4, 4, 0]


def test_merged_stores_keep_their_own_tenants():
    cache = new_cache(Script())
    cache.store(UNTAGGED)
    stores = cache.store_request(ALICES, tenant=ALICE), cache.store_request(BOBS, tenant=BOB)
    assert cache.script.core.submit_merged([pb.CacheRequest(store=store) for store in stores], 0)
    cache.finish(route="device_to_host")
    remove(cache, reset=pb.Reset(tenant=ALICE))
    assert hits(cache) == [0, 4, 0]


def test_a_removal_waits_for_a_write_in_flight_and_that_write_gives_no_hit():
    cache = new_cache(Script(), disk=64)
    cache.store(ALICES, tenant=ALICE)
    assert cache.running("host_to_disk")
    erase = cache.call(erase=pb.Erase(tenant=ALICE))
    cache.finish(route="")
    assert not erase.ended
    cache.finish()
    cache.finish(route="")
    assert (erase.ended, erase.error, cache.lookup(ALICES)) == (True, None, 0)
    assert [tier.used for tier in cache.state.tiers] == [0, 0]


def test_a_second_reset_does_not_end_before_the_first_has_removed_its_blocks():
    cache = new_cache(Script(), disk=64)
    cache.store(ALICES, tenant=ALICE)
    assert cache.running("host_to_disk")
    resets = [cache.call(reset=pb.Reset(tenant=ALICE)) for _ in range(2)]
    cache.finish(route="")
    assert [reset.ended for reset in resets] == [False, False]
    cache.finish()
    cache.finish(route="")
    assert [reset.ended for reset in resets] == [True, True]


def test_a_reset_waits_for_a_store_that_has_yet_to_overwrite_the_tenants_evicted_block():
    cache = new_cache(Script(), host=4)
    cache.store(ALICES, tenant=ALICE)
    cache.call(store=cache.store_request(BOBS, tenant=BOB))
    assert cache.running("device_to_host")
    reset = cache.call(reset=pb.Reset(tenant=ALICE))
    cache.finish(route="")
    assert not reset.ended
    cache.finish(route="device_to_host")
    cache.finish(route="")
    assert (reset.ended, reset.error) == (True, None)


def test_other_stores_do_not_wait_behind_a_removed_block_that_is_still_in_use():
    cache = new_cache(Script(), host=8, disk=64)
    cache.store(ALICES, tenant=ALICE)
    cache.finish()
    cache.store(keys_of("slow", 1), tenant=ALICE)
    cache.call(reset=pb.Reset(tenant=ALICE))
    cache.finish(route="")
    assert cache.running("host_to_disk")
    assert (cache.store(BOBS, tenant=BOB).stored, cache.lookup(BOBS)) == (4, 4)


def test_large_erases_take_turns_and_leave_room_for_other_calls(monkeypatch):
    monkeypatch.setattr(limits, "IDS_IN_FLIGHT", limits.Limit("ids_in_flight", 200))
    cache = fill(new_cache(Script(), disk=100))
    cache.call(erase=pb.Erase(tenant=ALICE))
    with pytest.raises(LimitExceeded):
        cache.call(erase=pb.Erase(tenant=BOB))
    assert cache.reuse(BOBS) == 4


def test_nothing_is_removed_while_a_rank_runs_without_its_disk():
    cache = fill(new_cache(Script(), ranks=2, disk=64))
    cache.script.lose(1)
    cache.script.join(1, pools={"device": 8, "host": 64}, from_engines=["none"])
    with pytest.raises(UnknownPool, match="rank 1 of group default has no pool 'disk'"):
        cache.call(erase=pb.Erase(tenant=ALICE))


def sharing_groups():
    script = Script()
    return [new_cache(script, name, port=f"{name}:1", domain="d") for name in "ab"]


def test_a_tenants_old_blocks_do_not_come_back_from_another_group():
    reset, holder = sharing_groups()
    assert hits(reset) == [0, 0, 0]
    fill(holder)
    remove(reset, reset=pb.Reset(tenant=ALICE))
    assert hits(reset) == [0, 4, 0]
    holder.store(later := keys_of("later", 4), tenant=ALICE)
    assert reset.lookup(later) == 4


def test_past_the_limit_of_tenants_no_old_remote_block_is_a_hit_and_local_ones_stay():
    reset, holder = sharing_groups()
    fill(holder)
    reset.store(own := keys_of("own", 4), tenant=BOB)
    for tenant in map(tenant_tag, map(str, range(limits.RESET_TENANTS))):
        remove(reset, reset=pb.Reset(tenant=tenant))
    assert hits(reset) == [4, 4, 0]
    assert len(reset.save("host").group_metadata) < 1024
    remove(reset, reset=pb.Reset(tenant=ALICE))
    assert (hits(reset), reset.lookup(own)) == ([0, 0, 0], 4)


def test_a_worker_of_the_first_release_is_not_sent_a_removal():
    cache = fill(ScriptedCache(Script()))
    with pytest.raises(Unsupported, match="rank 0 of group default is too old"):
        cache.call(erase=pb.Erase())
    assert hits(cache) == [4, 4, 4]


def test_objects_are_erased_only_where_it_is_known_which():
    with pytest.raises(Unsupported, match="has no object store"):
        new_cache(Script()).call(erase_objects=pb.EraseObjects(all_models=True))
    with pytest.raises(CacheNotOpen, match="nothing says which"):
        new_cache(Script(), object_store="s3://b").call(erase_objects=pb.EraseObjects())


def test_a_group_is_forgotten_only_when_all_its_workers_have_gone():
    script = Script()
    new_cache(script, ranks=2).store(ALICES)
    script.lose(0)
    with pytest.raises(InvalidRequest, match=r"still has workers, of ranks \[1\]"):
        script.core.forget_group("default", script.now)
    script.lose(1)
    script.core.forget_group("default", script.now)
    assert not script.core.describe().groups
    with pytest.raises(UnknownGroup):
        script.core.forget_group("default", script.now)
