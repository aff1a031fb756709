"""When a request is looked up, and when its blocks are stored again after an incomplete store."""

from concurrent.futures import Future
from unittest import mock

from kvferry import Prompt
from kvferry_engine.cached_request import CachedRequest


def test_incomplete_stores_are_retried_from_the_gap_and_ever_more_rarely():
    progress = CachedRequest(mock.Mock(), 4, [], may_load=True).store_progress
    stores = []
    for blocks in range(1, 20):
        if progress.is_due(4 * blocks):
            first_block = progress.next_block
            stores.append((first_block, blocks))
            progress.on_store_started(4 * blocks)
            progress.on_store_ended(first_block, 4 * blocks, complete=blocks <= 2)
    assert stores == [(0, 1), (1, 2), (2, 3), (2, 4), (2, 6), (2, 10), (2, 18)]


def cache_with(lease):
    """Return a cache that answers every lookup with `lease`."""
    lookup = Future()
    lookup.set_result(lease)
    return mock.Mock(**{"lookup.return_value": lookup})


def test_a_lease_from_before_a_fence_is_replaced():
    old_lease, new_lease = mock.Mock(tokens=4), mock.Mock(tokens=8)
    connection, tokens = mock.Mock(cache=cache_with(old_lease)), range(8)
    request = CachedRequest(connection, 4, [], may_load=True)
    request.prompt = Prompt(tokens, 4)
    assert request.poll_hit(tokens) == 4
    connection.cache = cache_with(new_lease)
    assert request.poll_hit(tokens) == request.poll_hit(tokens) == 8
    assert request.accept_hit() is new_lease
    old_lease.release.assert_called_once()
    connection.cache.lookup.assert_called_once()


def test_a_prompt_that_starts_empty_is_looked_up():
    request = CachedRequest(mock.Mock(cache=cache_with(mock.Mock(tokens=4))), 4, [], may_load=True)
    request.prompt = Prompt([], 4)
    assert request.poll_hit(range(8)) == 4
