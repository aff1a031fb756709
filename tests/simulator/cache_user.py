"""An engine that uses a group's cache, among all else that happens in the world."""

import itertools
import struct
from collections import defaultdict
from unittest import mock

from kvferry import FullAttention, KvferryError, SlidingWindow
from kvferry.types.layers import encode_layer_group
from kvferry.v1 import cache_pb2 as pb
from tests.cache.invariants import check_backlogs, check_directory, check_tree
from tests.simulator.model_worker import BLOCKS, RESERVED_BLOCKS
from tests.simulator.oracle import only_copy

ACTIONS = {"store": 8, "store_batch": 3, "lookup": 10, "load": 10, "release": 4, "reset": 0.3}
ACTIONS |= {"drain": 0.5, "contains": 2, "explain": 1}
REMOVALS = {"remove": 1, "erase_objects": 0.3}
SHARE_OF_REMOVING_USERS = 0.3  # Removals empty the cache often, so few users do them.
TAG_BIT = 1 << 31
TENANTS = TAG_BIT | 2, TAG_BIT | 3
LEASE_S = 2


def table(cells):
    positions, ids = ([cell[i] for cell in cells] for i in (0, 1))
    return pb.BlockTable(positions=positions, ids=ids)


def tenant_of(key):
    """A prompt's tenant is the first step of its path; see `_prompt`."""
    path, _ = struct.unpack("<QQ", key)
    return TAG_BIT | path >> max(path.bit_length() - 2, 0)


class CacheUser:
    def __init__(self, world, group):
        self._world, self._rng, self._group = world, world.rng, group
        layers = self._rng.choice([[FullAttention()], [FullAttention(), SlidingWindow(3)]])
        self._spec = pb.CacheSpec(
            block_tokens=2,
            layer_groups=[encode_layer_group(layer) for layer in layers],
            reserved_host_blocks=RESERVED_BLOCKS,
            reserved_disk_blocks=RESERVED_BLOCKS,
            policy=pb.EVICTION_POLICY_LRU,
            spare_disk=self._rng.random() < 0.3,
        )
        self._layers = range(len(layers))
        self._actions = ACTIONS | (REMOVALS if self._rng.random() < SHARE_OF_REMOVING_USERS else {})
        self._stores = defaultdict(list)  # by key and layer group: a record and a place in it
        self._resets = []  # Each is a record, and a tenant or else zero.
        self._to_erase = {}  # by operation: the bytes on disk that it must remove
        self._has_removed_blocks = False
        self._leases = []
        self._sharers = [self]

    def share_with(self, other):
        other._spec, other._layers = self._spec, self._layers
        self._sharers = other._sharers = [self, other]

    def stores_since_reset(self, key, layer, asker):
        """Return a block's stores that came after the asking group's resets.

        They must have come after this group's resets too, unless the block has been exported since.
        """
        ours, theirs = (user._last_reset_of(tenant_of(key)) for user in (self, asker))
        exported_at = self._world.oracle.exported_at.get((key, layer), -1)
        return [
            (store, place)
            for store, place in self._stores[key, layer]
            if store.serial > theirs and not exported_at <= store.serial <= ours
        ]

    def _last_reset_of(self, tenant):
        resets = (reset for reset, whose in self._resets if reset.done and whose in (0, tenant))
        return max((reset.serial for reset in resets), default=-1)

    def act(self):
        getattr(self, self._rng.choices(list(self._actions), list(self._actions.values()))[0])()
        state = self._world.core.caches.states.get(self._group)
        if state and state.cache and self._rng.random() < 0.2:
            check_tree(state.cache.tree)
            check_backlogs(state.cache)
            check_directory(self._world.core.caches)

    def store(self, keys=None, pool=None):
        keys, pool = keys or self._prompt(), pool or self._rng.choice(["host", "engine"])
        store, cells = self._new_store(keys, pool, 0)
        return self._store_accepted(self._call(store=store), keys, pool, cells)

    def store_batch(self):
        """Stores of the last blocks of several prompts, which arrive together."""
        pool, timeout_s = self._rng.choice(["host", "engine"]), self._rng.choice([3, 20])
        prompts = [self._prompt() for _ in range(self._rng.randint(2, 4))]
        stores = [self._new_store(keys, pool, len(keys) - 1) for keys in prompts]
        fields = {"group": self._group, "spec": self._spec, "timeout_s": timeout_s}
        requests = [pb.CacheRequest(store=store, **fields) for store, _ in stores]
        merged = self._world.submit_merged(requests, "merged stores")
        for index, (keys, (store, cells)) in enumerate(zip(prompts, stores, strict=True)):
            operation = merged[index] if merged else self._call(store=store)
            self._store_accepted(operation, keys, pool, cells)

    def _new_store(self, keys, pool, first):
        """Return a store of the blocks from `first` on, and each one's position, layer and id."""
        cells = [
            (p, g, self._rng.randrange(RESERVED_BLOCKS))
            for p in range(first, len(keys))
            for g in self._layers
        ]
        tables = [table([(p, i) for p, g, i in cells if g == layer]) for layer in self._layers]
        start = max(first - 1, 0)
        joined = b"".join(keys[start:])
        tokens = self._world.routers.tokens_to_send(keys, first)
        store = pb.Store(first_block=start, keys=joined, pool=pool, tables=tables, tokens=tokens)
        store.tenant = tenant_of(keys[0]) if self._rng.random() < 0.9 else 0
        return store, cells

    def _store_accepted(self, operation, keys, pool, cells):
        if operation:
            result = operation.result
            assert result.stored + result.skipped + result.declined == len(cells)
            sources = [(self._group, pool, block) for *_, block in cells]
            record = self._accepted(operation, only_copy(operation), sources, [], checked=False)
            self._world.seen["declined"] += operation.result.declined
            for place, (position, layer, _) in enumerate(cells):
                self._stores[keys[position], layer].append((record, place))
        return operation

    def lookup(self):
        keys = self._prompt()
        if not (operation := self._call(lookup=pb.Lookup(keys=b"".join(keys), lease_s=LEASE_S))):
            return
        hit, given = operation.result, {}
        for layer in self._layers:
            for position in range(hit.needed_from[layer], hit.blocks):
                given[position, layer] = self._check_stored(keys[position], layer)
        if hit.blocks:
            self._world.seen["hit"] += 1
            self._leases = [*self._leases[-3:], (hit.lease, given, keys)]

    def contains(self):
        keys = self._prompt()[::-1]
        if operation := self._call(contains=pb.Contains(keys=b"".join(keys))):
            for key in itertools.compress(keys, operation.result.present):
                self._world.seen["contained"] += 1
                for layer in self._layers:
                    self._check_stored(key, layer)

    def explain(self):
        """An explanation agrees with the lookup that follows it, and has a reason for a miss."""
        keys = self._prompt()
        if explain := self._call(explain=pb.Explain(keys=b"".join(keys))):
            explained = explain.result.explanation
            lookup = self._call(lookup=pb.Lookup(keys=b"".join(keys), lease_s=LEASE_S))
            assert explained.hit_blocks == lookup.result.blocks, "an explanation is wrong"
            assert bool(explained.reason) == (explained.hit_blocks < len(keys))
            self._world.seen[f"missed: {explained.reason}"] += 1

    def _check_stored(self, key, layer):
        """Return the stores that a block which was found can have come from."""
        stores = [s for u in self._sharers for s in u.stores_since_reset(key, layer, self)]
        epoch = self._world.core.epoch
        finished = any(s.copy and (s.ended or s.epoch != epoch) for s, _ in stores)
        assert finished, "a block was a hit though no store had finished"
        return stores

    def load(self):
        if not self._leases:
            return
        lease, given, keys = self._rng.choice(self._leases)
        pool = self._rng.choice(["host", "engine"])
        cells = sorted(
            self._rng.sample(list(given), self._rng.randint(1, min(len(given), RESERVED_BLOCKS)))
        )
        ids = dict(zip(cells, self._rng.sample(range(RESERVED_BLOCKS), len(cells)), strict=True))
        tables = [table([(p, ids[p, g]) for p, g in cells if g == layer]) for layer in self._layers]
        histories = {block: given[cell] for cell, block in ids.items()}
        manager, copies = self._world.core.transfers, []

        def record_copies(operation, now, request=None):
            """Save the targets now, since a copy that fails at once releases them in this call."""
            if request:
                copies.extend((copy, copy.target.ids.tolist()) for copy in operation.copies)
            type(manager).start(manager, operation, now, request)

        with mock.patch.object(manager, "start", record_copies):
            load = self._call(load=pb.Load(lease=lease, pool=pool, tables=tables))
        if load:
            self._accepted(load, None, [], [], checked=False)
        asked = {block: (keys[position], layer) for (position, layer), block in ids.items()}
        for copy, blocks in copies:
            if copy.route.startswith("object_store"):
                self._world.store.check_download(copy.objects, [asked[block] for block in blocks])
            sources = [(self._group, "cache", None)] * len(blocks)
            targets = [(self._group, pool, block) for block in blocks]
            self._accepted(
                None, copy, sources, targets, histories=[histories[block] for block in blocks]
            )
            self._world.seen["remote hit"] += copy.route.startswith("peer")
            may_be_lost = self._world.may_damage(self._group) or len(self._sharers) > 1
            may_be_lost = may_be_lost or self._has_removed_blocks
            may_be_lost = may_be_lost or self._group in self._world.groups_with_store
            assert copy.route or may_be_lost, "a promised block was gone"

    def release(self):
        if self._leases:
            self._call(release=pb.Release(lease=self._rng.choice(self._leases)[0]))

    def reset(self):
        if operation := self._call(reset=pb.Reset()):
            record = self._accepted(operation, only_copy(operation), [], [], checked=False)
            self._resets.append((record, 0))

    def remove(self):
        """Reset one tenant, or erase one or all."""
        tenant, has_cache = self._rng.choice([0, *TENANTS]), self._has_cache()
        is_erase = not tenant or self._rng.random() < 0.5
        call = (
            {"erase": pb.Erase(tenant=tenant)} if is_erase else {"reset": pb.Reset(tenant=tenant)}
        )
        if operation := self._call(**call):
            record = self._accepted(operation, None, [], [], checked=False)
            self._has_removed_blocks = True
            if has_cache:
                self._resets.append((record, tenant))
            if is_erase:
                self._to_erase[operation] = list(self._residues(tenant))

    def erase_objects(self):
        which = pb.EraseObjects(tenant=self._rng.choice([0, *TENANTS]), all_models=True)
        if operation := self._call(erase_objects=which):
            self._accepted(operation, None, [], [], checked=False)

    def ended(self, operation):
        for residues, residue in self._to_erase.pop(operation, ()):
            if operation.error is None:
                assert not any(each is residue for each in residues), "erased bytes are on disk"
                self._world.seen["erased"] += 1

    def _has_cache(self):
        return self._group in self._world.core.caches.states

    def _residues(self, tenant):
        """Yield the bytes of a tenant's blocks on the group's disks, each with its block's list."""
        group = self._world.core.cluster.groups[self._group]
        members = {session.incarnation for session in group.workers.values()}
        for worker in (worker for worker in self._world.workers if worker.incarnation in members):
            for residues in worker.pools["disk"].residues:
                for residue in filter(any, residues):
                    if tenant in (0, tenant_of(residue[:16])):
                        yield residues, residue

    def forget_resets(self):
        """Only a group's own disks record its resets, once the leader has restarted."""
        self._resets = []

    def drain(self):
        drain = pb.Drain(time_limit_s=self._rng.choice([0.5, 3]), cancel=self._rng.random() < 0.2)
        if operation := self._call(drain=drain):
            self._accepted(operation, None, [], [], checked=False)

    def check_drained(self, recover):
        """Leases run out by themselves, nothing stays pinned, and every block can be used."""
        for _ in range(100):
            state = self._world.core.describe(self._group).groups[0].cache
            if not (state.leases or state.backlog or any(tier.pinned for tier in state.tiers)):
                break
            recover()
        else:
            raise AssertionError("the cache never drained")
        count = (BLOCKS - RESERVED_BLOCKS) // len(self._layers)
        store = self.store([struct.pack("<QQ", 0, n + 1) for n in range(count)], "engine")
        recover()
        assert (store.error, store.result.stored) == (None, BLOCKS - RESERVED_BLOCKS), (
            "blocks leaked"
        )
        check_tree(self._world.core.caches.states[self._group].cache.tree)

    def _prompt(self):
        """Return the keys of a random path down a binary tree, so that prompts share prefixes."""
        path, keys = 1, []
        for _ in range(self._rng.randint(1, 3)):
            path = 2 * path + (self._rng.random() < 0.3)
            keys.append(struct.pack("<QQ", path, 0))
        return keys

    def _call(self, **call):
        world, timeout_s = self._world, self._rng.choice([3, 20])
        request = pb.CacheRequest(group=self._group, spec=self._spec, timeout_s=timeout_s, **call)
        try:
            return world.submit_request(request)
        except KvferryError as error:
            world.seen[f"refused {error.reason}"] += 1
            return None

    def _accepted(self, operation, copy, *ends, **options):
        return self._world.oracle.accepted(
            operation, copy, self._world.core.epoch, *ends, **options
        )
