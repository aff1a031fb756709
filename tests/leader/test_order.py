import gc
import random

import numpy as np
import pytest

from kvferry_leader.core.order import BlockOrder, _History


@pytest.mark.parametrize("seed", range(30))
def test_a_claim_is_granted_exactly_when_no_earlier_one_conflicts(seed):
    rng, order, line = random.Random(seed), BlockOrder(), []
    order.grow(8)

    def may_go(index):
        claim, ids = line[index]
        return not any(
            ids & other_ids and (claim.writes or other.writes) for other, other_ids in line[:index]
        )

    for serial in range(1, 300):
        leavers = [entry for entry in line if not (entry[0].writes and entry[0].blockers)]
        if leavers and rng.random() < 0.45:
            line.remove(entry := rng.choice(leavers))
            waiting = [claim for claim, _ in line if claim.blockers]
            granted = entry[0].release()
            assert sorted(granted) == [claim.owner for claim in waiting if not claim.blockers]
        else:
            ids = rng.sample(range(8), rng.randint(1, 4))
            take = order.write if rng.random() < 0.3 else order.read
            line.append((take(np.array(ids), serial), set(ids)))
        assert [not claim.blockers for claim, _ in line] == list(map(may_go, range(len(line))))


def test_a_block_that_is_always_being_read_keeps_no_growing_history():
    def histories():
        gc.collect()
        return sum(type(thing) is _History for thing in gc.get_objects())

    order, before = BlockOrder(), histories()
    order.grow(1)
    held = order.read(np.array([0]), "first")
    for _ in range(1000):
        previous, held = held, order.read(np.array([0]), "next")
        previous.release()
    assert histories() - before <= 3
