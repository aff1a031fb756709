"""How the scheduler's connection to the cache recovers from errors."""

from types import SimpleNamespace

import pytest

from kvferry import Client, LimitExceeded
from kvferry_engine.connection import CacheConnection
from tests.engine.faults import fail_first
from tests.support import wait_until


@pytest.fixture
def connection(cluster, new_group):
    """A connection whose pool, in every generation, is the worker's own device pool."""
    group, pool_names = new_group(), SimpleNamespace(for_generation=lambda _: "device")
    group.client.wait_ready(group.name)
    connection = CacheConnection(Client(cluster.address), group.name, pool_names, block_tokens=4)
    yield connection
    connection.close()


def test_the_cache_is_reopened_in_spite_of_unexpected_errors(connection, monkeypatch):
    errors = fail_first(monkeypatch, connection.client, "state", OSError("too many open files"))
    connection.on_error(TimeoutError())
    wait_until(lambda: connection.cache and not errors)


def test_a_decline_is_repeated_until_it_reaches_the_leader(connection, group, monkeypatch):
    group.fill("device", [0])
    offer = group.client.offer("repeated", group.blocks("device", [0]), timeout=100)
    fail_first(monkeypatch, connection.client, "decline", LimitExceeded("transfers_in_flight"))
    connection.decline("repeated")
    assert not offer.result(30).taken
