"""The default size of a private worker's host pool."""

import pytest

from kvferry_engine.host_size import choose_host_size

GIB = 1 << 30


@pytest.mark.parametrize(
    ("engine_cache", "free", "workers", "expected"),
    [(60, 2048, 8, 120), (60, 1024, 8, 64), (60, 1024, 16, 32), (1, 64, 1, 4), (1, 2, 1, 1)],
)
def test_the_pool_is_twice_the_engines_cache_within_half_of_the_free_memory(
    engine_cache, free, workers, expected
):
    assert choose_host_size(engine_cache * GIB, free * GIB, workers) == expected * GIB
