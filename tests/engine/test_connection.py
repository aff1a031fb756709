"""How the scheduler's connection to the cache recovers from errors."""

import contextlib
import logging
from types import SimpleNamespace

import pytest

from kvferry import Client, FullAttention, LimitExceeded
from kvferry_engine import hit_log
from kvferry_engine.cached_request import CachedRequest
from kvferry_engine.connection import CacheConnection
from tests.engine.faults import fail_first
from tests.support import Group, wait_until


@pytest.fixture
def connect(cluster, new_group):
    """Make a connection whose pool, in every generation, is the worker's own device pool."""
    group, pool_names = new_group(), SimpleNamespace(for_generation=lambda _: "device")
    group.client.wait_ready(group.name)
    with contextlib.ExitStack() as stack:

        def connect(block_tokens=4, layer_groups=1):
            client = stack.enter_context(Client(cluster.address))
            layers = [FullAttention()] * layer_groups
            connection = CacheConnection(
                client, group.name, pool_names, block_tokens=block_tokens, layer_groups=layers
            )
            stack.callback(connection.close)
            return connection

        yield connect


@pytest.fixture
def connection(connect):
    return connect()


def test_the_cache_is_reopened_in_spite_of_unexpected_errors(connection, monkeypatch):
    errors = fail_first(monkeypatch, connection.client, "state", OSError("too many open files"))
    connection.on_error(TimeoutError())
    wait_until(lambda: connection.cache and not errors)


def test_the_hit_rate_and_its_sources_are_logged_only_after_lookups(connect, monkeypatch, caplog):
    monkeypatch.setattr(hit_log, "INTERVAL_S", 0.01)
    caplog.set_level(logging.INFO, "kvferry.engine")
    connection, tokens = connect(), list(range(16))
    request = CachedRequest(connection, 4, [], may_load=True)
    request.prompt = connection.cache.prompt(tokens)
    Group(connection.client, [], connection.group).fill("device", [0])
    connection.cache.store(request.prompt, [0] * 3, max_tokens=12).result()
    assert wait_until(lambda: request.poll_hit(tokens)) == 12
    request.accept_hit()
    request.finish()
    wait_until(lambda: "hit rate" in caplog.text)
    connection.hit_log.flush()
    lines = [line for line in caplog.messages if "hit rate" in line]
    assert lines == ["kvferry hit rate: 75.0% of 4 blocks, 3 from host"]


def test_a_decline_is_repeated_until_it_reaches_the_leader(connection, group, monkeypatch):
    group.fill("device", [0])
    offer = group.client.offer("repeated", group.blocks("device", [0]), timeout=100)
    fail_first(monkeypatch, connection.client, "decline", LimitExceeded("transfers_in_flight"))
    connection.decline("repeated")
    assert not offer.result(30).taken


@pytest.mark.parametrize("method", ["state", "open_cache"])
def test_a_busy_leader_does_not_stop_the_engine_from_starting(connect, monkeypatch, method):
    fail_first(monkeypatch, Client, method, LimitExceeded("busy", limit="transfers_in_flight"))
    connection = connect()
    wait_until(lambda: connection.cache)


@pytest.mark.parametrize("options", [{"block_tokens": 70_000}, {"layer_groups": 33}])
def test_a_cache_that_exceeds_a_limit_is_refused_at_start(connect, options):
    with pytest.raises(LimitExceeded, match="cannot be this engine's cache") as raised:
        connect(**options)
    assert raised.value.metadata["limit"] in options


def test_closing_cancels_open_offers(connection, group):
    group.fill("device", [0])
    offer = connection.offer("never taken", group.blocks("device", [0]), timeout_s=20)
    connection.close()
    assert offer.cancelled()


def test_a_pool_no_larger_than_the_engines_cache_is_warned_of_once(connect, caplog):
    connection = connect()
    connection.on_error(TimeoutError())
    wait_until(lambda: connection.cache)
    assert caplog.text.count("holds 64 blocks, and this engine's own cache holds 64") == 1
