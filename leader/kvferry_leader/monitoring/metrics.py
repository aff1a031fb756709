"""The leader's gauges and counters, which are read from the core at each scrape.

No label's value comes from a caller, so a caller cannot make the number of series grow.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvferry_leader.core.handoff.manager import OUTCOMES
from kvferry_leader.core.leader import Leader

# Each row has a metric's name and kind, the field of the state that it shows, and its help text.
_Table = list[tuple[str, type[CounterMetricFamily | GaugeMetricFamily], str, str]]
_LabelValues = TypeVar("_LabelValues", bound=tuple[str, ...])

_CACHE_METRICS: _Table = [
    ("asked_blocks", CounterMetricFamily, "asked_blocks", "Blocks of prompts that were looked up."),
    ("hit_blocks", CounterMetricFamily, "hit_blocks", "Looked-up blocks that were hits."),
    ("borrowed_blocks", CounterMetricFamily, "borrowed_blocks", "Blocks hit in other groups."),
    ("stored_blocks", CounterMetricFamily, "stored_blocks", "Blocks that stores copied."),
    ("skipped_blocks", CounterMetricFamily, "skipped_blocks", "Blocks already cached on store."),
    ("declined_blocks", CounterMetricFamily, "declined_blocks", "Blocks not stored: no room."),
    ("leases", GaugeMetricFamily, "leases", "Leases that have not ended."),
    ("backlog_blocks", GaugeMetricFamily, "backlog", "Blocks to be copied between tiers."),
]
_TIER_METRICS: _Table = [
    ("capacity_blocks", GaugeMetricFamily, "capacity", "Blocks that the tier can hold."),
    ("used_blocks", GaugeMetricFamily, "used", "Blocks of the tier that are not free."),
    ("pinned_blocks", GaugeMetricFamily, "pinned", "Blocks pinned by leases and transfers."),
    ("evicted_blocks", CounterMetricFamily, "evicted_blocks", "Blocks that were evicted."),
]
_SOURCE_METRICS: _Table = [
    ("source_hit_blocks", CounterMetricFamily, "hit_blocks", "Hits, by their slowest source."),
    ("source_loaded_bytes", CounterMetricFamily, "loaded_bytes", "Bytes loaded into engines."),
]
_REASON_METRICS: _Table = [
    ("missed_blocks", CounterMetricFamily, "missed_blocks", "Looked-up blocks that were no hits."),
    ("removed_blocks", CounterMetricFamily, "removed_blocks", "Blocks that have left a tier."),
    (
        "reason_declined_blocks",
        CounterMetricFamily,
        "declined_blocks_by_reason",
        "Blocks that stores declined.",
    ),
]
_OBJECT_STORE_METRICS: _Table = [
    ("blocks", GaugeMetricFamily, "blocks", "Blocks of the group's model and format."),
    ("stored_bytes", GaugeMetricFamily, "stored_bytes", "The size of the objects of all models."),
    ("backlog_blocks", GaugeMetricFamily, "backlog", "Blocks to be uploaded."),
]
_EVENT_METRICS: _Table = [
    ("batches", CounterMetricFamily, "batches", "Batches of KV events that were published."),
    ("missed_batches", CounterMetricFamily, "missed_batches", "Batches that were asked for again."),
    ("snapshots", CounterMetricFamily, "snapshots", "Replays that needed the whole cache."),
    ("dropped_replays", CounterMetricFamily, "dropped_replays", "Replays that did not finish."),
    ("known_blocks", GaugeMetricFamily, "known_blocks", "Cached blocks whose tokens are known."),
    ("unknown_blocks", GaugeMetricFamily, "unknown_blocks", "Cached blocks left out of events."),
    ("unsaved_blocks", GaugeMetricFamily, "unsaved_blocks", "Blocks whose tokens are in no file."),
]


@dataclass
class EventCounts:
    """The values of one group's metrics of KV events."""

    batches: int = 0
    missed_batches: int = 0
    snapshots: int = 0
    dropped_replays: int = 0
    known_blocks: int = 0
    unknown_blocks: int = 0
    unsaved_blocks: int = 0


class TermMetrics(Collector):
    """Says whether this leader is serving, or is a standby. `term` is None for a standby."""

    def __init__(self, term: int | None) -> None:
        self._term = term

    def collect(self) -> Iterator[Metric]:
        text = "1 if this leader takes requests, and 0 if it is a standby."
        yield GaugeMetricFamily("kvferry_leader_serving", text, self._term is not None)
        text = "The term of a serving leader that was elected, and otherwise 0."
        yield GaugeMetricFamily("kvferry_leader_term", text, self._term or 0)


class GroupMetrics(Collector):
    """The metrics of each group's ranks, pools, transfers and handoffs."""

    def __init__(self, core: Leader) -> None:
        self._core = core

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"kvferry_{name}", text, labels=["group", *labels])

        ranks = gauge("group_ranks", "Ranks that the group needs.")
        present = gauge("group_ranks_present", "Ranks that have joined.")
        drained = gauge("group_drained", "1 if the group has been drained, and may leave.")
        queue = gauge("transfers_in_flight", "Transfers waiting, running or unsettled.", "state")
        capacity = gauge("pool_capacity_blocks", "Blocks that every rank has.", "pool")
        used = gauge("pool_used_blocks", "Blocks that hold something, or are about to.", "pool")
        offers = gauge("offers", "Offers of a handoff that wait for a receiver.")
        handoffs = CounterMetricFamily(
            "kvferry_handoffs", "The group's offers that have ended.", labels=["group", "outcome"]
        )
        for group in self._core.describe().groups:
            offers.add_metric([group.name], group.offers)
            for outcome in OUTCOMES:
                handoffs.add_metric([group.name, outcome], group.handoffs[outcome])
            ranks.add_metric([group.name], group.ranks)
            present.add_metric([group.name], len(group.workers))
            drained.add_metric([group.name], group.HasField("drain"))
            for state in ("waiting", "running", "unsettled"):
                queue.add_metric([group.name, state], getattr(group, state))
            for pool in group.pools:
                if not pool.attached:  # An attached pool's name comes from an engine.
                    capacity.add_metric([group.name, pool.name], pool.capacity)
                    used.add_metric([group.name, pool.name], pool.used)
        yield from (ranks, present, drained, queue, capacity, used, offers, handoffs)


class CacheMetrics(Collector):
    """The metrics of each group's cache and of its tiers."""

    def __init__(self, core: Leader) -> None:
        self._core = core

    def collect(self) -> Iterator[Metric]:
        caches = {g.name: g.cache for g in self._core.describe().groups if g.HasField("cache")}
        groups = {(group,): cache for group, cache in caches.items()}
        tiers = {(group, t.pool): t for group, cache in caches.items() for t in cache.tiers}
        sources = {(group, s.name): s for group, cache in caches.items() for s in cache.sources}
        yield from _families("kvferry_cache", _CACHE_METRICS, ["group"], groups)
        yield from _families("kvferry_cache", _TIER_METRICS, ["group", "pool"], tiers)
        yield from _families("kvferry_cache", _SOURCE_METRICS, ["group", "source"], sources)
        for name, kind, field, text in _REASON_METRICS:
            family = kind(f"kvferry_cache_{name}", text, labels=["group", "reason"])
            for group, cache in caches.items():
                for reason, count in sorted(getattr(cache, field).items()):
                    family.add_metric([group, reason], count)
            yield family


class ObjectStoreMetrics(Collector):
    """The metrics of each group's object store. A group that has none has no samples."""

    def __init__(self, core: Leader) -> None:
        self._core = core

    def collect(self) -> Iterator[Metric]:
        groups = self._core.describe().groups
        stores = {g.name: g.cache.object_store for g in groups if g.cache.HasField("object_store")}
        text = "1 unless the object store is out of use, for a reason that `kvferry status` shows."
        healthy = GaugeMetricFamily("kvferry_object_store_healthy", text, labels=["group"])
        for group, store in stores.items():
            healthy.add_metric([group], not store.problem)
        yield healthy
        by_group = {(group,): store for group, store in stores.items()}
        yield from _families("kvferry_object_store", _OBJECT_STORE_METRICS, ["group"], by_group)


class EventMetrics(Collector):
    """The metrics of each group's KV events. They have no samples unless events are published."""

    def __init__(self) -> None:
        # This returns the counts by group. It is replaced by the publisher's, if there is one.
        self.read: Callable[[], dict[str, EventCounts]] = dict

    def collect(self) -> Iterator[Metric]:
        by_group = {(group,): counts for group, counts in self.read().items()}
        yield from _families("kvferry_kv_events", _EVENT_METRICS, ["group"], by_group)


def _families(
    prefix: str, table: _Table, labels: list[str], states: Mapping[_LabelValues, object]
) -> Iterator[Metric]:
    """Yield a metric for each row of a table, with a sample from each of the states."""
    for name, kind, field, text in table:
        family = kind(f"{prefix}_{name}", text, labels=labels)
        for label_values, state in states.items():
            family.add_metric(label_values, getattr(state, field))
        yield family
