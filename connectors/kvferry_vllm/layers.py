"""Says what each kind of vLLM's layers needs from a hit and from a handoff.

| vLLM's manager | Examples | A hit needs |
|---|---|---|
| full attention | most models, latent attention, a sparse index, draft layers | every block |
| sliding window | Gemma, the window and compressor states of DeepSeek V4 | the last window |
| chunked local | Llama 4 | at most the last chunk, which is treated as a window |
| Mamba | Mamba 2, gated delta networks, short convolutions | the state at the hit's end |
| circular buffer | the unfinished part of a compressed block | nothing, at the end of a block |

A layer that shares another's KV has no blocks of its own, and needs nothing here.
"""

from collections.abc import Sequence
from typing import Any

from kvferry import FullAttention, RecurrentState, SlidingWindow
from kvferry_engine.layer_groups import EngineGroup, Kind, cache_groups, common_block_tokens
from kvferry_vllm.versions import KVCacheGroup, read_groups

RECURRENT, CIRCULAR_BUFFER = "MambaManager", "CircularBufferManager"
KNOWN_MANAGERS = {
    "FullAttentionManager",
    "SlidingWindowManager",
    "ChunkedLocalAttentionManager",
    RECURRENT,
    CIRCULAR_BUFFER,
}


class Layers:
    """An engine's KV cache groups, and the cache's layer groups for them. It never changes.

    Attributes:
        groups: vLLM's KV cache groups, each of which has a block table.
        cache_groups: The cache's layer groups.
        block_tokens: The number of tokens in one of the cache's blocks.
        lookahead_tokens: How many later tokens a position's KV depends on. A draft model such as
            EAGLE reads the next token, so its KV is right only for prompts that continue alike.
        is_recurrent: Whether some layers have a recurrent state.
        can_rewind: Whether the engine can compute a token again after loading KV that includes it.
            It cannot if each token updates a state in place.
        is_cacheable: Whether prefixes can be stored and hit. Handoffs work in any case.
    """

    def __init__(self, vllm_config: Any, kv_cache_config: Any) -> None:
        self.groups = read_groups(kv_cache_config)
        self.lookahead_tokens: int = vllm_config.num_prefill_lookahead_tokens
        self.is_recurrent = any(group.manager == RECURRENT for group in self.groups)
        self.can_rewind = not any(map(_is_updated_in_place, self.groups))
        # Without its own prefix cache, vLLM keeps only the running state of a recurrent layer, in
        # one block that is as long as the longest sequence.
        cache_config = vllm_config.cache_config
        self.is_cacheable = bool(cache_config.enable_prefix_caching or not self.is_recurrent)
        cached = []
        for index, group in enumerate(self.groups):
            if group.manager == RECURRENT and not self.is_cacheable:
                cached.append(EngineGroup(index, RecurrentState(), cache_config.block_size))
            elif group.manager != CIRCULAR_BUFFER:
                cached.append(EngineGroup(index, _kind_of(group), group.block_tokens))
        self.block_tokens = common_block_tokens(cached)
        self.cache_groups = cache_groups(cached)

    def handoff_ends(self, tokens: int) -> list[int]:
        """Return, for each group, the position after the last that a handoff of `tokens` has."""
        return [
            1 if _is_updated_in_place(group) else blocks_for(tokens, group.block_tokens)
            for group in self.groups
        ]

    def handoff_blocks(
        self, tables: Sequence[Sequence[Any]], first_token: int, end_token: int
    ) -> list[dict[int, Any]]:
        """Return each group's blocks that an engine needs for this range of tokens, by position.

        A state counts as position 0, because where it is in its table differs between engines.
        """
        by_group = []
        for group, table in zip(self.groups, tables, strict=True):
            end = blocks_for(end_token, group.block_tokens)
            if _is_updated_in_place(group):
                by_group.append({0: table[end - 1 if group.manager == RECURRENT else 0]})
            else:
                positions = range(first_token // group.block_tokens, end)
                by_group.append({p: table[p] for p in positions if not table[p].is_null})
        return by_group


def blocks_for(tokens: int, block_tokens: int) -> int:
    """Return the number of blocks that hold `tokens`, counting a partial last block."""
    return -(-tokens // block_tokens)


def _is_updated_in_place(group: KVCacheGroup) -> bool:
    return group.manager in (RECURRENT, CIRCULAR_BUFFER)


def _kind_of(group: KVCacheGroup) -> Kind:
    match group.manager:
        case "FullAttentionManager":
            return FullAttention()
        case "SlidingWindowManager":
            window = group.params.sliding_window + group.params.extra_retained_tokens
        case "ChunkedLocalAttentionManager":
            window = group.params.attention_chunk_size
        case _:
            assert group.manager == RECURRENT
            return RecurrentState()
    # After a hit on the whole prompt, vLLM computes the last token again. That token's window
    # starts one token earlier than the next token's would.
    return SlidingWindow(window + 1)
