"""The plan of which bytes each rank pulls from which, carried out on numpy arrays."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry import Shard
from kvferry.types.shards import stripe_of
from kvferry_leader.core.cluster.resplit import (
    End,
    RankBlock,
    plan_slices,
    split_of,
    why_cannot_resplit,
)

LAYERS = 6
INDEX_BYTES = 5


def split(whole, tensor, stages=(0, LAYERS), stripe_width=1, with_index=False):
    """Return a split of `whole`, which is [layers][rows][heads][bytes], and each rank's block."""
    _, rows, heads, head_bytes = whole.shape
    replicas, count = max(tensor // heads, 1), max(heads // tensor, 1)
    width = min(stripe_width, replicas)
    ranks, blocks = [], []
    for (first, end), index in itertools.product(itertools.pairwise(stages), range(tensor)):
        layers, first_head = range(first, end), index // replicas * count
        own = range(first_head, first_head + count)
        shards = [Shard(layers=layers, heads=own, rows=rows, head_bytes=head_bytes)]
        parts = [whole[first:end, :, own.start : own.stop].ravel()]
        if with_index:
            shards.append(Shard(name="index", layers=layers, head_bytes=INDEX_BYTES))
            parts.append(np.arange(first * INDEX_BYTES, end * INDEX_BYTES) - 1000)
        blocks.append(np.concatenate(parts))
        start = len(ranks) - len(ranks) % width
        stripe_ranks = tuple(range(start, start + width)) if width > 1 else ()
        ranks.append(RankBlock(len(blocks[-1]), tuple(shards), stripe_ranks))
    return split_of(tuple(ranks)), blocks


def numbered(rows, heads, head_bytes=12):
    return np.arange(LAYERS * rows * heads * head_bytes).reshape(LAYERS, rows, heads, head_bytes)


def kept(end, blocks):
    """Return what each rank's pool holds of its block."""
    stripes = [
        stripe_of(size, ranks if end.is_striped else (), rank)
        for rank, (size, _, ranks) in enumerate(end.split.ranks)
    ]
    return [block[each.start : each.stop] for block, each in zip(blocks, stripes, strict=True)]


def positions(ranges):
    starts = ((r.offset + row * r.stride, r.length) for r in ranges for row in range(r.count))
    return np.concatenate([np.arange(start, start + length) for start, length in starts])


splits = st.fixed_dictionaries(
    {
        "tensor": st.sampled_from([1, 2, 4, 8]),
        "stages": st.sampled_from([(0, 6), (0, 3, 6), (0, 1, 6), (0, 2, 4, 6)]),
        "stripe_width": st.sampled_from([1, 2, 8]),
    }
)


@settings(max_examples=300)
@given(
    splits,
    splits,
    st.sampled_from([1, 2, 8]),
    st.sampled_from([1, 2, 7]),
    st.tuples(*[st.booleans()] * 3),
)
def test_every_byte_arrives_once_and_in_its_place(ours, theirs, heads, rows, flags):
    whole, (with_index, to_stripes, from_stripes) = numbered(rows, heads), flags
    (receiver, expected), (sender, blocks) = (
        split(whole, with_index=with_index, **each) for each in (ours, theirs)
    )
    assert why_cannot_resplit(receiver, sender) == ""
    target, source = End(receiver, to_stripes), End(sender, from_stripes)
    is_same_split = (ours["tensor"], ours["stages"]) == (theirs["tensor"], theirs["stages"])
    sources, expected = kept(source, blocks), kept(target, expected)
    slices = plan_slices(target, source, by_shards=not is_same_split)
    arrived = [np.full(len(block), -1) for block in expected] if slices else sources
    for each in slices:
        places = positions(each.target)
        assert (arrived[each.receiver][places] == -1).all()
        arrived[each.receiver][places] = sources[each.sender][positions(each.source)]
    assert [block.tolist() for block in arrived] == [block.tolist() for block in expected]


def test_whole_layers_and_evenly_spaced_heads_take_one_entry():
    whole = numbered(2, 4, 10)
    one, two, staged = (split(whole, *each)[0] for each in ([1], [2], [1, (0, 2, 6)]))
    second_rank = plan_slices(End(two, False), End(one, False), True)[1]
    assert [(r.offset, r.length, r.count, r.stride) for r in second_rank.source] == [
        (20, 20, 12, 40)
    ]
    assert [(r.offset, r.length, r.count) for r in second_rank.target] == [(0, 240, 1)]
    second_stage = plan_slices(End(staged, False), End(one, False), True)[1]
    assert [(r.offset, r.length, r.count) for r in second_stage.source] == [(160, 320, 1)]


def test_receivers_spread_their_pulls_over_the_replicas():
    receiver, sender = (split(numbered(1, 1), tensor)[0] for tensor in (4, 8))
    slices = plan_slices(End(receiver, False), End(sender, False), True)
    assert [each.sender for each in slices] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (split(numbered(2, 2), 2), "no rank of the sender has head 2 of layer 0"),
        (split(numbered(2, 8), 2), "no rank of the receiver has head 4 of layer 0"),
        (split(numbered(2, 4), 2, (0, 3, 5)), "no rank of the sender has head 0 of layer 5"),
        (split(numbered(2, 4), 2, with_index=True), "head 0 of layer 0 of 'index'"),
        (split(numbered(4, 4, 6), 2), "4 rows of 6 bytes in one group, and 2 rows of 12 bytes"),
    ],
)
def test_splits_of_different_models_or_orders_are_refused_with_the_reason(other, words):
    assert words in why_cannot_resplit(split(numbered(2, 4), 1)[0], other[0])


def test_a_plan_of_too_many_pieces_is_refused():
    receiver, sender = (split(numbered(12_000, 2, 1), tensor)[0] for tensor in (1, 2))
    assert "144,000 pieces" in why_cannot_resplit(receiver, sender)


@pytest.mark.parametrize(("block_bytes", "width"), [(8, 8), (1000, 3), (61 * 64 * 1152, 8)])
def test_stripes_cover_a_block_and_are_nearly_equal(block_bytes, width):
    stripes = [stripe_of(block_bytes, range(width), rank) for rank in range(width)]
    assert [0] + [each.stop for each in stripes] == [each.start for each in stripes] + [block_bytes]
    assert max(map(len, stripes)) <= 1.01 * block_bytes / width + 1
