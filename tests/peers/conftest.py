import importlib.util

import pytest

from kvferry import Client
from kvferry_engine.local_cluster import LocalCluster
from tests.support import POOLS, PORT, disk, start_groups

NIXL = pytest.param("nixl", marks=pytest.mark.slow)


@pytest.fixture(scope="session")
def ucx_on_loopback():
    """Make UCX use TCP on loopback. By default it listens everywhere and prefers shared memory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UCX_NET_DEVICES", "lo")
        patch.setenv("UCX_TLS", "tcp")
        yield


@pytest.fixture(scope="session", params=["tcp", NIXL])
def transport(request, ucx_on_loopback):
    """Return the settings of a worker with a data port, for each transport."""
    if request.param == "nixl" and not importlib.util.find_spec("nixl"):
        pytest.skip("nixl is not installed")
    return PORT | {"peer_transport": request.param}


@pytest.fixture(scope="session")
def two_groups(transport, private_environment, tmp_path_factory):
    settings = POOLS | disk(tmp_path_factory.mktemp("disk")) | transport
    with LocalCluster(silence_limit=60) as cluster, Client(cluster.address) as client:
        yield cluster, start_groups(cluster, client, 2, prefill=settings, decode=settings)


@pytest.fixture
def pair(two_groups):
    """Two groups of two ranks, shared by tests that kill nothing. Each must leave them drained."""
    yield two_groups[1]
    for group in two_groups[1]:
        group.assert_drained()
