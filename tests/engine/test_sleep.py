"""An engine that frees its KV cache to sleep, and attaches it again when it wakes up."""

import pytest

from kvferry_engine import attachment
from kvferry_engine.local_cluster import LocalCluster
from tests.engine.engines import BLOCKS, Engine
from tests.support import frozen, wait_until


@pytest.fixture
def running():
    with LocalCluster(silence_limit=60) as cluster:
        [worker] = cluster.add_group(host_size="1m")
        with Engine(cluster.address, "weights") as engine:
            engine.store(1)
            yield engine, engine.keepers[0], worker


def attached_pools(engine):
    pools = engine.client.state().groups["default"].pools
    return [name for name, pool in pools.items() if pool.attached]


def test_the_memory_is_detached_for_each_sleep_and_hits_after_it(running):
    engine, keeper, _ = running
    for generation in (1, 2):
        keeper.suspend()
        keeper.suspend()
        assert keeper.attachment_generation == generation
        wait_until(lambda: not attached_pools(engine))
        engine.connection.resume(keeper.resume())
        assert keeper.resume() == generation
        assert engine.load(1) == BLOCKS


@pytest.mark.slow
def test_memory_that_a_frozen_worker_keeps_through_a_sleep_is_never_used_again(
    running, monkeypatch, caplog
):
    engine, keeper, worker = running
    monkeypatch.setattr(attachment, "_SLEEP_TIMEOUT_S", 0.01)
    old_pool = engine.cache.pool
    with frozen(worker):
        keeper.suspend()
        engine.connection.resume(keeper.resume())
        assert (engine.connection.cache, keeper.attachment_generation) == (None, 0)
    assert "stays in use until that worker answers" in caplog.text
    assert engine.load(1) == BLOCKS
    assert attached_pools(engine) == [engine.cache.pool] != [old_pool]
