"""Network partitions, during which every process keeps running."""

import pytest

import kvferry
from kvferry import Client
from kvferry_engine.local_cluster import LocalCluster
from tests.network import HERE, Machine, in_own_network
from tests.support import POOLS, Group, disk, wait_until


@in_own_network
@pytest.mark.slow
def test_a_worker_that_is_cut_off_fails_its_group_alone_and_reconnects_by_itself(tmp_path):
    far, settings = Machine(), POOLS | disk(tmp_path)
    with (
        LocalCluster(listen=f"{HERE}:0", insecure=True, silence_limit=2) as cluster,
        Client(cluster.address) as client,
    ):
        workers = [cluster.add_worker(rank=0, ranks=2, **settings)]
        with far.entered():
            workers.append(cluster.add_worker(rank=1, ranks=2, **settings))
        other = Group(client, cluster.add_group(group="other", **settings), "other")
        group = Group(client, [worker.wait_ready() for worker in workers])
        data = group.fill("host", [0])
        group.fill("disk", [0])
        with far.cut_off():
            future = group.copy("host", [0], "disk", [0], timeout=3600)
            while not future.done():
                assert other.fill("disk", [0]) == other.read("disk", [0])
            error = future.exception()
            assert (error.reason, error.metadata["rank"]) == ("WORKER_LOST", "1")
            assert not future.wait_settled(0.2)
        assert future.wait_settled(60)
        group.assert_drained()
        assert group.read("host", [0]) == data
        with pytest.raises(kvferry.BlockEmpty):
            group.read("disk", [0])


@in_own_network
@pytest.mark.slow
def test_a_leader_that_is_cut_off_ends_futures_and_loses_no_block():
    far = Machine()
    with far.entered():
        cluster = LocalCluster(listen=f"{far.address}:0", insecure=True, silence_limit=2)
    with cluster, Client(cluster.address) as client:
        group = Group(client, cluster.add_group(2, **POOLS))
        data = group.fill("host", [0])
        with far.cut_off():
            future = group.copy("host", [0], "host", [1], timeout=3600)
            assert (future.exception().reason, future.exception().settled) == ("LEADER_LOST", False)
        assert future.wait_settled(60)
        wait_until(lambda: not group.copy("host", [0], "device", [0]).exception())
        assert group.read("device", [0]) == data
