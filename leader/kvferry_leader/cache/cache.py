"""One group's cache, from one restart or reset until the next.

Each call checks all that it can refuse before it changes anything, and returns a transfer for the
scheduler to accept. A slot stays pinned for as long as a worker may touch it.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from kvferry import limits
from kvferry.checks import check_timeout
from kvferry.errors import Cancelled
from kvferry.ids import Index
from kvferry.v1 import cache_pb2 as pb
from kvferry_leader.cache import reading
from kvferry_leader.cache.background import Background, conclude_writing
from kvferry_leader.cache.index import Keys
from kvferry_leader.cache.leases import Lease, Leases
from kvferry_leader.cache.loading import Loading
from kvferry_leader.cache.policy import Policy
from kvferry_leader.cache.restoring import Restorer
from kvferry_leader.cache.rules import Rules
from kvferry_leader.cache.sharing import Holder, Share, borrow
from kvferry_leader.cache.tiers import NOTE_FIELDS, Tier
from kvferry_leader.cache.tree import Admitted, Tail, Tree
from kvferry_leader.core.admission import Terms, answered, check_writable, join_sides
from kvferry_leader.core.groups import Group
from kvferry_leader.core.scheduler import Scheduler
from kvferry_leader.core.transfer import DONE, Side, Transfer

_HITS_OF_A_HOT_BLOCK = 2


class Cache:
    def __init__(
        self,
        group: Group,
        tiers: list[Tier],
        charter: pb.Charter,
        policy: Policy,
        totals: Counter[str],
        scheduler: Scheduler,
    ) -> None:
        self.tiers = tiers
        self._group, self._totals, self._scheduler = group, totals, scheduler
        self._generation = charter.generation
        self._rules = Rules(charter.spec.layer_groups, charter.spec.block_tokens)
        self.tree = Tree(self._rules, [tier.capacity for tier in tiers], policy)
        self.holder = Holder(group, tiers, self.tree)
        self.leases = Leases(self.tree.slots)
        self.restorer = Restorer(self.tree, tiers, group, charter.generation)
        self._stores: dict[Transfer, None] = {}
        self._to_host = self._to_disk = None
        if len(tiers) == 2:
            self._to_host = Background(self.tree, tiers, 0, group, scheduler)
            self._to_disk = Background(self.tree, tiers, 1, group, scheduler)
            self._to_host.least_hits = _HITS_OF_A_HOT_BLOCK
        self._movers = [mover for mover in (self._to_host, self._to_disk) if mover is not None]
        self.tree.slots.on_freed = self._forget
        for tier in tiers:
            tier.pool.on_lost = partial(self._lose, tier)
        self.tune(policy, charter.spec.spare_disk)

    def tune(self, policy: Policy, spare_disk: bool) -> None:
        self.tree.slots.policy = policy
        if self._to_disk is not None:
            self._to_disk.least_hits = int(spare_disk)

    def close(self) -> None:
        """Its loads go on. All else stops, and the pools are left to its successor."""
        self.tree.slots.on_freed = lambda _: None
        self.holder.closed = True
        self.leases.release_all()  # for the sake of those that it has borrowed from
        for tier, evicted in zip(self.tiers, self.tree.slots.evicted, strict=True):
            tier.pool.on_lost = None
            self._totals[tier.pool.name] += evicted
        for mover in self._movers:
            mover.stopped = True
        for store in self._stores:
            self._scheduler.stop(store, Cancelled("the cache was reset"))

    def lookup(
        self, call: pb.Lookup, lenders: Sequence[Holder], terms: Terms, now: float
    ) -> Transfer:
        tree, keys = self.tree, reading.read_keys(call.keys, self._rules)
        retention = reading.check_retention(call.retention)
        lease_s = check_timeout(call.lease_s or limits.DEFAULT_LEASE_S)
        limits.TAILS.check(len(call.tails))
        tails = [
            reading.read_tail(t.position, t.tokens, t.key, self._rules, len(keys))
            for t in call.tails
        ]
        own = tree.match(keys, reading.read_key(call.root), tails)
        hit, loans = borrow(tree, own, keys, () if call.refresh_only else lenders)
        if leased := len(hit.grid) and not call.refresh_only:
            self.leases.check_room(hit, loans)
        if counted := not (call.refresh_only or tails):
            self._totals.update(
                asked_blocks=len(keys),
                hit_blocks=hit.blocks,
                borrowed_blocks=hit.blocks - own.blocks,
            )
        for lender, grid in loans:
            lender.tree.use(grid, lender.tree.slots.policy.levels(keys), 0, (), now)
        levels = (tree.slots.policy.asked_for if counted else tree.slots.policy.levels)(keys)
        slots = tree.use(hit.grid, levels, 0, retention, now)
        answer = pb.CacheResult(blocks=hit.blocks, tail_tokens=hit.tail_tokens)
        answer.needed_from.extend(np.maximum(hit.blocks - self._rules.needed(hit.tail_tokens), 0))
        answer.hints.extend(pb.Tail(position=at, tokens=tokens) for at, tokens in hit.hints)
        if leased:
            answer.lease = self._scheduler.new_stamp()
            self.leases.add(answer.lease, Lease(hit, slots, lease_s, now, loans))
            tree.count_hits(slots if counted else hit.grid[hit.blocks :].ravel())
            if self._to_disk is not None:
                self._to_disk.offer(slots, now)
        return answered(terms, answer)

    def load(self, call: pb.Load, terms: Terms, now: float) -> Transfer:
        lease, pool = self.leases.find(call.lease), self._group.pool(call.pool)
        cells = reading.read_tables(call.tables, self._rules, call.first_block, len(lease.hit.grid))
        if len(cells.ids):
            check_writable(Side(pool, cells.ids))
        shares = [Share(self.holder, lease.hit.grid), *lease.loans]
        loading = Loading(shares, lease.hit, cells, call.first_block)
        self._scheduler.check_room(loading.most_transfers, 2 * len(cells.ids))
        lease.used_at = now
        transfer = loading.transfer(pool, terms)
        if self._to_host is not None:
            self._to_host.offer(loading.sources[0], now)
        return transfer

    def store(self, call: pb.Store, terms: Terms, now: float) -> Transfer:
        keys, first = reading.read_keys(call.keys, self._rules), call.first_block
        retention, replaces = (
            reading.check_retention(call.retention),
            reading.read_key(call.replaces),
        )
        cells = reading.read_tables(call.tables, self._rules, first, first + len(keys))
        tail = None
        if tokens := call.tail_tokens:
            tail = reading.read_tail(
                len(keys) - 1, tokens, call.tail_parent, self._rules, len(keys)
            )
        pool = self._group.pool(call.pool)
        if len(cells.ids):
            pool.check_source(cells.ids)
            pool.check_outside_cache(cells.ids)
        self._scheduler.check_room(1, 2 * len(cells.ids))

        ids = np.full((len(keys), self._rules.groups), -1)
        ids[cells.positions - first, cells.groups] = cells.ids
        admitted = self.tree.admit(keys, first, ids >= 0, now, retention, tail)
        slots, places, groups, skipped, declined = admitted
        self._totals.update(skipped_blocks=skipped, declined_blocks=declined)
        answer = pb.CacheResult(stored=len(slots), skipped=skipped, declined=declined)
        if len(slots):
            target = self.tiers[0].side(slots, self._notes(admitted, keys, first, tail))
            transfer = join_sides(self._group, Side(pool, ids[places, groups]), target, terms)
            transfer.answer, transfer.on_gone = answer, lambda _: self.tree.slots.unpin(slots)
            self._stores[transfer] = None
        else:
            transfer = answered(terms, answer)
        superseded = call.replaces and not declined and not np.array_equal(replaces, keys[-1:])
        transfer.on_ended = partial(self._stored, slots, replaces if superseded else None)
        return transfer

    def tick(self, now: float) -> None:
        self.restorer.advance(now)
        self.leases.expire(now)
        self.tree.slots.sweep(now)
        for mover in self._movers:
            mover.advance(now)

    def describe(self, state: pb.CacheState) -> None:
        slots = self.tree.slots
        state.leases, state.restoring = len(self.leases), len(self.restorer)
        state.backlog = sum(map(len, self._movers))
        for tier, free, evicted in zip(self.tiers, slots.free, slots.evicted, strict=True):
            state.tiers.add(
                pool=tier.pool.name,
                capacity=tier.capacity,
                used=tier.capacity - len(free),
                pinned=int(np.count_nonzero(slots.pins[tier.first_slot :][: tier.capacity])),
                evicted_blocks=self._totals[tier.pool.name] + evicted,
            )

    def _notes(self, admitted: Admitted, keys: Keys, first: int, tail: Tail | None) -> bytes:
        slots, places = admitted.slots, admitted.places
        notes = np.zeros(len(slots), NOTE_FIELDS)
        notes["key"], notes["generation"] = keys[places], self._generation
        notes["position"] = np.minimum(first + places, np.iinfo(np.uint16).max)
        notes["group"], notes["retention"] = admitted.groups, self.tree.slots.retention[slots]
        notes["duration_s"] = self.tree.slots.duration_s[slots]
        if tail:
            last = places == tail.position
            notes["parent"][last], notes["tail_tokens"][last] = tail.key, tail.tokens
        return notes.tobytes()

    def _stored(self, slots: Index, replaces: Keys | None, transfer: Transfer, now: float) -> None:
        self._stores.pop(transfer, None)
        conclude_writing(self.tree, slots, transfer, now)
        if transfer.state != DONE:
            return
        self._totals.update(stored_blocks=len(slots))
        if replaces is not None:
            self.tree.drop_tail(replaces)
        if self._to_disk is not None:
            self._to_disk.offer(slots, now)

    def _lose(self, tier: Tier, ids: Index) -> None:
        self.tree.drop(tier.slots(ids))

    def _forget(self, slots: Index) -> None:
        for tier in self.tiers:
            self._scheduler.forget(self._group, tier.pool, tier.ids(slots[tier.among(slots)]))
