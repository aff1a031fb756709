"""Prompts of more blocks than one call to the cache may name."""

import pytest

from kvferry import PLACEHOLDER, FullAttention
from kvferry.validation import limits

LAYER_GROUPS = 32
REACH = limits.BLOCKS_PER_CACHE_CALL.maximum // LAYER_GROUPS
LENGTH = REACH + 10
TABLES = [range(n * LENGTH, (n + 1) * LENGTH) for n in range(LAYER_GROUPS)]


@pytest.fixture
def cache(new_group):
    blocks = LAYER_GROUPS * LENGTH
    group = new_group(block_bytes=8, device_size=8 * blocks, host_size=8 * blocks)
    group.fill("device", range(blocks))
    return group, group.open_cache(block_tokens=2, layer_groups=[FullAttention()] * LAYER_GROUPS)


def test_the_part_that_fits_is_stored_found_and_loaded(cache):
    group, cache = cache
    prompt, data = cache.prompt(range(2 * LENGTH - 1)), group.read("device", TABLES[-1][:REACH])
    tables = [[*TABLES[0][:-1], PLACEHOLDER], *TABLES[1:]]
    stored = cache.store(prompt, tables, partial_block=True).result()
    assert (stored.stored, stored.declined) == (LAYER_GROUPS * REACH, LAYER_GROUPS * 10 - 1)
    beyond = cache.store(prompt, TABLES, first_block=REACH + 4).result()
    assert (beyond.stored, beyond.skipped, beyond.declined) == (0, 0, LAYER_GROUPS * 5)

    group.fill("device", TABLES[-1])
    cache.refresh(prompt).result()
    for form in (prompt, prompt.keys):
        with cache.lookup(form).result() as lease:
            assert lease.tokens == lease.load(TABLES).result().good_tokens == 2 * REACH
    assert group.read("device", TABLES[-1][:REACH]) == data


def test_a_sequence_stores_what_can_be_hit_and_then_sends_nothing(cache):
    _, cache = cache
    sequence = cache.sequence(prompt := cache.prompt(range(2 * LENGTH)))
    assert sequence.step(2 * REACH + 4, TABLES).result().stored == LAYER_GROUPS * REACH
    assert (sequence.step(2 * LENGTH - 1), sequence.pause()) == (None, None)
    with cache.lookup(prompt).result() as lease:
        assert lease.tokens == 2 * REACH


def test_a_long_prompt_is_located_by_its_head(engine):
    engine = engine()
    engine.store(prompt := engine.cache.prompt(range(8)))
    rest = [n.to_bytes(16) for n in range(1, limits.BLOCKS_PER_CACHE_CALL.maximum + 1)]
    found = engine.group.client.locate(prompt.keys + rest, group=engine.group.name).result()
    assert found[engine.group.name] == 8
