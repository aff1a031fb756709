import gc
import random

import numpy as np
import pytest

from kvferry_leader.core.transfers.dependencies import DependencyTracker


@pytest.mark.parametrize("seed", range(30))
def test_a_claim_is_granted_exactly_when_no_earlier_one_conflicts(seed):
    rng, tracker, claims = random.Random(seed), DependencyTracker(), []
    tracker.grow(blocks := rng.choice([8, 64]))

    def may_run(index):
        claim, ids = claims[index]
        return not any(
            ids & other_ids and (claim.writes or other.writes)
            for other, other_ids in claims[:index]
        )

    for serial in range(1, 300):
        releasable = [entry for entry in claims if not (entry[0].writes and entry[0].waits_for)]
        if releasable and rng.random() < 0.45:
            claims.remove(entry := rng.choice(releasable))
            waiting = [claim for claim, _ in claims if claim.waits_for]
            granted = tracker.release(entry[0])
            assert sorted(granted) == [claim.owner for claim in waiting if not claim.waits_for]
        else:
            ids = rng.sample(range(blocks), rng.randint(1, blocks // 2))
            take = tracker.write if rng.random() < 0.3 else tracker.read
            is_free = tracker.can_write_now if take == tracker.write else tracker.can_read_now
            ids += ids[:2] if take == tracker.read else []  # A source may repeat.
            was_free = is_free(np.array(ids)) if serial % 2 else None
            claims.append((take(np.array(ids), serial), set(ids)))
            assert was_free in (None, not claims[-1][0].waits_for)
        assert [not claim.waits_for for claim, _ in claims] == list(
            map(may_run, range(len(claims)))
        )


def test_a_block_that_is_always_being_read_keeps_no_growing_list():
    tracker = DependencyTracker()
    tracker.grow(1)
    first, held = (tracker.read(np.array([0]), name) for name in ("first", "second"))
    tracker.release(first)
    entries = len(tracker._reads._next)
    for _ in range(3 * entries):
        previous, held = held, tracker.read(np.array([0]), "next")
        tracker.release(previous)
    assert len(tracker._reads._next) == entries
    assert list(tracker.write(np.array([0]), "write").waits_for) == [held]


def test_blocks_in_flight_are_no_objects_for_the_garbage_collector():
    rng, tracker = np.random.default_rng(0), DependencyTracker()
    tracker.grow(100_000)
    gc.collect()
    before = len(gc.get_objects())
    reads = [tracker.read(rng.choice(100_000, 50_000), number) for number in range(20)]
    assert len(gc.get_objects()) - before < 200
    assert list(tracker.write(np.arange(100_000), "write").waits_for) == reads
