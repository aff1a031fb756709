"""Says which layers and heads a rank's block holds, and which ranks have the same bytes.

A wrong statement would give wrong KV, so nothing is stated where there is any doubt. The engine
then shares blocks only with engines of its own parallelism. A *page* is a layer's part of a block.
"""

import json
import math
import re
from collections import defaultdict
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from kvferry import Shard
from kvferry_vllm.layers import Layers
from kvferry_vllm.memory import offset_in_block

# Some models give each kind of layer its own number of KV heads, under a key like one of these.
_KV_HEADS_KEY = re.compile(r'"\w*(?:key_value_heads|kv_heads|head_kv|heads_in_group)\w*": (\d+|\[)')


class Sharding(NamedTuple):
    """The arguments of `Client.attach` that describe one rank's part of the model."""

    shards: tuple[Shard, ...] = ()
    replicas: range = range(0)


class _Page(NamedTuple):
    """Where a page lies in the block, and how it is divided. `offset` is None if it has gaps."""

    offset: int | None
    size: int
    heads: range
    rows: int  # The page lists its heads this many times, such as once for each token.
    replicas: int  # This many consecutive ranks have the same page.


def sharding_of(
    vllm_config: Any,
    layout: str,
    layers: Layers,
    kv_caches: dict[str, Any],
    blocks: list[Any],
    rank: int,
) -> Sharding:
    """Describe a rank's block. `blocks` are the `block_views` of its `kv_caches`.

    `layout` is vLLM's name for the order of the axes, such as "LBHNC", in which N is the tokens.
    """
    if layers.is_recurrent:
        return Sharding()
    tensor_size = vllm_config.parallel_config.tensor_parallel_size
    names_by_page: dict[_Page, list[tuple[int, str]]] = defaultdict(list)
    for group_index, group in enumerate(layers.groups):
        for name, spec in group.specs.items():
            total_heads = _count_all_heads(vllm_config, spec, kv_caches[name])
            if total_heads is None:
                return Sharding()
            page = _describe_page(kv_caches[name], layout, blocks, total_heads, rank, tensor_size)
            names_by_page[page].append((group_index, name))

    count = math.gcd(*(page.replicas for page in names_by_page))
    replicas = range(rank - rank % count, rank - rank % count + count)
    block_bytes = sum(view.shape[1] for view in blocks)
    pages = sorted(names_by_page, key=lambda page: page.offset or 0)
    ends = [(page.offset or 0) + page.size for page in pages]
    if [0, *ends] == [*(page.offset for page in pages), block_bytes]:  # The pages fill the block.
        return Sharding(tuple(_shard_of(page, names_by_page[page]) for page in pages), replicas)
    if all(page.heads == range(1) and page.replicas == tensor_size for page in pages):
        # Every rank of the stage has the whole block, so what is where within it does not matter.
        name = _digest([(page.offset, page.size, names_by_page[page]) for page in pages])
        return Sharding((Shard(name=name, layers=range(1), head_bytes=block_bytes),), replicas)
    return Sharding((), replicas)


def _count_all_heads(vllm_config: Any, spec: Any, cache: Any) -> int | None:
    """Return a layer's number of KV heads over all ranks, or None if that is not certain."""
    tensor_size, own_heads = vllm_config.parallel_config.tensor_parallel_size, cache.shape[1]
    if getattr(spec, "max_tp_shards", None) == 1:  # This is how vLLM marks a latent or an index.
        return 1
    # Some kernels keep keys, values or scales as further heads.
    if cache.dim() != 4 or own_heads != getattr(spec, "num_kv_heads", None):
        return None
    if own_heads > 1 or tensor_size == 1:
        return int(own_heads * tensor_size)
    # A single head may be this rank's share or a replica, and only the model's config can tell.
    models = [vllm_config.model_config]
    if speculative := vllm_config.speculative_config:
        models.append(speculative.draft_model_config or models[0])
    counts = {str(model.get_total_num_kv_heads()) for model in models}
    for model in models:
        counts.update(
            _KV_HEADS_KEY.findall(json.dumps(model.hf_text_config.to_dict(), default=str))
        )
    total = int(models[0].get_total_num_kv_heads())
    return total if len(counts) == 1 and tensor_size % total == 0 else None


def _describe_page(
    cache: Any, layout: str, blocks: list[Any], total_heads: int, rank: int, tensor_size: int
) -> _Page:
    """Describe a layer's cache, whose axes are kernel blocks, heads, tokens and values."""
    own_heads = max(total_heads // tensor_size, 1)
    first_head = rank % tensor_size * total_heads // tensor_size
    size = cache.numel() // len(blocks[0]) * cache.element_size()
    rows = 1
    if total_heads > 1:
        kernel_blocks = len(cache) // len(blocks[0])
        rows = kernel_blocks * (cache.shape[2] if layout.endswith("NHC") else 1)
    heads = range(first_head, first_head + own_heads)
    # In the other layouts, a head's bytes lie beside other blocks' or other layers'.
    offset = offset_in_block(cache, blocks) if layout.endswith(("HNC", "NHC")) else None
    return _Page(offset, size, heads, rows, max(tensor_size // total_heads, 1))


def _shard_of(page: _Page, names: list[tuple[int, str]]) -> Shard:
    """Return the shard of a page, given the group and the name of each layer that uses it."""
    # Layer groups take turns to use a page, and only the same set of layers can take its place.
    name, layer = _digest(sorted(names)), 0
    if len(names) == 1 and (match := re.fullmatch(r"(.*?\.)(\d+)(\..*)", names[0][1])):
        name, layer = f"{match[1]}*{match[3]} in group {names[0][0]}", int(match[2])
    head_bytes = page.size // (page.rows * len(page.heads))
    layers = range(layer, layer + 1)
    return Shard(name=name, layers=layers, heads=page.heads, rows=page.rows, head_bytes=head_bytes)


def _digest(value: object) -> str:
    return f"layers {xxh3_64_hexdigest(repr(value).encode())}"
