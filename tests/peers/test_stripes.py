"""Ranks that have the same bytes keep one copy between them in host memory and on disk."""

import contextlib

import numpy as np
import pytest

import kvferry
from kvferry import Client, Format, Prompt, Shard
from kvferry_engine.local_cluster import DaemonExited, LocalCluster
from tests.peers.models import LATENT, TOKENS
from tests.support import HEADER_BYTES, Group, disk, restart, wait_until

BLOCK_BYTES = 32 << 10
BLOCKS = 8


@pytest.mark.slow
def test_eight_ranks_cache_eight_times_as_many_tokens(tmp_path):
    with LocalCluster(silence_limit=60) as cluster, Client(cluster.address) as client:
        settings = {"blocks": 64, "host_size": 8 * LATENT.random_kv(1).nbytes, "peer_listen": None}
        settings |= {"disk_dir": None, "disk_size": None, "stripe_width": 8}
        group = LATENT.start(cluster, client, tmp_path, 8, **settings)
        cache, kv = group.open_cache(block_tokens=TOKENS), LATENT.random_kv(64)
        prompt = Prompt(range(64 * TOKENS), TOKENS)
        client.write(group.blocks("device", range(64)), LATENT.cut(kv, 8))
        assert cache.store(prompt, range(64)).result().stored == 64
        with cache.lookup(prompt).result() as lease:
            lease.load(range(63, -1, -1)).result()
        assert group.read("device", range(64)) == LATENT.cut(kv[::-1], 8)


class Replicas:
    """An engine whose two ranks hold the same latent, and its group."""

    def __init__(self, cluster, client, engine_array, folder, **settings):
        pools = {"host_size": BLOCKS * BLOCK_BYTES} | disk(folder, BLOCKS, BLOCK_BYTES)
        self.group = Group(client, cluster.add_group(2, **pools | settings))
        self.memories = [engine_array((32, BLOCK_BYTES)) for _ in range(2)]
        self.kv = np.random.default_rng(0).integers(256, size=(32, BLOCK_BYTES), dtype=np.uint8)
        self.prompt = Prompt(range(4 * 12), 4)

    @contextlib.contextmanager
    def attached(self, replicas=(0, 1)):
        with contextlib.ExitStack() as stack:
            for rank, memory in enumerate(self.memories):
                options = {"rank": rank, "format": Format(model_id="m"), "replicas": replicas}
                stack.enter_context(self.group.client.attach("engine", memory, **options))
            self.cache = self.group.open_cache(pool="engine")
            yield self

    def store(self):
        for memory in self.memories:
            memory[:] = self.kv
        stored = self.cache.store(self.prompt, range(12)).result().stored
        self.group.assert_drained()
        return stored

    def load(self):
        """Load the hit, check its bytes on both ranks, and return its number of blocks."""
        for memory in self.memories:
            memory[:] = 0
        with self.cache.lookup(self.prompt).result() as lease:
            lease.load(range(20, 20 + lease.blocks)).result()
        for memory in self.memories:
            assert np.array_equal(np.asarray(memory)[20:][: lease.blocks], self.kv[: lease.blocks])
        return lease.blocks

    def widths(self):
        return [worker.stripe_width for worker in self.group.state().workers.values()]

    def restart_all(self):
        for worker in self.group.workers:
            worker.kill()
        for worker in self.group.workers:
            worker.start()
        for worker in self.group.workers:
            worker.wait_ready()


@pytest.fixture
def replicas(engine_array, tmp_path):
    with LocalCluster(silence_limit=60) as cluster, Client(cluster.address) as client:
        yield lambda **settings: Replicas(cluster, client, engine_array, tmp_path, **settings)


def test_stripes_are_hit_from_host_memory_and_after_a_restart_from_disk(replicas, tmp_path):
    engine = replicas()
    with engine.attached():
        assert (engine.widths(), engine.store(), engine.load()) == ([2, 2], 12, 12)
        with pytest.raises(kvferry.Unsupported, match="only stripes in pool host"):
            engine.group.read("host", [0])
    engine.restart_all()
    with engine.attached():
        assert (engine.widths(), engine.load()) == ([2, 2], 12)
        # Each rank has the second half of the block at position 5 only on the other rank's disk.
        data = tmp_path / "default.1.data"
        offset = data.read_bytes().index(engine.kv[5, BLOCK_BYTES // 2 :].tobytes(), HEADER_BYTES)
    with data.open("r+b") as file:
        file.seek(offset)
        file.write(b"damage")
    engine.restart_all()
    with engine.attached():
        with pytest.raises(kvferry.ChecksumMismatch):
            engine.load()
        wait_until(lambda: engine.cache.lookup(engine.prompt).result().blocks == 5)
        assert engine.load() == 5


@pytest.mark.slow
def test_a_pool_of_whole_blocks_opens_whole_and_its_partner_follows_it(replicas, tmp_path):
    engine = replicas()
    with engine.attached(replicas=()):
        assert (engine.widths(), engine.store()) == ([1, 1], BLOCKS)
    assert (tmp_path / "default.0.index").read_bytes()[8] == 1  # This is the format's version.
    engine.restart_all()
    with engine.attached():
        assert (engine.widths(), engine.load()) == ([1, 1], BLOCKS)
    engine.group.workers[1].settings["disk_reset"] = True
    restart(engine.group.workers[1])
    with engine.attached():
        assert (engine.widths(), engine.store(), engine.load()) == ([1, 1], BLOCKS, BLOCKS)


@pytest.mark.slow
def test_a_rank_that_has_lost_its_pools_gets_its_stripe_again(replicas):
    engine = replicas()
    with engine.attached():
        engine.store()
    engine.group.workers[0].settings["disk_reset"] = True
    restart(engine.group.workers[0])
    with engine.attached():
        assert (engine.widths(), engine.load(), engine.store(), engine.load()) == (
            [2, 2], 0, 12, 12
        )  # fmt: skip


@pytest.mark.slow
def test_a_stripe_width_of_one_keeps_whole_blocks(replicas):
    with replicas(stripe_width=1).attached() as engine:
        assert (engine.widths(), engine.store(), engine.load()) == ([1, 1], BLOCKS, BLOCKS)


@pytest.mark.slow
def test_ranks_that_are_no_replicas_are_refused(replicas, engine_array):
    client, memory = replicas().group.client, engine_array((2, 100))

    def attach(rank, replicas):
        shards = [Shard(layers=range(1), heads=range(rank, rank + 1), head_bytes=100)]
        return client.attach("engine", memory, rank=rank, shards=shards, replicas=replicas)

    for replicas, words in (([1], "must include it"), ([0, 2], "from 0 to 1")):
        with pytest.raises(kvferry.InvalidRequest, match=words):
            attach(0, replicas)
    with attach(0, [0, 1]), pytest.raises(kvferry.FormatMismatch, match="said to be replicas"):
        attach(1, [0, 1])


@pytest.mark.slow
def test_ranks_with_different_stripe_widths_cannot_form_a_group(tmp_path):
    with LocalCluster() as cluster, (tmp_path / "log").open("w") as log:
        settings = {"model": LATENT.write(tmp_path), "ranks": 2, "host_size": "1MiB"}
        cluster.add_worker(rank=0, stripe_width=2, **settings).wait_ready()
        with LocalCluster(cluster.address, stderr=log) as other, pytest.raises(DaemonExited):
            other.add_worker(rank=1, **settings).wait_ready()
    assert "Start them with the same --stripe-width" in (tmp_path / "log").read_text()
