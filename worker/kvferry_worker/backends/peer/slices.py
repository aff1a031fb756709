"""Finds this worker's slices in a ticket: what it sends to each receiver, or gets from each sender.

A slice of blocks in memory is read or written in place. Storage checks and labels whole blocks, so
its slices pass through whole blocks in scratch memory.
"""

from typing import NamedTuple

from kvferry.v1.worker_pb2 import Ticket
from kvferry.validation.ids import Ids
from kvferry_worker.copy.copier import Copier
from kvferry_worker.memory.pools import Pool, PoolBlocks
from kvferry_worker.memory.slices import Ranges, StridedRange, decode_ranges, size_of
from kvferry_worker.memory.storage import StoragePool


class IncomingSlice(NamedTuple):
    """The ranges of each target block that come from one sending rank."""

    sender: int
    ranges: Ranges


def incoming_slices(ticket: Ticket, rank: int, target: Pool) -> list[IncomingSlice]:
    """Return what this rank pulls. With no slices in the ticket, it is all from the same rank."""
    if not ticket.slices:
        return [IncomingSlice(rank, _whole_block(target))]
    return [
        IncomingSlice(each.sender, decode_ranges(each.target, target.block_bytes))
        for each in ticket.slices
        if each.receiver == rank
    ]


def outgoing_slices(
    ticket: Ticket, rank: int, source: PoolBlocks, copier: Copier
) -> dict[int | None, PoolBlocks]:
    """Return what each receiving rank may pull. With no slices, the only key is None."""
    if not ticket.slices:
        return {None: source}
    pool = source.pool
    by_receiver: dict[int | None, PoolBlocks] = {}
    for each in (each for each in ticket.slices if each.sender == rank):
        ranges = decode_ranges(each.source, pool.block_bytes)
        if ranges == _whole_block(pool):
            by_receiver[each.receiver] = source
        elif isinstance(pool, StoragePool):
            by_receiver[each.receiver] = PoolBlocks(StorageSlice(pool, ranges, copier), source.ids)
        else:
            by_receiver[each.receiver] = copier.slice(source, ranges)
    return by_receiver


class StorageSlice(Pool):
    """The same ranges of each block of a pool in storage. It can only be read."""

    def __init__(self, whole: StoragePool, ranges: Ranges, copier: Copier) -> None:
        super().__init__(whole.name, whole.spec.kind, 0, size_of(ranges))
        self._whole, self._ranges, self._copier = whole, ranges, copier

    def read_blocks(self, ids: Ids, target: PoolBlocks) -> None:
        """Copy the slices of these blocks into `target`, which is in host memory."""
        with self._copier.scratch_blocks(self._whole.block_bytes) as scratch:
            for first in range(0, len(ids), len(scratch.ids)):
                part = target.part(first, len(scratch.ids))
                blocks = scratch.part(0, len(part.ids))
                self._whole.read_blocks(ids[first : first + len(part.ids)], blocks)
                slices = self._copier.slice(blocks, self._ranges)
                self._copier.through_cpu_cache.copy(slices.span, part.span, 0, part.total_bytes)


def _whole_block(pool: Pool) -> Ranges:
    return (StridedRange(0, pool.block_bytes),)
