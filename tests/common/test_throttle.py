from types import SimpleNamespace

import pytest

from kvferry import throttle


@pytest.mark.parametrize(("count", "allowed"), [(1, [0, 10, 20]), (2, [0, 1, 10, 11, 20, 21])])
def test_a_throttle_allows_its_count_in_any_interval(monkeypatch, count, allowed):
    seconds = range(25)
    monkeypatch.setattr(throttle, "time", SimpleNamespace(monotonic=iter(seconds).__next__))
    limit = throttle.Throttle(10, count)
    assert [second for second in seconds if limit.allow()] == allowed
    assert limit.last_allowed_at == allowed[-1]
