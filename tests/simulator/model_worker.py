"""Workers, engines and the streams to them, as proto/kvferry/v1 describes them.

A block's bytes are one value. Writing it takes two steps, between which it is TORN. A block that
is put together from different writes is TORN too.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from kvferry import BlockEmpty, Cancelled, ChecksumMismatch, KvferryError, PoolDetached, WorkerLost
from kvferry.errors import LeaderLost, encode_error
from kvferry.protocol.terms import TermFence
from kvferry.types.block_metadata import BLOCK_METADATA
from kvferry.v1 import worker_pb2 as pb
from tests.leader.script import holdings
from tests.simulator.model_splits import assemble, senders_of

TORN, DAMAGED, ZEROS = "torn", "damaged", "zeros"
BLOCKS, RESERVED_BLOCKS = 16, 8  # A pool has 16 blocks, and 8 are not the cache's.


def ids_of(data):
    return np.frombuffer(data, np.uint32).tolist()


class Pool:
    def __init__(self, name, memory_id=0):
        self.name, self.memory_id = name, memory_id
        self.values = [(name, block) for block in range(BLOCKS)]
        self.labels = [0] * BLOCKS
        self.records = [0] * BLOCKS  # the labels that a disk would have after a kill
        self.metadata = [bytes(BLOCK_METADATA.itemsize)] * BLOCKS
        self.group_metadata = b""
        # For each block, the metadata of the writes whose bytes it may have, whatever its label.
        self.residues = [[] for _ in range(BLOCKS)]

    def record(self, block, label):
        self.labels[block] = self.records[block] = label


@dataclass(eq=False)
class Engine:
    memory: Pool
    attached_to: "Worker | None" = None


@dataclass(eq=False)
class Stream:
    notices: deque = field(default_factory=deque)
    commands: deque = field(default_factory=deque)
    session: object = None  # The leader makes this when it reads Hello.
    to_deposed: bool = False  # It leads to a leader that has been replaced.
    cut: bool = False  # nothing passes, and neither side is told
    closed: bool = False


@dataclass(eq=False)
class Copy:
    command: pb.Copy
    source: Pool | None
    target: Pool | None
    done: int = 0
    value: object = None  # of the block in hand
    error: KvferryError | None = None
    stuck: bool = False
    tries: int = 0
    values: list = field(default_factory=list)  # of the blocks that are done

    def __post_init__(self):
        self.source_ids, self.target_ids = (
            ids_of(self.command.source.ids),
            ids_of(self.command.target.ids),
        )
        self.count = max(len(self.source_ids), len(self.target_ids))
        self.serves = self.command.HasField("ticket") and self.target is None
        self.label = 0 if self.command.HasField("removal") else self.command.stamp


class Worker:
    """A model of the worker daemon, which tells the oracle of every block that it touches."""

    def __init__(self, group, rank, incarnation, disk, engine, world):
        self.group, self.rank, self.incarnation = group, rank, incarnation
        self.ranks, self.part = world.ranks[group], world.splits[group][rank]
        self.engine, self.oracle, self.peers = engine, world.oracle, world.workers
        self.seen = world.seen
        self.has_data_port = group in world.groups_with_ports
        self.store = world.store if group in world.groups_with_store else None
        self.watch = None  # the leader's command, and the batches reported since
        disk.labels = list(disk.records)
        self.pools = {"host": Pool("host"), "disk": disk}
        self.next_disk = disk  # what it will find when it is started again
        self.disk_stalled = False
        self.copies = {}
        self.stream = None
        self.joined = self.frozen = self.dead = self.attaching = False
        self.silent_s = 0.0
        # A new process has seen no term. Only the old leader's own deadline keeps the two apart.
        self._terms = TermFence()
        self._terms.check(world.core.welcome.term)

    def die(self):
        self.dead = True
        self.copies.clear()
        self.disconnect()
        if self.engine.attached_to is self:
            self.engine.attached_to = None

    def disconnect(self):
        if self.stream:
            self.stream.closed = True
        self.stream, self.joined, self.attaching, self.watch = None, False, False, None
        self._release_engine()

    def connect(self, to_deposed=False):
        for copy in list(self.copies.values()):
            copy.error = copy.error or Cancelled("the leader is lost")
            while not copy.stuck and copy.command.stamp in self.copies:
                self.step(copy)
        self.stream, self.silent_s = Stream(to_deposed=to_deposed), 0.0
        hello = pb.Hello(
            group=self.group, rank=self.rank, ranks=self.ranks, incarnation=self.incarnation
        )
        hello.local_port.address, hello.long_pulls = str(self.incarnation), True
        if self.has_data_port:
            hello.data_port.address = str(self.incarnation)
        if self.store:
            hello.object_store, hello.sharing_domain = "s3://bucket", "one-model"
        hello.memo = self.pools["disk"].group_metadata
        hello.holdings.CopyFrom(self._holdings(self.pools.values()))
        self._send(hello=hello)
        for pool in self.pools.values():
            if not pool.memory_id:
                stamps = np.array(pool.labels, np.uint64).tobytes()
                metadata = b"".join(pool.metadata)
                self._send(labels=pb.LabelPage(pool=pool.name, stamps=stamps, notes=metadata))
        for copy in self.copies.values():
            for blocks in (copy.command.source, copy.command.target):
                if blocks.pool and blocks.pool not in self.pools:
                    blocks.Clear()
            self._send(stuck=copy.command)
        self._send(join=pb.Join())
        self.disk_stalled = False

    def report_disk_stalled(self, stalled):
        if self.joined and stalled != self.disk_stalled:
            self.disk_stalled = stalled
            self._send(disk_stalled=stalled)

    def list_objects(self, now):
        if self.watch:
            self._send(listing=self.store.list(*self.watch, now))

    def attach(self):
        if self.joined and self.engine.attached_to is None:
            self.engine.attached_to, self.attaching = self, True
            self._send(add_pools=self._holdings([self.engine.memory]))

    def detach(self):
        if memory := self.pools.pop("engine", None):
            self._send(drop_pool="engine")
            for copy in self.copies.values():
                if memory in (copy.source, copy.target):
                    copy.error = copy.error or PoolDetached("detached")
            self._release_engine()

    def on_command(self, command):
        match command.WhichOneof("kind"):
            case "welcome":
                self._on_welcome(command.welcome)
            case "verdict":
                assert not command.verdict.HasField("error")
                self.pools["engine"], self.attaching = self.engine.memory, False
            case "copy" if command.copy.HasField("removal") and not command.copy.target.pool:
                self._remove_objects(command.copy)
            case "copy":
                self._start(pb.Copy.FromString(command.copy.SerializeToString()))
            case "stop" if copy := self.copies.get(command.stop.stamp):
                copy.error = copy.error or Cancelled("stopped")
            case "keep":
                self.pools["disk"].group_metadata = command.keep.memo
                self._report(command.keep.stamp, None)
            case "watch":
                self.watch = (command.watch, set()) if command.watch.namespace else None
            case "forget":
                for block in ids_of(command.forget.ids):
                    self.pools[command.forget.pool].labels[block] = 0

    def step(self, copy):
        """Do half a block. As in a real worker, a block once begun is finished despite a stop."""
        if copy.value is not None:
            self._end_block(copy)
        elif copy.error is None and not copy.serves:
            self._begin_block(copy)
        if copy.value is None and (copy.error or copy.done == copy.count):
            self._finish(copy)

    def _on_welcome(self, welcome):
        try:
            self._terms.check(welcome.term)
            self.joined = True
        except LeaderLost:
            self.seen["old term refused"] += 1
            self.disconnect()

    def _remove_objects(self, command):
        try:
            if command.removal.HasField("from_objects") and self.rank == 0:
                self.store.remove(command.removal.from_objects)
            self._report(command.stamp, None)
        except KvferryError as error:
            self._report(command.stamp, error)

    def _holdings(self, pools):
        described = pb.Holdings()
        for pool in pools:
            described.MergeFrom(holdings({pool.name: BLOCKS}, pool.memory_id))
        self.part.describe(described)
        return described

    def _start(self, command):
        copy = Copy(
            command, self.pools.get(command.source.pool), self.pools.get(command.target.pool)
        )
        stamps = np.frombuffer(command.source_stamps, np.uint64).tolist()
        if any(b.pool and b.pool not in self.pools for b in (command.source, command.target)):
            self._report(command.stamp, PoolDetached("detached"))
        elif stamps and stamps != [copy.source.labels[block] for block in copy.source_ids]:
            self._report(command.stamp, BlockEmpty("another label"))
        else:
            self.oracle.starts(self, copy)
            self.copies[command.stamp] = copy
            for block in copy.target_ids:
                copy.target.labels[block] = 0

    def _read(self, copy, index):
        if (value := copy.source.values[block := copy.source_ids[index]]) != DAMAGED:
            return value
        copy.source.labels[block] = 0
        copy.error = ChecksumMismatch("damaged")
        return None

    def _pull(self, copy):
        ticket = copy.command.ticket
        serving = {
            sender.rank: (sender, theirs)
            for sender in self.peers
            for theirs in sender.copies.values()
            if theirs.serves and theirs.command.ticket.code == ticket.code
            if str(sender.incarnation) == ticket.senders[sender.rank].address
            if not (sender.frozen or theirs.error)
        }
        ranks = senders_of(ticket.slices, self.rank)
        if all(rank in serving for rank in ranks):
            values = [sender._read(theirs, copy.done) for sender, theirs in map(serving.get, ranks)]
            contents = {r: w.part.content(theirs.source.name) for r, (w, theirs) in serving.items()}
            return None if None in values else self._join(copy, ticket.slices, contents, values)
        copy.tries += 1
        if copy.tries > 30:
            copy.error = WorkerLost("cannot pull")
        return None

    def _download(self, copy):
        download = copy.command.download
        batch, index = [(b.batch, i) for b in download.batches for i in ids_of(b.ids)][copy.done]
        ranks = senders_of(download.slices, self.rank)
        try:
            objects = {rank: self.store.get(download.namespace, batch, rank) for rank in ranks}
        except KvferryError as error:
            copy.error = error
            return None
        contents = {rank: stored.content for rank, stored in objects.items()}
        values = [stored.values[index] for stored in objects.values()]
        return self._join(copy, download.slices, contents, values)

    def _join(self, copy, slices, contents, values):
        """Return the value of a block made of other ranks' bytes, which must be the right ones."""
        wanted = self.part.content(copy.target.name)
        arrived = assemble(slices, self.rank, len(wanted), contents.get)
        assert arrived == wanted, "a rank got other layers or heads than its own"
        return values[0] if len(set(values)) == 1 else TORN

    def _begin_block(self, copy):
        if copy.command.HasField("removal"):
            copy.value = ZEROS
        elif copy.command.HasField("ticket"):
            copy.value = self._pull(copy)
        elif copy.command.HasField("download"):
            copy.value = self._download(copy)
        elif copy.source:
            copy.value = self._read(copy, copy.done)
            wanted = self.part.content(copy.target.name) if copy.target else ()
            has = self.part.content(copy.source.name)
            assert set(wanted) <= set(has), "a stripe was taken for a whole block"
        else:
            copy.value = copy.command.stamp, copy.done
        if copy.value is None:
            return
        if copy.target:
            copy.target.record(block := copy.target_ids[copy.done], 0)
            size = BLOCK_METADATA.itemsize
            metadata = copy.command.notes[copy.done * size :][:size]
            copy.target.metadata[block] = metadata or bytes(size)
            copy.target.residues[block].append(bytearray(metadata))
            self._write(copy, TORN)

    def _end_block(self, copy):
        if copy.target:
            self._write(copy, copy.value)
            copy.target.record(block := copy.target_ids[copy.done], copy.label)
            if copy.label or copy.command.removal.from_disk:
                del copy.target.residues[block][:-1]
        self.oracle.copied(self, copy)
        copy.values.append(copy.value)
        copy.done, copy.value = copy.done + 1, None

    def _write(self, copy, value):
        self.oracle.touches(self, copy)
        copy.target.values[copy.target_ids[copy.done]] = value

    def _finish(self, copy):
        del self.copies[copy.command.stamp]
        error, lost = copy.error if copy.done < copy.count else None, []
        if copy.command.HasField("upload") and not error:
            try:
                content = self.part.content(copy.source.name)
                self.store.put(copy.command.upload, self.rank, content, copy.values)
            except KvferryError as failure:
                error = failure
        for block in copy.target_ids:
            copy.target.labels[block] = 0 if error else copy.label
        if error and copy.source and not copy.source.memory_id:
            lost = [block for block in copy.source_ids if not copy.source.labels[block]]
        self._report(copy.command.stamp, error, lost)
        self._release_engine()

    def _release_engine(self):
        in_use = any(self.engine.memory in (c.source, c.target) for c in self.copies.values())
        if self.engine.attached_to is self and not (
            in_use or self.attaching or "engine" in self.pools
        ):
            self.engine.attached_to = None

    def _report(self, stamp, error, lost=()):
        lost_ids = np.array(lost, np.uint32).tobytes()
        self._send(
            report=pb.Report(stamp=stamp, error=error and encode_error(error), lost_ids=lost_ids)
        )

    def _send(self, **notice):
        if self.stream:
            self.stream.notices.append(pb.Notice(**notice))
