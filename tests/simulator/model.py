"""Workers, engines and the streams to them, as proto/kvferry/v1 describes them.

A block's bytes are one value. Writing it takes two steps, between which it is TORN.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from kvferry import BlockEmpty, Cancelled, ChecksumMismatch, KvferryError, PoolDetached, WorkerLost
from kvferry.errors import encode_error
from kvferry.types.block_metadata import BLOCK_METADATA
from kvferry.v1 import worker_pb2 as pb
from tests.leader.script import holdings

TORN, DAMAGED = "torn", "damaged"
BLOCKS, BY_ID = 16, 8  # in a pool; of those, not for the cache


def ids_of(data):
    return np.frombuffer(data, np.uint32).tolist()


class Pool:
    def __init__(self, name, memory_id=0):
        self.name, self.memory_id = name, memory_id
        self.values = [(name, block) for block in range(BLOCKS)]
        self.labels = [0] * BLOCKS
        self.records = [0] * BLOCKS  # the labels that a disk would have after a kill
        self.notes = [bytes(BLOCK_METADATA.itemsize)] * BLOCKS
        self.memo = b""

    def holdings(self):
        return holdings({self.name: BLOCKS}, self.memory_id)

    def record(self, block, label):
        self.labels[block] = self.records[block] = label


@dataclass(eq=False)
class Engine:
    memory: Pool
    lent_to: "Worker | None" = None


@dataclass(eq=False)
class Link:
    notices: deque = field(default_factory=deque)
    orders: deque = field(default_factory=deque)
    member: object = None  # once the leader has read Hello
    cut: bool = False  # nothing passes, and neither side is told
    closed: bool = False


@dataclass(eq=False)
class Copy:
    order: pb.Copy
    source: Pool | None
    target: Pool | None
    done: int = 0
    value: object = None  # of the block in hand
    error: KvferryError | None = None
    stuck: bool = False
    tries: int = 0

    def __post_init__(self):
        self.source_ids, self.target_ids = (
            ids_of(self.order.source.ids),
            ids_of(self.order.target.ids),
        )
        self.count = max(len(self.source_ids), len(self.target_ids))
        self.serves = self.order.HasField("ticket") and self.target is None


class Worker:
    def __init__(self, group, rank, ranks, incarnation, disk, engine, witness, peers):
        self.group, self.rank, self.ranks, self.incarnation = group, rank, ranks, incarnation
        self.engine, self.witness = engine, witness
        self.peers = peers  # the workers that it can reach; None if it has no data port
        disk.labels = list(disk.records)
        self.pools = {"host": Pool("host"), "disk": disk}
        self.next_disk = disk  # what it will find when it is started again
        self.disk_stalled = False
        self.copies = {}
        self.link = None
        self.joined = self.frozen = self.dead = self.proposing = False
        self.silent_s = 0.0

    def die(self):
        self.dead = True
        self.copies.clear()
        self.hang_up()
        if self.engine.lent_to is self:
            self.engine.lent_to = None

    def hang_up(self):
        if self.link:
            self.link.closed = True
        self.link, self.joined, self.proposing = None, False, False
        self._let_go_of_engine()

    def dial(self):
        for copy in list(self.copies.values()):
            copy.error = copy.error or Cancelled("the leader is lost")
            while not copy.stuck and copy.order.stamp in self.copies:
                self.step(copy)
        self.link, self.silent_s = Link(), 0.0
        hello = pb.Hello(
            group=self.group, rank=self.rank, ranks=self.ranks, incarnation=self.incarnation
        )
        if self.peers is not None:
            hello.data_port.address = str(self.incarnation)
        hello.memo = self.pools["disk"].memo
        for pool in self.pools.values():
            hello.holdings.MergeFrom(pool.holdings())
        self._send(hello=hello)
        for pool in self.pools.values():
            if not pool.memory_id:
                stamps = np.array(pool.labels, np.uint64).tobytes()
                notes = b"".join(pool.notes)
                self._send(labels=pb.LabelPage(pool=pool.name, stamps=stamps, notes=notes))
        for copy in self.copies.values():
            for blocks in (copy.order.source, copy.order.target):
                if blocks.pool and blocks.pool not in self.pools:
                    blocks.Clear()
            self._send(stuck=copy.order)
        self._send(join=pb.Join())
        self.disk_stalled = False

    def say_disk_stalled(self, stalled):
        if self.joined and stalled != self.disk_stalled:
            self.disk_stalled = stalled
            self._send(disk_stalled=stalled)

    def attach(self):
        if self.joined and self.engine.lent_to is None:
            self.engine.lent_to, self.proposing = self, True
            self._send(add_pools=self.engine.memory.holdings())

    def detach(self):
        if memory := self.pools.pop("engine", None):
            self._send(drop_pool="engine")
            for copy in self.copies.values():
                if memory in (copy.source, copy.target):
                    copy.error = copy.error or PoolDetached("detached")
            self._let_go_of_engine()

    def obey(self, order):
        match order.WhichOneof("kind"):
            case "welcome":
                self.joined = True
            case "verdict":
                assert not order.verdict.HasField("error")
                self.pools["engine"], self.proposing = self.engine.memory, False
            case "copy":
                self._start(pb.Copy.FromString(order.copy.SerializeToString()))
            case "stop" if copy := self.copies.get(order.stop.stamp):
                copy.error = copy.error or Cancelled("stopped")
            case "keep":
                self.pools["disk"].memo = order.keep.memo
                self._report(order.keep.stamp, None)
            case "forget":
                for block in ids_of(order.forget.ids):
                    self.pools[order.forget.pool].labels[block] = 0

    def step(self, copy):
        """As in the real one, a block that has been begun is finished, stop or no stop."""
        if copy.value is not None:
            self._end_block(copy)
        elif copy.error is None and not copy.serves:
            self._begin_block(copy)
        if copy.value is None and (copy.error or copy.done == copy.count):
            self._finish(copy)

    def _start(self, order):
        copy = Copy(order, self.pools.get(order.source.pool), self.pools.get(order.target.pool))
        stamps = np.frombuffer(order.source_stamps, np.uint64).tolist()
        if any(b.pool and b.pool not in self.pools for b in (order.source, order.target)):
            self._report(order.stamp, PoolDetached("detached"))
        elif stamps and stamps != [copy.source.labels[block] for block in copy.source_ids]:
            self._report(order.stamp, BlockEmpty("another label"))
        else:
            self.witness.starts(self, copy)
            self.copies[order.stamp] = copy
            for block in copy.target_ids:
                copy.target.labels[block] = 0

    def _read(self, copy, index):
        if (value := copy.source.values[block := copy.source_ids[index]]) != DAMAGED:
            return value
        copy.source.labels[block] = 0
        copy.error = ChecksumMismatch("damaged")
        return None

    def _pull(self, copy):
        ticket = copy.order.ticket
        for sender in self.peers:
            if str(sender.incarnation) == ticket.senders[self.rank].address and not sender.frozen:
                for theirs in sender.copies.values():
                    if theirs.order.ticket.code == ticket.code and not theirs.error:
                        return sender._read(theirs, copy.done)
        copy.tries += 1
        if copy.tries > 30:
            copy.error = WorkerLost("cannot pull")
        return None

    def _begin_block(self, copy):
        if copy.order.HasField("ticket"):
            copy.value = self._pull(copy)
        else:
            copy.value = (
                self._read(copy, copy.done) if copy.source else (copy.order.stamp, copy.done)
            )
        if copy.value is None:
            return
        if copy.target:
            copy.target.record(block := copy.target_ids[copy.done], 0)
            note = copy.order.notes[copy.done * BLOCK_METADATA.itemsize :][
                : BLOCK_METADATA.itemsize
            ]
            copy.target.notes[block] = note or bytes(BLOCK_METADATA.itemsize)
            self._write(copy, TORN)

    def _end_block(self, copy):
        if copy.target:
            self._write(copy, copy.value)
            copy.target.record(copy.target_ids[copy.done], copy.order.stamp)
        self.witness.copied(self, copy)
        copy.done, copy.value = copy.done + 1, None

    def _write(self, copy, value):
        self.witness.touches(self, copy)
        copy.target.values[copy.target_ids[copy.done]] = value

    def _finish(self, copy):
        del self.copies[copy.order.stamp]
        error, lost = copy.error if copy.done < copy.count else None, []
        for block in copy.target_ids:
            copy.target.labels[block] = 0 if error else copy.order.stamp
        if error and copy.source and not copy.source.memory_id:
            lost = [block for block in copy.source_ids if not copy.source.labels[block]]
        self._report(copy.order.stamp, error, lost)
        self._let_go_of_engine()

    def _let_go_of_engine(self):
        in_use = any(self.engine.memory in (c.source, c.target) for c in self.copies.values())
        if self.engine.lent_to is self and not (in_use or self.proposing or "engine" in self.pools):
            self.engine.lent_to = None

    def _report(self, stamp, error, lost=()):
        lost_ids = np.array(lost, np.uint32).tobytes()
        self._send(
            report=pb.Report(stamp=stamp, error=error and encode_error(error), lost_ids=lost_ids)
        )

    def _send(self, **notice):
        if self.link:
            self.link.notices.append(pb.Notice(**notice))
