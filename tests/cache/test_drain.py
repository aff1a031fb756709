"""Drains, and the copies that a group keeps of other groups' blocks, on the leader's core alone."""

import os
import struct
from pathlib import Path

import pytest

from kvferry import IoError
from kvferry.v1 import cache_pb2 as pb
from kvferry_bench.replay.trace import read_trace
from tests.cache.invariants import check_tree
from tests.cache.scripted import ScriptedCache, keys_of
from tests.leader.script import Script


def fleet(names="ab", script=None, **options):
    script = script or Script()
    options = {"model_id": "m", "more_pools": {"device": 512}} | options
    caches = [ScriptedCache(script, name, port=name, **options) for name in names]
    for cache in caches:
        cache.call(open=pb.Open())
        cache.finish(route="")
    return caches


def drain_state(cache):
    return cache.script.core.describe(cache.name).groups[0].drain


def drain(cache, receivers, copies=None, route="peer_to_host"):
    """Drain a group. With `copies`, the time runs out after that many."""
    script = cache.script
    cache.call(drain=pb.Drain(time_limit_s=2))
    while drain_state(cache).running:
        running = [copy for receiver in receivers for copy in receiver.running(route)]
        if copies == 0:
            script.wait(2)
        elif running:
            finish_pull(script, running[0])
            copies = copies and copies - 1
        else:
            script.core.tick(script.now)
    return drain_state(cache)


def finish_pull(script, copy, error=None):
    sender = copy.counterpart
    script.finish(copy, error)
    script.finish(sender)


def leave(cache):
    cache.script.lose(0, cache.name)


def test_a_prefix_is_kept_from_its_second_load_on():
    theirs, ours = fleet(disk=64)
    theirs.store(prompt := keys_of("system", 8))
    for used in (0, 8):
        assert ours.reuse(prompt) == 8
        for copy in ours.running("peer_to_host"):
            finish_pull(ours.script, copy)
        assert ours.state.tiers[0].used == used
    ours.script.wait(0.25)
    ours.finish()
    leave(theirs)
    assert (ours.reuse(prompt), ours.state.tiers[1].used) == (8, 8)
    hits = {source.name: (source.hit_blocks, source.loaded_bytes) for source in ours.state.sources}
    assert hits == {"host": (8, 80), "disk": (0, 0), "peer": (16, 160), "object_store": (0, 0)}


def test_blocks_that_are_drained_into_a_group_that_leaves_too_are_passed_on():
    first, second, staying = fleet("abc")
    staying.store(keys_of("filler", 32))  # The second group has more room, and so is preferred.
    first.store(prompt := keys_of("prompt", 4))
    first.call(drain=pb.Drain())
    assert second.running("peer_to_host")
    assert drain(second, [second, staying]).moved_blocks == 4
    leave(first)
    leave(second)
    assert staying.reuse(prompt) == 4


def test_a_drain_that_waits_gives_its_blocks_to_a_group_that_joins_later():
    (leaving,) = fleet("a")
    leaving.store(keys_of("prompt", 4))
    leaving.call(drain=pb.Drain(wait=True, time_limit_s=0.5))
    leaving.script.wait(1)
    assert "the time ran out, and the blocks have nowhere to go" in drain_state(leaving).problem

    leaving.call(drain=pb.Drain(wait=True))
    leaving.script.wait(1)
    (successor,) = fleet("b", leaving.script)
    leaving.script.wait(0.25)
    finish_pull(leaving.script, *successor.running("peer_to_host"))
    assert (drain_state(leaving).running, drain_state(leaving).moved_blocks) == (False, 4)


def test_an_import_that_fails_leaves_nothing_and_is_tried_again():
    theirs, ours = fleet()
    theirs.store(prompt := keys_of("system", 8))
    ours.reuse(prompt)
    for error, used in ((IoError("it failed"), 0), (None, 8)):
        ours.reuse(prompt)
        finish_pull(ours.script, *ours.running("peer_to_host"), error)
        assert (ours.state.tiers[0].used, ours.state.tiers[0].pinned) == (used, 0)


def test_a_drain_moves_each_block_that_no_other_group_has():
    leaving, *staying = fleet("abc")
    prompts = [keys_of(n, 8) for n in range(6)]
    for prompt in prompts:
        leaving.store(prompt)
    leaving.store(keys_of("partial", 1), tail_tokens=3)
    staying[0].store(prompts[0])
    state = drain(leaving, staying)
    assert state == pb.DrainState(total_blocks=48, moved_blocks=40, skipped_blocks=8)
    leave(leaving)
    assert [cache.lookup(prompt) for cache in staying for prompt in prompts] == [8] * 12
    assert sum(cache.state.tiers[0].used for cache in staying) == 48


def test_the_most_valuable_blocks_move_first_and_are_evicted_last():
    leaving, staying = fleet()
    kept, old, recent = (keys_of(name, 8) for name in ("kept", "old", "recent"))
    leaving.store(kept, retention=[pb.Retention(priority=90)])
    leaving.store(old)
    leaving.store(recent)
    state = drain(leaving, [staying], copies=3)
    assert (state.moved_blocks, state.problem) == (12, "the time ran out")
    leave(leaving)
    for copy in list(staying.script.core.transfers.scheduler.copies_of(staying.group)):
        staying.script.finish(copy, IoError("the sender has gone"))
    staying.store(keys_of("new", 54))
    assert [staying.lookup(prompt) for prompt in (kept, old, recent)] == [8, 0, 2]


def test_a_full_group_gives_up_a_quarter_of_its_blocks_at_most():
    leaving, staying = fleet()
    leaving.store(keys_of("theirs", 40))
    staying.store(ours := keys_of("ours", 64))
    state = drain(leaving, [staying])
    assert (state.moved_blocks, state.problem) == (16, "the other groups have no more room")
    assert staying.lookup(ours) == 48


def test_a_receiver_does_not_evict_the_blocks_that_the_drain_has_skipped():
    leaving, staying = fleet()
    for cache in (staying, leaving):
        cache.store(shared := keys_of("shared", 8))
    staying.store(keys_of("ours", 56))
    leaving.store(theirs := keys_of("theirs", 8))
    assert drain(leaving, [staying]) == pb.DrainState(
        total_blocks=16, moved_blocks=8, skipped_blocks=8
    )
    leave(leaving)
    assert (staying.lookup(shared), staying.lookup(theirs)) == (8, 8)


def test_blocks_go_to_the_receivers_disk_and_come_from_either_tier():
    leaving, staying = fleet(host=16, disk=64)
    prompts = [keys_of(n, 8) for n in range(4)]
    for prompt in prompts:
        leaving.store(prompt)
        leaving.finish()
    assert drain(leaving, [staying], route="peer_to_disk").moved_blocks == 32
    leave(leaving)
    assert [staying.lookup(prompt) for prompt in prompts] == [8] * 4
    assert [tier.used for tier in staying.state.tiers] == [0, 32]


def test_groups_that_are_drained_together_do_not_count_on_each_other():
    one, other, staying = fleet("abc")
    for cache in (one, other):
        cache.store(prompt := keys_of("both", 8))
    assert drain(one, [other, staying]).skipped_blocks == 8
    assert drain(other, [one, staying]).moved_blocks == 8
    leave(one)
    leave(other)
    assert staying.lookup(prompt) == 8


def test_a_failed_copy_goes_to_another_group():
    leaving, failing, staying = fleet("abc")
    leaving.store(prompt := keys_of("prompt", 4))
    leaving.call(drain=pb.Drain())
    (copy,) = failing.running("peer_to_host")
    sender = copy.counterpart
    leave(failing)
    leaving.script.finish(sender)
    assert drain(leaving, [staying]).moved_blocks == 4
    leave(leaving)
    assert staying.lookup(prompt) == 4


def test_a_receiver_whose_copies_keep_failing_is_named():
    leaving, failing = fleet()
    leaving.store(keys_of("prompt", 4))
    leaving.call(drain=pb.Drain())
    while drain_state(leaving).running:
        finish_pull(leaving.script, failing.running("peer_to_host")[0], IoError("no space"))
    assert drain_state(leaving).problem == "copies to these groups failed: b"


def test_a_drained_group_takes_blocks_again_once_its_drain_is_cancelled():
    one, other = fleet()
    other.store(keys_of("prompt", 4))
    drain(one, [other])
    assert "drained too: a." in drain(other, [one]).problem
    one.call(drain=pb.Drain(cancel=True))
    assert drain(other, [one]).moved_blocks == 4


def test_a_cancelled_drain_starts_no_more_copies():
    leaving, staying = fleet()
    leaving.store(keys_of("prompt", 40))
    leaving.call(drain=pb.Drain())
    leaving.call(drain=pb.Drain(cancel=True))
    for copy in staying.running("peer_to_host"):
        finish_pull(leaving.script, copy)
    leaving.script.wait(1)
    assert (staying.running("peer_to_host"), staying.state.tiers[0].used) == ([], 8)


def test_a_drain_says_why_it_cannot_use_the_object_store():
    (leaving,) = fleet("a", model_id="", object_store="s3://bucket")
    leaving.store(keys_of("prompt", 4))
    assert "--model-id" in drain(leaving, []).problem


@pytest.mark.parametrize("other", [{"model_id": "other"}, {"domain": "blue"}])
def test_a_drain_with_nowhere_to_go_says_so(other):
    (leaving,) = fleet("a")
    (stranger,) = fleet("b", leaving.script, **other)
    leaving.store(keys_of("prompt", 4))
    stranger.store(keys_of("other", 4))
    assert "nowhere to go" in drain(leaving, [stranger]).problem
    assert stranger.state.tiers[0].used == 4


def test_a_group_that_was_reset_takes_no_blocks_from_before():
    leaving, staying = fleet()
    leaving.store(before := keys_of("before", 4))
    staying.reset()
    leaving.store(after := keys_of("after", 4))
    state = drain(leaving, [staying])
    assert (state.moved_blocks, "reset" in state.problem) == (4, True)
    leave(leaving)
    assert (staying.lookup(before), staying.lookup(after)) == (0, 4)


def test_a_group_counts_as_drained_until_it_turns_out_to_stay():
    def drained():
        return [group.HasField("drain") for group in script.core.describe().groups]

    script = Script()
    caches = restarted, _, leaving = fleet("abc", script)
    for cache in caches:
        cache.call(drain=pb.Drain())
    script.wait(400)
    restarted.restart(0)
    leave(leaving)
    assert drained() == [False, True, True]
    script.wait(501)
    assert drained() == [False, False, True]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif("MOONCAKE_TRACE" not in os.environ, reason="MOONCAKE_TRACE names no file")
def test_a_drain_keeps_the_hits_of_mooncakes_conversations():
    """Four groups take turns. Then three serve a thousand requests, with or without the fourth."""
    trace = read_trace(Path(os.environ["MOONCAKE_TRACE"]))[:4000]
    prompts = [[struct.pack("<QQ", block, 0) for block in ids.tolist()] for ids in trace]

    def serve(caches, prompts):
        hits = 0
        for number, prompt in enumerate(prompts):
            cache = caches[number % len(caches)]
            hits += (hit := cache.reuse(prompt))
            if hit < len(prompt):
                cache.store(prompt, hit)
            for copy in cache.running("peer_to_host"):
                finish_pull(cache.script, copy)
            cache.script.core.effects.clear()
        return hits

    def hits_if_one_group(does):
        leaving, *staying = fleet("abcd", host=24_000, policy=pb.EVICTION_POLICY_LEARNED)
        serve([leaving, *staying], prompts[:3000])
        if does == "drains":
            assert drain(leaving, staying).problem == ""
        if does != "stays":
            leave(leaving)
        hits = serve(staying, prompts[3000:])
        check_tree(staying[0].script.core.caches.states["b"].cache.tree)
        return hits

    hits = {does: hits_if_one_group(does) for does in ("stays", "drains", "dies")}
    print(hits)
    assert hits["dies"] < 0.9 * hits["stays"] <= hits["drains"]
