"""How a group divides a small model, and which of the model's bytes each of its blocks holds."""

from typing import NamedTuple

from kvferry import Shard
from kvferry.types.shards import encode_shards, stripe_of

LAYERS, ROWS, HEAD_BYTES = 2, 2, 3


class RankPart(NamedTuple):
    """One rank's part of a block."""

    rank: int
    shard: Shard
    stripe_ranks: tuple

    def content(self, pool):
        """Name each byte of a block in this pool by its layer, row, head and offset."""
        whole = [
            (layer, row, head, offset)
            for layer in self.shard.layers
            for row in range(ROWS)
            for head in self.shard.heads
            for offset in range(HEAD_BYTES)
        ]
        kept = stripe_of(len(whole), self.stripe_ranks if pool != "engine" else (), self.rank)
        return whole[kept.start : kept.stop]

    def describe(self, holdings):
        holdings.block_bytes = len(self.content("engine"))
        holdings.shards.extend(encode_shards([self.shard]))
        holdings.stripe_ranks.extend(self.stripe_ranks)


def split_model(heads, tensor, pipeline=1, striped=False):
    """Return each rank's part. With more tensor-parallel ranks than heads, some are replicas."""
    shards = [
        Shard(
            layers=range(stage * LAYERS // pipeline, (stage + 1) * LAYERS // pipeline),
            heads=range(first := rank * heads // tensor, first + max(heads // tensor, 1)),
            rows=ROWS,
            head_bytes=HEAD_BYTES,
        )
        for stage in range(pipeline)
        for rank in range(tensor)
    ]
    parts = []
    for rank, shard in enumerate(shards):
        replicas = tuple(other for other, theirs in enumerate(shards) if theirs == shard)
        parts.append(RankPart(rank, shard, replicas if striped and len(replicas) > 1 else ()))
    return parts


def random_split(rng, heads):
    tensor, pipeline = rng.choice([(1, 1), (2, 1), (2, 1), (1, 2), (3 if heads == 1 else 4, 1)])
    return split_model(heads, tensor, pipeline, striped=rng.random() < 0.6)


def assemble(slices, rank, size, content_of):
    """Return the bytes that a rank gets from a plan's slices. `content_of` has each sender's."""

    def offsets(ranges):
        return [
            each.offset + row * each.stride + byte
            for each in ranges
            for row in range(each.count)
            for byte in range(each.length)
        ]

    if not slices:
        return content_of(rank)
    block = [None] * size
    for each in (each for each in slices if each.receiver == rank):
        source = content_of(each.sender)
        for read, written in zip(offsets(each.source), offsets(each.target), strict=True):
            assert block[written] is None, "two slices overlap"
            block[written] = source[read]
    return block


def senders_of(slices, rank):
    return [each.sender for each in slices if each.receiver == rank] if slices else [rank]
