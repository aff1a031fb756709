"""Says which part of a model's KV a rank holds, and which ranks hold the same part."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral

from kvferry.errors import InvalidLayout, InvalidRequest
from kvferry.types.format import check_format_text
from kvferry.v1 import types_pb2
from kvferry.validation import limits
from kvferry.validation.arguments import (
    MAX_UINT32,
    check_each,
    check_int,
    check_type,
    set_frozen_fields,
)

# A block is cut at multiples of the largest of these that leaves each stripe 16 of them. A disk
# can read and write multiples of the first in place, and the second keeps each value whole.
_STRIPE_UNITS_BYTES = 4096, 64
_MIN_UNITS_PER_STRIPE = 16


@dataclass(frozen=True, kw_only=True)
class Shard:
    """Some KV heads of some consecutive layers, as one rank holds them in each block.

    A block is its rank's shards, one after another. A shard is an array of the shape
    `[layers][rows][heads][head_bytes]`. For 16 tokens and heads of 128 two-byte values:

        [layers][K, V][heads][tokens][128]    rows=2, head_bytes=16 * 128 * 2
        [layers][K, V][tokens][heads][128]    rows=2 * 16, head_bytes=128 * 2

    Layers and heads are numbered as in the whole model. A latent is the one head 0.
    """

    layers: range
    heads: range = range(1)
    head_bytes: int
    rows: int = 1
    name: str = ""  # This tells apart a layer's caches, such as its KV and its sparse index.

    def __post_init__(self) -> None:
        for what, numbers in (("layers", self.layers), ("heads", self.heads)):
            check_type(numbers, range, f"a shard's {what} must be a range")
            if numbers.step != 1 or not 0 <= numbers.start < numbers.stop <= MAX_UINT32:
                raise InvalidRequest(
                    f"a shard's {what} must be one or more consecutive numbers, not {numbers}"
                )
        check_format_text(self.name, "a shard's name")
        set_frozen_fields(
            self,
            head_bytes=check_int(self.head_bytes, "a shard's head_bytes", 1),
            rows=check_int(self.rows, "a shard's rows", 1, MAX_UINT32),
        )

    @property
    def layer_bytes(self) -> int:
        """The size of one layer's part of the shard."""
        return self.rows * len(self.heads) * self.head_bytes


def check_shards(shards: Sequence[Shard], block_bytes: int) -> None:
    """Raise unless the shards fill a block exactly, and name each cache of a layer only once.

    An empty list passes, since it states nothing.
    """
    limits.LAYERS_PER_BLOCK.check(sum(len(shard.layers) for shard in shards))
    layers = sorted((shard.name, layer) for shard in shards for layer in shard.layers)
    for one, following in pairwise(layers):
        if one == following:
            raise InvalidLayout(f"two shards with the name {one[0]!r} hold layer {one[1]}")
    total_bytes = sum(len(shard.layers) * shard.layer_bytes for shard in shards)
    if shards and total_bytes != block_bytes:
        raise InvalidLayout(
            f"the shards add up to {total_bytes:,} bytes, and a block has {block_bytes:,}"
        )


def encode_shards(shards: Iterable[Shard]) -> list[types_pb2.Shard]:
    """Return the protobuf form of some shards."""
    return [
        types_pb2.Shard(
            first_layer=shard.layers.start,
            layers=len(shard.layers),
            first_head=shard.heads.start,
            heads=len(shard.heads),
            rows=shard.rows,
            head_bytes=shard.head_bytes,
            name=shard.name,
        )
        for shard in shards
    ]


def decode_shards(messages: Sequence[types_pb2.Shard], block_bytes: int) -> tuple[Shard, ...]:
    """Return the shards that the messages describe, checked against the size of a block."""
    limits.LAYERS_PER_BLOCK.check(len(messages))
    shards = tuple(
        Shard(
            layers=range(message.first_layer, message.first_layer + message.layers),
            heads=range(message.first_head, message.first_head + message.heads),
            head_bytes=message.head_bytes,
            rows=message.rows,
            name=message.name,
        )
        for message in messages
    )
    check_shards(shards, block_bytes)
    return shards


def check_replicas(replicas: Iterable[int], rank: int, ranks: int) -> tuple[int, ...]:
    """Return the ranks that have the same bytes as `rank`, in order, or none if it is alone."""
    replicas = check_each(replicas, Integral, "replicas must be a list of ranks")
    numbers = sorted({check_int(each, "a replica's rank", maximum=ranks - 1) for each in replicas})
    if numbers and rank not in numbers:
        raise InvalidRequest(f"the replicas of rank {rank} must include it, and are {numbers}")
    return tuple(numbers) if len(numbers) > 1 else ()


def stripe_of(block_bytes: int, stripe_ranks: Sequence[int], rank: int) -> range:
    """Return which bytes of a block `rank` keeps, if `stripe_ranks` keep one copy between them.

    With no `stripe_ranks` that is the whole block. Disk pools and objects depend on this result.
    """
    if not stripe_ranks:
        return range(block_bytes)
    index, width = stripe_ranks.index(rank), len(stripe_ranks)
    largest_unit = block_bytes // (width * _MIN_UNITS_PER_STRIPE)
    unit = next((unit for unit in _STRIPE_UNITS_BYTES if unit <= largest_unit), 1)
    starts = [block_bytes // unit * each // width * unit for each in range(width)]
    return range(starts[index], [*starts, block_bytes][index + 1])
