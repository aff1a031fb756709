"""One group's cache, from one restart or reset until the next.

Each call checks all that it can refuse before it changes anything, and returns a transfer for the
scheduler to accept. A slot stays pinned for as long as a worker may touch it.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from kvferry.errors import Cancelled
from kvferry.v1 import cache_pb2 as pb
from kvferry.validation.ids import Index
from kvferry_leader.cache import reading
from kvferry_leader.cache.background import Background, conclude_writing
from kvferry_leader.cache.leases import Lease, Leases
from kvferry_leader.cache.loading import Loading
from kvferry_leader.cache.offload import Offloader
from kvferry_leader.cache.restoring import Restorer
from kvferry_leader.cache.sharing import Holder, Share, borrow, held_by_any
from kvferry_leader.cache.tiers import Tier
from kvferry_leader.core.admission import Terms, answered, check_writable, join_sides
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.eviction.policy import Policy
from kvferry_leader.core.cache.index.hit_rules import Rules
from kvferry_leader.core.cache.index.key_table import Keys
from kvferry_leader.core.cache.index.tree import Admitted, Tree
from kvferry_leader.core.groups import Group
from kvferry_leader.core.scheduler import Scheduler
from kvferry_leader.core.transfer import DONE, Side, Transfer

_HITS_OF_A_HOT_BLOCK = 2


class Cache:
    """Owns one group's index, leases and background copies, and turns calls into transfers."""

    def __init__(
        self,
        group: Group,
        tiers: list[Tier],
        charter: pb.Charter,
        policy: Policy,
        totals: Counter[str],
        scheduler: Scheduler,
        find_lenders: Callable[[Holder], Sequence[Holder]],
    ) -> None:
        self.tiers = tiers
        self.rules = Rules(charter.spec.layer_groups, charter.spec.block_tokens)
        self._group, self._totals, self._scheduler = group, totals, scheduler
        self._generation, self._find_lenders = charter.generation, find_lenders
        self.tree = Tree(self.rules, [tier.capacity for tier in tiers], policy)
        stored_since = {time.epoch: time.stamp for time in charter.stored_since}
        self.holder = holder = Holder(group, tiers, self.tree, stored_since)
        self.leases = Leases(self.tree.slots)
        self.restorer = Restorer(self.tree, tiers, group, charter.generation)
        self._stores: dict[Transfer, None] = {}
        self._to_host = self._to_disk = None
        if len(tiers) == 2:
            self._to_host = Background(self.tree, tiers, 0, group, scheduler)
            self._to_host.least_hits = _HITS_OF_A_HOT_BLOCK
            self._to_disk = Offloader(
                self.tree,
                tiers,
                group,
                scheduler,
                lambda keys: held_by_any(find_lenders(holder), holder, keys),
            )
        self._movers = [mover for mover in (self._to_host, self._to_disk) if mover is not None]
        self.tree.slots.on_freed, self.tree.on_emptied = self._forget, self._withdraw
        for tier in tiers:
            tier.pool.on_lost = partial(self._lose, tier)
        self.tune(policy, charter.spec.spare_disk)
        self.check_disk()

    def tune(self, policy: Policy, spare_disk: bool) -> None:
        self.tree.slots.policy = policy
        if self._to_disk is not None:
            self._to_disk.least_hits = int(spare_disk)

    def check_disk(self) -> None:
        """Do without the disk for as long as some rank's does not answer."""
        stalled = self._group.disk_stalled and self.tiers[-1].pool.name == "disk"
        self.tree.stalled_tier = len(self.tiers) - 1 if stalled else None

    def pause(self) -> None:
        """Start no more background copies. A cache is built anew once its group is whole again."""
        for mover in self._movers:
            mover.stopped = True

    def flush(self, now: float) -> None:
        """Write to disk all that only host memory has, because the workers are shutting down."""
        if self._to_host is not None and self._to_disk is not None and not self._to_host.stopped:
            self._to_host.stopped = True
            self._to_disk.queue_all_by_value()
            self._to_disk.advance(now)

    @property
    def is_writing_to_disk(self) -> bool:
        to_disk = self._to_disk
        return to_disk is not None and not to_disk.stopped and bool(to_disk or self.restorer)

    def count_unwritten(self) -> int:
        to_disk = self._to_disk
        return 0 if to_disk is None or to_disk.stopped else to_disk.count_unwritten()

    def close(self) -> None:
        """Its loads go on. All else stops, and the pools are left to its successor."""
        self.tree.slots.on_freed = self.tree.on_emptied = lambda _: None
        self.holder.closed = True
        self.restorer.close()
        self.leases.release_all()  # for the sake of those that it has borrowed from
        for tier, evicted in zip(self.tiers, self.tree.slots.evicted, strict=True):
            tier.pool.on_lost = None
            self._totals[tier.pool.name] += evicted
        self.pause()
        for store in self._stores:
            self._scheduler.stop(store, Cancelled("the cache was reset"))

    def lookup(self, call: reading.CheckedLookup, terms: Terms, now: float) -> Transfer:
        tree, keys = self.tree, call.keys
        own = tree.match(keys, call.root, call.tails)
        lenders = () if call.refresh_only else self._find_lenders(self.holder)
        hit, loans = borrow(self.holder, own, keys, lenders)
        if leased := len(hit.grid) and not call.refresh_only:
            self.leases.check_room(hit, loans)
        if counted := not (call.refresh_only or call.tails):
            self._totals.update(
                asked_blocks=len(keys),
                hit_blocks=hit.blocks,
                borrowed_blocks=hit.blocks - own.blocks,
            )
        for lender, grid in loans:
            self._scheduler.warn_if_weights_may_differ(self._group, lender.group)
            lender.tree.use(grid, lender.tree.slots.policy.levels(keys[: len(grid)]), 0, (), now)
        levels = (tree.slots.policy.asked_for if counted else tree.slots.policy.levels)(keys)
        slots = tree.use(hit.grid, levels, 0, call.retention, now)
        answer = pb.CacheResult(blocks=hit.blocks, tail_tokens=hit.tail_tokens)
        answer.needed_from.extend(np.maximum(hit.blocks - self.rules.needed(hit.tail_tokens), 0))
        answer.hints.extend(pb.Tail(position=at, tokens=tokens) for at, tokens in hit.hints)
        if leased:
            answer.lease = self._scheduler.new_stamp()
            self.leases.add(answer.lease, Lease(hit, slots, call.lease_s, now, loans))
            tree.count_hits(slots if counted else hit.grid[hit.blocks :].ravel())
        if self._to_disk is not None and len(slots):
            self._to_disk.offer_prompt(keys, hit.grid)
            self._to_disk.advance(now)
        return answered(terms, answer)

    def load(self, call: pb.Load, terms: Terms, now: float) -> Transfer:
        lease, pool = self.leases.find(call.lease), self._group.pool(call.pool)
        cells = reading.read_tables(call.tables, self.rules, call.first_block, len(lease.hit.grid))
        if len(cells.ids):
            check_writable(Side(pool, cells.ids))
        shares = [Share(self.holder, lease.hit.grid), *lease.loans]
        loading = Loading(shares, lease.hit, cells, call.first_block)
        self._scheduler.check_room(loading.most_transfers, 2 * len(cells.ids))
        lease.used_at = now
        transfer = loading.transfer(pool, terms)
        if self._to_host is not None:
            self._to_host.offer(loading.sources[0])
            self._to_host.advance(now)
        return transfer

    def store(self, call: reading.CheckedStore, terms: Terms, now: float) -> Transfer:
        keys, cells = call.keys, call.cells
        self._scheduler.check_room(1, 2 * len(cells.ids))

        ids = np.full((len(keys), self.rules.groups), -1)
        ids[cells.positions - call.first, cells.groups] = cells.ids
        admitted = self.tree.admit(keys, call.first, ids >= 0, now, call.retention, call.tail)
        slots, places, groups, skipped, declined, grid = admitted
        self._totals.update(skipped_blocks=skipped, declined_blocks=declined)
        answer = pb.CacheResult(stored=len(slots), skipped=skipped, declined=declined)
        if len(slots):
            target = self.tiers[0].side(slots, self._notes(admitted, call))
            transfer = join_sides(self._group, Side(call.pool, ids[places, groups]), target, terms)
            transfer.answer, transfer.on_gone = answer, lambda _: self.tree.slots.unpin(slots)
            self._stores[transfer] = None
        else:
            transfer = answered(terms, answer)
        if self._to_disk is not None:  # They queue now, since stores may finish in any order.
            self._to_disk.offer_prompt(keys, grid)
        replaces = call.replaces
        superseded = replaces is not None and not (declined or np.array_equal(replaces, keys[-1:]))
        transfer.on_ended = partial(self._stored, slots, replaces if superseded else None)
        return transfer

    def restore_page(self, now: float) -> None:
        """Read the next page of labels. After the last, resume the writes to disk."""
        self.restorer.read_page(now)
        if not self.restorer and self._to_disk is not None:
            self._to_disk.queue_all_by_value()

    def tick(self, now: float) -> None:
        self.restorer.release_finished()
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

    def _notes(self, admitted: Admitted, call: reading.CheckedStore) -> bytes:
        slots, places = admitted.slots, admitted.places
        notes = np.zeros(len(slots), block_metadata.FIELDS)
        notes["key"], notes["generation"] = call.keys[places], self._generation
        time = self._scheduler.epoch, self._scheduler.new_stamp()
        block_metadata.store_times(notes)[:] = np.array(time, np.uint64)
        notes["position"] = np.minimum(call.first + places, np.iinfo(np.uint16).max)
        notes["group"], notes["retention"] = admitted.groups, self.tree.slots.retention[slots]
        notes["duration_s"] = self.tree.slots.duration_s[slots]
        if tail := call.tail:
            last = places == tail.position
            notes["parent"][last], notes["tail_tokens"][last] = tail.key, tail.tokens
        return block_metadata.encode(notes)

    def _stored(self, slots: Index, replaces: Keys | None, transfer: Transfer, now: float) -> None:
        self._stores.pop(transfer, None)
        conclude_writing(self.tree, slots, transfer, now)
        if transfer.state != DONE:
            return
        self._totals.update(stored_blocks=len(slots))
        if replaces is not None:
            self.tree.drop_tail(replaces)
        if self._to_disk is not None:
            self._to_disk.advance(now)

    def _lose(self, tier: Tier, ids: Index) -> None:
        self.tree.drop(tier.slots(ids))

    def _withdraw(self, slots: Index) -> None:
        for mover in self._movers:
            mover.withdraw(slots)

    def _forget(self, slots: Index) -> None:
        for tier in self.tiers:
            self._scheduler.forget(self._group, tier.pool, tier.ids(slots[tier.among(slots)]))
