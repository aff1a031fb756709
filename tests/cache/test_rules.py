"""The rules of docs/cache.md, on the tree alone."""

import numpy as np
import pytest

from kvferry import FullAttention, KvferryError, RecurrentState, Retention, SlidingWindow
from kvferry.v1 import cache_pb2 as pb
from tests.cache.instant_tree import InstantTree

FULL, SNAPSHOTS = FullAttention(), RecurrentState()
NEEDS_2, NEEDS_3 = SlidingWindow(9), SlidingWindow(12)  # with blocks of 4 tokens
CHAIN = [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("layers", "cached", "hit"),
    [
        ([NEEDS_3], ["011111"], 6),
        ([NEEDS_3], ["111011"], 3),
        ([NEEDS_3], ["101101"], 1),
        ([NEEDS_3], ["011101"], 4),
        ([NEEDS_3], ["011011"], 0),
        ([FULL, NEEDS_2], ["111110", "011011"], 3),
        ([FULL, NEEDS_2], ["111100", "000011"], 0),
        ([NEEDS_3, NEEDS_2], ["110111", "111110"], 2),
        ([NEEDS_3, NEEDS_2], ["000111", "001110"], 0),
        ([FULL, SNAPSHOTS], ["111110", "010101"], 4),
    ],
)
def test_the_hit_is_the_most_that_all_layer_groups_accept_at_once(layers, cached, hit):
    cache = InstantTree(12, layers)
    cache.store(CHAIN, cached)
    assert cache.match(CHAIN).blocks == hit


@pytest.mark.parametrize(("window", "needed"), [(1, 0), (2, 1), (5, 1), (6, 2), (9, 2), (10, 3)])
def test_a_hit_names_only_the_blocks_that_are_needed(window, needed):
    cache = InstantTree(18, [FULL, SlidingWindow(window), SNAPSHOTS])
    cache.store(CHAIN)
    named = (cache.match(CHAIN).grid[:, :, 0] != 0).T.tolist()
    assert named == [[position >= 6 - n for position in range(6)] for n in (6, needed, 1)]


def test_a_windows_tail_is_reused_when_its_head_is_gone():
    cache = InstantTree(6, [NEEDS_3])
    for position, name in enumerate(CHAIN):
        cache.store([name], first=position)
    cache.store([7], first=6)
    assert cache.holds(*CHAIN) == CHAIN[1:]
    assert [cache.match(CHAIN[:1]).blocks, cache.match(CHAIN).blocks] == [0, 6]
    assert cache.match([*CHAIN, 7]).blocks == 7


def test_evicting_empties_one_slot_and_descendants_stay_under_the_hole():
    cache = InstantTree(6, [FULL, FULL])
    cache.store([1, 2, 3], retention=[Retention(0, end=4)])
    cache.store([9], ["1", "0"], [Retention(1)])
    assert [len(cache.slots(name)) for name in (1, 2, 3)] == [1, 2, 2]
    assert cache.match([1, 2, 3]).blocks == 0
    assert cache.store([1]).skipped == 1
    assert cache.match([1, 2, 3]).blocks == 3


def test_a_placeholder_takes_nothing_and_leaves_its_slot_alone():
    cache = InstantTree(3, [NEEDS_2])
    cache.store([1])
    admitted = cache.store([1, 2, 3, 4], ["0011"])
    assert (len(admitted.slots), admitted.skipped, admitted.declined) == (2, 0, 0)
    assert (cache.holds(1, 2, 3, 4), len(cache.tree)) == ([1, 3, 4], 3)
    cache.store([9])
    assert cache.holds(1, 3, 4) == [3, 4]  # it had not been counted as used


def test_a_head_outlives_its_tail():
    cache = InstantTree(4)
    cache.store([1, 2, 3])
    cache.store([7, 8, 9])
    assert cache.holds(1, 2, 3) == [1]


def test_an_interior_block_of_low_priority_goes_before_a_leaf_of_high():
    cache = InstantTree(5)
    cache.store([1, 2], retention=[Retention(0, end=4), Retention(90, start=4)])
    cache.store([11, 12, 13, 14])
    assert cache.holds(1, 2, 11, 12, 13, 14) == [2, 11, 12, 13, 14]


def test_a_block_takes_the_range_of_its_first_token_and_the_default_is_35():
    cache = InstantTree(4)
    cache.store([1, 2, 3, 4], retention=[Retention(90, 1, 9), Retention(70, 8, 9)], first=0)
    assert [cache.tree.slots.retention[cache.slots(n)][0] for n in (1, 2, 3, 4)] == [35, 90, 70, 35]


@pytest.mark.parametrize(("idle_s", "kept"), [(9, [1]), (10, [2])])
def test_a_priority_lasts_for_its_duration_from_the_last_use(idle_s, kept):
    cache = InstantTree(2)
    cache.store([1], retention=[Retention(90, duration=10)])
    cache.wait(9)
    cache.lookup([1])  # states no priority
    cache.wait(idle_s)
    assert cache.holds(1) == [1]
    cache.store([2], retention=[Retention(50)])
    cache.store([3])
    assert cache.holds(1, 2) == kept


def test_a_low_priority_returns_to_the_default_too():
    cache = InstantTree(2)
    cache.store([1], retention=[Retention(0, duration=1)])
    cache.store([2], retention=[Retention(20)])
    cache.wait(1)
    cache.store([3])
    assert cache.holds(1, 2) == [1]


def test_a_hit_may_state_a_new_priority():
    cache = InstantTree(2)
    cache.store([1])
    cache.lookup([1], [Retention(36)])
    for name in (2, 3):
        cache.store([name])
    assert cache.holds(1, 2, 3) == [1, 3]


def test_a_prompt_longer_than_the_cache_keeps_its_head():
    cache = InstantTree(4)
    assert cache.store(CHAIN).declined == 2
    assert (cache.store(CHAIN).declined, cache.match(CHAIN).blocks) == (2, 4)


@pytest.mark.parametrize(
    ("layer", "cached", "tokens", "usable"),
    [
        (FULL, "011", 1, False),
        (FULL, "111", 1, True),
        (SlidingWindow(7), "011", 1, False),
        (SlidingWindow(7), "011", 2, True),
        (SlidingWindow(4), "001", 3, True),
        (SNAPSHOTS, "001", 1, True),
    ],
)
def test_a_partly_filled_block_needs_what_its_tokens_look_back_on(layer, cached, tokens, usable):
    cache = InstantTree(3, [layer])
    cache.store([1, 2, 30], [cached], tail=(tokens, 2))
    hit = cache.match([1, 2, 3], tails=[(2, tokens, 30)])
    assert ((hit.blocks, hit.tail_tokens) == (2, tokens)) == usable
    assert not usable or (2, tokens) in cache.match([1, 2, 3]).hints


@pytest.mark.parametrize(
    "wrong", [{"priority": True}, {"end": 1 << 70}, {"duration": "long"}, {"duration": 10**400}]
)
def test_a_retention_that_cannot_be_sent_is_refused_when_it_is_made(wrong):
    with pytest.raises(KvferryError):
        Retention(**{"priority": 1} | wrong)


def test_a_retention_that_states_no_priority_has_the_default():
    cache = InstantTree(4)
    cache.store([1], retention=[Retention(90)])
    grid = np.argwhere(cache.tree.filled).reshape(1, 1, 1)
    cache.tree.touch(grid, [], 0, [pb.Retention(duration_s=60)], 0)
    assert cache.tree.slots.retention[grid].item() == 35
