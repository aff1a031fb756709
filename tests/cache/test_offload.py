"""What the cache writes to disk when the disk is slow, stalled, or about to be all that is left."""

import numpy as np
import pytest

from kvferry import FullAttention, SlidingWindow
from kvferry.v1 import cache_pb2 as pb
from kvferry.v1.worker_pb2 import Leave
from kvferry_leader.core.cache import tiers
from tests.cache.scripted import ScriptedCache, keys_of
from tests.leader.script import KINDS, Script


def whole_prompts(prompts):
    return [(prompt, 0, len(prompt)) for prompt in prompts]


def in_pieces_side_by_side(prompts):
    """As an engine that decodes four sequences at once stores them."""
    return [
        (prompt, first, first + 2)
        for batch in range(0, len(prompts), 4)
        for first in range(0, len(prompts[0]), 2)
        for prompt in prompts[batch : batch + 4]
    ]


@pytest.mark.parametrize("policy", [pb.EVICTION_POLICY_LRU, pb.EVICTION_POLICY_LEARNED])
@pytest.mark.parametrize("stores", [whole_prompts, in_pieces_side_by_side])
@pytest.mark.parametrize("layers", [[FullAttention()], [FullAttention(), SlidingWindow(64)]])
def test_what_is_written_under_overload_can_be_hit(layers, stores, policy):
    groups = len(layers)
    cache = ScriptedCache(Script(), host=128 * groups, disk=4096, layers=layers, policy=policy)
    prompts = [keys_of("system", 4) + keys_of(n, 36) for n in range(24)]
    owed = 0.0
    for prompt, first, end in stores(prompts):
        cache.store(prompt[:end], first)
        # The disk writes a batch of 8 positions in the time in which 24 are stored.
        batches, owed = divmod(owed + (end - first) / 24, 1)
        cache.finish(most=batches)
    cache.finish()
    cache.restart(0, cache.save())
    written = cache.state.tiers[1].used / groups
    usable = 4 + sum(cache.lookup(prompt) - 4 for prompt in prompts)
    assert 200 < written < 24 * 36
    assert usable >= 0.95 * written


def test_blocks_that_follow_another_groups_prefix_are_written():
    script, prompt = Script(), keys_of("prompt", 8)
    theirs, ours = (ScriptedCache(script, name, disk=64, port=name) for name in "ab")
    ours.store(prompt, first=4)
    ours.finish()
    assert ours.state.tiers[1].used == 0
    theirs.store(prompt[:4])
    ours.store(prompt, first=4)
    ours.finish()
    assert ours.state.tiers[1].used == 4


def test_a_new_leader_writes_what_the_last_one_had_not():
    before = ScriptedCache(Script(), disk=64)
    before.store(prompt := keys_of("prompt", 40))
    after = ScriptedCache(Script(epoch=5000), disk=64, saved=[before.save("host")])
    after.finish()
    after.restart(0, after.save())
    assert after.lookup(prompt) == 40


def test_a_worker_that_shuts_down_stays_until_the_backlog_is_on_disk():
    cache = ScriptedCache(script := Script(), ranks=2, disk=64)
    cache.store(prompt := keys_of("prompt", 40))
    script.tell(0, leave=Leave())
    while cache.running("host_to_disk"):
        script.wait(0.25)
        assert not script.disconnected()
        cache.finish(most=1)
    saved = cache.save()
    script.wait(0.25)
    assert (script.disconnected(), cache.warnings()) == ([(0, None)], [])
    cache.join(0, saved)
    assert cache.lookup(prompt) == 40


def test_shutdown_writes_the_most_valuable_first_and_reports_what_is_left():
    cache = ScriptedCache(script := Script(), disk=64)
    under_way, old, precious, recent = (keys_of(name, 8) for name in "abcd")
    cache.store(under_way)
    cache.store(old)
    # Only its last block is marked, but that is of no use without those before it.
    cache.store(precious, retention=[pb.Retention(first_token=7 * 16, priority=90)])
    cache.store(recent)
    script.tell(0, leave=Leave())
    cache.finish(most=5)  # Each has four blocks.
    for copy in cache.running("host_to_disk"):
        cache.group.pools["disk"].stamps[copy.target.ids] = 0  # The worker ends before these.
    cache.restart(0, cache.save())
    assert [cache.lookup(prompt) for prompt in (under_way, precious, recent, old)] == [8, 8, 4, 0]
    [warning] = cache.warnings()
    assert warning.fields == {"group": "default", "unwritten_blocks": 12}
    assert "--drain-timeout" in warning.message


def test_shutdown_does_not_push_better_blocks_off_a_small_disk():
    cache = ScriptedCache(script := Script(), disk=16)
    for prompt in (prompts := [keys_of(n, 8) for n in range(6)]):
        cache.store(prompt)
        cache.finish()
    script.tell(0, leave=Leave())
    cache.finish()
    cache.restart(0, cache.save())
    assert [cache.lookup(prompt) for prompt in prompts] == [0, 0, 0, 0, 8, 8]
    assert "no room" in cache.warnings()[0].message


def test_a_leader_that_shuts_down_is_idle_once_every_backlog_is_on_disk():
    script = Script()
    caches = [ScriptedCache(script, name, disk=64) for name in "ab"]
    for cache in caches:
        cache.store(keys_of("prompt", 40))
    script.core.drain(script.now)
    script.finish_deferred_work()
    for cache in caches:
        assert not script.core.idle
        cache.finish()
        assert cache.state.tiers[1].used == 40
    assert script.core.idle


def test_no_block_on_a_stalled_disk_is_promised_until_it_answers_again():
    script, prompt = Script(), keys_of("prompt", 8)
    cache, other = (ScriptedCache(script, name, 2, disk=64, port=name) for name in "ab")
    cache.store(prompt)
    cache.finish()
    cache.restart(0, cache.save())

    def hits():
        located = other.call(locate=pb.Locate(keys=b"".join(prompt))).result.tokens_by_group
        return cache.lookup(prompt), other.lookup(prompt), located["a"] // 16

    script.tell(1, "a", disk_stalled=True)
    assert hits() == (0, 0, 0)
    assert cache.store(prompt[:3]).stored == 3
    assert hits() == (3, 3, 3)
    script.tell(1, "a", disk_stalled=False)
    assert hits() == (8, 8, 8)


def test_a_third_tier_needs_only_an_entry_in_the_list_of_tiers(monkeypatch):
    monkeypatch.setattr(tiers, "TIER_KINDS", (*tiers.TIER_KINDS, tiers.TierKind("archive", 1)))
    monkeypatch.setitem(KINDS, "archive", KINDS["disk"])
    cache = ScriptedCache(Script(), disk=64, more_pools={"archive": 64})
    cache.store(prompt := keys_of("prompt", 8))
    cache.finish()
    used = [(tier.pool, tier.used) for tier in cache.state.tiers]
    assert used == [("host", 8), ("disk", 8), ("archive", 8)]

    cache.restart(0, cache.save("archive"))
    lease = cache.call(lookup=pb.Lookup(keys=b"".join(prompt))).result.lease
    table = pb.BlockTable(positions=range(8), ids=range(8))
    load = cache.call(load=pb.Load(lease=lease, pool="device", tables=[table]))
    assert [copy.source.pool.name for copy in load.copies] == ["archive"]
    cache.script.finish(load)
    assert (load.error, load.result.blocks) == (None, 8)

    cache.script.tell(0, disk_stalled=True)
    assert cache.lookup(prompt) == 0


def test_the_learned_policy_can_evict_blocks_of_any_level_that_another_policy_gave():
    cache = ScriptedCache(script := Script(), host=8)
    cache.store(keys_of("first", 4))
    tree = script.core.caches.states["default"].cache.tree
    tree.slots.policy.levels = lambda keys, _: np.full(len(keys), 255, np.uint8)
    cache.store(keys_of("second", 4))
    cache.spec.policy = pb.EVICTION_POLICY_LEARNED
    cache.script.finish(cache.call(open=pb.Open()))
    assert cache.store(keys_of("third", 8)).stored == 8


def test_a_cache_with_only_a_stalled_disk_declines_stores():
    cache = ScriptedCache(script := Script(), host=0, disk=64)
    cache.reset()
    script.tell(0, disk_stalled=True)
    assert cache.store(keys_of("prompt", 8)).declined == 8
