import pytest

from kvferry_engine.local_cluster import LocalCluster
from tests.cache.engine import Engine
from tests.support import BLOCKS, Group, disk

SMALL = {"block_bytes": 4096, "device_size": BLOCKS * 4096, "host_size": BLOCKS * 4096}


@pytest.fixture(scope="session")
def cache_workers(cluster, tmp_path_factory):
    settings = SMALL | disk(tmp_path_factory.mktemp("cache"), slot_bytes=4096)
    return cluster.add_group(2, group="caching", log_level="error", **settings)


@pytest.fixture
def engine(client, cache_workers):
    """Makes an engine with an empty cache of so many blocks. The test must leave it drained."""
    group = Group(client, cache_workers, "caching")

    def start(host=16, disk=0, **options):
        sizes = {"reserved_host_blocks": BLOCKS - host, "reserved_disk_blocks": BLOCKS - disk}
        return Engine(group, reset=True, **{"policy": "lru"} | sizes | options)

    yield start
    group.assert_drained()


@pytest.fixture
def own_cluster(tmp_path):
    with LocalCluster() as cluster:
        cluster.add_group(2, **SMALL, **disk(tmp_path, slot_bytes=4096))
        yield cluster
