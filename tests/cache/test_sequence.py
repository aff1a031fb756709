"""How a TrackedSequence stores its blocks through decoding, pauses and preemptions."""

from unittest import mock

import pytest

from kvferry import PLACEHOLDER, FullAttention, InvalidRequest, LimitExceeded, SlidingWindow
from tests.cache.test_calls import prompt_of
from tests.support import BLOCKS


def run_to(engine, sequence, tokens):
    """Resume the sequence in new blocks that hold its first `tokens`, and wait for any store."""
    tables = engine.compute(sequence.prompt, tokens)
    if future := sequence.step(tokens, tables, resumed=True):
        future.result()


def test_a_table_follows_its_changes(engine):
    cache = engine(layer_groups=[FullAttention(), FullAttention()]).cache
    sequence = cache.sequence(cache.prompt([]))
    for change, resumed, tables in [
        (([1, 2], [7]), False, [[1, 2], [7]]),
        (None, False, [[1, 2], [7]]),
        (([3], None), False, [[1, 2, 3], [7]]),
        (([9, 10], [11]), True, [[9, 10], [11]]),
    ]:
        sequence.step(0, change, resumed=resumed)
        assert sequence.tables == tables
    for nothing in (None, ([1], None)):
        with pytest.raises(InvalidRequest, match="whole table"):
            sequence.step(0, nothing, resumed=True)


def test_neither_a_refused_step_nor_another_sequence_changes_the_keys(engine):
    engine = engine()
    shared, (table,) = prompt_of(engine, 2), engine.compute(whole := prompt_of(engine, 4))
    ours, theirs = (engine.cache.sequence(shared) for _ in range(2))
    theirs.step(3, [60], new_tokens=[99])
    for computed, change in [(9, table), (3, None), (3, ["a"]), (3, [table, table])]:
        with pytest.raises(InvalidRequest):
            ours.step(computed, change, new_tokens=[2])
    ours.step(4, table, new_tokens=[2, 3]).result()
    assert (len(shared), engine.reuse(whole)) == (2, 4)


@pytest.mark.parametrize("refusals", [0, 1])
def test_a_declined_block_is_stored_again_with_the_next_one(engine, refusals):
    engine = engine(2)
    engine.store(other := prompt_of(engine, 8, first=100))
    sequence = engine.cache.sequence(prompt := prompt_of(engine, 8))
    with engine.cache.lookup(other).result():
        assert sequence.step(4, engine.compute(prompt)).result().declined == 1
    with mock.patch.object(engine.cache, "store", side_effect=LimitExceeded("too many")):
        for _ in range(refusals):
            with pytest.raises(LimitExceeded):
                sequence.step(8)
    assert (sequence.step(8).result().stored, engine.reuse(prompt)) == (2, 8)


def test_a_plain_store_may_replace_a_partial_block_too(engine):
    engine = engine()
    for tokens in range(1, 5):
        engine.store(prompt := prompt_of(engine, tokens), partial_block=True, replaces=tokens - 1)
        assert (engine.reuse(prompt), engine.tier("host").used) == (tokens, 1)


def test_decoding_sends_one_store_a_block_and_nothing_else(engine):
    engine = engine(64, block_tokens=16)
    engine.group.fill("device", range(64))
    sequence, session = (
        engine.cache.sequence(engine.cache.prompt([])),
        engine.group.client._core.session,
    )
    with mock.patch.object(session, "send", wraps=session.send) as send:
        futures = [
            sequence.step(step + 1, None if step % 16 else [[step // 16]], new_tokens=[step])
            for step in range(1024)
        ]
    assert [step % 16 for step, future in enumerate(futures) if future] == [15] * 64
    assert send.call_count == sum(future.result().stored for future in futures if future) == 64
    with engine.cache.lookup(prompt_of(engine, 1024)).result() as lease:
        assert lease.tokens == 1024


def test_a_sliding_window_drops_old_blocks_after_storing_them(engine):
    engine = engine(layer_groups=[FullAttention(), SlidingWindow(12)])
    sequence = engine.cache.sequence(prompt := prompt_of(engine, 28))
    tables = engine.compute(prompt)
    for tokens in range(1, 29):
        if future := sequence.step(tokens, tables if tokens == 1 else None):
            future.result()
        gone = max(0, (tokens - 12) // 4)
        assert sequence.tables == [tables[0], [PLACEHOLDER] * gone + tables[1][gone:]]
    assert [engine.reuse(prompt_of(engine, tokens)) for tokens in (8, 28)] == [8, 28]


def test_finishing_makes_the_first_blocks_outlive_the_last(engine):
    engine = engine(4)
    sequence = engine.cache.sequence(prompt := prompt_of(engine, 16))
    for tokens in (4, 8, 12, 16):
        run_to(engine, sequence, tokens)
    sequence.finish()
    engine.store(prompt_of(engine, 8, first=100))
    assert engine.reuse(prompt) == 8


@pytest.mark.parametrize("pauses", [[1], [5], [6], [7], [8], [5, 7], [5, 5], [2, 11]])
def test_a_partial_block_is_reused_and_then_replaced(engine, pauses):
    engine = engine(BLOCKS)
    sequence = engine.cache.sequence(prompt := prompt_of(engine, 12))
    for tokens in pauses:
        run_to(engine, sequence, tokens)
        if future := sequence.pause():
            future.result()
        assert (engine.reuse(prompt), engine.tier("host").used) == (tokens, -(-tokens // 4))
        other = engine.cache.prompt([*range(tokens - 1), *range(100, 108)])
        assert engine.reuse(other) == (tokens - 1) // 4 * 4
    run_to(engine, sequence, 12)
    assert engine.reuse(prompt, max_tokens=pauses[-1]) == pauses[-1] // 4 * 4
    assert (engine.reuse(prompt), engine.group.state().pools["host"].used) == (12, 3)


def test_the_second_lookup_for_a_partial_block_gets_only_the_time_that_is_left(engine, monkeypatch):
    engine = engine(BLOCKS)
    sequence = engine.cache.sequence(prompt := prompt_of(engine, 12))
    run_to(engine, sequence, 6)
    sequence.pause().result()
    core, timeouts_s = engine.cache._core, []

    def send_call(call, request, future, timeout_s, *rest, send_call=core.send_call):
        timeouts_s.extend([timeout_s] * call.cache.HasField("lookup"))
        return send_call(call, request, future, timeout_s, *rest)

    monkeypatch.setattr(core, "send_call", send_call)
    with engine.cache.lookup(prompt, timeout=30).result() as lease:
        assert lease.tokens == 6
    assert timeouts_s[1] < timeouts_s[0] == 30


def test_a_reader_of_a_replaced_block_still_gets_its_bytes(engine):
    engine = engine(3)
    first = engine.cache.sequence(prompt := prompt_of(engine, 8))
    run_to(engine, first, 6)
    first.pause().result()
    with engine.cache.lookup(prompt).result() as lease:
        run_to(engine, engine.cache.sequence(prompt, lease.tokens), 8)
        engine.store(prompt_of(engine, 12, first=100))
        engine.load(prompt, lease)
    assert lease.tokens == 6


@pytest.mark.parametrize("meanwhile", ["the parent is evicted", "another stores the full block"])
def test_a_pause_ends_cleanly_whatever_happened_meanwhile(engine, meanwhile):
    engine = engine(4)
    sequence = engine.cache.sequence(prompt := prompt_of(engine, 8))
    run_to(engine, sequence, 6)
    sequence.pause().result()
    if meanwhile == "the parent is evicted":
        engine.store(prompt_of(engine, 12, first=100))
        assert engine.reuse(prompt) == 0
    else:
        engine.store(prompt)
    run_to(engine, sequence, 8)
    engine.store(prompt)
    assert [engine.reuse(prompt, max_tokens=most) for most in (7, 8)] == [4, 8]
    assert engine.store(prompt_of(engine, 16, first=200)).stored == 4
