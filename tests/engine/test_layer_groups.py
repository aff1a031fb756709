"""An engine's layer groups of different block lengths, as those of one cache."""

from hypothesis import given
from hypothesis import strategies as st

from kvferry import FullAttention, RecurrentState, SlidingWindow
from kvferry_engine.layer_groups import EngineGroup, cache_groups, common_block_tokens

KINDS = (
    st.just(FullAttention())
    | st.just(RecurrentState())
    | st.builds(SlidingWindow, st.integers(2, 99))
)


def needed_positions(kind, block_tokens, tokens):
    """Return the positions of the blocks that a layer reads for the token after `tokens`."""
    end = tokens // block_tokens
    if isinstance(kind, SlidingWindow):
        return range(max(tokens - kind.tokens + 1, 0) // block_tokens, end)
    return range(end - 1 if isinstance(kind, RecurrentState) else 0, end)


@given(
    st.lists(st.tuples(KINDS, st.sampled_from([4, 8, 12, 32])), min_size=1, max_size=4),
    st.integers(1, 9),
)
def test_a_hit_has_exactly_the_blocks_that_the_engines_layers_read(kinds, hit_blocks):
    groups = [EngineGroup(index, *each) for index, each in enumerate(kinds)]
    block_tokens = common_block_tokens(groups)
    tokens = hit_blocks * block_tokens
    tables = [[(g.index, n) for n in range(tokens // g.block_tokens)] for g in groups]
    loaded = [
        group.select(tables, 0, hit_blocks)[position]
        for group in cache_groups(groups)
        for position in needed_positions(group.kind, block_tokens, tokens)
    ]
    read = [(g.index, n) for g in groups for n in needed_positions(g.kind, g.block_tokens, tokens)]
    assert sorted(loaded) == read
