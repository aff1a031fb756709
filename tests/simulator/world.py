"""The leader's real core among model workers and callers, where anything may happen next."""

import itertools
import random
from collections import Counter, defaultdict
from unittest import mock

from kvferry import BlockEmpty, IoError, KvferryError, RankTaken
from kvferry.v1.transfer_pb2 import ReadRequest, TransferRequest, WriteRequest
from kvferry.v1.types_pb2 import Blocks
from kvferry.validation import limits
from kvferry_leader.core.cache.events import token_table
from kvferry_leader.core.cache.objects import backoff
from kvferry_leader.core.effects import Disconnect, NotifyEnded, NotifySettled, SendCommand
from kvferry_leader.core.leader import Leader
from kvferry_leader.core.transfers import scheduler
from kvferry_leader.core.transfers.copy import ENDED, SETTLED, Copy
from kvferry_leader.core.transfers.merging import merge_key
from tests.simulator.cache_user import CacheUser
from tests.simulator.deposed_leader import DeposedLeader
from tests.simulator.handoff_user import HandoffUser, named
from tests.simulator.model_splits import random_split, split_model
from tests.simulator.model_store import ObjectStore
from tests.simulator.model_worker import BLOCKS, DAMAGED, RESERVED_BLOCKS, Engine, Pool, Worker
from tests.simulator.oracle import Oracle, only_copy
from tests.simulator.routers import Routers

HEARTBEAT_TIMEOUT_S, TICK_S = 2.0, 0.2
POOLS = "host", "disk", "engine"
HEALTHY = "healthy"  # This group's workers and streams never fail.
FAULTY = "faulty"
SECOND_FAULTY = "faulty-2"  # Every other world has this group too, and the two then share blocks.

# How often each of World's methods is what happens next.
EVERYDAY = {
    "submit": 10,
    "submit_batch": 2,
    "deliver": 50,
    "work": 30,
    "tick": 3,
    "cancel": 1,
    "connect": 6,
    "repair": 2,
    "list_objects": 2,
}
FAULTS = {
    "kill_leader": 0.1,
    "depose_leader": 0.1,
    "kill_worker": 0.1,
    "freeze": 0.3,
    "replace": 2,
    "cut_stream": 0.2,
    "break_stream": 0.3,
    "fail_copy": 1,
    "stick": 2,
    "damage": 0.5,
    "detach": 0.3,
    "swap_disk": 0.05,
    "stall_disk": 0.2,
    "lose_object": 0.5,
    "break_store": 0.2,
}


def _incarnations(group):
    return {session.incarnation for session in group.workers.values()}


class World:
    """One seeded run. Each public action below is a step that may be chosen next."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now = 0.0
        self.oracle = Oracle()
        self.seen = Counter()
        heads = rng.randint(1, 2)
        self.splits = {FAULTY: random_split(rng, heads), HEALTHY: split_model(heads, 1)}
        if seed % 2:
            self.splits[SECOND_FAULTY] = rng.choice([self.splits[FAULTY], random_split(rng, heads)])
        self.ranks = {group: len(split) for group, split in self.splits.items()}
        self.groups_with_ports = {FAULTY, SECOND_FAULTY} if seed % 2 else set()
        self.groups_with_store = {FAULTY, SECOND_FAULTY} if seed % 3 == 0 else set()
        self.store = ObjectStore()
        self.workers = []
        self.streams = {}  # by the leader's session for each
        self._deposed = None
        self.workers_at_acceptance = {}  # by operation
        self._operations = {}  # by stamp: the callers' operations that have not settled
        self._transitions = []  # The copies' new states, since effects were last performed.
        self._spare_disks = defaultdict(lambda: Pool("disk"))  # by group and rank
        self._steps_per_event = rng.choice([1, 3, scheduler.STEPS_PER_EVENT])
        self._numbers, self._terms = itertools.count(1), itertools.count(1)
        # Each seed has its own few kinds of fault, which digs deeper than a little of all.
        rates = (
            [0, 0.3, 1] if SECOND_FAULTY in self.ranks else [0, 1, 3]
        )  # or both would seldom be up
        self._weights = EVERYDAY | {name: rng.choice(rates) * n for name, n in FAULTS.items()}
        self._weights["use_cache"] = 60 if self.groups_with_store else rng.choice([0, 10, 20])
        self._weights["replace_machine"] = 0.3 * bool(self.groups_with_store)
        self._weights["hand_off"] = rng.choice([0, 5, 10])
        self._cache_users = [CacheUser(self, group) for group in self.ranks]
        if SECOND_FAULTY in self.ranks:
            self._cache_users[0].share_with(self._cache_users[2])
        self._handoffs = HandoffUser(self)
        self.routers = Routers(self, seed)
        self._start_leader()
        for group, ranks in self.ranks.items():
            for rank in range(ranks):
                engine = Engine(Pool("engine", next(self._numbers)))
                self._start_worker(group, rank, Pool("disk"), engine)

    def run(self, steps=2000):
        """Take random steps, and then check that all recovers and that nothing has leaked."""
        move_to = Copy.move_to

        def record_transition(copy, state):
            move_to(copy, state)
            if not (self._deposed and copy.stamp in self._deposed.core.transfers.scheduler.copies):
                self._transitions.append((copy, state))

        with (
            # With few steps for each event, the core defers work as it would under load.
            mock.patch.object(scheduler, "STEPS_PER_EVENT", self._steps_per_event),
            mock.patch.object(token_table, "_MAX_PAGE_BLOCKS", self.routers.page_blocks),
            mock.patch.multiple(backoff, _FIRST_PAUSE_S=0.5, _LONGEST_PAUSE_S=2),
            mock.patch.object(Copy, "move_to", record_transition),
        ):
            return self._run(steps)

    def _run(self, steps):
        self._recover()
        self._use_every_block()
        for action in self.rng.choices(list(self._weights), list(self._weights.values()), k=steps):
            getattr(self, action)()
            self._perform_effects()
            self.routers.act()
        self._recover()
        self.routers.check_all()
        for user in self._cache_users:
            user.check_drained(self._recover)
        self._use_every_block()
        self._check_drained()
        return self

    def submit_request(self, request):
        operation = self.core.submit(request, self.now)
        self._operations[operation.stamp] = operation
        return operation

    def submit_merged(self, requests, what):
        """Try to submit requests as one. If that fails, it must have changed nothing."""
        assert len({str(merge_key(request)) for request in requests}) == 1
        before = self.core.transfers.scheduler.calls_in_flight, len(self.core.effects)
        operations = self.core.submit_merged(requests, self.now) or []
        self._operations.update({operation.stamp: operation for operation in operations})
        self.seen[what if operations else "not merged"] += 1
        after = self.core.transfers.scheduler.calls_in_flight, len(self.core.effects)
        assert operations or after == before
        return operations

    def may_damage(self, group):
        return group != HEALTHY and self._weights["damage"]

    def two_groups(self):
        """One to copy from and one to copy to, which is often the same."""
        if self.rng.random() < 0.2:
            return HEALTHY, HEALTHY
        return self.rng.choices([group for group in self.ranks if group != HEALTHY], k=2)

    # Everyday life

    def submit(self):
        rng = self.rng
        (sender, group), count = self.two_groups(), rng.randint(1, 3)
        source, target = rng.choice([*POOLS, None, None]), rng.choice(POOLS)
        if source and rng.random() < 0.2:
            target = None
        ids = rng.sample(range(RESERVED_BLOCKS), 2 * count)
        options = {"priority": rng.randint(-1, 1), "timeout_s": rng.choice([0.5, 3, 20])}
        self._submit(group, source, ids[:count], target, ids[count:], sender, **options)

    def submit_batch(self):
        """Similar transfers that arrive together. Some may conflict, be invalid or be cancelled."""
        rng, (_, group) = self.rng, self.two_groups()
        source, target = rng.choices(POOLS, [4, 1, 4], k=2)
        options = {"priority": rng.randint(-1, 1), "timeout_s": rng.choice([0.5, 3, 20])}
        unused, requests = rng.sample(range(RESERVED_BLOCKS), RESERVED_BLOCKS), []
        for count in rng.choice([[1, 1], [1, 2], [2, 1, 1], [1, 1, 1, 1]]):
            ids = [unused.pop() for _ in range(2 * count)]
            if rng.random() < 0.1:
                ids[rng.randrange(len(ids))] = rng.choice([*range(RESERVED_BLOCKS), BLOCKS])
            requests.append(
                self._request(group, source, ids[:count], target, ids[count:], **options)
            )
        if operations := self.submit_merged(requests, "merged transfers"):
            for request, operation in zip(requests, operations, strict=True):
                self._accepted(request, operation)
        else:
            operations = list(filter(None, map(self._submit_one, requests)))
        if operations and rng.random() < 0.3:
            for operation in rng.sample(operations, rng.randint(1, len(operations))):
                self._cancel(self.oracle.records[operation])

    def hand_off(self):
        self._handoffs.act()

    def use_cache(self):
        self.rng.choices(self._cache_users, [3, 1, 3][: len(self.ranks)])[0].act()

    def cancel(self):
        records = [r for r in self.oracle.open.values() if r.epoch == self.core.epoch]
        if records := [record for record in records if record.operation]:
            self._cancel(self.rng.choice(records))

    def deliver(self):
        worker = self.rng.choice(self.workers)
        (self._to_leader if self.rng.random() < 0.5 else self._to_worker)(worker)

    def work(self):
        if copies := [(w, c) for w in self._awake() for c in w.copies.values() if not c.stuck]:
            worker, copy = self.rng.choice(copies)
            worker.step(copy)

    def connect(self):
        for worker in self._awake():
            if worker.stream and worker.stream.closed and not worker.stream.cut:
                worker.disconnect()
            elif worker.stream is None:
                worker.connect(to_deposed=bool(self._deposed) and self.rng.random() < 0.3)
            else:
                worker.attach()

    def tick(self):
        self.now += TICK_S
        for worker in self.workers:
            self._exchange(worker)
        for worker in self._awake():
            worker.silent_s += TICK_S
            if worker.silent_s > HEARTBEAT_TIMEOUT_S:
                worker.disconnect()
        for session, stream in list(self.streams.items()):
            if stream.closed and not stream.cut and self.rng.random() < 0.7:
                self.core.on_disconnect(session, "lost its connection", self.now)
        if self._deposed:
            self._deposed.tick(self.now)
            if self.rng.random() < 0.1:
                self._stop_deposed_leader()
        self.core.tick(self.now)
        while self.core.has_deferred_work:
            self.core.tick(self.now)
        self._perform_effects()
        self._check_futures()

    def repair(self):
        self._repair(self.rng.choice(self.workers))

    def list_objects(self):
        for worker in self._awake():
            worker.list_objects(self.now)

    # Faults

    def kill_leader(self):
        for worker in self.workers:
            if worker.stream:
                worker.stream.closed = True
        self._deposed = None
        self._start_leader()

    def depose_leader(self):
        """A standby takes over. The old leader runs on, and keeps some of its workers."""
        self._stop_deposed_leader()
        for worker in self.workers:
            if worker.stream and (worker.stream.session is None or self.rng.random() < 0.8):
                worker.stream.closed = True
        self._deposed = DeposedLeader(self.core, self.streams)
        self.oracle.leader_deposed()
        self._start_leader()

    def kill_worker(self):
        self._victim().die()

    def freeze(self):
        self._victim().frozen = True

    def replace(self):
        """A second process for a rank. Never for all ranks: see docs/architecture.md."""
        if (
            (worker := self._victim()).rank
            and worker.frozen
            and len(self.workers) < 3 * len(self.ranks)
        ):
            self._start_worker(worker.group, worker.rank, Pool("disk"), worker.engine)

    def cut_stream(self):
        if stream := self._victim().stream:
            stream.cut = True

    def break_stream(self):
        if stream := self._victim().stream:
            stream.closed = True

    def fail_copy(self):
        for copy in self._victim().copies.values():
            copy.error = copy.error or IoError("the copy failed")

    def stick(self):
        for copy in self._victim().copies.values():
            copy.stuck |= copy.value is not None

    def damage(self):
        worker, block = self._victim(), self.rng.randrange(BLOCKS)
        worker.pools["disk"].values[block] = DAMAGED
        self.oracle.may_be_gone([(worker.group, "disk", block)])

    def detach(self):
        if not (worker := self._victim()).frozen:
            worker.detach()

    def swap_disk(self):
        """A restart on another folder, or back on the first. Never of all ranks, as above."""
        if (worker := self._victim()).rank:
            worker.die()
            place = worker.group, worker.rank
            worker.next_disk, self._spare_disks[place] = self._spare_disks[place], worker.next_disk

    def stall_disk(self):
        self._victim().report_disk_stalled(True)

    def replace_machine(self):
        """All of a group's workers start again with empty disks, so that only objects are left."""
        group = self._victim().group
        workers = [worker for worker in self.workers if worker.group == group]
        if len(workers) == self.ranks[group]:
            for worker in workers:
                worker.die()
                worker.next_disk = Pool("disk")
                self._repair(worker)
            if group in self.core.cluster.groups and self.rng.random() < 0.5:
                self._forget(group)
            self._cache_users[list(self.ranks).index(group)].forget_resets()

    def lose_object(self):
        if self.store.objects:
            del self.store.objects[self.rng.choice(list(self.store.objects))]

    def break_store(self):
        self.store.is_down = True

    # The rest

    def _start_leader(self):
        epoch = random.Random(next(self._numbers)).getrandbits(62)  # as far apart as real ones
        self.core = Leader(epoch, HEARTBEAT_TIMEOUT_S, b"secret", next(self._terms))
        self.routers.on_new_leader()
        self.streams = {}

    def _stop_deposed_leader(self):
        self._deposed = None
        for worker in self.workers:
            if worker.stream and worker.stream.to_deposed:
                worker.stream.closed = True

    def _forget(self, group):
        for session in [s for s in self.core.cluster.workers if s.group_name == group]:
            self.core.on_disconnect(session, "lost its connection", self.now)
        self.core.forget_group(group, self.now)
        self.seen["forgotten"] += 1

    def _start_worker(self, group, rank, disk, engine):
        self.workers.append(Worker(group, rank, next(self._numbers), disk, engine, self))

    def _awake(self):
        return [worker for worker in self.workers if not (worker.frozen or worker.dead)]

    def _victim(self):
        return self.rng.choice([worker for worker in self.workers if worker.group != HEALTHY])

    def _repair(self, worker):
        worker.frozen = self.store.is_down = False
        worker.report_disk_stalled(False)
        if worker.stream:
            worker.stream.cut = False
        for copy in worker.copies.values():
            copy.stuck = False
        if worker.dead:
            self.workers.remove(worker)
            if not any((w.group, w.rank) == (worker.group, worker.rank) for w in self.workers):
                self._start_worker(worker.group, worker.rank, worker.next_disk, worker.engine)
        else:
            worker.pools["disk"].records = list(worker.pools["disk"].labels)

    def _request(self, group, source, source_ids, target, target_ids, sender=None, **options):
        ends = {
            "source": (sender if sender and target else group, source, source_ids),
            "target": (group, target, target_ids),
        }
        given = {k: Blocks(group=g, pool=p, ids=ids) for k, (g, p, ids) in ends.items() if p}
        kind = TransferRequest if source and target else ReadRequest if source else WriteRequest
        return kind(**given, **options)

    def _submit(self, *ends, **options):
        return self._submit_one(self._request(*ends, **options))

    def _submit_one(self, request):
        try:
            operation = self.submit_request(request)
        except KvferryError as error:
            self.seen[f"refused {error.reason}"] += 1
            if isinstance(error, BlockEmpty):
                self.oracle.refused_as_empty(named(request.source))
            return None
        self._accepted(request, operation)
        return operation

    def _accepted(self, request, operation):
        ends = (named(getattr(request, end, Blocks())) for end in ("source", "target"))
        copy = only_copy(operation)
        self.oracle.accepted(operation, copy, self.core.epoch, *ends)
        self.workers_at_acceptance[operation] = _incarnations(copy.group)

    def _cancel(self, record):
        record.cancelled = True
        self.seen["merged cancel"] += bool(record.copy and record.copy.merged)
        self.core.cancel(record.operation.request_id, 0, self.now)

    def _to_leader(self, worker):
        stream = worker.stream
        if not stream or stream.cut or stream.closed or not stream.notices:
            return False
        notice = stream.notices.popleft()
        if stream.to_deposed:
            self._deposed.deliver(stream, [notice], self.now)
            self.oracle.reported_labels(worker)
            return True
        if notice.HasField("hello"):
            stream.session = self.core.on_connect(notice.hello, self.now)
            stream.session.from_engines = ["none"]
            self.streams[stream.session] = stream
            return True
        try:
            self.core.on_message(stream.session, [notice], self.now)
        except RankTaken:
            self.core.on_disconnect(stream.session, "was refused", self.now)
            self.seen["rank taken"] += 1
            worker.die()
        else:
            if notice.HasField("join") and stream.session.joined:
                self.oracle.joined(worker)
        self.seen["stuck at joining"] += notice.HasField("stuck")
        self._perform_effects()
        return True

    def _to_worker(self, worker):
        """Commands that were on their way may still arrive after the stream has ended."""
        if not (stream := worker.stream) or stream.cut or worker.frozen or not stream.commands:
            return False
        worker.on_command(stream.commands.popleft())
        return True

    def _exchange(self, worker):
        """All that is queued, and a heartbeat each way."""
        while self._to_leader(worker) or self._to_worker(worker):
            pass
        if (stream := worker.stream) and not (stream.cut or stream.closed or worker.frozen):
            if stream.to_deposed:
                self._deposed.deliver(stream, [], self.now)
            else:
                self.core.on_message(stream.session, [], self.now)
            worker.silent_s = 0.0

    def _perform_effects(self):
        for copy, state in self._transitions:
            if state == ENDED:
                self._on_copy_ended(copy)
            elif state == SETTLED:
                self.oracle.settled(copy)
        self._transitions.clear()
        for effect in self.core.effects:
            if isinstance(effect, SendCommand):
                for session in effect.workers:
                    self.streams[session].commands.append(effect.command)
            elif isinstance(effect, Disconnect):
                self.streams[effect.worker].closed = True
            elif isinstance(effect, NotifyEnded):
                self._on_operation_ended(self._operations[effect.stamp])
            elif isinstance(effect, NotifySettled) and effect.stamp in self._operations:
                self.oracle.settled(self._operations.pop(effect.stamp))
        self.core.effects.clear()

    def _on_copy_ended(self, copy):
        reason = copy.error.reason if copy.error else "ok"
        assert (copy.group.name, reason) != (HEALTHY, "WORKER_LOST"), "another group noticed"
        self.seen["between groups"] += copy.route.startswith("peer") and not copy.error
        if not copy.error:
            is_background = copy.priority == -limits.MAX_PRIORITY
            self.seen["slices"] += bool(copy.slices) and copy.route.startswith("peer")
            self.seen["stripes joined"] += bool(copy.slices) and not copy.route.startswith("peer")
            self.seen["upload"] += copy.route.endswith("object_store")
            self.seen["download"] += copy.route.startswith("object_store")
            self.seen["import"] += is_background and copy.route.startswith(("peer", "object"))
        self.oracle.ended(copy, copy.rank_results)

    def _on_operation_ended(self, operation):
        reason = operation.error.reason if operation.error else "ok"
        self.seen.update([reason, "settled" if operation.settled else "unsettled"])
        self._handoffs.ended(operation)
        for user in self._cache_users:
            user.ended(operation)
        self.oracle.ended(operation, operation.rank_results())
        if operation.settled:
            self.oracle.settled(self._operations.pop(operation.stamp))

    def _check_futures(self):
        groups = {group.name: group for group in self.core.describe().groups}
        for drain in (group.drain for group in groups.values() if group.HasField("drain")):
            left = drain.total_blocks - drain.moved_blocks - drain.skipped_blocks
            assert left == 0 or (left > 0 and (drain.running or drain.problem)), "a drain miscounts"
            self.seen["drained"] += bool(drain.moved_blocks and not left)
        for work, record in list(self.oracle.open.items()):
            if record.epoch == self.core.epoch:
                late = self.now > record.deadline + HEARTBEAT_TIMEOUT_S + 2.5 * TICK_S
                assert record.ended or not late, "a future did not end in time"
            elif record.copy is None:
                self.oracle.settled(work)
            elif group := groups.get(record.copy.group.name):
                # As kvferry.client.settling concludes it, of a later leader.
                pools = {p for g, p, _ in record.sources + record.targets if g == group.name}
                pools -= {"cache"}
                workers = _incarnations(self.core.cluster.groups[group.name])
                same = workers == self.workers_at_acceptance.get(work)
                safe = same or pools <= {p.name for p in group.pools}
                if group.ready and not group.unsettled and safe:
                    self.oracle.settled(work)

    def _recover(self):
        """With no more faults, everything must recover by itself."""
        self._stop_deposed_leader()
        for _ in range(200):
            for worker in list(self.workers):
                self._repair(worker)
            self.connect()
            self.list_objects()
            self.tick()
            while any(c.error or not c.serves for w in self._awake() for c in w.copies.values()):
                self.work()
                for worker in self.workers:
                    self._exchange(worker)
            if (
                not self.oracle.open
                and not self.core.transfers.scheduler.copies
                and self._all_is_well()
            ):
                return
        raise AssertionError("the cluster never recovered")

    def _all_is_well(self):
        groups = self.core.describe().groups
        connected = all(w.joined and not w.stream.closed for w in self.workers)
        whole = [g for g in groups if g.ready and len(g.pools) == len(POOLS) and not g.unsettled]
        is_busy = any(g.drain.running or g.cache.object_store.backlog for g in groups)
        return connected and len(whole) == len(self.ranks) and not is_busy

    def _use_every_block(self):
        places = list(itertools.product(self.ranks, POOLS))
        for (group, pool), block in itertools.product(places, range(RESERVED_BLOCKS)):
            self._submit(group, pool, [block], None, [])
        self._recover()
        for worker in self.workers:
            self._exchange(worker)  # a command to clear labels may still be on its way
            used = {p.name: p.used for p in self.core.describe(worker.group).groups[0].pools}
            partial = (
                self.core.cluster.groups[worker.group].pools["disk"].unconfirmed.stamps.tolist()
            )
            for name, kept in (("host", [0] * BLOCKS), ("disk", partial)):
                labels = zip(worker.pools[name].labels, kept, strict=True)
                assert used[name] == sum(ours not in (0, k) for ours, k in labels), "labels leaked"
        writes, ids = [], range(RESERVED_BLOCKS)
        for group, pool in places:
            is_striped = pool != "engine" and self.splits[group][0].stripe_ranks
            writes.append(self._submit(group, "engine" if is_striped else None, ids, pool, ids))
        self._recover()
        assert all(write and write.error is None for write in writes), "blocks stayed out of use"

    def _check_drained(self):
        self.core.tick(self.now + limits.REQUEST_ID_TTL_S)
        left = self.core.transfers.scheduler.copies, self.core.transfers.scheduler.ids_in_flight
        left += (self.core.transfers.scheduler.calls_in_flight,)
        left += len(self.core.transfers.requests), len(self.core.transfers._operations_of)
        left += len(self.core.handoffs), *(group.offers for group in self.core.describe().groups)
        assert not any(left), "something leaked in the leader"
