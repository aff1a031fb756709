"""Opens, resets and restores each group's cache, and hands it its calls.

What a cache is stands in its charter, which every worker keeps. A reset is a new charter: once all
ranks have it, no block of an earlier generation counts again, whatever restarts, and none that
another group stored before the reset is taken from there.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from google.protobuf.message import DecodeError

from kvferry.errors import CacheNotOpen, InvalidRequest, KvferryError, LeaseEnded, UnknownPool
from kvferry.v1 import cache_pb2 as pb
from kvferry.v1.transfer_pb2 import GroupState
from kvferry.validation import limits
from kvferry.validation.requests import reject_unknown_fields
from kvferry_leader.cache import reading
from kvferry_leader.cache.cache import Cache
from kvferry_leader.cache.reading import check_same_spec, read_spec
from kvferry_leader.cache.sharing import Holder, locate
from kvferry_leader.cache.tiers import find_tiers, reserved_blocks
from kvferry_leader.core.admission import Terms, answered, check_attached, terms
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.eviction.learned import LearnedPolicy
from kvferry_leader.core.cache.eviction.policy import Policy
from kvferry_leader.core.cache.index.hit_rules import Rules
from kvferry_leader.core.groups import Group
from kvferry_leader.core.scheduler import Scheduler
from kvferry_leader.core.transfer import Transfer

_TOTALS = [f"{n}_blocks" for n in ("asked", "hit", "borrowed", "stored", "skipped", "declined")]
_CACHES_RESTORED_PER_TICK = 4
_MAX_CHARTER_BYTES = 4096  # A disk pool's header holds no more.
# A cache that was reset takes other groups' blocks only if one of so many last leaders stored them.
_MAX_EPOCHS_SINCE_RESET = 32


def new_policy(kind: pb.EvictionPolicy.ValueType, blocks: int) -> Policy:
    return Policy() if kind == pb.EVICTION_POLICY_LRU else LearnedPolicy(blocks)


@dataclass
class _Seat:
    """What lasts through a group's restarts and resets."""

    charter: pb.Charter
    cache: Cache | None = None  # None while the group has no pool for one
    policy: Policy | None = None
    was_reset: bool = False  # by this leader
    totals: Counter[str] = field(default_factory=Counter)
    waiting: list[Transfer] = field(default_factory=list)  # until it has been restored


class Caches:
    """Owns every group's cache. A call that is refused neither opens a cache nor changes one."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.seats: dict[str, _Seat] = {}
        self._scheduler = scheduler

    def call(self, request: pb.CacheRequest, group: Group, now: float) -> Transfer:
        kind, given = request.WhichOneof("call"), terms(request)
        seat = self.seats.get(group.name)
        if kind is None:
            raise InvalidRequest("the request names no call, such as open, lookup, load or store")
        if kind == "release":  # needs no worker
            if seat and seat.cache:
                seat.cache.leases.release(request.release.lease)
            return answered(given, pb.CacheResult())
        if kind == "locate":
            if not group.block_bytes:  # so nothing can be like it
                group.check_ready()
            return answered(
                given, locate(reading.read_keys(request.locate.keys, 1), self._like(group))
            )
        group.check_ready()
        check_attached(request.attachments, group)
        spec = self._spec(request, group, seat)
        reset = kind == "reset" or request.open.reset
        cache = None if reset else self._cache_of(group)
        if cache is None and not find_tiers(group, spec):
            raise UnknownPool(f"group {group.name} has no host or disk blocks for a cache")
        rules = cache.rules if cache else Rules(spec.layer_groups, spec.block_tokens)

        def opened(ids: int = 0) -> Cache:
            """Return the cache, opening it if need be. So call this after the call's own checks."""
            if cache is None:
                self._scheduler.check_room(2, ids)
                self._begin_anew(group, spec, reset, now)
            standing = self._cache_of(group)
            assert standing is not None
            return standing

        match kind:
            case "lookup":
                lookup = reading.read_lookup(request.lookup, rules)
                return opened().lookup(lookup, given, now)
            case "store":
                store = reading.read_store(request.store, rules, group, spec)
                return opened(2 * len(store.cells.ids)).store(store, given, now)
            case "load" if cache:
                return cache.load(request.load, given, now)
            case "load":
                raise LeaseEnded("the lease has ended with a restart; look the prompt up again")
        opened()
        return self._confirm(group, self.seats[group.name], spec, given)

    def restore(self, group: Group, now: float) -> None:
        """Call it when a group's workers or pools have changed."""
        if not group.ready:
            return
        seat = self.seats.get(group.name)
        charters = [seat.charter] if seat else []
        charters += filter(None, (_read_charter(m.memo, group) for m in group.members.values()))
        if seat and seat.was_reset:
            # A disk that was not mounted then must not undo the reset, under any leader.
            others = [c.serial for c in charters if c.generation != seat.charter.generation]
            seat.charter.serial = max(seat.charter.serial, max(others, default=0) + 1)
            self._build(group, seat.charter, now)
        elif charters:
            self._build(group, _latest(charters, group), now)

    def check_disk(self, group: Group) -> None:
        """Stop or resume using the group's disks, after a worker has reported on its own."""
        if cache := self._cache_of(group):
            cache.check_disk()

    def pause(self, group: Group) -> None:
        """Stop the background copies of a group that has lost a worker."""
        if cache := self._cache_of(group):
            cache.pause()

    def flush(self, group: Group, now: float) -> None:
        """Start writing the group's host blocks to disk, since its workers are shutting down."""
        if cache := self._cache_of(group):
            cache.flush(now)

    def is_writing_to_disk(self, group: Group) -> bool:
        return bool((cache := self._cache_of(group)) and cache.is_writing_to_disk)

    def count_unwritten(self, group: Group) -> int:
        return cache.count_unwritten() if (cache := self._cache_of(group)) else 0

    def forget(self, group: Group) -> None:
        if (seat := self.seats.pop(group.name, None)) and seat.cache:
            seat.cache.close()

    def tick(self, now: float) -> None:
        restoring = [s.cache for s in self.seats.values() if s.cache and s.cache.restorer]
        restoring.sort(key=lambda cache: len(cache.restorer))  # The nearest to done go first.
        for cache in restoring[:_CACHES_RESTORED_PER_TICK]:
            cache.restore_page(now)
        for seat in self.seats.values():
            self._advance(seat, now)

    @property
    def restoring(self) -> bool:
        return any(seat.cache and seat.cache.restorer for seat in self.seats.values())

    def describe(self, state: GroupState) -> None:
        if (seat := self.seats.get(state.name)) and seat.cache:
            seat.cache.describe(state.cache)
            for name in _TOTALS:
                setattr(state.cache, name, seat.totals[name])
            state.ready &= not state.cache.restoring

    def _cache_of(self, group: Group) -> Cache | None:
        return seat.cache if (seat := self.seats.get(group.name)) else None

    def _like(self, group: Group) -> list[Holder]:
        holders = (seat.cache.holder for seat in self.seats.values() if seat.cache)
        return [h for h in holders if h.group.ready and h.group.holds_the_same_as(group)]

    def _lenders(self, own: Holder) -> list[Holder]:
        """A group with no data ports has not asked to share, so it borrows nothing either."""
        alike = self._like(own.group) if own.group.has_data_ports else []
        return [h for h in alike if h is not own and h.lends_to(own)]

    def _spec(self, request: pb.CacheRequest, group: Group, seat: _Seat | None) -> pb.CacheSpec:
        if seat and (request.spec == seat.charter.spec or not request.HasField("spec")):
            return seat.charter.spec
        if not (request.HasField("spec") or request.HasField("open")):
            raise CacheNotOpen(f"group {group.name} has no cache; open one")
        if seat is None or request.open.reset:
            return read_spec(request.spec, group.format)
        standing = seat.charter.spec
        check_same_spec(standing, spec := read_spec(request.spec, group.format, standing))
        return spec if request.HasField("open") else standing

    def _begin_anew(self, group: Group, spec: pb.CacheSpec, reset: bool, now: float) -> None:
        """Give the group an empty cache. All that could refuse the call has been checked."""
        earlier = seat.charter if (seat := self.seats.get(group.name)) else pb.Charter()
        generation = self._scheduler.new_stamp() % 0xFFFFFFFF + 1
        charter = pb.Charter(spec=spec, generation=generation, serial=earlier.serial + 1)
        charter.stored_since.extend([self._time_now()] if reset else earlier.stored_since)
        seat = self._build(group, charter, now)
        seat.was_reset |= reset

    def _time_now(self) -> pb.LeaderTime:
        return pb.LeaderTime(epoch=self._scheduler.epoch, stamp=self._scheduler.new_stamp())

    def _build(self, group: Group, charter: pb.Charter, now: float) -> _Seat:
        seat = self.seats.setdefault(group.name, _Seat(charter))
        if seat.cache:
            seat.cache.close()
        if seat.charter.spec.policy != charter.spec.policy:
            seat.policy = None
        seat.charter, seat.cache = charter, None
        epochs = [time.epoch for time in charter.stored_since]
        if epochs and self._scheduler.epoch not in epochs:  # The reset was an earlier leader's.
            charter.stored_since.append(self._time_now())
            del charter.stored_since[:-_MAX_EPOCHS_SINCE_RESET]
        for pool in group.tiers:
            before, pool.cache_from = pool.cache_from, reserved_blocks(charter.spec, pool)
            if before is not None:  # what it gives back, it gives back empty
                given_back = np.arange(before, min(pool.cache_from, pool.capacity))
                self._scheduler.forget(group, pool, given_back)
                pool.mark_empty(given_back)  # Blocks that only some ranks hold go too.
        if tiers := find_tiers(group, charter.spec):
            blocks = sum(tier.capacity for tier in tiers)
            seat.policy = seat.policy or new_policy(charter.spec.policy, blocks)
            seat.cache = Cache(
                group, tiers, charter, seat.policy, seat.totals, self._scheduler, self._lenders
            )
            seat.cache.restore_page(now)
        self._scheduler.accept(_keeping(group, charter, Terms(0, limits.DEFAULT_TIMEOUT_S)), now)
        self._advance(seat, now)
        return seat

    def _confirm(self, group: Group, seat: _Seat, spec: pb.CacheSpec, given: Terms) -> Transfer:
        """The end of an open or a reset: the cache is whole, and every rank has its charter."""
        assert seat.cache is not None
        self._scheduler.check_room(1, 0)
        if seat.policy is None or spec.policy != seat.charter.spec.policy:
            seat.policy = new_policy(spec.policy, sum(t.capacity for t in seat.cache.tiers))
        seat.cache.tune(seat.policy, spec.spare_disk)
        seat.charter.spec.policy, seat.charter.spec.spare_disk = spec.policy, spec.spare_disk
        transfer = _keeping(group, seat.charter, given)
        transfer.answer = pb.CacheResult(spec=seat.charter.spec)
        if seat.cache.restorer:
            transfer.held = True
            seat.waiting.append(transfer)
        return transfer

    def _advance(self, seat: _Seat, now: float) -> None:
        if seat.cache:
            seat.cache.tick(now)
        if not (seat.cache and seat.cache.restorer):
            for transfer in seat.waiting:
                self._scheduler.unhold(transfer)
            seat.waiting.clear()


def _keeping(group: Group, charter: pb.Charter, given: Terms) -> Transfer:
    """Make `charter` the group's memo, and return a transfer that gives it to every worker."""
    group.memo = charter.SerializeToString()
    return Transfer(group, None, None, *given, route="", keeps_memo=True)


def _latest(charters: list[pb.Charter], group: Group) -> pb.Charter:
    """Choose the charter of the last reset.

    Two caches that were opened apart, as when one was opened while the disk was not mounted, can
    have the same serial. The one with more blocks in the group's pools is then kept.
    """

    def count_blocks(charter: pb.Charter) -> int:
        held = (p.notes.rows.view(block_metadata.FIELDS)[p.stamps != 0] for p in group.tiers)
        return sum(int((notes["generation"] == charter.generation).sum()) for notes in held)

    serial = max(charter.serial for charter in charters)
    latest: dict[int, pb.Charter] = {}  # the first of each generation
    for charter in charters:
        if charter.serial == serial:
            latest.setdefault(charter.generation, charter)
    return max(latest.values(), key=count_blocks) if len(latest) > 1 else latest.popitem()[1]


def _read_charter(memo: bytes, group: Group) -> pb.Charter | None:
    """One that a later version wrote may count for none: its blocks would be served wrongly."""
    try:
        reject_unknown_fields(charter := pb.Charter.FromString(memo[:_MAX_CHARTER_BYTES]))
        charter.spec.CopyFrom(read_spec(charter.spec, group.format))
    except (DecodeError, KvferryError):
        return None
    return charter if charter.generation else None
