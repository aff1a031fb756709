"""When a request's blocks are stored again after a store was incomplete."""

from unittest import mock

from kvferry_engine.cached_request import CachedRequest


def test_incomplete_stores_are_retried_from_the_gap_and_ever_more_rarely():
    progress = CachedRequest(mock.Mock(), 4, [], may_load=True).stores
    stores = []
    for blocks in range(1, 20):
        if progress.is_due(4 * blocks):
            first_block = progress.next_block
            stores.append((first_block, blocks))
            progress.on_store_started(4 * blocks)
            progress.on_store_ended(first_block, 4 * blocks, complete=blocks <= 2)
    assert stores == [(0, 1), (1, 2), (2, 3), (2, 4), (2, 6), (2, 10), (2, 18)]
