"""The leader's real core among model workers and callers, where anything may happen next."""

import itertools
import random
from collections import Counter, defaultdict
from unittest import mock

from kvferry import BlockEmpty, IoError, KvferryError, RankTaken
from kvferry.v1.transfer_pb2 import ReadRequest, TransferRequest, WriteRequest
from kvferry.v1.types_pb2 import Blocks
from kvferry.validation import limits
from kvferry_leader.core import scheduler
from kvferry_leader.core.effects import Dismissed, Ended, Send, Settled
from kvferry_leader.core.leader import Leader
from tests.simulator.caching import CacheUser
from tests.simulator.handing import HandoffUser
from tests.simulator.model import BLOCKS, BY_ID, DAMAGED, Engine, Pool, Worker
from tests.simulator.oracle import Oracle

SILENCE_S, TICK_S = 2.0, 0.2
POOLS = "host", "disk", "engine"
CALM = "calm"  # a group whose workers and links never fail
TWIN = "twin"  # in every other world: a second wild group, and both have data ports

# How often each of World's methods is what happens next.
EVERYDAY = {"submit": 12, "deliver": 50, "work": 30, "tick": 3, "cancel": 1, "dial": 6, "mend": 2}
FAULTS = {
    "kill_leader": 0.1,
    "kill_worker": 0.1,
    "freeze": 0.3,
    "replace": 2,
    "cut_link": 0.2,
    "break_link": 0.3,
    "fail_copy": 1,
    "stick": 2,
    "damage": 0.5,
    "detach": 0.3,
    "swap_disk": 0.05,
    "stall_disk": 0.2,
}


def _incarnations(members):
    return {member.incarnation for member in members.values()}


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now = 0.0
        self.oracle = Oracle()
        self.seen = Counter()
        self.ranks = {"wild": rng.randint(1, 3), CALM: 1}
        if seed % 2:
            self.ranks[TWIN] = self.ranks["wild"]
        self.workers = []
        self.links = {}  # by member
        self.workers_at_acceptance = {}  # by stamp
        self._spare_disks = defaultdict(lambda: Pool("disk"))  # by group and rank
        self._steps_per_event = rng.choice([1, 3, scheduler.STEPS_PER_EVENT])
        self._numbers = itertools.count(1)
        # Each seed has its own few kinds of fault, which digs deeper than a little of all.
        rates = [0, 0.3, 1] if TWIN in self.ranks else [0, 1, 3]  # or both would seldom be up
        self._weights = EVERYDAY | {name: rng.choice(rates) * n for name, n in FAULTS.items()}
        self._weights["use_cache"] = rng.choice([0, 10, 20])
        self._weights["hand_off"] = rng.choice([0, 5, 10])
        self._cache_users = [CacheUser(self, group) for group in self.ranks]
        if TWIN in self.ranks:
            self._cache_users[0].share_with(self._cache_users[2])
        self._handoffs = HandoffUser(self)
        self._start_leader()
        for group, ranks in self.ranks.items():
            for rank in range(ranks):
                engine = Engine(Pool("engine", next(self._numbers)))
                self._start_worker(group, rank, Pool("disk"), engine)

    def run(self, steps=2000):
        """With few steps for each event, the core defers work as it would under load."""
        with mock.patch.object(scheduler, "STEPS_PER_EVENT", self._steps_per_event):
            return self._run(steps)

    def _run(self, steps):
        self._calm_down()
        self._use_every_block()
        for action in self.rng.choices(list(self._weights), list(self._weights.values()), k=steps):
            getattr(self, action)()
            self._carry_out_effects()
        self._calm_down()
        for user in self._cache_users:
            user.check_drained(self._calm_down)
        self._use_every_block()
        self._check_drained()
        return self

    def may_damage(self, group):
        return group != CALM and self._weights["damage"]

    def two_groups(self):
        """One to copy from and one to copy to, which is often the same."""
        if self.rng.random() < 0.2:
            return CALM, CALM
        return self.rng.choices([group for group in self.ranks if group != CALM], k=2)

    # Everyday life

    def submit(self):
        rng = self.rng
        (sender, group), count = self.two_groups(), rng.randint(1, 3)
        source, target = rng.choice([*POOLS, None, None]), rng.choice(POOLS)
        if source and rng.random() < 0.2:
            target = None
        ids = rng.sample(range(BY_ID), 2 * count)
        options = {"priority": rng.randint(-1, 1), "timeout_s": rng.choice([0.5, 3, 20])}
        self._submit(group, source, ids[:count], target, ids[count:], sender, **options)

    def hand_off(self):
        self._handoffs.act()

    def use_cache(self):
        self.rng.choices(self._cache_users, [3, 1, 3][: len(self.ranks)])[0].act()

    def cancel(self):
        records = [r for r in self.oracle.open.values() if r.epoch == self.core.epoch]
        if names := [r.transfer.request_id for r in records if r.transfer.request_id]:
            self.core.cancel(self.rng.choice(names), 0, self.now)

    def deliver(self):
        worker = self.rng.choice(self.workers)
        (self._to_leader if self.rng.random() < 0.5 else self._to_worker)(worker)

    def work(self):
        if copies := [(w, c) for w in self._awake() for c in w.copies.values() if not c.stuck]:
            worker, copy = self.rng.choice(copies)
            worker.step(copy)

    def dial(self):
        for worker in self._awake():
            if worker.link and worker.link.closed and not worker.link.cut:
                worker.hang_up()
            elif worker.link is None:
                worker.dial()
            else:
                worker.attach()

    def tick(self):
        self.now += TICK_S
        for worker in self.workers:
            self._exchange(worker)
        for worker in self._awake():
            worker.silent_s += TICK_S
            if worker.silent_s > SILENCE_S:
                worker.hang_up()
        for member, link in list(self.links.items()):
            if link.closed and not link.cut and self.rng.random() < 0.7:
                self.core.lose(member, "lost its link", self.now)
        self.core.tick(self.now)
        while self.core.has_deferred_work:
            self.core.tick(self.now)
        self._carry_out_effects()
        self._check_futures()

    def mend(self):
        self._mend(self.rng.choice(self.workers))

    # Faults

    def kill_leader(self):
        for worker in self.workers:
            if worker.link:
                worker.link.closed = True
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

    def cut_link(self):
        if link := self._victim().link:
            link.cut = True

    def break_link(self):
        if link := self._victim().link:
            link.closed = True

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
        self._victim().say_disk_stalled(True)

    # The rest

    def _start_leader(self):
        epoch = random.Random(next(self._numbers)).getrandbits(62)  # as far apart as real ones
        self.core = Leader(epoch, SILENCE_S, b"secret")
        self.links = {}

    def _start_worker(self, group, rank, disk, engine):
        place = group, rank, self.ranks[group]
        peers = self.workers if TWIN in self.ranks and group != CALM else None
        self.workers.append(Worker(*place, next(self._numbers), disk, engine, self.oracle, peers))

    def _awake(self):
        return [worker for worker in self.workers if not (worker.frozen or worker.dead)]

    def _victim(self):
        return self.rng.choice([worker for worker in self.workers if worker.group != CALM])

    def _mend(self, worker):
        worker.frozen = False
        worker.say_disk_stalled(False)
        if worker.link:
            worker.link.cut = False
        for copy in worker.copies.values():
            copy.stuck = False
        if worker.dead:
            self.workers.remove(worker)
            if not any((w.group, w.rank) == (worker.group, worker.rank) for w in self.workers):
                self._start_worker(worker.group, worker.rank, worker.next_disk, worker.engine)
        else:
            worker.pools["disk"].records = list(worker.pools["disk"].labels)

    def _submit(self, group, source, source_ids, target, target_ids, sender=None, **options):
        ends = {
            "source": (sender if sender and target else group, source, source_ids),
            "target": (group, target, target_ids),
        }
        given = {k: Blocks(group=g, pool=p, ids=ids) for k, (g, p, ids) in ends.items() if p}
        kind = TransferRequest if source and target else ReadRequest if source else WriteRequest
        sources, targets = ([(g, p, i) for i in ids if p] for g, p, ids in ends.values())
        try:
            transfer = self.core.submit(kind(**given, **options), self.now)
        except KvferryError as error:
            self.seen[f"refused {error.reason}"] += 1
            if isinstance(error, BlockEmpty):
                self.oracle.refused_as_empty(sources)
            return None
        self.oracle.accepted(transfer, self.core.epoch, sources, targets)
        if transfer.group:
            self.workers_at_acceptance[transfer.stamp] = _incarnations(transfer.group.members)
        return transfer

    def _to_leader(self, worker):
        link = worker.link
        if not link or link.cut or link.closed or not link.notices:
            return False
        notice = link.notices.popleft()
        if notice.HasField("hello"):
            link.member = self.core.greet(notice.hello, self.now)
            self.links[link.member] = link
            return True
        try:
            self.core.hear(link.member, [notice], self.now)
        except RankTaken:
            self.core.lose(link.member, "was refused", self.now)
            self.seen["rank taken"] += 1
            worker.die()
        else:
            if notice.HasField("join") and link.member.present:
                self.oracle.joined(worker)
        self.seen["stuck at joining"] += notice.HasField("stuck")
        self._carry_out_effects()
        return True

    def _to_worker(self, worker):
        """Orders that were on their way may still arrive after the stream has ended."""
        if not (link := worker.link) or link.cut or worker.frozen or not link.orders:
            return False
        worker.obey(link.orders.popleft())
        return True

    def _exchange(self, worker):
        """All that is queued, and a heartbeat each way."""
        while self._to_leader(worker) or self._to_worker(worker):
            pass
        if (link := worker.link) and not (link.cut or link.closed or worker.frozen):
            self.core.hear(link.member, [], self.now)
            worker.silent_s = 0.0

    def _carry_out_effects(self):
        for effect in self.core.effects:
            if isinstance(effect, Send):
                for member in effect.members:
                    self.links[member].orders.append(effect.order)
            elif isinstance(effect, Dismissed):
                self.links[effect.member].closed = True
            elif isinstance(effect, Ended):
                self._ended(effect.transfer)
            elif isinstance(effect, Settled):
                self.oracle.settled(effect.transfer.stamp)
        self.core.effects.clear()

    def _ended(self, transfer):
        reason = transfer.error.reason if transfer.error else "ok"
        self.seen.update([reason, "settled" if transfer.settled else "unsettled"])
        self.seen["crossed"] += transfer.route.startswith("peer") and not transfer.error
        self._handoffs.ended(transfer)
        group = transfer.group and transfer.group.name
        assert (group, reason) != (CALM, "WORKER_LOST"), "another group noticed"
        self.oracle.ended(transfer, self.ranks.get(group))

    def _check_futures(self):
        groups = {group.name: group for group in self.core.describe().groups}
        for stamp, record in list(self.oracle.open.items()):
            if record.epoch == self.core.epoch:
                late = self.now > record.transfer.deadline + SILENCE_S + 2.5 * TICK_S
                assert record.ended or not late, "a future did not end in time"
            elif record.transfer.group is None:
                self.oracle.settled(stamp)
            elif group := groups.get(record.transfer.group.name):
                # As kvferry.client.settling concludes it, of a later leader.
                pools = {p for g, p, _ in record.sources + record.targets if g == group.name}
                pools -= {"cache"}
                members = self.core.groups[group.name].members
                same = _incarnations(members) == self.workers_at_acceptance.get(stamp)
                safe = same or pools <= {p.name for p in group.pools}
                if group.ready and not group.unsettled and safe:
                    self.oracle.settled(stamp)

    def _calm_down(self):
        """With no more faults, everything must recover by itself."""
        for _ in range(200):
            for worker in list(self.workers):
                self._mend(worker)
            self.dial()
            self.tick()
            while any(c.error or not c.serves for w in self._awake() for c in w.copies.values()):
                self.work()
                for worker in self.workers:
                    self._exchange(worker)
            if not self.oracle.open and not self.core.scheduler.transfers and self._all_is_well():
                return
        raise AssertionError("the cluster never recovered")

    def _all_is_well(self):
        groups = self.core.describe().groups
        linked = all(w.joined and not w.link.closed for w in self.workers)
        whole = [g for g in groups if g.ready and len(g.pools) == len(POOLS) and not g.unsettled]
        return linked and len(whole) == len(self.ranks)

    def _use_every_block(self):
        places = list(itertools.product(self.ranks, POOLS))
        for (group, pool), block in itertools.product(places, range(BY_ID)):
            self._submit(group, pool, [block], None, [])
        self._calm_down()
        for worker in self.workers:
            self._exchange(worker)  # an order to forget may still be on its way
            used = {p.name: p.used for p in self.core.describe(worker.group).groups[0].pools}
            partial = self.core.groups[worker.group].pools["disk"].unconfirmed.stamps.tolist()
            for name, kept in (("host", [0] * BLOCKS), ("disk", partial)):
                labels = zip(worker.pools[name].labels, kept, strict=True)
                assert used[name] == sum(ours not in (0, k) for ours, k in labels), "labels leaked"
        writes = [self._submit(group, None, [], pool, range(BY_ID)) for group, pool in places]
        self._calm_down()
        assert all(write and write.error is None for write in writes), "blocks stayed out of use"

    def _check_drained(self):
        self.core.tick(self.now + limits.REQUEST_ID_RETENTION_S)
        left = self.core.scheduler.transfers, self.core.scheduler.ids_in_flight
        left += (len(self.core.requests),)
        left += len(self.core.handoffs), *(group.offers for group in self.core.groups.values())
        assert not any(left), "something leaked in the leader"
