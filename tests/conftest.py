import os
import shutil
from functools import partialmethod

import pytest
from hypothesis import HealthCheck, settings

from kvferry import Client, shared_array
from kvferry.validation import requests
from kvferry_engine.local_cluster import LocalCluster
from tests.cuda import ipc_memory, stand_in
from tests.cuda.arrays import GpuArray
from tests.support import POOLS, Group, disk

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--cuda",
        choices=["stand-in", "real"],
        help="Put every device pool, and the tests' engines, in the memory of GPU 0.",
    )


@pytest.fixture(scope="session", autouse=True)
def private_environment(pytestconfig, tmp_path_factory):
    """No setting of the person who runs the tests reaches them, and no socket outlives them."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("KVFERRY_")]:
            patch.delenv(name)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # hundreds of daemons are started
        patch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("run")))
        if pytestconfig.getoption("cuda"):
            patch.setattr(LocalCluster, "add_worker", partialmethod(LocalCluster.add_worker, gpu=0))
            ipc_memory.install(tmp_path_factory.mktemp("ipc"), patch)
        if pytestconfig.getoption("cuda") == "stand-in":
            stand_in.install(tmp_path_factory.mktemp("driver"), patch)
        yield


@pytest.fixture
def engine_array(pytestconfig):
    """Makes zeroed bytes of a shape, as an engine's cache. Look at them through `np.asarray`."""
    return GpuArray if pytestconfig.getoption("cuda") else shared_array


@pytest.fixture(autouse=True)
def unspent_warning(monkeypatch):
    monkeypatch.setattr(requests, "_next_warning_at", 0)


@pytest.fixture(scope="session")
def cluster(private_environment, tmp_path_factory):
    """Shared by tests that kill nothing. It bears long silence, so a frozen worker is a gate."""
    with LocalCluster(silence_limit=60, log_level="error") as cluster:
        cluster.add_group(2, log_level="error", **POOLS, **disk(tmp_path_factory.mktemp("disk")))
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster.address) as client:
        yield client


@pytest.fixture
def group(cluster, client):
    """The shared group of two ranks. Each test must leave it drained."""
    group = Group(client, cluster.workers[:2])
    yield group
    group.assert_drained()


@pytest.fixture
def new_group(cluster, client, request):
    """Starts groups of the test's own on the shared leader."""
    workers = []

    def start(ranks=1, **settings):
        name = f"group-{len(cluster.workers)}"
        workers.extend(cluster.add_group(ranks, group=name, **(settings or POOLS)))
        return Group(client, workers[-ranks:], name)

    yield start
    for worker in workers:
        worker.kill()


@pytest.fixture
def fragile():
    """A cluster of the test's own, which notices silence quickly, and its group of two ranks."""
    with LocalCluster(silence_limit=2) as cluster, Client(cluster.address) as client:
        yield cluster, Group(client, cluster.add_group(2, **POOLS))


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        if marker.args and not shutil.which(program := marker.args[0]):
            pytest.skip(f"{program} is not installed")
