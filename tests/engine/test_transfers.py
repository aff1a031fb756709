"""When an engine gets back the blocks of a transfer."""

from concurrent.futures import Future
from unittest import mock

import pytest

from kvferry import LimitExceeded, WorkerLost
from kvferry_engine.transfers import TransferTracker


@pytest.fixture
def connection():
    return mock.Mock(attachment_generation=0)


@pytest.fixture
def pinned():
    return set()


@pytest.fixture
def tracker(connection, pinned):
    return TransferTracker(connection, 2, pin=pinned.update, unpin=pinned.difference_update)


def start(tracker, blocks, on_end=None, **options):
    future = Future()
    tracker.start(tracker.prepare(blocks, on_end), lambda: future, **options)
    return future


def worker_lost(*, settled):
    error = WorkerLost("the worker is frozen")
    error.settled = settled
    return error


def test_blocks_are_released_when_their_transfer_has_settled(tracker, connection, pinned):
    results = []
    succeeds, fails = (start(tracker, [block], results.append) for block in (1, 2))
    tracker.poll()
    assert (pinned, len(tracker)) == ({1, 2}, 2)
    succeeds.set_result("stored")
    fails.set_exception(worker_lost(settled=True))
    tracker.poll()
    assert (pinned, len(tracker), results) == (set(), 0, ["stored", None])
    connection.advance_generation.assert_not_called()


def test_the_blocks_of_an_unsettled_transfer_wait_for_every_rank_to_fence(
    tracker, connection, pinned
):
    start(tracker, [1]).set_exception(worker_lost(settled=False))
    tracker.poll()
    connection.advance_generation.assert_called_once()
    for rank in (0, 1):
        assert pinned == {1}
        tracker.on_ranks_fenced({rank: 1})
        tracker.poll()
    assert pinned == set()


def test_a_transfer_that_cannot_be_submitted_is_released_at_once(tracker, pinned):
    tracker.start(tracker.prepare([1]), mock.Mock(side_effect=LimitExceeded("too many")))
    assert (pinned, len(tracker)) == (set(), 0)


def test_only_short_transfers_that_have_started_are_worth_waiting_for(tracker):
    tracker.prepare([1])
    start(tracker, [2], long_lived=True)
    start(tracker, [3])
    assert list(tracker.blocks_released_soon()) == [3]
