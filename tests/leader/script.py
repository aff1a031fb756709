"""Drives the leader's core by hand, so that its tests read as scripts."""

import itertools

import numpy as np

from kvferry.errors import encode_error
from kvferry.v1 import types_pb2
from kvferry.v1.transfer_pb2 import TransferRequest, WriteRequest
from kvferry.v1.types_pb2 import Blocks
from kvferry.v1.worker_pb2 import Hello, Holdings, Join, LabelPage, Notice, PoolSpec, Report
from kvferry_leader.core.effects import Dismissed, Send
from kvferry_leader.core.leader import Leader

EPOCH = 1000
SILENCE_S = 5
KINDS = {"host": types_pb2.POOL_KIND_HOST, "disk": types_pb2.POOL_KIND_DISK}
_incarnations = itertools.count(1)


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
    def __init__(self, epoch=EPOCH):
        self.core = Leader(epoch, SILENCE_S, b"secret")
        self.now = 0.0
        self.members = {}

    def join(self, rank=0, ranks=2, group="default", labels=(), incarnation=None, port="", **holds):
        """`labels` are the host pool's; `holds` may give other `pools`, and a format.

        It may also give a sharing `domain`, a `memo`, and `pages` of labels for any pool.
        """
        more = {"sharing_domain": holds.pop("domain")} if "domain" in holds else {}
        more["memo"], pages = holds.pop("memo", b""), list(holds.pop("pages", ()))
        hello = Hello(
            group=group,
            rank=rank,
            ranks=ranks,
            incarnation=incarnation or next(_incarnations),
            data_port={"address": port},
            holdings=holdings(**{"pools": {"device": 8, "host": 8}} | holds),
            **more,
        )
        member = self.core.greet(hello, self.now)
        if len(labels):
            pages.append(LabelPage(pool="host", stamps=np.array(labels, np.uint64).tobytes()))
        notices = [*(Notice(labels=page) for page in pages), Notice(join=Join())]
        self.core.hear(member, notices, self.now)
        self.members[group, rank] = member
        return member

    def tell(self, rank, group="default", **notice):
        self.core.hear(self.members[group, rank], [Notice(**notice)], self.now)

    def lose(self, rank, group="default"):
        self.core.lose(self.members[group, rank], "was killed", self.now)
        return self.members[group, rank]

    def submit(self, source, source_ids, target, target_ids, group="", target_group="", **fields):
        source = Blocks(group=group, pool=source, ids=source_ids)
        target = Blocks(group=target_group or group, pool=target, ids=target_ids)
        return self.core.submit(TransferRequest(source=source, target=target, **fields), self.now)

    def fill(self, pool, ids, group="default"):
        request = WriteRequest(target=Blocks(group=group, pool=pool, ids=ids))
        self.finish(transfer := self.core.submit(request, self.now))
        return transfer

    def report(self, transfer, rank, error=None):
        report = Report(stamp=transfer.stamp, bytes=10, error=error and encode_error(error))
        self.tell(rank, transfer.group.name, report=report)

    def finish(self, transfer, error=None):
        for rank in list(transfer.busy):
            self.report(transfer, rank, error)

    def cancel(self, transfer):
        self.core.cancel(transfer.request_id, 0, self.now)

    def wait(self, seconds, silent=()):
        """Let time pass, with heartbeats from all ranks but the silent ones."""
        for _ in range(int(seconds * 4)):
            self.now += 0.25
            for (_, rank), member in self.members.items():
                if rank not in silent:
                    self.core.hear(member, [], self.now)
            self.core.tick(self.now)

    def finish_deferred_work(self):
        """Tick, with no time passing, until long work is done. Returns how many ticks it took."""
        ticks = 0
        while self.core.has_deferred_work:
            self.core.tick(self.now)
            ticks += 1
        return ticks

    def orders(self, kind, rank=0):
        sends = [effect for effect in self.core.effects if isinstance(effect, Send)]
        ours = [send.order for send in sends if rank in [member.rank for member in send.members]]
        return [getattr(order, kind) for order in ours if order.HasField(kind)]

    def forgotten(self, rank=0):
        return [np.frombuffer(f.ids, np.uint32).tolist() for f in self.orders("forget", rank)]

    def dismissed(self):
        return [(e.member.rank, e.error) for e in self.core.effects if isinstance(e, Dismissed)]

    def used(self, pool):
        return next(p.used for p in self.core.describe().groups[0].pools if p.name == pool)

    def assert_drained(self):
        assert not self.core.scheduler.transfers
        assert self.core.scheduler.ids_in_flight == 0
