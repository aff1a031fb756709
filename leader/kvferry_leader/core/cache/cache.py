"""One group's prefix cache: its lookups, loads and stores."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from kvferry.errors import Cancelled
from kvferry.v1 import cache_pb2 as pb
from kvferry.v1.types_pb2 import POOL_KIND_HOST
from kvferry.validation.ids import Index
from kvferry_leader.core.cache.config import CacheConfig
from kvferry_leader.core.cache.eviction.policy import Policy
from kvferry_leader.core.cache.importer import Importer
from kvferry_leader.core.cache.index.history import Fate
from kvferry_leader.core.cache.index.hit_rules import HitRules
from kvferry_leader.core.cache.index.key_table import Keys
from kvferry_leader.core.cache.index.tree import Hit, SlotGrid, Tree, in_any_tier
from kvferry_leader.core.cache.leases import Lease, Leases
from kvferry_leader.core.cache.load import Load
from kvferry_leader.core.cache.objects.tier import ObjectTier
from kvferry_leader.core.cache.objects.watching import Namespaces
from kvferry_leader.core.cache.offload import Offloader
from kvferry_leader.core.cache.remote import SharedCaches, extend_hit
from kvferry_leader.core.cache.requests import LookupRequest, StoreRequest, read_block_tables
from kvferry_leader.core.cache.resets import Resets
from kvferry_leader.core.cache.restore import Restorer
from kvferry_leader.core.cache.sources import (
    CacheSource,
    HitPart,
    count_hit_by_source,
)
from kvferry_leader.core.cache.store import Store
from kvferry_leader.core.cache.tier_copier import TierCopier
from kvferry_leader.core.cache.tiers import Tier
from kvferry_leader.core.cache.totals import Totals
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.pool import Pool
from kvferry_leader.core.transfers.admission import check_writable
from kvferry_leader.core.transfers.copy import Copy, PoolBlocks
from kvferry_leader.core.transfers.manager import TransferManager
from kvferry_leader.core.transfers.operation import Operation, Options

_MIN_HITS_TO_ONBOARD = 2


class Cache:
    """Owns one group's index, leases and background copies, and turns requests into operations.

    A `Cache` lasts until the cache is reset or the group's workers change. It is then closed, and
    a new one is restored from the workers' labels.

    Each request is checked fully before anything is changed. A block becomes a hit only when every
    rank has written it, and a slot stays pinned for as long as a worker may touch it.
    """

    def __init__(
        self,
        group: Group,
        tiers: list[Tier],
        config: CacheConfig,
        policy: Policy,
        totals: Totals,
        transfers: TransferManager,
        shared: SharedCaches,
        namespaces: Namespaces,
        now: float,
    ) -> None:
        """If the group has data ports, the cache joins `shared` until it is closed."""
        self.tiers, self.layer_groups = tiers, config.spec.layer_groups
        rules = HitRules(config.spec.layer_groups, config.spec.block_tokens)
        self.tree = tree = Tree(rules, [tier.capacity for tier in tiers], policy)
        self.source = source = CacheSource(group, tiers, tree, Resets(config))
        if group.has_data_ports:
            shared.add(source)
        self.leases = Leases(tree.slots)
        copies_from_before = transfers.scheduler.copies_of(group)
        self.restorer = Restorer(
            tree, tiers, copies_from_before, config.generation, totals.arrays_to_prefault
        )
        self._group, self._totals, self._transfers = group, totals, transfers
        self._generation, self._shared = config.generation, shared
        self._open_stores: dict[Copy, None] = {}
        self._flushing = False

        cached_in_other_groups = partial(shared.cached_elsewhere, source)
        first, *slower = tiers
        self._offloaders = [
            Offloader(tree, first, tier, group, transfers, cached_in_other_groups)
            for tier in slower
        ]
        self._onboarders = [TierCopier(tree, tier, first, group, transfers) for tier in slower]
        for onboarder in self._onboarders:
            onboarder.min_hits = _MIN_HITS_TO_ONBOARD
        self._tier_copiers = [*self._onboarders, *self._offloaders]
        self.importer = Importer(source, config.generation, self._offloaders, transfers)
        self.object_tier = ObjectTier(source, namespaces, transfers, now)
        tree.slots.on_freed, tree.on_emptied = self._empty_blocks, self._on_emptied
        self.configure(policy, config.spec.spare_disk)
        self.update_stalled_tiers()

    # Requests. Each returns an operation for the leader to start.

    def lookup(self, request: LookupRequest, options: Options, now: float) -> Operation:
        """Find the longest hit in this cache and all other sources, and lease its blocks."""
        tree, keys = self.tree, request.keys
        local_hit = tree.match(keys, request.root, request.partial_blocks)
        remote_parts: list[HitPart] = []
        hit, borrowed_blocks = local_hit, 0
        if not request.refresh_only:
            extended = self.extend_hit(local_hit, keys, request.keys_have_identity, now)
            hit, remote_parts, borrowed_blocks = extended
        gets_lease = len(hit.grid) and not request.refresh_only
        if gets_lease:
            self.leases.check_room(hit, remote_parts)

        result = pb.CacheResult(blocks=hit.blocks, tail_tokens=hit.tail_tokens)
        is_counted = not (request.refresh_only or request.is_repeat)
        if is_counted:
            self._totals.blocks["asked_blocks"] += len(keys)
            self._totals.blocks["hit_blocks"] += hit.blocks
            self._totals.blocks["borrowed_blocks"] += borrowed_blocks
            if hit.blocks:
                by_source = count_hit_by_source(self.tiers, hit, remote_parts)
                self._totals.hit_blocks.update(by_source)
                result.hit_blocks_by_source.update({name: n for name, n in by_source.items() if n})
            if hit.blocks < len(keys):
                self._totals.on_missed(tree, keys[hit.blocks :], not self.restorer.done)
        self._touch_remote_parts(remote_parts, keys, now)
        policy = tree.slots.policy
        levels = policy.on_lookup(keys) if is_counted else policy.levels(keys)
        slots = tree.touch(hit.grid, levels, 0, request.retention, now)

        needed = tree.rules.blocks_needed(hit.tail_tokens)
        result.needed_from.extend(np.maximum(hit.blocks - needed, 0))
        result.hints.extend(pb.Tail(position=at, tokens=tokens) for at, tokens in hit.hints)
        if gets_lease:
            result.lease = self._transfers.new_stamp()
            self.leases.add(result.lease, Lease(hit, slots, request.lease_s, now, remote_parts))
            # A repeated lookup counts a hit only on its partial block, which is the last row.
            tree.count_hits(slots if is_counted else hit.grid[hit.blocks :].ravel())
        if len(slots):  # A hit may make a block worth offloading that was passed over before.
            self._enqueue_offloads(keys, hit.grid)
            self._start_offloads(now)
            self.object_tier.on_hit(slots, now)
        return Operation((), options, result)

    def contains(self, keys: Keys, by_identity: bool, options: Options, now: float) -> Operation:
        """Tell which of these blocks this cache or any other source has."""
        present = in_any_tier(self.tree.find_full_blocks(keys))
        self._shared.add_present(self.source, keys, present, by_identity)
        for part in self.object_tier.search(keys, by_identity, now):
            present |= in_any_tier(part.grid)
        return Operation((), options, pb.CacheResult(present=present.all(axis=1).tobytes()))

    def load(self, request: pb.Load, options: Options, now: float) -> Operation:
        """Copy a lease's blocks into an engine's pool."""
        lease, pool = self.leases.find(request.lease), self._group.find_pool(request.pool)
        first, end = request.first_block, len(lease.hit.grid)
        targets = read_block_tables(request.tables, self.tree.rules, first, end)
        if len(targets.ids):
            check_writable(PoolBlocks(pool, targets.ids))
        self.object_tier.follow_format(now)
        loaded_bytes, by_identity = self._totals.loaded_bytes, bool(pool.identity)
        load = Load(self.source, lease, targets, first, loaded_bytes, by_identity=by_identity)
        self._transfers.check_room(load.max_copies, 2 * len(targets.ids))

        lease.used_at = now
        operation = load.make_operation(pool, options)
        for onboarder in self._onboarders:
            onboarder.enqueue(load.locations[self.source])
            onboarder.advance(now)
        for source, locations in load.locations.items():
            if source is not self.source:
                self.importer.on_loaded(source, locations[locations != 0], now)
        return operation

    def store(
        self, request: StoreRequest, options: Options, now: float, call_count: int = 1
    ) -> list[Operation]:
        """Copy those of an engine's blocks that the cache lacks into the first tier.

        Returns an operation for each of the calls that were merged into `request`.
        """
        self._transfers.check_room(call_count, 2 * request.block_count)

        store = Store(self.tree, request, now, self._on_store_ended)
        allocation = store.allocation
        self._totals.blocks["skipped_blocks"] += allocation.skipped
        self._totals.blocks["declined_blocks"] += allocation.declined
        if allocation.declined:
            lacking = ((request.engine_ids >= 0) & ~in_any_tier(allocation.grid)).any(axis=1)
            keys, is_restoring = request.keys[lacking], not self.restorer.done
            self._totals.on_declined(self.tree, keys, allocation.declined, is_restoring)
        copies: tuple[Copy, ...] = ()
        if len(allocation.slots):
            time = self._transfers.epoch, self._transfers.new_stamp()
            copies = (store.make_copy(self._group, self.tiers[0], self._generation, time),)
            self._open_stores[copies[0]] = None
        operations = [
            Operation(copies if (stored := result.stored) else (), options, result, None, stored)
            for result in store.results(call_count)
        ]
        # The operations that have the copy end together, so one of them is enough to hear from.
        next((each for each in operations if each.copies), operations[0]).context = store
        # The blocks are queued now, in the prompt's order, since stores may finish in any order.
        self._enqueue_offloads(request.keys, allocation.grid, request.call_of_key)
        return operations

    # Changes in the group, and time

    def configure(self, policy: Policy, spare_disk: bool) -> None:
        """Set the eviction policy. With `spare_disk`, offload only blocks that have been hit."""
        self.tree.slots.policy = policy
        for offloader in self._offloaders:
            offloader.min_hits = int(spare_disk)

    def update_stalled_tiers(self) -> None:
        """Do without the tiers in storage for as long as some rank's storage does not answer.

        A worker does not say which storage has stalled, so only host memory is trusted meanwhile.
        """
        in_storage = [tier.number for tier in self.tiers if tier.pool.kind != POOL_KIND_HOST]
        self.tree.stalled_tiers = in_storage if self._group.disk_stalled else []

    def drop_blocks(self, pool: Pool, ids: Index, fate: Fate) -> int:
        """Remove those of a pool's blocks that are in the cache, and return how many there were."""
        for tier in self.tiers:
            if tier.pool is pool:
                slots = tier.slots(ids)
                count = int(np.count_nonzero(self.tree.nodes_of(slots)))
                self.tree.drop(slots, fate)
                return count
        return 0

    def count_removal_of_all(self, fate: Fate) -> int:
        """Record in the totals the blocks that the next cache will lack, and return their number.

        After a reset that is all of them, and otherwise those that their pools have lost.
        """
        count = 0
        for tier in self.tiers:
            nodes = self.tree.nodes_in_tier(tier.number)
            is_removed = nodes != 0
            if fate != Fate.RESET and self._group.pools.get(tier.pool.name) is tier.pool:
                is_removed &= tier.pool.stamps[tier.first_id :][: tier.capacity] == 0
            self._totals.on_discarded(self.tree.key_table, nodes[is_removed], fate)
            count += int(np.count_nonzero(is_removed))
        return count

    def restore_page(self, now: float) -> None:
        """Read the next page of labels. After the last, resume offloading."""
        self.restorer.read_page(now)
        if self.restorer.done:
            for offloader in self._offloaders:
                offloader.enqueue_all_best_first()

    def tick(self, now: float) -> None:
        """Expire leases and retention priorities, and start the next background copies."""
        self.restorer.unpin_finished_copies()
        self.leases.expire(now)
        self.tree.slots.expire_retention(now)
        for copier in self._tier_copiers:
            copier.advance(now)
        self.object_tier.tick(now)
        self._totals.tick()

    def is_ready_to_open(self, now: float) -> bool:
        """Whether the index is restored, and the wait for the object store's listing is over."""
        return self.restorer.done and not self.object_tier.is_awaited(now)

    def stop_background_copies(self) -> None:
        """Start no more background copies, because the group has lost a worker."""
        for copier in self._tier_copiers:
            copier.stopped = True
        self.importer.stopped = True
        self.object_tier.stop()

    def flush(self, now: float) -> None:
        """Offload all that only the first tier has, because the workers are shutting down."""
        if self._flushing:
            return
        self._flushing = self.importer.stopped = True
        self.object_tier.flush(now)
        for onboarder in self._onboarders:
            onboarder.stopped = True
        for offloader in self._running_offloaders():
            offloader.enqueue_all_best_first()
            offloader.advance(now)

    @property
    def is_offloading(self) -> bool:
        """Whether blocks are being offloaded or uploaded, or will be once the index is restored."""
        return self.object_tier.is_uploading or any(
            len(each) or not self.restorer.done for each in self._running_offloaders()
        )

    def count_not_offloaded(self) -> int:
        """Count the blocks that have yet to be offloaded."""
        return sum(offloader.count_not_offloaded() for offloader in self._running_offloaders())

    def close(self) -> None:
        """Cancel the stores and end the leases. Loads and background copies under way go on."""
        self.tree.slots.on_freed, self.tree.on_emptied = lambda _: None, lambda *_: None
        self.source.closed = True
        self._shared.remove(self.source)
        self.restorer.close()
        self.leases.release_all()  # They may pin slots in other groups' caches.
        for tier, evicted in zip(self.tiers, self.tree.slots.evicted, strict=True):
            self._totals.evicted_blocks[tier.pool.name] += evicted
        self.stop_background_copies()
        for copy in self._open_stores:
            self._transfers.scheduler.stop(copy, Cancelled("the cache was reset or closed"))

    def describe(self, state: pb.CacheState) -> None:
        slots, totals = self.tree.slots, self._totals
        state.leases, state.restoring = len(self.leases), self.restorer.slots_left
        state.backlog = sum(map(len, self._tier_copiers)) + self.importer.blocks_in_flight
        for tier, free, evicted in zip(self.tiers, slots.free, slots.evicted, strict=True):
            state.tiers.add(
                pool=tier.pool.name,
                capacity=tier.capacity,
                used=tier.capacity - len(free),
                pinned=int(np.count_nonzero(slots.pins[tier.first_slot :][: tier.capacity])),
                evicted_blocks=totals.evicted_blocks[tier.pool.name] + evicted,
            )
        totals.describe(state)
        self.object_tier.describe(state)

    def extend_hit(
        self, local_hit: Hit, keys: Keys, by_identity: bool, now: float
    ) -> tuple[Hit, list[HitPart], int]:
        """Extend a hit with other groups' blocks, and then with the object store's.

        Returns the hit, the other sources' parts of it, and how many blocks the groups added.
        """
        rest = keys[local_hit.blocks :]
        in_groups = self._shared.search(self.source, rest, by_identity)
        hit, parts = extend_hit(self.source, local_hit, keys, in_groups)
        borrowed_blocks = hit.blocks - local_hit.blocks
        if hit.blocks < len(keys) and (in_store := self.object_tier.search(rest, by_identity, now)):
            hit, parts = extend_hit(self.source, local_hit, keys, in_groups + in_store)
        return hit, parts, borrowed_blocks

    def _touch_remote_parts(self, parts: Sequence[HitPart], keys: Keys, now: float) -> None:
        """Mark other groups' blocks as used, so that those groups do not evict them first."""
        for remote, grid in parts:
            if isinstance(remote, CacheSource):
                self._transfers.dispatcher.warn_if_weights_may_differ(self._group, remote.group)
                levels = remote.tree.slots.policy.levels(keys[: len(grid)])
                remote.tree.touch(grid, levels, 0, (), now)

    def _on_store_ended(self, operation: Operation, slots: Index, now: float) -> None:
        for copy in operation.copies:
            del self._open_stores[copy]
        if operation.error is None:
            self._totals.blocks["stored_blocks"] += len(slots)
            self.object_tier.on_stored(slots, now)
            self._start_offloads(now)

    def _enqueue_offloads(
        self, keys: Keys, grid: SlotGrid, call_of_key: Index | None = None
    ) -> None:
        for offloader in self._offloaders:
            offloader.enqueue_prompt(keys, grid, call_of_key)

    def _start_offloads(self, now: float) -> None:
        for offloader in self._offloaders:
            offloader.advance(now)

    def _running_offloaders(self) -> list[Offloader]:
        return [offloader for offloader in self._offloaders if not offloader.stopped]

    def _on_emptied(self, slots: Index, fate: Fate) -> None:
        self._totals.on_removed(self.tree, slots, fate)
        for copier in self._tier_copiers:
            copier.dequeue(slots)

    def _empty_blocks(self, slots: Index) -> None:
        """Clear the labels of freed slots, so that no later leader restores their blocks."""
        for tier in self.tiers:
            ids = tier.ids(slots[tier.contains(slots)])
            self._transfers.dispatcher.empty_blocks(self._group, tier.pool, ids)
