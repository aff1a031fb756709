"""The object store as the leader's core sees it. The test plays the workers and the store."""

import numpy as np
import pytest

from kvferry import IoError
from kvferry.v1 import cache_pb2 as pb
from kvferry.v1.worker_pb2 import Listing
from kvferry.validation import limits
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.objects.index import ObjectIndex, StoredBatch
from kvferry_leader.core.effects import SendCommand
from tests.cache.scripted import ScriptedCache, keys_of
from tests.leader.script import Script

UPLOAD = "host_to_object_store"


def start(script=None, name="default", **options):
    options = {"model_id": "m", "object_store": "s3://bucket"} | options
    cache = ScriptedCache(script or Script(), name, **options)
    cache.call(open=pb.Open())
    cache.script.wait(0.25)
    return cache


def watches(script):
    """Return the namespace that each group was last told to watch."""
    sends = (effect for effect in script.core.effects if isinstance(effect, SendCommand))
    watching = (send for send in sends if send.command.HasField("watch"))
    return {send.workers[0].group_name: send.command.watch.namespace for send in watching}


def report(cache, **fields):
    listing = Listing(namespace=watches(cache.script)[cache.name], **fields)
    cache.script.tell(0, cache.name, listing=listing)


def uploaded_batches(blocks=8):
    """Return the batches of a prompt that was stored under another leader."""
    cache = start(Script(epoch=5000))
    report(cache, complete=True)
    cache.store(keys_of("prompt", blocks))
    cache.finish(UPLOAD)
    return [copy.upload.batch for copy in cache.script.commands("copy") if copy.HasField("upload")]


def test_opening_waits_briefly_for_the_first_listing():
    for answers in (True, False):
        cache = start()
        opening = cache.call(open=pb.Open())
        if answers:
            report(cache, complete=True)
        for seconds, has_ended in ((1, answers), (1, True)):
            cache.script.wait(seconds)
            cache.finish(route="")
            assert opening.ended == has_ended


def test_a_batch_leaves_when_it_is_full_or_has_waited():
    cache = start()
    report(cache, complete=True, clock_ms=1_800_000_000_000)
    cache.store(keys_of("prompt", 6))
    cache.script.wait(4.75)
    assert [len(copy.source.ids) for copy in cache.running(UPLOAD)] == [4]
    cache.script.wait(0.25)
    assert [len(copy.source.ids) for copy in cache.running(UPLOAD)] == [4, 2]
    times = [copy.objects.batch.name[:14] for copy in cache.running(UPLOAD)]
    assert times == ["1800000000000-", "1800000005000-"]


def test_a_batch_is_a_hit_once_every_rank_has_uploaded_it_and_nobody_uploads_it_again():
    ours = start(name="a", ranks=2)
    other = start(ours.script, "b", ranks=2)
    report(ours, complete=True)
    ours.store(prompt := keys_of("prompt", 4))
    (upload,) = ours.running(UPLOAD)
    for rank in range(2):
        assert other.lookup(prompt) == 0
        ours.script.report(upload, rank)
    assert other.lookup(prompt) == 4
    other.store(prompt)
    assert other.state.object_store.backlog == 0


def test_single_blocks_are_found_in_other_groups_and_in_the_store():
    ours = start(name="a", port="a")
    other = start(ours.script, "b", port="b")
    report(ours, added=uploaded_batches(), complete=True)
    other.store(theirs := keys_of("theirs", 2))
    keys = [bytes(16), theirs[1], b"x" * 16, keys_of("prompt", 8)[5]]
    assert list(ours.call(contains=pb.Contains(keys=b"".join(keys))).result.present) == [0, 1, 0, 1]


def test_uploads_that_hang_pin_a_quarter_of_host_memory_at_most():
    cache = start()
    report(cache, complete=True)
    assert [cache.store(keys_of(n, 48)).stored for n in range(5)] == [48] * 5
    assert (cache.state.tiers[0].pinned, cache.state.object_store.backlog) == (16, 16 + 64)


def test_failed_uploads_are_retried_ever_less_often_and_do_not_stop_hits():
    cache = start()
    report(cache, added=uploaded_batches(), complete=True)
    cache.store(keys_of("new", 4))
    for pause_s in (5, 10, 20):
        cache.script.finish(*cache.running(UPLOAD), IoError("the bucket is full"))
        cache.script.wait(pause_s - 0.25)
        assert (cache.running(UPLOAD), cache.lookup(keys_of("prompt", 8))) == ([], 8)
        cache.script.wait(0.25)
    assert "the bucket is full" in cache.state.object_store.problem
    assert len(cache.warnings()) == 1
    cache.finish(UPLOAD)
    assert (cache.state.object_store.problem, cache.state.object_store.blocks) == ("", 12)


def test_loads_that_fail_in_part_pause_ever_longer():
    cache, prompt = start(), keys_of("prompt", 8)
    report(cache, added=uploaded_batches(), complete=True)
    for pause_s in (5, 10):
        lease = cache.call(lookup=pb.Lookup(keys=b"".join(prompt))).result.lease
        table = pb.BlockTable(positions=range(8), ids=range(8))
        cache.call(load=pb.Load(lease=lease, pool="device", tables=[table]))
        good, bad = cache.running("object_store_to_device")
        cache.script.finish(good)
        cache.script.finish(bad, IoError("it is too slow"))
        for copy in cache.running("object_store_to_host"):
            cache.script.finish(copy, IoError("it is too slow"))
        cache.script.wait(pause_s - 0.25)
        assert cache.lookup(prompt) == 0
        cache.script.wait(0.25)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_block_that_is_uploaded_twice_stays_a_hit_if_either_upload_fails(failing):
    index, metadata = ObjectIndex(1), np.zeros(1, block_metadata.FIELDS)
    metadata["key"] = 7
    batches = [StoredBatch(name, 0, metadata, is_uploaded=False) for name in "ab"]
    for batch in batches:
        index.add(batch)
    index.mark_uploaded(batches[1 - failing])
    index.remove(batches[failing].name)
    index.purge()
    assert index.find(metadata["key"]).ravel().tolist() == batches[1 - failing].locations.tolist()


def test_a_block_that_is_still_hit_is_uploaded_again_after_its_object_is_deleted():
    cache = start()
    report(cache, complete=True)
    cache.store(prompt := keys_of("prompt", 4))
    name = cache.running(UPLOAD)[0].objects.batch.name
    cache.finish(UPLOAD)
    for removed, uploads in (([], 0), ([name], 1)):
        report(cache, removed=removed)
        cache.lookup(prompt)
        assert len(cache.running(UPLOAD)) == uploads


def test_another_group_takes_over_the_watch_and_what_has_gone_meanwhile_is_forgotten():
    first = start(name="a")
    second = start(first.script, "b")
    batches, prompt = uploaded_batches(), keys_of("prompt", 8)
    report(first, added=batches, complete=True)
    assert (list(watches(first.script)), second.lookup(prompt)) == (["a"], 8)
    first.script.lose(0, "a")
    first.script.wait(0.25)
    report(second, added=batches[:1])
    assert second.lookup(prompt) == 8
    report(second, complete=True)
    assert second.lookup(prompt) == 4


def test_a_watcher_that_keeps_failing_is_replaced():
    first = start(name="a")
    second = start(first.script, "b")
    report(first, added=uploaded_batches(), error="no route")
    assert second.lookup(keys_of("prompt", 8)) == 0
    first.script.wait(60)
    report(second, complete=False)
    assert (watches(first.script)["a"], second.lookup(keys_of("prompt", 8))) == ("", 8)


def test_a_model_id_from_engines_must_match_unless_the_keys_have_an_identity():
    writer, reader = (start(model_id=name, from_engines=["model_id"]) for name in "ab")
    report(writer, complete=True)
    writer.store(prompt := keys_of("prompt", 4))
    report(reader, added=[writer.running(UPLOAD)[0].objects.batch], complete=True)
    assert watches(writer.script) == watches(reader.script)
    for salted, blocks in ((False, 0), (True, 4)):
        lookup = pb.Lookup(keys=b"".join(prompt), keys_have_identity=salted)
        assert reader.call(lookup=lookup).result.blocks == blocks


def test_ranks_that_name_different_stores_use_none():
    cache = start(ranks=2)
    cache.script.lose(1)
    cache.script.join(1, model_id="m", pools={"device": 8, "host": 64})
    cache.script.wait(0.25)
    assert "different values of --object-store" in cache.state.object_store.problem
    assert watches(cache.script) == {"default": ""}


def test_a_drain_prefers_the_object_store_and_falls_back_on_peers():
    leaving = start(name="a", port="a")
    staying = start(leaving.script, "b", port="b")
    leaving.store(keys_of("prompt", 24))
    leaving.call(drain=pb.Drain())
    report(leaving, complete=True)
    leaving.script.wait(0.25)
    assert (len(leaving.running(UPLOAD)), staying.running("peer_to_host")) == (4, [])
    first, *others = leaving.running(UPLOAD)
    leaving.script.finish(first, IoError("the store is full"))
    for copy in others:
        leaving.script.finish(copy)
    staying.finish("peer_to_host")
    state = leaving.script.core.describe("a").groups[0].drain
    assert state == pb.DrainState(total_blocks=24, moved_blocks=24)
    assert (staying.state.tiers[0].used, staying.state.object_store.blocks) == (12, 12)


@pytest.mark.parametrize("limit", ["OBJECT_STORE_BLOCKS", "OBJECT_STORE_BATCHES"])
def test_the_index_forgets_the_oldest_batches_at_its_limits(limit, monkeypatch):
    monkeypatch.setattr(limits, limit, 20 if limit.endswith("BLOCKS") else 5)
    index, keys = ObjectIndex(1), np.arange(2 * 33, dtype=np.uint64).reshape(-1, 2)
    for number in range(10):
        metadata = np.zeros(4, block_metadata.FIELDS)
        metadata["key"] = keys[3 * number :][:4]  # Each batch has a key of the next one too.
        index.add(StoredBatch(str(number), 0, metadata))
    index.purge()
    assert list(index.batches) == list("56789")
    assert np.flatnonzero(index.find(keys)).tolist() == list(range(15, 31))
    assert len(index._keys) == 16
