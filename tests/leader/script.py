"""Drives the leader's core by hand, so that its tests read as scripts."""

import itertools

import numpy as np

from kvferry.errors import encode_error
from kvferry.v1 import transfer_pb2, types_pb2
from kvferry.v1.transfer_pb2 import TransferRequest, WriteRequest
from kvferry.v1.types_pb2 import Blocks
from kvferry.v1.worker_pb2 import Hello, Holdings, Join, LabelPage, Notice, PoolSpec, Report
from kvferry_leader.core.cluster.reachability import Location
from kvferry_leader.core.effects import Disconnect, SendCommand
from kvferry_leader.core.leader import Leader
from kvferry_leader.core.transfers.operation import Operation

EPOCH = 1000
HEARTBEAT_TIMEOUT_S = 5
KINDS = {"host": types_pb2.POOL_KIND_HOST, "disk": types_pb2.POOL_KIND_DISK}
WAITING, RUNNING = transfer_pb2.TRANSFER_STATE_WAITING, transfer_pb2.TRANSFER_STATE_RUNNING
DONE, FAILED = transfer_pb2.TRANSFER_STATE_DONE, transfer_pb2.TRANSFER_STATE_FAILED
_incarnations = itertools.count(1)


def copy_of(work):
    """Return an operation's only copy. A copy is returned as it is."""
    if not isinstance(work, Operation):
        return work
    (copy,) = work.copies
    return copy


def holdings(pools, memory_id=0, **format):
    specs = [
        PoolSpec(
            name=name,
            kind=KINDS.get(name, types_pb2.POOL_KIND_DEVICE),
            capacity=capacity,
            memory_id=memory_id,
        )
        for name, capacity in pools.items()
    ]
    return Holdings(format=types_pb2.Format(**format), block_bytes=10, pools=specs)


class Script:
    """A leader's core and its clock. The test plays the part of the workers and the callers."""

    def __init__(self, epoch=EPOCH):
        self.core = Leader(epoch, HEARTBEAT_TIMEOUT_S, b"secret")
        self.now = 0.0
        self.workers = {}  # by group and rank

    def join(self, rank=0, ranks=2, group="default", labels=(), incarnation=None, port="", **extra):
        """Connect a worker and have it join its group. `labels` are its host pool's stamps.

        `extra` may give other `pools`, a format's fields, a sharing `domain`, `long_pulls`, an
        `object_store`, `from_engines`, the `group_metadata`, and `pages` of labels for any pool.
        """
        more = {"sharing_domain": extra.pop("domain")} if "domain" in extra else {}
        more["long_pulls"] = extra.pop("long_pulls", False)
        more["object_store"] = extra.pop("object_store", "")
        from_engines = extra.pop("from_engines", ())
        more["memo"], pages = extra.pop("group_metadata", b""), list(extra.pop("pages", ()))
        hello = Hello(
            group=group,
            rank=rank,
            ranks=ranks,
            incarnation=incarnation or next(_incarnations),
            data_port={"address": port},
            holdings=holdings(**{"pools": {"device": 8, "host": 8}} | extra),
            **more,
        )
        worker = self.core.on_connect(hello, self.now)
        worker.location, worker.from_engines = Location(data_address=port), from_engines
        if len(labels):
            pages.append(LabelPage(pool="host", stamps=np.array(labels, np.uint64).tobytes()))
        notices = [*(Notice(labels=page) for page in pages), Notice(join=Join())]
        self.core.on_message(worker, notices, self.now)
        self.workers[group, rank] = worker
        return worker

    def tell(self, rank, group="default", **notice):
        self.core.on_message(self.workers[group, rank], [Notice(**notice)], self.now)

    def lose(self, rank, group="default"):
        self.core.on_disconnect(self.workers[group, rank], "was killed", self.now)
        return self.workers[group, rank]

    def submit(self, source, source_ids, target, target_ids, group="", target_group="", **fields):
        source = Blocks(group=group, pool=source, ids=source_ids)
        target = Blocks(group=target_group or group, pool=target, ids=target_ids)
        return self.core.submit(TransferRequest(source=source, target=target, **fields), self.now)

    def fill(self, pool, ids, group="default"):
        request = WriteRequest(target=Blocks(group=group, pool=pool, ids=ids))
        self.finish(transfer := self.core.submit(request, self.now))
        return transfer

    def report(self, work, rank, error=None):
        """Have one rank report on a copy, or on an operation's only copy."""
        copy = copy_of(work)
        report = Report(stamp=copy.stamp, bytes=10, error=error and encode_error(error))
        self.tell(rank, copy.group.name, report=report)

    def finish(self, work, error=None):
        """Have every busy rank report on a copy, or on all of an operation's copies."""
        for copy in work.copies if isinstance(work, Operation) else [work]:
            for rank in list(copy.busy_workers):
                self.report(copy, rank, error)

    def cancel(self, transfer):
        self.core.cancel(transfer.request_id, 0, self.now)

    def wait(self, seconds, silent=()):
        """Let time pass, with heartbeats from all ranks but the silent ones."""
        for _ in range(int(seconds * 4)):
            self.now += 0.25
            for (_, rank), worker in self.workers.items():
                if rank not in silent:
                    self.core.on_message(worker, [], self.now)
            self.core.tick(self.now)

    def finish_deferred_work(self):
        """Tick, with no time passing, until long work is done. Returns how many ticks it took."""
        ticks = 0
        while self.core.has_deferred_work:
            self.core.tick(self.now)
            ticks += 1
        return ticks

    def commands(self, kind, rank=0):
        """Return the commands of one kind that a rank has been sent."""
        sends = [effect for effect in self.core.effects if isinstance(effect, SendCommand)]
        ours = [send.command for send in sends if rank in [w.rank for w in send.workers]]
        return [getattr(command, kind) for command in ours if command.HasField(kind)]

    def cleared_labels(self, rank=0):
        return [np.frombuffer(f.ids, np.uint32).tolist() for f in self.commands("forget", rank)]

    def disconnected(self):
        return [(e.worker.rank, e.error) for e in self.core.effects if isinstance(e, Disconnect)]

    def used(self, pool):
        return next(p.used for p in self.core.describe().groups[0].pools if p.name == pool)

    def assert_drained(self):
        assert not self.core.transfers.scheduler.copies
        assert self.core.transfers.scheduler.ids_in_flight == 0
