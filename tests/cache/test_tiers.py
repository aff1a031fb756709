"""Host and disk together, and what a restart leaves."""

import pytest

import kvferry
from kvferry import Client, FullAttention, SlidingWindow
from kvferry_engine.local_cluster import Daemon
from tests.cache.engine import Engine
from tests.cache.test_calls import prompt_of
from tests.support import BLOCKS, Group, frozen, metric, restart


@pytest.fixture
def own_group(own_cluster):
    with Client(own_cluster.address) as client:
        yield Group(client, own_cluster.workers)


def restart_all(cluster, group):
    for step in (Daemon.kill, Daemon.start, Daemon.wait_ready):
        for daemon in cluster.daemons:
            step(daemon)
    group.client.wait_ready()


def store_and_spill(engine, prompt, **options):
    engine.store(prompt, **options)
    engine.group.assert_drained()


def test_a_load_takes_from_host_and_disk_at_once_and_hot_blocks_come_back(cluster, engine):
    engine = engine(host=4, disk=16)
    store_and_spill(engine, prompt := prompt_of(engine, 16))
    store_and_spill(engine, prompt_of(engine, 8, first=100))
    assert (engine.tier("host").used, engine.tier("disk").used) == (4, 6)

    def blocks_read_from_disk():
        moved = "kvferry_transferred_bytes_total"
        before = metric(cluster.leader, moved, route="disk_to_device")
        assert engine.reuse(prompt) == 16
        engine.group.assert_drained()
        return (metric(cluster.leader, moved, route="disk_to_device") - before) / (2 * 4096)

    assert [blocks_read_from_disk() for _ in range(3)] == [2, 2, 0]


def test_a_spared_disk_gets_only_what_has_been_used_twice(engine):
    engine = engine(disk=16, spare_disk=True)
    store_and_spill(engine, prompt_of(engine, 16))
    assert engine.tier("disk").used == 0
    engine.reuse(prompt_of(engine, 8))
    engine.group.assert_drained()
    assert engine.tier("disk").used == 2


def test_a_piece_of_a_prompt_goes_to_disk_only_behind_its_prefix(engine):
    engine = engine(disk=16)
    prompt = prompt_of(engine, 16)
    store_and_spill(engine, prompt, first_block=2)
    assert (engine.tier("host").used, engine.tier("disk").used) == (2, 0)
    store_and_spill(engine, prompt, max_tokens=8)
    store_and_spill(engine, prompt, first_block=2)
    assert engine.tier("disk").used == 4


def test_a_cache_may_have_only_a_disk(engine):
    engine = engine(host=0, disk=4)
    engine.store(prompt := prompt_of(engine, 16))
    assert engine.reuse(prompt) == 16


def test_a_failed_load_says_how_much_is_good_and_the_block_is_a_miss_after(engine):
    engine = engine(host=0, disk=8)
    engine.store(prompt := prompt_of(engine, 24))
    path = engine.group.workers[1].settings["disk_dir"] / "caching.1.data"
    with path.open("r+b") as file:
        file.seek(file.read().index(engine.kv(prompt, 24, [4], 0)[1]))
        file.write(b"damage")
    with engine.cache.lookup(prompt).result() as lease:
        for reason in ("CHECKSUM_MISMATCH", "BLOCK_EMPTY"):
            error = lease.load(tables := engine.tables_for(lease)).exception()
            assert (error.reason, error.good_tokens, error.settled) == (reason, 16, True)
            engine.check(prompt, 24, [tables[0][:4]])
    assert (engine.reuse(prompt), engine.store(prompt).stored, engine.reuse(prompt)) == (16, 1, 24)


def test_the_tree_is_rebuilt_after_any_restart(own_cluster, own_group, tmp_path):
    layers = [FullAttention(), SlidingWindow(6)]
    engine = Engine(
        own_group, layer_groups=layers, reserved_host_blocks=2, reserved_disk_blocks=BLOCKS - 12
    )
    prompt = engine.cache.prompt([0x5EC12E7] * 14)
    store_and_spill(engine, prompt, partial_block=True, retention=90)
    longer = engine.cache.prompt([0x5EC12E7] * 20)
    for daemon in own_cluster.daemons[:2]:
        restart(daemon)
        own_group.client.wait_ready()
        with pytest.raises(kvferry.BlockInCache):
            own_group.fill("host", [2])
        assert engine.reuse(longer) == 14
    restart_all(own_cluster, own_group)
    with pytest.raises(kvferry.BlockInCache):
        own_group.fill("host", [2])
    assert (engine.tier("host").used, engine.tier("disk").used) == (0, 8)
    for first in range(100, 104):
        store_and_spill(engine, prompt_of(engine, 8, first))
    assert engine.reuse(longer) == 14
    token = (0x5EC12E7).to_bytes(4, "little")
    assert not any(token in path.read_bytes() for path in tmp_path.iterdir())


def test_a_reset_with_a_store_under_way_leaves_no_hit_even_after_a_restart(own_cluster, own_group):
    engine = Engine(own_group)
    store_and_spill(engine, kept := prompt_of(engine, 8))
    tables = engine.compute(gated := prompt_of(engine, 8, first=100))
    lease = engine.cache.lookup(kept).result()
    with frozen(own_group.workers[1]):
        store, reset = engine.cache.store(gated, tables), engine.cache.reset()
        assert engine.cache.lookup(kept).result().tokens == 0
        assert not reset.done()
    reset.result()
    assert store.exception() is None or store.cancelled()
    with pytest.raises(kvferry.LeaseEnded):
        engine.load(kept, lease)
    store_and_spill(engine, later := prompt_of(engine, 4, first=200))
    assert [pool.used for pool in own_group.state().pools.values() if pool.kind != "device"] == [
        1,
        1,
    ]
    restart_all(own_cluster, own_group)
    assert [engine.reuse(prompt) for prompt in (kept, gated, later)] == [0, 0, 4]


def test_a_writer_that_is_killed_midway_leaves_no_unreadable_hit(own_group):
    engine = Engine(own_group)
    tables = engine.compute(prompt := prompt_of(engine, 8))
    own_group.workers[1].freeze()
    first, second = (engine.cache.store(prompt, tables) for _ in range(2))
    assert second.result().skipped == 2
    own_group.workers[1].kill()
    assert (first.exception().reason, first.exception().settled) == ("WORKER_LOST", False)
    assert engine.cache.reset().exception().reason == "GROUP_NOT_READY"
    restart(own_group.workers[1])
    assert first.wait_settled(30)
    assert (engine.reuse(prompt), engine.store(prompt).stored, engine.reuse(prompt)) == (0, 2, 8)


def test_a_cache_that_nothing_remembers_opens_again_by_itself(fragile):
    cluster, group = fragile
    engine = Engine(group)
    restart_all(cluster, group)
    assert group.state().cache is None
    engine.store(prompt := prompt_of(engine, 8))
    assert engine.reuse(prompt) == 8
