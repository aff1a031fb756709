"""The SGLang backend's blocking calls, against real daemons that fail. This needs no SGLang."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from kvferry import Cache, Client, Format, Lease, shared_array
from kvferry_engine.local_cluster import LocalCluster
from kvferry_sglang import pool_cache
from kvferry_sglang.pool_cache import PoolCache
from tests.support import Group, frozen, restart, wait_until

PAGES, PARTS, BLOCK_BYTES = 8, 3, 4096
KEYS, ALL = [f"page {number}" for number in range(PAGES)], np.arange(PAGES)
UNTOUCHED = 255


def within(seconds=30):
    return time.monotonic() + seconds


@contextlib.contextmanager
def open_pool(address, group):
    memory = shared_array((PAGES, PARTS * BLOCK_BYTES))
    blocks, format = [memory.reshape(-1, BLOCK_BYTES)], Format(model_id="m", block_tokens=64)
    cache = PoolCache(Client(address), group, blocks, PARTS, format, "salt")
    with contextlib.closing(cache):
        memory[:] = content = np.random.default_rng(0).integers(0, 255, memory.shape, np.uint8)
        assert cache.write(KEYS, ALL, within()) == PAGES
        memory[:] = UNTOUCHED
        yield cache, memory, content


@pytest.fixture
def service():
    with LocalCluster(silence_limit=60) as cluster, Client(cluster.address) as client:
        yield cluster, Group(client, cluster.add_group(host_size="1m"))


def before_next_copy(monkeypatch, action):
    """Run `action` just before the next load or store is sent, after all checks have passed."""

    def act_first(submit):
        def patched(*arguments, **options):
            monkeypatch.undo()
            action()
            return submit(*arguments, **options)

        return patched

    monkeypatch.setattr(Lease, "load", act_first(Lease.load))
    monkeypatch.setattr(Cache, "store", act_first(Cache.store))


def test_a_page_counts_only_if_all_its_blocks_are_cached(cluster, new_group, monkeypatch):
    monkeypatch.setattr(pool_cache, "_BLOCKS_PER_CALL", 2 * PARTS)
    group = new_group(host_size=PAGES * PARTS * BLOCK_BYTES)
    with open_pool(cluster.address, group.name) as (cache, memory, content):
        assert cache.count_hit_pages(KEYS, within()) == PAGES
        # One block of the least recently used pages is evicted, the last one of page 1.
        (pool,) = (name for name, each in group.state().pools.items() if each.attached)
        group.open_cache(pool=pool, block_tokens=64).store([bytes(16)], [0]).result()
        assert cache.find_each(KEYS, within()).tolist() == [True, False] + [True] * 6
        assert (cache.count_hit_pages(KEYS, within()), cache.read(KEYS, ALL, within())) == (1, 1)
        assert (memory[0] == content[0]).all()
        assert (memory[1:] == UNTOUCHED).all()
        assert group.state().cache.hit_blocks == PAGES * PARTS + 5


@pytest.mark.parametrize("victim", ["leader", "worker", "leader at the copy"])
@pytest.mark.slow
def test_a_frozen_daemon_gives_a_miss_and_no_late_write(service, victim, monkeypatch):
    cluster, group = service
    daemon = group.workers[0] if victim == "worker" else cluster.leader
    with open_pool(cluster.address, group.name) as (cache, memory, content):
        if victim == "leader at the copy":
            before_next_copy(monkeypatch, daemon.freeze)
        else:
            daemon.freeze()
        assert cache.read(KEYS, ALL, within(0.3)) == 0
        # These would never end, were they to wait for the daemon.
        assert (
            cache.count_hit_pages(KEYS, within(3600)),
            cache.write(KEYS, ALL, within(3600)),
        ) == (
            0,
            0,
        )
        daemon.thaw()
        wait_until(lambda: cache.count_hit_pages(KEYS, within()))
        group.wait_for(waiting=0, running=0, unsettled=0)
        assert (memory == UNTOUCHED).all()
        assert cache.read(KEYS, ALL, within()) == PAGES
        assert (memory == content).all()


@pytest.mark.parametrize("end", ["thawed", "killed"])
@pytest.mark.slow
def test_a_read_waits_for_a_worker_that_freezes_with_the_copy_in_hand(service, end, monkeypatch):
    cluster, group = service
    (worker,) = group.workers
    with (
        open_pool(cluster.address, group.name) as (cache, memory, _),
        ThreadPoolExecutor() as threads,
    ):
        before_next_copy(monkeypatch, worker.freeze)
        read = threads.submit(cache.read, KEYS, ALL, within(0.1))
        wait_until(lambda: not cache.count_hit_pages(KEYS, within()))
        assert not wait([read], 0.3).done
        worker.thaw() if end == "thawed" else restart(worker)
        assert read.result() == 0
        memory[:] = UNTOUCHED
        wait_until(lambda: cache.write(["new"], ALL[:1], within()))
        assert (memory == UNTOUCHED).all()


def test_a_write_that_was_given_up_never_stores_the_pages_next_bytes(service, monkeypatch):
    cluster, group = service
    with open_pool(cluster.address, group.name) as (cache, memory, _):
        with contextlib.ExitStack() as stack:
            before_next_copy(monkeypatch, lambda: stack.enter_context(frozen(cluster.leader)))
            assert cache.write(["late"], ALL[:1], within(0.1)) == 0
            memory[:] = 7
        wait_until(lambda: cache.count_hit_pages(KEYS, within()))
        group.wait_for(waiting=0, running=0, unsettled=0)
        assert cache.count_hit_pages(["late"], within()) == 0
