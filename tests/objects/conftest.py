import contextlib
import itertools
import os

import pytest

from kvferry import Client
from kvferry_engine.local_cluster import LocalCluster
from tests.cache.engine import Engine
from tests.objects.minio import BUCKET, Minio
from tests.support import BLOCKS, Group, wait_until

BLOCK_BYTES = 4096
POOLS = {"block_bytes": BLOCK_BYTES, "device_size": BLOCKS * BLOCK_BYTES, "model_id": "weights"}
POOLS["host_size"] = 64 * BLOCK_BYTES  # A batch has four blocks.

_prefixes = itertools.count()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


class Fleet:
    """Starts clusters whose workers share one prefix of the server's bucket."""

    def __init__(self, minio, stack):
        prefix = f"tests/{next(_prefixes)}"
        self.url, self.store = f"s3://{BUCKET}/{prefix}", minio.store(prefix)
        self._stack = stack

    def cluster(self, **settings):
        cluster = self._stack.enter_context(LocalCluster(**settings))
        cluster.client = self._stack.enter_context(Client(cluster.address))
        return cluster

    def group(self, cluster=None, ranks=1, group="default", pools=POOLS, **settings):
        cluster, settings = cluster or self.cluster(), {"object_store": self.url} | settings
        workers = cluster.add_group(ranks, group=group, **pools | settings)
        return Group(cluster.client, workers, group)

    def engine(self, cluster=None, layer_groups=(), **settings):
        options = {"layer_groups": layer_groups} if layer_groups else {}
        return Engine(self.group(cluster, **settings), **options)

    def paths(self):
        return sorted(entry["path"] for entry in self.store.list().collect())

    def read(self, path):
        return bytes(self.store.get(path).bytes())


@pytest.fixture
def fleet(minio, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)
    with contextlib.ExitStack() as stack:
        yield Fleet(minio, stack)


def object_store(engine):
    return engine.group.state().cache.object_store


def upload(engine, blocks=8, salt=""):
    """Store a prompt, wait until the object store has it, and return it."""
    prompt = engine.cache.prompt(range(4 * blocks), salt=salt)
    engine.store(prompt)
    wait_until(lambda: not object_store(engine).backlog)
    return prompt


def hit_tokens(engine, prompt):
    with engine.cache.lookup(prompt).result() as lease:
        return lease.tokens
