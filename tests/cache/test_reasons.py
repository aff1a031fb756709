"""Each miss, removal and declined store is counted under its reason, and explained by it."""

import numpy as np
import pytest

from kvferry import FullAttention, IoError, RecurrentState
from kvferry.v1 import cache_pb2 as pb
from kvferry_leader.core.cache.totals import MISS_REASONS
from tests.cache.scripted import ScriptedCache, keys_of
from tests.leader.script import Script
from tests.support import ROOT

PROMPT = keys_of("prompt", 2)


def explain(cache, keys=PROMPT):
    return cache.call(explain=pb.Explain(keys=b"".join(keys))).result.explanation


def nonzero(counts):
    return {reason: count for reason, count in counts.items() if count}


def not_stored(cache):
    cache.store(keys_of("other", 2))


def evicted(cache):
    cache.store(PROMPT)
    cache.store(keys_of("filler", 64))
    return {"evicted": 2}


def damaged(cache):
    cache.store(PROMPT)
    cache.script.core.caches.on_blocks_damaged(
        cache.group, cache.group.pools["host"], np.arange(64)
    )
    return {"damaged": 2}


def reset(cache):
    cache.store(PROMPT)
    cache.reset()
    return {"reset": 2}


def worker_lost(cache):
    cache.store(PROMPT)
    cache.restart(0)
    return {"worker_lost": 2}


def declined(cache):
    cache.store(filler := keys_of("filler", 64))
    cache.call(lookup=pb.Lookup(keys=b"".join(filler)))
    assert cache.store(PROMPT).declined == 2
    assert nonzero(cache.state.declined_blocks_by_reason) == {"all_pinned": 2}


def store_failed(cache):
    cache.script.finish(cache.call(store=cache.store_request(PROMPT)), IoError("it failed"))


def being_stored(cache):
    cache.call(store=cache.store_request(PROMPT))


@pytest.mark.parametrize(
    "cause",
    [not_stored, evicted, damaged, reset, worker_lost, declined, store_failed, being_stored],
)
def test_a_miss_has_the_reason_that_caused_it(cause):
    cache = ScriptedCache(Script())
    removed = cause(cache) or {}
    assert explain(cache).reason == cause.__name__
    assert not nonzero(cache.state.missed_blocks), "an explanation counted as a lookup"
    assert cache.lookup(PROMPT) == 0
    assert nonzero(cache.state.missed_blocks) == {cause.__name__: 2}
    assert nonzero(cache.state.removed_blocks) == removed


def test_blocks_behind_a_gap_are_told_from_the_gap_and_from_new_blocks():
    cache, keys = ScriptedCache(Script()), keys_of("prompt", 6)
    cache.store(keys[:1])
    cache.store(keys[:4], first=2)
    explained = explain(cache, keys)
    (host,) = explained.matches
    assert (explained.hit_blocks, host.prefix_blocks, host.held_blocks) == (1, 1, 3)
    cache.lookup(keys)
    state = cache.state
    assert nonzero(state.missed_blocks) == {"not_stored": 3, "after_gap": 2}
    assert sum(state.missed_blocks.values()) == state.asked_blocks - state.hit_blocks


def test_a_block_that_one_layer_group_lacks_is_incomplete():
    cache = ScriptedCache(Script(), layers=[FullAttention(), RecurrentState()])
    cache.store(keys_of("prompt", 3), window=1)
    assert explain(cache).reason == "incomplete"


def test_a_stalled_disk_explains_misses_and_declines():
    cache = ScriptedCache(Script(), host=0, disk=64)
    cache.store(PROMPT)
    cache.script.tell(0, disk_stalled=True)
    explained = explain(cache)
    assert (explained.reason, explained.matches[0].prefix_blocks) == ("disk_stalled", 2)
    assert "does not answer" in explained.matches[0].problem
    cache.store(keys_of("other", 3))
    assert nonzero(cache.state.declined_blocks_by_reason) == {"disk_stalled": 3}


def test_a_cache_that_is_being_restored_says_so():
    cache = ScriptedCache(Script(), host=1 << 16)
    cache.call(open=pb.Open())
    assert explain(cache).reason == "restoring"


def test_an_explanation_says_why_another_groups_blocks_are_of_no_use():
    script = Script()
    options = {
        "asker": {"port": "a:1", "model_id": "m"},
        "usable": {"port": "b:1", "model_id": "m"},
        "portless": {"model_id": "m"},
        "other-model": {"port": "c:1", "model_id": "n"},
    }
    asker, *others = (ScriptedCache(script, name, **own) for name, own in options.items())
    asker.lookup(PROMPT)
    for other in others:
        other.store(PROMPT)
    explained = explain(asker)
    problems = {match.group: match.problem for match in explained.matches}
    assert (explained.hit_blocks, explained.reason, problems["usable"]) == (2, "", "")
    assert "--peer-listen" in problems["portless"]
    assert "model_id" in problems["other-model"]
    asker.reset()
    assert "before a reset" in explain(asker).matches[1].problem


def test_the_manual_explains_every_reason():
    cache = ScriptedCache(Script())
    cache.store(PROMPT)
    page = (ROOT / "docs/operating.md").read_text()
    reasons = {*MISS_REASONS, *cache.state.removed_blocks, *cache.state.declined_blocks_by_reason}
    assert [reason for reason in reasons if f"| `{reason}` |" not in page] == []
