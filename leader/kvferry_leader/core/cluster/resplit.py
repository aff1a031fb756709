"""Works out which bytes each rank pulls from which, where ranks do not hold the same bytes.

Ranks differ between groups that split a model in different ways, and in pools that hold stripes.
For example, take 2 layers of 4 heads, with 10 bytes in a head. From one rank to two:

    sender's rank 0      layer 0: h0 h1 h2 h3    layer 1: h0 h1 h2 h3
    receiver's rank 1    layer 0: h2 h3          layer 1: h2 h3

Rank 1 pulls 2 ranges of 20 bytes, at offset 20 with a stride of 40, and writes them to offset 0
with a stride of 20. That is one *run*. All the runs between two ranks make up their *slice*.

A plan is made in two steps. The shards say which bytes of which whole block go where. Those runs
are then cut where either side's stripes end.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from kvferry.types.shards import Shard, stripe_of
from kvferry.v1.worker_pb2 import ByteRanges, Slice
from kvferry.validation import limits

_MAX_CACHED = 1024


class RankBlock(NamedTuple):
    """What one rank's part of a block is. `shards` is empty if the rank has not stated them."""

    block_bytes: int
    shards: tuple[Shard, ...]
    stripe_ranks: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Split:
    """How a group's ranks divide a block. Get one from `split_of`, so that plans are shared."""

    ranks: tuple[RankBlock, ...]
    has_shards: bool  # Every rank has stated its shards.
    is_striped: bool  # Some rank's host and disk pools hold stripes.

    def bytes_kept(self, in_stripes: bool) -> list[int]:
        """Return the size of a block on each rank, in a pool of stripes or of whole blocks."""
        return [
            len(stripe_of(block.block_bytes, block.stripe_ranks if in_stripes else (), rank))
            for rank, block in enumerate(self.ranks)
        ]


@lru_cache(_MAX_CACHED)
def split_of(ranks: tuple[RankBlock, ...]) -> Split:
    """Return the split with these ranks. Equal ranks usually give the same object."""
    has_shards = bool(ranks) and all(rank.shards for rank in ranks)
    return Split(ranks, has_shards, any(rank.stripe_ranks for rank in ranks))


class End(NamedTuple):
    """The source or the target of a copy: a split, and whether the pool holds its stripes."""

    split: Split
    is_striped: bool

    def stripes(self, rank: int) -> Iterator[tuple[int, range]]:
        """Yield each rank that keeps some of `rank`'s block in this pool, with those bytes."""
        block_bytes, _, stripe_ranks = self.split.ranks[rank]
        stripe_ranks = stripe_ranks if self.is_striped else ()
        for keeper in stripe_ranks or (rank,):
            yield keeper, stripe_of(block_bytes, stripe_ranks, keeper)


class _Run(NamedTuple):
    """`rows` evenly spaced ranges of `length` bytes in a source block, and where they go."""

    source: int
    target: int
    length: int
    rows: int = 1
    source_stride: int = 0
    target_stride: int = 0

    def swapped(self) -> _Run:
        strides = self.target_stride, self.source_stride
        return _Run(self.target, self.source, self.length, self.rows, *strides)


class _Placement(NamedTuple):
    """Where one layer of a shard lies in a block."""

    shard: Shard
    offset: int

    def offset_of(self, head: int) -> int:
        return self.offset + (head - self.shard.heads.start) * self.shard.head_bytes


class _CannotResplit(Exception):
    """Says why one split cannot be made from another."""


@lru_cache(_MAX_CACHED)
def have_same_shards(one: Split, other: Split) -> bool:
    """Whether the two differ in no rank's shards. Shards that are not stated contradict none."""
    if not (one.has_shards and other.has_shards):
        return True
    return [rank.shards for rank in one.ranks] == [rank.shards for rank in other.ranks]


@lru_cache(_MAX_CACHED)
def why_cannot_resplit(receiver: Split, sender: Split) -> str:
    """Return why blocks cannot move between two splits that both have shards, or "" if they can.

    Each must hold all that the other does. Otherwise they are not splits of the same model.
    """
    try:
        runs = _match_shards(receiver, sender, "sender")
        _match_shards(sender, receiver, "receiver")
    except _CannotResplit as error:
        return str(error)
    pieces = max(sum(run.rows for each in of_rank.values() for run in each) for of_rank in runs)
    if pieces > limits.SEGMENTS_PER_BLOCK.maximum:
        return (
            f"a block would be cut into {pieces:,} pieces, above the limit segments_per_block"
            f" ({limits.SEGMENTS_PER_BLOCK.maximum:,})"
        )
    return ""


@lru_cache(_MAX_CACHED)
def plan_slices(target: End, source: End, by_shards: bool) -> tuple[Slice, ...]:
    """Return what each rank pulls from which. It is empty if each pulls all from the same rank.

    Without `by_shards`, the two sides have the same split, and differ at most in their stripes.
    """
    if by_shards:
        whole = _match_shards(target.split, source.split, "sender")
    else:
        ranks = range(len(source.split.ranks))
        if all(list(source.stripes(rank)) == list(target.stripes(rank)) for rank in ranks):
            return ()
        whole = [{rank: [_Run(0, 0, source.split.ranks[rank].block_bytes)]} for rank in ranks]
    slices: dict[tuple[int, int], list[_Run]] = defaultdict(list)
    for receiver, runs_by_sender in enumerate(whole):
        kept = dict(target.stripes(receiver))[receiver]
        for sender, runs in runs_by_sender.items():
            wanted = [part.swapped() for run in runs for part in _cut(run.swapped(), kept)]
            for keeper, stripe in source.stripes(sender):
                slices[receiver, keeper] += [part for run in wanted for part in _cut(run, stripe)]
    return tuple(_encode(*ranks, runs) for ranks, runs in slices.items() if runs)


def _match_shards(wanted: Split, held: Split, holder: str) -> list[dict[int, list[_Run]]]:
    """Return, for each rank of `wanted`, the runs that fill its block, by the rank that has them.

    `holder` is what an error calls `held`.
    """
    # Ranks with equal shards are replicas, and one entry stands for them all.
    replicas: dict[tuple[Shard, ...], list[int]] = defaultdict(list)
    for rank, block in enumerate(held.ranks):
        replicas[block.shards].append(rank)
    holders: dict[tuple[str, int], list[tuple[_Placement, list[int]]]] = defaultdict(list)
    for shards, ranks in replicas.items():
        for layer, placement in _place(shards):
            holders[placement.shard.name, layer].append((placement, ranks))

    runs_by_rank = []
    for rank, block in enumerate(wanted.ranks):
        runs: dict[int, list[_Run]] = defaultdict(list)
        for layer, target in _place(block.shards):
            name, head = target.shard.name, target.shard.heads.start
            what = f"layer {layer}" + (f" of {name!r}" if name else "")
            while head in target.shard.heads:
                found = next((h for h in holders[name, layer] if head in h[0].shard.heads), None)
                if found is None:
                    raise _CannotResplit(f"no rank of the {holder} has head {head} of {what}")
                source, ranks = found
                heads = range(head, min(source.shard.heads.stop, target.shard.heads.stop))
                # Receivers choose different replicas, which spreads the work among the senders.
                _append(runs[ranks[rank % len(ranks)]], _run_of(heads, source, target, what))
                head = heads.stop
        runs_by_rank.append(runs)
    return runs_by_rank


def _place(shards: tuple[Shard, ...]) -> Iterator[tuple[int, _Placement]]:
    """Yield each layer of each shard, with its place in the block."""
    offset = 0
    for shard in shards:
        for layer in shard.layers:
            yield layer, _Placement(shard, offset)
            offset += shard.layer_bytes


def _run_of(heads: range, source: _Placement, target: _Placement, what: str) -> _Run:
    """Return the run that copies some heads of one layer, which `what` names."""
    theirs, ours = source.shard, target.shard
    if (theirs.rows, theirs.head_bytes) != (ours.rows, ours.head_bytes):
        raise _CannotResplit(
            f"a head of {what} has {theirs.rows} rows of {theirs.head_bytes} bytes in one group,"
            f" and {ours.rows} rows of {ours.head_bytes} bytes in the other"
        )
    offsets = source.offset_of(heads.start), target.offset_of(heads.start)
    if theirs.heads == ours.heads:
        return _Run(*offsets, ours.layer_bytes)
    strides = theirs.layer_bytes // theirs.rows, ours.layer_bytes // ours.rows
    return _Run(*offsets, len(heads) * ours.head_bytes, ours.rows, *strides)


def _append(runs: list[_Run], run: _Run) -> None:
    """Append a run, or lengthen the last one if this continues it on both sides."""
    if runs:
        last = runs[-1]
        gaps = run.source - last.source, run.target - last.target
        strides = last.source_stride, last.target_stride
        if last.rows == run.rows == 1 and gaps == (last.length, last.length):
            runs[-1] = _Run(last.source, last.target, last.length + run.length)
            return
        is_alike = (run.length, run.source_stride, run.target_stride) == (last.length, *strides)
        if is_alike and gaps == (last.rows * strides[0], last.rows * strides[1]):
            runs[-1] = last._replace(rows=last.rows + run.rows)
            return
    runs.append(run)


def _cut(run: _Run, stripe: range) -> Iterator[_Run]:
    """Yield the parts of a run whose source is in `stripe`, with offsets from the stripe's start.

    There are three at most: part of a row, some whole rows, and part of another row.
    """
    stride = run.source_stride or run.length
    row = max((stripe.start - run.source - run.length) // stride + 1, 0)
    while row < run.rows and (start := run.source + row * stride) < stripe.stop:
        first, end = max(start, stripe.start), min(start + run.length, stripe.stop)
        rows = 1
        if end - first == run.length:
            rows = min((stripe.stop - end) // stride + 1, run.rows - row)
        target = run.target + row * run.target_stride + first - start
        yield run._replace(
            source=first - stripe.start, target=target, length=end - first, rows=rows
        )
        row += rows


def _encode(receiver: int, sender: int, runs: list[_Run]) -> Slice:
    """Return the runs between two ranks as a `Slice` message."""

    def source_ranges(run: _Run) -> ByteRanges:
        if run.source_stride == run.length:
            return ByteRanges(offset=run.source, length=run.length * run.rows, count=1)
        return ByteRanges(
            offset=run.source, length=run.length, count=run.rows, stride=run.source_stride
        )

    source, target = map(source_ranges, runs), (source_ranges(run.swapped()) for run in runs)
    return Slice(receiver=receiver, sender=sender, source=source, target=target)
