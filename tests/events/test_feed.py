"""The core's feed of KV events, driven by hand."""

import weakref

import numpy as np
import pytest

from kvferry import (
    FullAttention,
    InvalidRequest,
    IoError,
    LimitExceeded,
    RecurrentState,
    SlidingWindow,
)
from kvferry.types.prompt import encode_block_tokens
from kvferry.v1 import cache_pb2 as pb
from kvferry.validation import limits
from kvferry_leader.core.cache.events import token_table
from tests.cache.scripted import BLOCK_TOKENS, ScriptedCache
from tests.events.followed import Followed, prompt, tokens
from tests.events.router import DISK, HOST
from tests.leader.script import Script


def test_a_block_is_announced_once_every_rank_has_it_and_never_if_its_store_fails():
    cache = Followed(ranks=2)
    good, bad = (cache.call(store=cache.request(prompt(start, 2))) for start in (0, 100))
    cache.script.report(good, 0)
    cache.script.finish(bad, IoError("the copy failed"))
    assert cache.publish() == []
    cache.script.report(good, 1)
    assert (cache.blocks_known(0, 2), cache.blocks_known(100, 2)) == (2, 0)
    assert cache.feed.blocks_with_tokens == 2


def test_a_store_is_one_event_in_the_form_that_vllm_uses():
    cache, stored = Followed(), prompt(0, 3, salt="tenant", adapter="sql")
    hashes = [int.from_bytes(key[:8], "little") for key in stored.keys]
    cache.put(prompt(0, 2, salt="tenant", adapter="sql"))
    first = {
        "type": "BlockStored",
        "block_hashes": hashes[:2],
        "parent_block_hash": None,
        "token_ids": list(tokens(0, 2)),
        "block_size": BLOCK_TOKENS,
        "lora_id": None,
        "medium": "CPU",
        "lora_name": "sql",
        "extra_keys": [["sql", "tenant"], ["sql"]],
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
        "cache_salt": "tenant",
    }
    assert cache.publish() == [first]
    cache.put(stored, first=2)
    changes = {"block_hashes": hashes[2:], "parent_block_hash": hashes[1], "extra_keys": [["sql"]]}
    assert cache.publish() == [first | changes | {"token_ids": list(tokens(32, 1))}]


def test_a_hole_shortens_the_overlap_until_its_block_alone_is_stored_again():
    cache, low = Followed(host=4), [pb.Retention(first_token=16, end_token=32, priority=0)]
    cache.put(prompt(0, 3), retention=low)
    cache.put(prompt(100, 1), retention=[pb.Retention(priority=1)])
    assert cache.blocks_known(0, 3) == 3
    cache.put(prompt(200, 1))
    assert cache.blocks_known(0, 3) == 1
    cache.put(prompt(0, 2), first=1)
    assert cache.blocks_known(0, 3) == 3


def test_a_block_that_leaves_and_comes_back_between_two_batches_stays_known():
    cache = Followed(host=2)
    cache.put(prompt(0, 2))
    cache.publish()
    cache.put(prompt(100, 2))
    cache.put(prompt(0, 2))
    assert [event["type"] for event in cache.publish()] == ["BlockRemoved", "BlockStored"]
    assert (cache.blocks_known(0, 2), cache.blocks_known(100, 2)) == (2, 0)


def test_a_block_that_moves_to_disk_is_never_in_neither_tier():
    cache = Followed(host=1, disk=32)
    cache.put(prompt(0, 1))
    cache.publish()
    cache.finish()
    cache.call(store=cache.request(prompt(100, 1)))
    moves = [(event["type"], event["medium"]) for event in cache.publish()]
    assert moves == [("BlockStored", DISK), ("BlockRemoved", HOST)]


def test_full_attention_is_one_layer_group_and_the_other_kinds_are_named():
    layers = [FullAttention(), SlidingWindow(20), FullAttention(), RecurrentState()]
    cache = Followed(layers=layers)
    request = cache.request(prompt(0, 3), window=1)
    del request.tables[2].positions[-1], request.tables[2].ids[-1]
    cache.script.finish(cache.call(store=request))
    fields = "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window"
    assert [(*map(e.get, fields), len(e["block_hashes"])) for e in cache.publish()] == [
        (0, "full_attention", None, 2),
        (1, "sliding_window", 20, 3),
        (3, "mamba", None, 1),
    ]


def test_a_block_whose_layer_groups_are_in_two_tiers_counts_in_the_slower():
    cache = Followed(host=2, disk=32, layers=[FullAttention()] * 2)
    cache.put(prompt(0, 1))
    cache.finish()
    request = cache.request(prompt(100, 1))
    request.tables[1].Clear()
    cache.script.finish(cache.call(store=request))
    assert [cache.blocks_known(0, 1, media=[medium]) for medium in (HOST, DISK)] == [0, 1]


def test_a_lost_worker_clears_the_group_and_its_return_brings_back_what_was_on_disk():
    cache = Followed(ranks=2, disk=64)
    cache.put(prompt(0, 3))
    cache.finish()
    on_disk = cache.save("disk")
    cache.put(prompt(100, 2))
    assert (cache.blocks_known(0, 3), cache.blocks_known(100, 2)) == (3, 2)
    cache.script.lose(1)
    assert cache.publish() == [{"type": "AllBlocksCleared"}]
    cache.join(1, on_disk)
    cache.restart(1, on_disk)  # The first new index has not even been given the tokens.
    assert (cache.blocks_known(0, 3), cache.blocks_known(100, 2)) == (3, 0)
    assert list(cache.router.blocks) == [(DISK, 0)]


def test_a_stalled_disk_is_out_of_the_picture_until_it_answers():
    cache = Followed(disk=64)
    cache.put(prompt(0, 3))
    cache.finish()
    for stalled in (False, True, False):
        cache.script.tell(0, disk_stalled=stalled)
        known = [cache.blocks_known(0, 3, media=[medium]) for medium in (HOST, DISK)]
        assert known == [3, 0 if stalled else 3]


def test_a_reset_clears_routers_and_frees_the_tokens_even_under_an_abandoned_snapshot():
    cache = Followed()
    cache.put(prompt(0, 3))
    cache.publish()
    table, scan = weakref.ref(cache.feed._current[1].table), cache.feed.start_scan()
    cache.reset()
    assert cache.publish() == [{"type": "AllBlocksCleared"}]
    assert (table(), cache.feed.next_announced(scan)) == (None, None)


def test_merged_stores_keep_their_own_tokens_and_salts():
    cache = Followed()
    stores = [cache.request(prompt(0, 2, salt=salt)) for salt in ("a", "b")]
    stores += [cache.store_request(prompt(100, 1).keys), cache.request(prompt(200, 1))]
    requests = [pb.CacheRequest(group=cache.name, spec=cache.spec, store=s) for s in stores]
    cache.script.finish(cache.script.core.submit_merged(requests, 0)[0])
    assert [cache.blocks_known(0, 2, cache_salt=salt) for salt in ("a", "b", None)] == [2, 2, 0]
    assert (cache.blocks_known(100, 1), cache.blocks_known(200, 1)) == (0, 1)


def test_a_snapshot_has_parents_first_however_the_nodes_were_reused(monkeypatch):
    monkeypatch.setattr(token_table, "_MAX_PAGE_BLOCKS", 3)
    cache = Followed()
    for first in reversed(range(20)):  # Each child gets a lower node than its parent.
        cache.put(prompt(0, first + 1), first)
    assert cache.blocks_known(0, 20) == 20
    late = cache.snapshot()
    assert (late.blocks, late.orphans, cache.router.orphans > 0) == (cache.router.blocks, 0, True)


def test_a_batch_is_bounded_and_a_feed_that_is_not_read_does_not_grow():
    cache = Followed(host=8192)
    cache.put(prompt(0, 8192))
    cache.publish()
    for start in range(1, 4):
        cache.put(prompt(start, 8192))
    batches = list(cache.batches())
    sizes = [sum(len(event["block_hashes"]) for event in batch) for batch in batches]
    assert sum(sizes) == 2 * 8192
    assert max(sizes) <= 4096 + 512
    assert max(sum(len(e.get("token_ids", ())) for e in batch) for batch in batches) == 512 * 16
    assert cache.blocks_known(3, 8192) == 8192


def test_blocks_beyond_the_limits_are_cached_but_not_published(monkeypatch):
    monkeypatch.setattr(limits, "NAMESPACES_PER_CACHE", 2)
    monkeypatch.setattr(limits, "TOKENS_KEPT_PER_CACHE", 4 * BLOCK_TOKENS)
    cache = Followed(host=6)
    for salt in "abc":
        cache.put(prompt(0, 1, salt=salt))
    cache.put(prompt(0, 4, salt="a"))
    assert [cache.blocks_known(0, 4, cache_salt=salt) for salt in "abc"] == [2, 1, 0]
    assert (cache.lookup(prompt(0, 4, salt="a").keys), cache.feed.blocks_without_tokens) == (4, 3)
    cache.put(prompt(100, 6, salt="d"))  # Evictions make room for its namespace.
    assert cache.feed.blocks_with_tokens == 4


def test_a_lookup_asks_for_the_tokens_of_its_first_block_that_has_none():
    cache, whole = Followed(), prompt(0, 4)
    cache.put(prompt(0, 2))
    cache.store(whole.keys, first=2)
    keys = b"".join(whole.keys)
    assert cache.call(lookup=pb.Lookup(keys=keys)).result.tokens_wanted_from == 2
    answer = pb.Lookup(keys=keys, refresh_only=True, tokens=encode_block_tokens(whole, 2, 4))
    assert not cache.call(lookup=answer).result.HasField("tokens_wanted_from")
    assert cache.blocks_known(0, 4) == 4


def ids(blocks):
    return np.arange(blocks * BLOCK_TOKENS, dtype="<u4").tobytes()


@pytest.mark.parametrize(
    ("sent", "error"),
    [
        ({"first_block": 2, "ids": ids(1)[:-4]}, InvalidRequest),
        ({"first_block": 2, "ids": ids(2)}, InvalidRequest),
        ({"first_block": 1, "ids": ids(1)}, InvalidRequest),
        ({"first_block": 0, "ids": ids(1)}, InvalidRequest),
        ({"first_block": 2, "ids": ids(65_537)}, LimitExceeded),
        ({"first_block": 2, "ids": ids(1), "cache_salt": "é" * 129}, LimitExceeded),
        ({"first_block": 2, "ids": ids(1), "lora_name": "x" * 257}, LimitExceeded),
    ],
)
def test_a_store_with_bad_tokens_is_refused_and_changes_nothing(sent, error):
    cache = Followed()
    with pytest.raises(error):
        cache.store(prompt(0, 3).keys, first=2, tokens=pb.BlockTokens(**sent))
    assert cache.state.tiers[0].used == 0


def test_a_leader_without_events_keeps_no_tokens_and_asks_for_none():
    cache, stored = ScriptedCache(Script()), prompt(0, 2)
    assert cache.store(stored.keys, tokens=encode_block_tokens(stored, 0, 1)).stored == 2
    hit = cache.call(lookup=pb.Lookup(keys=b"".join(stored.keys))).result
    assert (hit.blocks, hit.HasField("tokens_wanted_from")) == (2, False)
    assert cache.script.core.caches.states["default"].cache.tree.observer is None
