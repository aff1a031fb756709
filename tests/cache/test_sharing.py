"""Which of another group's blocks a cache may take, and how much it searches for them."""

import os

import pytest

from kvferry import FormatMismatch, FullAttention, SlidingWindow, WorkerLost
from kvferry.v1 import cache_pb2 as pb
from kvferry.validation import limits
from kvferry_bench.footprint import footprint_of
from kvferry_leader.core.cache.index.tree import Tree
from tests.cache.scripted import ScriptedCache, keys_of
from tests.leader.script import Script

OLD, NEW, NEWER = (keys_of(name, 4) for name in ("old", "new", "newer"))


def groups(script, names, **options):
    return [ScriptedCache(script, name, port=name, **options) for name in names]


def test_a_reset_ends_hits_on_what_any_group_stored_before_it():
    sender, reader, bystander = groups(Script(), "abc", disk=64)
    sender.store(OLD)
    assert reader.lookup(OLD) == 4
    reader.reset()
    sender.finish()  # A later copy of an old block is still an old block.
    sender.store(OLD)
    sender.store(NEW)
    sender.finish()
    sender.restart(0, sender.save())
    assert [reader.lookup(OLD), reader.lookup(NEW)] == [0, 4]
    assert [sender.lookup(OLD), bystander.lookup(OLD)] == [4, 4]


def test_a_reset_holds_under_later_leaders_and_for_a_group_that_was_away():
    sender, reader = groups(script := Script(epoch=9000), "ab", disk=64)
    sender.store(OLD)
    sender.finish()
    away = sender.save()
    script.lose(0, "a")
    reader.reset()
    sender.join(0, away)
    for epoch, prompt in ((100, NEW), (50_000, NEWER)):
        sender.store(prompt)
        sender.finish()
        script = Script(epoch)
        sender, reader = (
            ScriptedCache(script, cache.name, port=cache.name, disk=64, saved=[cache.save()])
            for cache in (sender, reader)
        )
    assert [reader.lookup(prompt) for prompt in (OLD, NEW, NEWER)] == [0, 4, 4]


@pytest.mark.parametrize("how", ["lookup", "transfer"])
@pytest.mark.parametrize(
    ("options", "warnings"), [({}, 1), ({"model_id": "tuned"}, 0), ({"domain": "blue"}, 0)]
)
def test_groups_that_share_with_no_model_id_are_warned_of_once(how, options, warnings):
    a, b = groups(script := Script(), "ab", **options)
    a.store(OLD)
    b.store(NEW)
    assert (b.lookup(NEWER), a.warnings()) == (0, [])
    for sender, receiver, prompt in [(a, b, OLD), (b, a, NEW)] * 2:
        if how == "lookup":
            assert receiver.lookup(prompt) == 4
        else:
            script.finish(script.submit("device", [0], "device", [1], sender.name, receiver.name))
    assert len(a.warnings()) == warnings
    for warning in a.warnings():
        assert all(w in warning.message for w in ("b and a", "--model-id", "--sharing-domain"))


def test_blocks_are_shared_only_within_a_sharing_domain():
    script = Script()
    domains = {"a": "blue", "b": "blue", "c": "green", "d": ""}
    a, *others = (ScriptedCache(script, n, port=n, domain=d) for n, d in domains.items())
    a.store(OLD)
    assert [cache.lookup(OLD) for cache in others] == [4, 0, 0]
    assert dict(a.call(locate=pb.Locate(keys=OLD[0])).result.tokens_by_group) == {"a": 16, "b": 0}
    for name in "cd":
        with pytest.raises(FormatMismatch, match="--sharing-domain") as raised:
            script.submit("device", [0], "device", [1], "a", name)
        assert raised.value.metadata["field"] == "sharing_domain"


def test_a_sender_that_a_pull_could_not_reach_gives_no_remote_hits_for_a_while():
    sender, receiver, bystander = groups(script := Script(), "abc")
    sender.store(OLD)
    pull = script.submit("device", [0], "device", [1], "a", "b")
    script.finish(pull, WorkerLost("cannot connect", unreachable="a"))
    script.wait(29)
    assert (receiver.lookup(OLD), bystander.lookup(OLD)) == (0, 4)
    script.wait(1)
    assert receiver.lookup(OLD) == 4


def test_the_ranks_of_a_group_have_one_sharing_domain():
    (script := Script()).join(0, domain="blue")
    with pytest.raises(FormatMismatch, match="'blue', and its rank 1 has none"):
        script.join(1)


@pytest.fixture
def searched(monkeypatch):
    """The number of keys in each search of another group's cache."""
    counts, held = [], Tree.find_full_blocks
    monkeypatch.setattr(
        Tree, "find_full_blocks", lambda tree, keys: counts.append(len(keys)) or held(tree, keys)
    )
    return counts


def test_a_search_of_other_groups_ends_at_the_first_gap(searched):
    first, second, asker, *others = groups(Script(), "abcdefgh", host=2048)
    prompt = keys_of("long", limits.BLOCKS_PER_CACHE_CALL.maximum)
    first.store(prompt[:300])
    second.store(prompt[:1500], first=300)
    for cache in others:
        cache.reset()
    assert asker.lookup(prompt) == 1500
    located = asker.call(locate=pb.Locate(keys=b"".join(prompt))).result.tokens_by_group
    assert (located["a"], located["b"]) == (300 * 16, 0)
    assert sum(searched) < len(prompt)


def test_a_search_of_other_groups_is_bounded_even_where_no_gap_ends_it(searched, monkeypatch):
    monkeypatch.setattr(limits, "BLOCKS_SEARCHED_PER_CALL", 4000, raising=False)
    caches = groups(Script(), "abcd", layers=[SlidingWindow(32)])
    prompt = keys_of("long", 8000)
    for cache in caches:
        cache.store(prompt[:40])
    located = caches[0].call(locate=pb.Locate(keys=b"".join(prompt))).result.tokens_by_group
    assert (set(located.values()), sum(searched)) == ({40 * 16}, 4000)


def test_a_lookup_asks_only_the_groups_that_have_its_keys(searched):
    asker, holder, *others = groups(Script(), [f"g{number}" for number in range(40)])
    for cache in others:
        cache.store(keys_of(cache.name, 4))
    holder.store(OLD)
    assert (asker.lookup(NEW), searched) == (0, [])
    assert (asker.lookup(OLD + NEW), len(searched)) == (4, 3)  # The holder once, and itself twice.


@pytest.mark.parametrize(("turns", "blocks_hit"), [(20, 40), (70, 128)])
def test_a_chat_whose_turns_went_to_many_groups_hits_from_its_start(turns, blocks_hit):
    asker, *replicas = groups(Script(), [f"g{number}" for number in range(turns + 1)])
    prompt = keys_of("chat", 2 * turns)
    for turn, cache in enumerate(reversed(replicas)):
        cache.store(prompt[: 2 * turn + 2], first=2 * turn)
    assert asker.lookup(prompt) == blocks_hit


def test_groups_that_have_the_same_blocks_are_not_all_asked(searched):
    layers, names = [FullAttention(), SlidingWindow(32)], [f"g{number}" for number in range(80)]
    asker, *have_the_end, has_the_start = groups(Script(), names, layers=layers)
    prompt = keys_of("long", 16)
    has_the_start.store(prompt[:8], window=2)
    for cache in have_the_end:
        cache.store(prompt, first=8, window=2)
    assert (asker.lookup(prompt), len(searched)) == (16, 4)


def test_the_directory_forgets_keys_that_are_evicted_or_reset():
    asker, evicting, resetting = groups(script := Script(), "abc", host=4)
    directory = script.core.caches.shared.directory
    evicting.store(OLD)
    resetting.store(OLD)
    evicting.store(NEW)
    assert (len(directory), asker.lookup(OLD)) == (8, 4)
    resetting.reset()
    assert (len(directory), asker.lookup(OLD), asker.lookup(NEW)) == (4, 0, 4)


def test_an_empty_cache_takes_little_memory():
    script, before = Script(), footprint_of(os.getpid()).resident_bytes
    names = [f"g{number}" for number in range(64)]
    for cache in groups(script, names, policy=pb.EVICTION_POLICY_LEARNED):
        script.finish(cache.call(open=pb.Open()))
    script.wait(1)
    assert len(script.core.caches.states) == 64
    assert footprint_of(os.getpid()).resident_bytes - before < 64 * (3 << 20)
