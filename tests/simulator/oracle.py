"""What the promises allow, worked out from what callers asked and were told.

It never looks at a stamp in a label or at the leader's tables.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from kvferry_leader.core.cache import block_metadata
from tests.simulator.model_worker import BLOCKS, TORN

ANYTHING = None  # what attached memory holds after a failure


def only_copy(operation):
    """Return the copy of an operation that has one at most, or None."""
    assert len(operation.copies) <= 1
    return next(iter(operation.copies), None)


@dataclass(eq=False)
class Record:
    """An accepted operation with its only copy, or else an operation or a load's copy alone.

    A block is written as (group, pool, id), or as (group, "cache", key).
    """

    operation: object
    copy: object
    epoch: int
    serial: int
    sources: list
    targets: list
    # For each source, the writes to it that were accepted before.
    histories: list
    first_row: int = 0  # In a merged copy, its blocks start at this row.
    checked: bool = True  # whether it copies each of its sources, in order
    cancelled: bool = False
    done: bool = False
    ended: bool = False
    settled: bool = False
    copied: dict = field(default_factory=lambda: defaultdict(list))  # by rank
    allowed: dict = field(default_factory=dict)  # by index

    @property
    def deadline(self):
        return (self.copy or self.operation).deadline


class Oracle:
    """Keeps a record of all that was accepted, and fails if a result or a worker contradicts it."""

    def __init__(self):
        self.records = {}  # by operation, or by copy if the record has no operation
        self._by_stamp = defaultdict(list)  # by the stamp of their copy, which merged calls share
        self.open = {}  # those that have not settled
        self._replaced_at = {}  # by process: the serial at which another last took its rank
        self._last_joined = {}  # by group and rank: the process that joined last
        self._writes = defaultdict(list)  # by block: each a record and an index into its targets
        # By key and layer group: the serial at which the block last left its cache for another
        # or for the object store. A reset of the cache that it came from does not reach it there.
        self.exported_at = {}
        self._left_to_deposed = set()  # the serials of calls that may have succeeded unreported
        self._void_before = {}  # by block: what was written before this serial may be gone

    def accepted(self, operation, copy, epoch, sources, targets, histories=None, checked=True):
        histories, serial = histories or self.histories(sources), len(self.records)
        merged = copy and copy.merged
        first_row = sum(merged.sizes[: operation.stamp - copy.stamp]) if merged else 0
        record = Record(
            operation, copy, epoch, serial, sources, targets, histories, first_row, checked
        )
        self.records[operation or copy] = self.open[operation or copy] = record
        if copy:
            self._by_stamp[copy.stamp].append(record)
        for index, block in enumerate(targets):
            self._writes[block].append((record, index))
        return record

    def histories(self, blocks):
        return [list(self._writes[block]) for block in blocks]

    def refused_as_empty(self, sources):
        assert not all(map(self.must_hold, sources)), "a block that was written has been lost"

    def ended(self, work, rank_results):
        """Check an operation or a copy that has ended, if it has a record of its own."""
        if (record := self.records.get(work)) is None:
            return
        assert not record.ended, "a future ended twice"
        record.ended, record.done = True, work.error is None
        ranks = record.copy.group.ranks if record.copy else len(rank_results)
        assert len(rank_results) == ranks, "a result lacks a rank"
        if record.copy and record.copy.merged and work.error:
            self._check_failed_by_itself(record, work.error)
        if record.done and record.checked:
            self._check_bytes(record, ranks)
        elif record.checked and work.error.reason == "BLOCK_EMPTY":
            held = map(self.must_hold, record.sources, record.histories)
            assert not all(held), "a block that was written has been lost"

    def settled(self, work):
        if record := self.open.pop(work, None):
            record.ended = record.settled = True

    def leader_deposed(self):
        """The old leader may still finish a write, and then run a copy that waited for it."""
        self._left_to_deposed.update(each.serial for each in self.open.values() if not each.ended)

    def joined(self, worker):
        self.reported_labels(worker)
        former = self._last_joined.get((worker.group, worker.rank), worker)
        self._last_joined[worker.group, worker.rank] = worker
        if former is not worker:
            self._replaced_at[former] = len(self.records)

    def reported_labels(self, worker):
        """A rank that reports other pools than before, to any leader, costs those pools' blocks."""
        former = self._last_joined.get((worker.group, worker.rank), worker)
        for name in ("host", "disk"):
            if former.pools[name] is not worker.pools[name]:
                self.may_be_gone((worker.group, name, block) for block in range(BLOCKS))

    def may_be_gone(self, blocks):
        self._void_before.update(dict.fromkeys(blocks, len(self.records)))

    def must_hold(self, block, writes=None):
        writes = self._writes[block] if writes is None else writes
        if block[1] in ("engine", "cache"):
            return block[1] == "engine"
        last = writes[-1][0] if writes else None
        return bool(last and last.done and last.serial >= self._void_before.get(block, 0))

    # What the workers really do

    def starts(self, worker, copy):
        def blocks(pool, ids):
            return {(pool, block) for block in ids}

        reads, writes = blocks(copy.source, copy.source_ids), blocks(copy.target, copy.target_ids)
        is_clean = len(writes) == len(copy.target_ids) and not reads & writes
        assert is_clean, "a copy's blocks conflict with each other"
        exported = copy.command.upload.batch.notes or (b"" if copy.source else copy.command.notes)
        for record in np.frombuffer(exported, block_metadata.FIELDS):
            self.exported_at[record["key"].tobytes(), int(record["group"])] = len(self.records)
        for other in worker.copies.values():
            theirs = blocks(other.target, other.target_ids)
            clash = theirs & (reads | writes) or writes & blocks(other.source, other.source_ids)
            assert not clash, "two copies were given one block at once"

    def touches(self, worker, copy):
        """Check a write. A replaced worker may write its own pools, which nobody reads any more."""
        for record in self._by_stamp.get(copy.command.stamp, ()):
            seen = copy.target.memory_id or record.serial >= self._replaced_at.get(worker, 0)
            assert not (seen and record.settled), "a write landed after settling"

    def copied(self, worker, copy):
        for record in self._by_stamp.get(copy.command.stamp, ()):
            if copy.done >= record.first_row:
                record.copied[worker.rank].append(copy.value)

    def _check_failed_by_itself(self, record, error):
        """A merged call must not fail for a reason that concerns only its neighbours."""
        assert error.reason != "DEPENDENCY_FAILED", "a call failed through another call's source"
        is_excused = record.cancelled or "reset" in str(error)
        assert error.reason != "CANCELLED" or is_excused, "a call failed that nobody cancelled"

    def _check_bytes(self, record, ranks):
        for index in range(max(len(record.sources), len(record.targets))):
            assert all(index < len(record.copied[r]) for r in range(ranks)), "a rank did not copy"
            found = {record.copied[rank][index] for rank in range(ranks)}
            if (allowed := self._allowed(record, index)) is not ANYTHING:
                assert len(found) == 1, "the ranks served different writes"
                assert TORN not in found, "a half-written block was served"
                assert found <= allowed, "wrong bytes were served"

    def _allowed(self, record, index):
        if index not in record.allowed:
            # A take may come before the offer of its own target. Such a cycle never runs.
            record.allowed[index] = set()
            record.allowed[index] = self._look_back(record, index)
        return record.allowed[index]

    def _look_back(self, record, index):
        if not record.sources:
            return {(record.copy.stamp, index)}
        (_, pool, block), allowed = record.sources[index], set()
        if pool == "cache":  # whatever any store gave that key
            given = [self._allowed(store, place) for store, place in record.histories[index]]
            return ANYTHING if ANYTHING in given else allowed.union(*given)
        for write, place in reversed(record.histories[index]):
            if not write.done and pool == "engine":
                return ANYTHING
            is_same_leader = write.epoch == record.epoch
            if not write.done and is_same_leader and write.serial not in self._left_to_deposed:
                return allowed
            if (theirs := self._allowed(write, place)) is ANYTHING:
                return ANYTHING
            # A leader that died may have left a failed write undone, or done.
            allowed |= theirs
            if write.done or is_same_leader:
                return allowed
        return {(pool, block)} if pool == "engine" else allowed
