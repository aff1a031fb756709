"""What a cache makes of the labels that it finds after a restart."""

import numpy as np
import pytest

from kvferry import IoError
from kvferry.v1 import cache_pb2 as pb
from kvferry.v1.worker_pb2 import LabelPage
from kvferry_leader.core.transfers import scheduler
from tests.cache.scripted import BLOCK_TOKENS, Saved, ScriptedCache, keys_of
from tests.leader.script import Script

PROMPT = keys_of("prompt", 6)
METADATA_BYTES, CHECKSUM_AT = 48, 46


def filled(ranks=1):
    cache = ScriptedCache(Script(), ranks=ranks, host=16, disk=16)
    cache.store(PROMPT, tail_tokens=5, tail_parent=PROMPT[-2])
    cache.finish()
    return cache


@pytest.mark.parametrize("with_checksums", [True, False], ids=["checksums", "of-version-0.1"])
@pytest.mark.parametrize("position", [0, 5], ids=["full-block", "partial-block"])
def test_a_flipped_bit_in_a_blocks_metadata_costs_that_block_alone(position, with_checksums):
    config, (page,) = filled().save()
    metadata = np.frombuffer(page.notes, np.uint8).reshape(-1, METADATA_BYTES).copy()
    if not with_checksums:
        metadata[:, CHECKSUM_AT:] = 0
    row = page.notes.index(PROMPT[position]) // METADATA_BYTES
    for bit in range(8 * 32, 8 * CHECKSUM_AT):  # What comes before is keys, which just miss.
        damaged = metadata.copy()
        damaged[row, bit // 8] ^= 1 << bit % 8
        pages = [LabelPage(pool="disk", stamps=page.stamps, notes=damaged.tobytes())]
        cache = ScriptedCache(Script(epoch=5000), host=16, disk=16, saved=[Saved(config, pages)])
        assert cache.state.tiers[1].used in ((5,) if with_checksums else (5, 6))
        hints = cache.call(lookup=pb.Lookup(keys=b"".join(PROMPT[:5]))).result.hints
        assert all(0 < hint.tokens < BLOCK_TOKENS for hint in hints)
        assert cache.store(PROMPT[:5]).stored <= (position == 0)
        assert cache.lookup(PROMPT[:5]) == 5


@pytest.mark.parametrize("new_leader", [False, True])
@pytest.mark.parametrize(("ranks", "unmounted"), [(1, 0), (3, 0), (3, 2)])
def test_a_start_on_an_unmounted_disk_loses_nothing(ranks, unmounted, new_leader):
    cache = filled(ranks)
    saved = cache.save()
    if new_leader:
        found = [None if rank == unmounted else saved for rank in range(ranks)]
        cache = ScriptedCache(Script(epoch=5000), ranks=ranks, host=16, disk=16, saved=found)
    else:
        cache.restart(unmounted)
    assert cache.lookup(PROMPT[:5]) == 0
    if ranks > 1 or not new_leader:
        [warning] = cache.warnings()
        assert f"6 blocks on disk, and ranks [{unmounted}] have none" in warning.message
    meanwhile = keys_of("meanwhile", 4)
    if ranks > 1 or not new_leader:  # Otherwise nobody knows which blocks to leave alone.
        cache.store(meanwhile)
        cache.finish()
        assert cache.lookup(meanwhile) == 4

    cache.restart(unmounted, saved)
    assert (cache.lookup(PROMPT[:5]), cache.lookup(meanwhile)) == (5, 0)
    assert not [blocks for blocks in cache.script.commands("forget") if blocks.pool == "disk"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_reset_while_a_disk_is_unmounted_holds_when_it_is_back(ranks):
    cache = filled(ranks)
    for _ in range(3):
        cache.reset()
    cache.store(PROMPT)
    cache.finish()
    found = [None] + [saved := cache.save()] * (ranks - 1)
    cache = ScriptedCache(Script(epoch=5000), ranks=ranks, host=16, disk=16, saved=found)
    cache.reset()
    cache.restart(0, saved)
    assert cache.lookup(PROMPT) == 0


def test_such_a_reset_outranks_the_older_config_of_a_rank_that_returns_to_a_later_leader():
    cache = filled(2)
    for _ in range(3):
        cache.reset()
    cache.store(PROMPT)
    cache.finish()
    old = cache.save()
    cache = ScriptedCache(Script(epoch=5000), ranks=2, host=16, disk=16)
    cache.reset()
    cache.restart(0, old)
    found = [Saved(cache.script.commands("keep")[-1].memo, old.pages), old]
    cache = ScriptedCache(Script(epoch=9000), ranks=2, host=16, disk=16, saved=found)
    assert cache.lookup(PROMPT) == 0


def test_the_config_that_workers_get_last_is_the_latest_even_if_work_was_deferred(monkeypatch):
    cache = filled()
    monkeypatch.setattr(scheduler, "STEPS_PER_EVENT", 2)
    for number in range(8):
        table = pb.BlockTable(positions=[0], ids=[0])
        cache.call(store=pb.Store(keys=keys_of(number, 1)[0], pool="device", tables=[table]))
    for _ in range(2):
        cache.call(reset=pb.Reset())
    cache.script.finish_deferred_work()
    serials = [pb.Charter.FromString(keep.memo).serial for keep in cache.script.commands("keep")]
    assert (serials, serials[-1]) == (sorted(serials), 3)


def test_a_block_written_while_a_disk_is_unmounted_does_not_get_its_old_content_back():
    script, pools = Script(), {"disk": 4}
    old = [LabelPage(pool="disk", stamps=np.full(4, 7, np.uint64).tobytes())]
    script.join(0, pools=pools, pages=old)
    script.join(1, pools=pools)
    script.fill("disk", [0])
    script.finish(script.submit("disk", [0], "disk", [1]), IoError("it failed"))
    script.lose(1)
    script.join(1, pools=pools, pages=old)
    assert script.core.cluster.groups["default"].pools["disk"].stamps.tolist() == [0, 0, 7, 7]
