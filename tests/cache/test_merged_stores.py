"""Merged stores leave a cache as the same stores would, one by one."""

import pytest

from kvferry.v1 import cache_pb2 as pb
from tests.cache.scripted import ScriptedCache, keys_of
from tests.leader.script import Script

PROMPTS = [keys_of(f"prompt {number}", 2) for number in range(4)]


@pytest.fixture
def cache():
    cache = ScriptedCache(Script(), host=8)
    cache.script.finish(cache.call(open=pb.Open()))
    return cache


def test_the_earliest_call_is_evicted_first_and_each_from_its_end(cache):
    assert cache.store_together(PROMPTS)
    cache.store(keys_of("new", 3))
    assert [cache.lookup(keys) for keys in PROMPTS] == [0, 1, 2, 2]


def test_stores_that_would_compete_for_slots_are_not_merged(cache):
    assert cache.store_together(PROMPTS)
    assert not cache.store_together([keys_of("new", 2), *PROMPTS])
    assert cache.store_together([keys_of("new", 2), *PROMPTS[1:]])
    assert cache.lookup(keys_of("new", 2)) == 2
