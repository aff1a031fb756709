"""Opens, resets and restores each group's cache, and passes requests on to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from kvferry.errors import CacheNotOpen, InvalidRequest, LeaseEnded, UnknownPool, Unsupported
from kvferry.v1 import cache_pb2 as pb
from kvferry.v1.transfer_pb2 import GroupState
from kvferry.v1.worker_pb2 import ObjectFilter
from kvferry.validation import limits
from kvferry.validation.ids import Index
from kvferry.validation.requests import check_timeout
from kvferry_leader.core.cache import removal
from kvferry_leader.core.cache.cache import Cache
from kvferry_leader.core.cache.config import (
    CacheConfig,
    check_same_spec,
    complete_spec,
    latest_config,
    reported_configs,
)
from kvferry_leader.core.cache.drains import Drains
from kvferry_leader.core.cache.events.feed import EventFeed
from kvferry_leader.core.cache.events.requests import read_tokens
from kvferry_leader.core.cache.eviction.policy import Policy
from kvferry_leader.core.cache.eviction.registry import new_policy
from kvferry_leader.core.cache.explain import explain
from kvferry_leader.core.cache.index.history import Fate
from kvferry_leader.core.cache.index.hit_rules import HitRules
from kvferry_leader.core.cache.objects.watching import Namespaces
from kvferry_leader.core.cache.remote import SharedCaches, locate
from kvferry_leader.core.cache.requests import (
    read_keys,
    read_lookup,
    read_merged_stores,
    read_store,
)
from kvferry_leader.core.cache.resets import Resets, record_leader, record_reset
from kvferry_leader.core.cache.sources import CacheSource
from kvferry_leader.core.cache.tiers import find_tiers, reserved_blocks, tier_pools
from kvferry_leader.core.cache.totals import Totals
from kvferry_leader.core.cluster.group import Group
from kvferry_leader.core.cluster.pool import Pool
from kvferry_leader.core.cluster.sharing import serve_same_model
from kvferry_leader.core.effects import Effect
from kvferry_leader.core.transfers.admission import check_attached, read_options
from kvferry_leader.core.transfers.copy import GroupMetadataWrite, PoolBlocks
from kvferry_leader.core.transfers.manager import TransferManager
from kvferry_leader.core.transfers.merging import CannotMerge, check_size_and_pools, shared_options
from kvferry_leader.core.transfers.operation import Operation, Options

_CACHES_RESTORED_PER_TICK = 4


@dataclass
class GroupCacheState:
    """The part of one group's cache that outlasts resets and its workers' restarts."""

    config: CacheConfig
    totals: Totals
    cache: Cache | None = None  # This is None while the group has no pool for a cache.
    policy: Policy | None = None  # A learned policy keeps what it has learned.
    reset_by_this_leader: bool = False
    # These opens and resets are held until `Cache.is_ready_to_open`.
    waiting_for_restore: list[Operation] = field(default_factory=list)


class CacheManager:
    """Owns every group's cache, drain and event feed, and what the caches share.

    They share the directory of keys and the object store's namespaces. A request that is refused
    neither opens a cache nor changes one.

    A lookup, a store or a `contains` that carries a spec opens the cache if it is not open. So a
    client needs no second `open` after a leader has restarted and found no config on the workers.
    """

    def __init__(self, transfers: TransferManager, effects: list[Effect]) -> None:
        self.states: dict[str, GroupCacheState] = {}  # by the group's name
        self.shared = SharedCaches()
        self.namespaces = Namespaces(effects)
        self._drains = Drains(self.shared)
        self.feeds: dict[str, EventFeed] = {}  # by the group's name
        self._has_feeds = False
        self._transfers = transfers

    def enable_feeds(self) -> None:
        """Give each cache a feed of KV events, in `feeds`. Call this before any worker joins."""
        self._has_feeds = True

    def admit(self, request: pb.CacheRequest, group: Group, now: float) -> Operation:
        """Check a request and apply it to the index. Return the operation to start."""
        call, options = request.WhichOneof("call"), read_options(request)
        if call is None:
            raise InvalidRequest("the request names no call, such as open, lookup, load or store")
        # These calls need no worker, so they are answered even if the group is not ready.
        if call == "release":
            if cache := self._cache_of(group):
                cache.leases.release(request.release.lease)
            return Operation((), options, pb.CacheResult())
        if request.drain.cancel:
            self._drains.cancel(group, now)
            return Operation((), options, pb.CacheResult())
        if call == "locate":
            if not group.block_bytes:  # It has never been complete, so its format is not known.
                group.check_ready()
            keys = read_keys(request.locate.keys, layer_group_count=1)
            return Operation((), options, locate(keys, self._compatible_caches(group), self.shared))

        group.check_ready()
        if call == "drain":
            time_limit_s = check_timeout(request.drain.time_limit_s or limits.DEFAULT_DRAIN_S)
            cache, wait = self._cache_of(group), request.drain.wait
            self._drains.start(group, cache, self._caches, time_limit_s, wait, now)
            return Operation((), options, pb.CacheResult())
        if call == "explain":
            return Operation((), options, self._explain(group, request.explain, now))
        if call == "erase_objects":
            return self._erase_objects(group, request.erase_objects, options, now)
        if call == "erase" or request.reset.tenant:
            tenant = request.erase.tenant or request.reset.tenant
            return self._remove_blocks(group, tenant, call == "erase", options, now)
        check_attached(request.attachments, group)
        spec = self._resolve_spec(request, group)
        reset = call == "reset" or request.open.reset
        cache = None if reset else self._cache_of(group)
        if cache is None and not find_tiers(group, spec):
            raise UnknownPool(
                f"group {group.name} has no host or disk blocks for a cache. Start its workers"
                " with --host-size or a disk pool, or reserve fewer blocks"
            )
        rules = cache.tree.rules if cache else HitRules(spec.layer_groups, spec.block_tokens)
        # In each case the request is checked first, and only then is a missing cache opened.
        match call:
            case "lookup":
                lookup = read_lookup(request.lookup, rules)
                tokens = read_tokens([request.lookup], rules) if self._has_feeds else None
                cache = cache or self._open_empty(group, spec, now)
                operation = cache.lookup(lookup, options, now)
                if self._has_feeds:
                    assert isinstance(operation.result, pb.CacheResult)
                    self.feeds[group.name].on_lookup(lookup.keys, tokens, operation.result)
                return operation
            case "contains":
                keys = read_keys(request.contains.keys, rules.layer_group_count)
                cache = cache or self._open_empty(group, spec, now)
                return cache.contains(keys, request.contains.keys_have_identity, options, now)
            case "store":
                store = read_store(request.store, rules, group, spec)
                tokens = read_tokens([request.store], rules) if self._has_feeds else None
                cache = cache or self._open_empty(group, spec, now, ids=2 * store.block_count)
                (operation,) = cache.store(store, options, now)
                if tokens:
                    self.feeds[group.name].learn(tokens)
                return operation
            case "load" if cache:
                return cache.load(request.load, options, now)
            case "load":
                raise LeaseEnded("the lease was lost in a restart; look the prompt up again")
            case _:  # It is an open or a reset.
                self._transfers.check_room(2 if reset else 0, 0)
                removed = self._count_reset(group) if reset else 0
                cache = cache or self._open_empty(group, spec, now, reset=reset)
                return self._finish_open(group, cache, spec, options, removed, now)

    def admit_merged(
        self, requests: Sequence[pb.CacheRequest], group: Group, now: float
    ) -> list[Operation]:
        """Check stores that have one `merge_key`, and apply them to the index in one pass."""
        first, options, cache = requests[0], shared_options(requests), self._cache_of(group)
        if cache is None:
            raise CannotMerge("the first store must open the cache")
        pool = group.find_pool(first.store.pool)
        check_size_and_pools(group, len(requests), pool, cache.tiers[0].pool)
        check_attached(first.attachments, group)
        spec, stores = self._resolve_spec(first, group), [request.store for request in requests]
        merged = read_merged_stores(stores, cache.tree.rules, group, spec)
        check_size_and_pools(group, merged.block_count)
        source = PoolBlocks(pool, merged.engine_ids[merged.engine_ids >= 0])
        if not self._transfers.scheduler.can_start_now(source):
            raise CannotMerge("a store must wait for a copy into its source")
        if not cache.tree.slots.can_acquire(0, merged.block_count):
            raise CannotMerge("the stores would compete for slots")
        tokens = read_tokens(stores, cache.tree.rules) if self._has_feeds else None
        operations = cache.store(merged, options, now, len(requests))
        if tokens:
            self.feeds[group.name].learn(tokens)
        return operations

    def restore(self, group: Group, now: float) -> None:
        """Rebuild a group's cache from its labels, after its workers or pools have changed."""
        if not group.ready:
            return
        self._drains.forget(group)
        state = self.states.get(group.name)
        if state and state.cache:
            state.cache.count_removal_of_all(Fate.WORKER_LOST)
        configs = ([state.config] if state else []) + reported_configs(group)
        if state and state.reset_by_this_leader:
            # A disk that was unmounted during the reset still has the old config. The serial is
            # raised above that config's, so that later leaders choose this one.
            others = [c.serial for c in configs if c.generation != state.config.generation]
            state.config.serial = max(state.config.serial, max(others, default=0) + 1)
            self._rebuild(group, state.config, now)
        elif configs:
            self._rebuild(group, latest_config(configs, group), now)

    def on_blocks_damaged(self, group: Group, pool: Pool, ids: Index) -> None:
        """Drop the blocks that a worker has found damaged from the group's cache."""
        if cache := self._cache_of(group):
            cache.drop_blocks(pool, ids, Fate.DAMAGED)

    def update_stalled_tiers(self, group: Group) -> None:
        """Stop or resume using the group's disks, when one has stalled or recovered."""
        if cache := self._cache_of(group):
            cache.update_stalled_tiers()

    def stop_background_copies(self, group: Group) -> None:
        """Stop the background copies of a group that has lost a worker."""
        if cache := self._cache_of(group):
            cache.stop_background_copies()

    def flush(self, group: Group, now: float) -> None:
        """Start offloading all of the group's blocks, since its workers are shutting down."""
        if cache := self._cache_of(group):
            cache.flush(now)

    def is_offloading(self, group: Group) -> bool:
        cache = self._cache_of(group)
        return cache is not None and cache.is_offloading

    def count_not_offloaded(self, group: Group) -> int:
        cache = self._cache_of(group)
        return cache.count_not_offloaded() if cache else 0

    def remove(self, group: Group) -> None:
        """Close and forget the cache of a group that is being removed from the cluster."""
        self._drains.forget(group)
        state = self.states.pop(group.name, None)
        if state and state.cache:
            state.cache.close()
        if feed := self.feeds.pop(group.name, None):
            feed.follow(None)

    def tick(self, now: float) -> None:
        """Do the next part of the restores, drains and other background work of all caches."""
        self.shared.directory.tick()
        # The caches that are nearest to being restored go first.
        restoring = sorted(self._restoring_caches(), key=lambda cache: cache.restorer.slots_left)
        for cache in restoring[:_CACHES_RESTORED_PER_TICK]:
            cache.restore_page(now)
        for state in self.states.values():
            self._tick_cache(state, now)
        stores = ((cache.object_tier.source, cache.source.group) for cache in self._caches())
        self.namespaces.tick(((store.namespace, group) for store, group in stores if store), now)
        self._drains.tick(now)

    @property
    def is_draining(self) -> bool:
        return self._drains.is_running

    @property
    def has_deferred_work(self) -> bool:
        is_purging = self.shared.directory.is_purging or self.namespaces.has_deferred_work
        return is_purging or bool(self._restoring_caches())

    def describe(self, group: Group, group_state: GroupState) -> None:
        state = self.states.get(group.name)
        if state and state.cache:
            state.cache.describe(group_state.cache)
            group_state.ready &= state.cache.restorer.done
        self._drains.describe(group, group_state)

    def _cache_of(self, group: Group) -> Cache | None:
        state = self.states.get(group.name)
        return state.cache if state else None

    def _caches(self) -> list[Cache]:
        return [state.cache for state in self.states.values() if state.cache]

    def _restoring_caches(self) -> list[Cache]:
        return [cache for cache in self._caches() if cache.restorer.slots_left]

    def _compatible_caches(self, group: Group) -> list[CacheSource]:
        """Return the caches of all ready groups that serve the same model, this one's included."""
        sources = (cache.source for cache in self._caches())
        return [s for s in sources if s.group.ready and serve_same_model(s.group, group)]

    def _resolve_spec(self, request: pb.CacheRequest, group: Group) -> pb.CacheSpec:
        """Return the spec that a request is served under. Raise if it contradicts the cache's."""
        state = self.states.get(group.name)
        if state and (request.spec == state.config.spec or not request.HasField("spec")):
            return state.config.spec
        if not (request.HasField("spec") or request.HasField("open")):
            raise CacheNotOpen(f"group {group.name} has no cache; open one")
        if state is None or request.open.reset:
            return complete_spec(request.spec, group.format)
        current = state.config.spec
        given = complete_spec(request.spec, group.format, current)
        check_same_spec(current, given)
        return given if request.HasField("open") else current  # Only an open changes the policy.

    def _explain(self, group: Group, request: pb.Explain, now: float) -> pb.CacheResult:
        state = self.states.get(group.name)
        if not (state and state.cache):
            raise CacheNotOpen(f"group {group.name} has no cache, since no engine has opened one")
        keys = read_keys(request.keys, state.cache.tree.rules.layer_group_count)
        by_identity = request.keys_have_identity
        explanation = explain(state.cache, state.totals, self._caches(), keys, by_identity, now)
        return pb.CacheResult(spec=state.config.spec, explanation=explanation)

    def _remove_blocks(
        self, group: Group, tenant: int, from_disk: bool, options: Options, now: float
    ) -> Operation:
        """Reset one tenant, or all if `tenant` is zero. With `from_disk`, erase the bytes too."""
        removal.check_can_remove(group, self._transfers)
        state, result = self.states.get(group.name), pb.CacheResult()
        copies = [removal.remove_earlier_formats(group)] if from_disk else []
        if state and state.cache and not tenant:
            result.removed = self._count_reset(group)
            self._open_empty(group, state.config.spec, now, reset=True)
        elif state:
            record_reset(state.config, self._leader_time(), tenant)
            state.config.serial += 1
        if state:
            copies += _save_config(group, state.config, options).copies

        cache, in_flight = self._cache_of(group), self._transfers.scheduler.copies_of(group)
        removals, removed = removal.remove_from_tiers(group, cache, tenant, from_disk, in_flight)
        copies += removals
        result.removed += removed
        if state and cache:
            cache.source.resets = Resets(state.config)
            if self._has_feeds:  # The file of tokens is then written again, without the tenant's.
                self.feeds[group.name].follow(cache)
        return Operation(copies, options, result)

    def _erase_objects(
        self, group: Group, request: pb.EraseObjects, options: Options, now: float
    ) -> Operation:
        """Return the operation that removes a tenant's blocks, or all, from the object store."""
        removal.check_can_remove(group, self._transfers)
        if not group.workers[0].object_store:
            raise Unsupported(
                f"group {group.name} has no object store. Name a group whose workers were started"
                " with --object-store"
            )
        which = ObjectFilter(tenant=request.tenant)
        if not request.all_models:
            if cache := self._cache_of(group):
                cache.object_tier.follow_format(now)
            if not (cache and cache.object_tier.source):
                raise CacheNotOpen(
                    f"group {group.name} is not using its object store, so nothing says which"
                    " objects are its model's. Erase those of all groups instead"
                )
            which.namespace = cache.object_tier.source.namespace.name
        return removal.remove_objects(group, which, self.namespaces, options)

    def _count_reset(self, group: Group) -> int:
        """Count the blocks that a reset is about to remove. It must not be refused afterwards."""
        cache = self._cache_of(group)
        return cache.count_removal_of_all(Fate.RESET) if cache else 0

    def _open_empty(
        self, group: Group, spec: pb.CacheSpec, now: float, reset: bool = False, ids: int = 0
    ) -> Cache:
        """Give the group an empty cache, for a checked request that will copy `ids` block ids."""
        self._transfers.check_room(2, ids)
        state = self.states.get(group.name)
        config = CacheConfig()
        if state:
            config.CopyFrom(state.config)
        config.spec.CopyFrom(spec)
        config.generation = self._transfers.new_stamp() % 0xFFFFFFFF + 1
        config.serial += 1
        if reset:
            record_reset(config, self._leader_time())
        state = self._rebuild(group, config, now)
        state.reset_by_this_leader |= reset
        assert state.cache is not None
        return state.cache

    def _finish_open(
        self,
        group: Group,
        cache: Cache,
        spec: pb.CacheSpec,
        options: Options,
        removed: int,
        now: float,
    ) -> Operation:
        """Return an operation that ends once the cache is restored and its config is saved."""
        self._transfers.check_room(1, 0)
        state = self.states[group.name]
        if state.policy is None or spec.policy != state.config.spec.policy:
            state.policy = new_policy(spec.policy, sum(tier.capacity for tier in cache.tiers))
        cache.configure(state.policy, spec.spare_disk)
        state.config.spec.policy, state.config.spec.spare_disk = spec.policy, spec.spare_disk
        operation = _save_config(group, state.config, options)
        operation.result = pb.CacheResult(
            spec=state.config.spec, removed=removed, accepts_tenants=True
        )
        if not cache.is_ready_to_open(now):
            operation.hold()
            state.waiting_for_restore.append(operation)
        return operation

    def _rebuild(self, group: Group, config: CacheConfig, now: float) -> GroupCacheState:
        """Replace the group's cache by a new one with this config, and begin to restore it."""
        if group.name not in self.states:
            totals = Totals(sum(pool.capacity for pool in tier_pools(group)) or 1)
            self.states[group.name] = GroupCacheState(config, totals)
        state = self.states[group.name]
        if state.cache:
            state.cache.close()
        if state.config.spec.policy != config.spec.policy:
            state.policy = None
        state.config, state.cache = config, None
        record_leader(config, self._transfers.epoch, self._leader_time)
        self._assign_blocks(group, config.spec)
        if tiers := find_tiers(group, config.spec):
            blocks = sum(tier.capacity for tier in tiers)
            policy = state.policy = state.policy or new_policy(config.spec.policy, blocks)
            shared = self._transfers, self.shared, self.namespaces
            state.cache = Cache(group, tiers, config, policy, state.totals, *shared, now)
            state.cache.restore_page(now)
        if self._has_feeds:
            self.feeds.setdefault(group.name, EventFeed(group)).follow(state.cache)
        options = Options(priority=0, timeout_s=limits.DEFAULT_TIMEOUT_S)
        self._transfers.start(_save_config(group, config, options), now)
        self._tick_cache(state, now)
        return state

    def _assign_blocks(self, group: Group, spec: pb.CacheSpec) -> None:
        """Mark which blocks of each pool are the cache's. Blocks that it gives up are emptied."""
        for pool in tier_pools(group):
            before, pool.first_cache_id = pool.first_cache_id, reserved_blocks(spec, pool)
            if before is not None:
                given_up = np.arange(before, min(pool.first_cache_id, pool.capacity))
                self._transfers.dispatcher.empty_blocks(group, pool, given_up)
                pool.mark_empty(given_up)  # This also voids the labels that only some ranks have.

    def _tick_cache(self, state: GroupCacheState, now: float) -> None:
        """Tick one cache, and let the opens that wait for it go on once it is ready."""
        if state.cache:
            state.cache.tick(now)
        if state.cache is None or state.cache.is_ready_to_open(now):
            for operation in state.waiting_for_restore:
                self._transfers.proceed(operation)
            state.waiting_for_restore.clear()

    def _leader_time(self) -> pb.LeaderTime:
        return pb.LeaderTime(epoch=self._transfers.epoch, stamp=self._transfers.new_stamp())


def _save_config(group: Group, config: CacheConfig, options: Options) -> Operation:
    """Make `config` the group's metadata, and return an operation that gives it to every worker."""
    group.metadata = config.SerializeToString()
    return Operation((GroupMetadataWrite(group),), options)
