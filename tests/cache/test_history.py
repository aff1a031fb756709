import numpy as np

from kvferry_leader.core.cache.index.history import Fate, History


def test_the_keys_of_a_large_reset_are_recorded_a_page_at_a_time():
    keys = np.random.default_rng(0).integers(1 << 63, size=(100_000, 2), dtype=np.uint64)
    history = History(1_000_000)

    def share_known():
        return np.mean(history.find(keys) == Fate.RESET)

    history.record(keys, Fate.RESET)
    assert 0.3 < share_known() < 0.4
    for _ in range(3):
        history.record_backlog()
    assert share_known() > 0.98  # A few keys collide.
