import gc
import random

import numpy as np
import pytest

from kvferry_leader.core.transfers.dependencies import DependencyTracker, _History


@pytest.mark.parametrize("seed", range(30))
def test_a_claim_is_granted_exactly_when_no_earlier_one_conflicts(seed):
    rng, tracker, claims = random.Random(seed), DependencyTracker(), []
    tracker.grow(8)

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
            granted = entry[0].release()
            assert sorted(granted) == [claim.owner for claim in waiting if not claim.waits_for]
        else:
            ids = rng.sample(range(8), rng.randint(1, 4))
            take = tracker.write if rng.random() < 0.3 else tracker.read
            claims.append((take(np.array(ids), serial), set(ids)))
        assert [not claim.waits_for for claim, _ in claims] == list(
            map(may_run, range(len(claims)))
        )


def test_a_block_that_is_always_being_read_keeps_no_growing_history():
    def histories():
        gc.collect()
        return sum(type(thing) is _History for thing in gc.get_objects())

    tracker, before = DependencyTracker(), histories()
    tracker.grow(1)
    held = tracker.read(np.array([0]), "first")
    for _ in range(1000):
        previous, held = held, tracker.read(np.array([0]), "next")
        previous.release()
    assert histories() - before <= 3
