"""Sizes the families with latent attention and a sparse index: DeepSeek V3.2 and V4, and GLM-5.

An indexer chooses the tokens to attend to, and caches an 8-bit key for each. Every rank holds the
whole of these caches, so their sizes do not depend on the number of ranks.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from kvferry_worker.model.config import CURE, Config, unsupported
from kvferry_worker.model.dtypes import DTYPE_BYTES
from kvferry_worker.model.equal_layers import latent_size
from kvferry_worker.model.layer_groups import (
    FULL_ATTENTION,
    SLIDING_WINDOW,
    ModelCache,
    Page,
    group_by_block,
    group_by_layer,
    round_up,
)

# The kernels work on blocks of this many tokens.
V32_KERNEL_TOKENS = 64
V4_KERNEL_TOKENS = 256

# vLLM stores an fp8 latent in DeepSeek's own format, which adds scales and keeps the rotary part
# in 16 bits. The format exists for one size of latent in each family, given here with its bytes.
_PACKED_DTYPE = "fp8_ds_mla"
_V32_PACKED = 576, 656
_V4_PACKED = 512, 584

_V32_KINDS = dict.fromkeys(("indexed_attention", "deepseek_sparse_attention", "full_attention"))
_HAS_INDEXER = {"full": True, "F": True, "shared": False, "S": False}

# A V4 layer stores one latent for this many tokens. A layer with no ratio has only its window.
_INDEXED_RATIO, _HEAVY_RATIO = 4, 128
_V4_KINDS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": _INDEXED_RATIO,
    "heavily_compressed_attention": _HEAVY_RATIO,
}


def deepseek_v32(config: Config, ranks: int, block_tokens: int, dtype: str) -> ModelCache:
    """Size DeepSeek V3.2 and GLM-5. Each layer caches a latent, and most also an index."""
    layers, size = config.layer_count(), latent_size(config)
    index_size = config.required("index_head_dim")
    if config.keys.get("layer_types") is not None:
        config.per_layer("layer_types", _V32_KINDS, layers)
    indexers = _count_indexers(config, layers)
    dtype, latent_bytes = _latent_format(size, dtype, *_V32_PACKED)
    token_bytes = [latent_bytes] * layers + [_index_bytes(index_size)] * indexers
    pages = [Page(FULL_ATTENTION, block_tokens, block_tokens * each) for each in token_bytes]
    shape = f"{layers} layers, a latent of {size}; {indexers} indexes of {index_size}"
    return ModelCache(layers, 1, size, shape, dtype, *group_by_layer(pages), replicas=ranks)


def _count_indexers(config: Config, layers: int) -> int:
    """Count the layers that have an indexer. The others reuse an earlier layer's choice."""
    for name in ("indexer_types", "index_topk_pattern"):
        if config.keys.get(name) is not None:
            return sum(config.per_layer(name, _HAS_INDEXER, layers))
    period = config.number("index_topk_freq") or 1
    offset = config.keys.get("index_skip_topk_offset", 2)
    if type(offset) is not int:
        raise ValueError(f"index_skip_topk_offset must be a whole number, not {offset!r:.60}")
    return sum(layer < offset or (layer + 1 - offset) % period == 0 for layer in range(layers))


def deepseek_v4(config: Config, ranks: int, block_tokens: int, dtype: str) -> ModelCache:
    """Size DeepSeek V4. Each layer has a sliding window, and most also a compressed history."""
    ratios, size = _compression_ratios(config), config.required("head_dim")
    window, index_size = config.required("sliding_window"), config.required("index_head_dim")
    dtype, latent_bytes = _latent_format(size, dtype, *_V4_PACKED)
    page_alignment_bytes = 576 if dtype == _PACKED_DTYPE else 512

    def pages(tokens: int) -> list[Page]:
        return [
            replace(page, size_bytes=round_up(page.size_bytes, page_alignment_bytes))
            for ratio in ratios
            for page in _v4_pages(ratio, tokens, window, size, latent_bytes, index_size)
        ]

    # The kernels see a longer block as several of their own, so it must be a whole number of each
    # of their pages.
    kernel_pages = pages(V4_KERNEL_TOKENS) if block_tokens > V4_KERNEL_TOKENS else []
    alignment_bytes = math.lcm(*(p.size_bytes for p in kernel_pages if p.kind == FULL_ATTENTION))
    shape = (
        f"{len(ratios)} layers, a latent of {size}, a window of {window};"
        f" {ratios.count(_INDEXED_RATIO)} compressed by {_INDEXED_RATIO}, an index of {index_size};"
        f" {ratios.count(_HEAVY_RATIO)} compressed by {_HEAVY_RATIO}"
    )
    groups = group_by_block(pages(block_tokens))
    return ModelCache(
        len(ratios), 1, size, shape, dtype, groups, 1, alignment_bytes, replicas=ranks
    )


def _v4_pages(
    ratio: int, block_tokens: int, window: int, size: int, latent_bytes: int, index_size: int
) -> Iterator[Page]:
    """Yield the unpadded pages of one V4 layer.

    Beside each compressed history, its compressor keeps a float32 value and score for the tokens
    that it has yet to compress. These are sliding windows too, with blocks of a few tokens.
    """

    def sliding(tokens: int, token_bytes: int, window_tokens: int) -> Page:
        return Page(SLIDING_WINDOW, tokens, tokens * token_bytes, window_tokens)

    pair_bytes = 2 * DTYPE_BYTES["float32"]
    yield sliding(64, latent_bytes, window)
    if ratio == _HEAVY_RATIO:
        yield Page(FULL_ATTENTION, block_tokens, block_tokens // ratio * latent_bytes)
        yield sliding(8, size * pair_bytes, ratio)
    elif ratio == _INDEXED_RATIO:
        for values, entry_bytes in (size, latent_bytes), (index_size, _index_bytes(index_size)):
            yield Page(FULL_ATTENTION, block_tokens, block_tokens // ratio * entry_bytes)
            # These compressors' spans overlap, which doubles their values and their window.
            yield sliding(4, 2 * values * pair_bytes, 2 * ratio)


def _compression_ratios(config: Config) -> list[int]:
    """Return each layer's ratio. transformers rewrites a checkpoint's list as layer_types."""
    name = "compress_ratios" if config.keys.get("layer_types") is None else "layer_types"
    meanings = _V4_KINDS if name == "layer_types" else {n: n for n in _V4_KINDS.values()}
    ratios = config.per_layer(name, meanings, config.layer_count())
    usual = {"compress_rate_csa": _INDEXED_RATIO, "compress_rate_hca": _HEAVY_RATIO}
    for entry in config.entries:
        ratio_by_key = _V4_KINDS if entry.sections[-1:] == ("compress_rates",) else usual
        expected = ratio_by_key.get(entry.key)
        if expected and entry.value not in (None, expected):
            raise unsupported(entry.name, f"layers with the unknown ratio {entry.value!r:.40}")
    if _INDEXED_RATIO not in ratios:
        raise ValueError(f"{name} must have a layer that is compressed by {_INDEXED_RATIO}; {CURE}")
    return ratios


def _latent_format(size: int, dtype: str, packed_size: int, packed_bytes: int) -> tuple[str, int]:
    """Return the name of the format in which a latent of `size` values is stored, and its bytes."""
    if not dtype.startswith("fp8"):
        return dtype, size * DTYPE_BYTES[dtype]
    if size != packed_size:
        raise ValueError(
            f"this family's fp8 format is for a latent of {packed_size}, and the model's is {size};"
            " give another --dtype"
        )
    return _PACKED_DTYPE, packed_bytes


def _index_bytes(size: int) -> int:
    """Return the bytes of an indexer's key: one for each value, and a scale for each 128."""
    return size + size // 128 * DTYPE_BYTES["float32"]
