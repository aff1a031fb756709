"""What the leader's core counts, read when Prometheus asks. No label comes from a caller."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvferry_leader.core.handoffs import OUTCOMES
from kvferry_leader.core.leader import Leader

# A metric's name and kind, the field that it shows, and its description.
_Table = list[tuple[str, type[CounterMetricFamily | GaugeMetricFamily], str, str]]
_OF_CACHES: _Table = [
    ("asked_blocks", CounterMetricFamily, "asked_blocks", "Blocks of prompts that were looked up."),
    ("hit_blocks", CounterMetricFamily, "hit_blocks", "Those of them that could be reused."),
    ("borrowed_blocks", CounterMetricFamily, "borrowed_blocks", "Hits owed to other groups."),
    ("stored_blocks", CounterMetricFamily, "stored_blocks", "Blocks that stores copied."),
    ("skipped_blocks", CounterMetricFamily, "skipped_blocks", "Blocks that were there already."),
    ("declined_blocks", CounterMetricFamily, "declined_blocks", "Blocks that found no room."),
    ("leases", GaugeMetricFamily, "leases", "Leases that have not ended."),
    ("backlog_blocks", GaugeMetricFamily, "backlog", "Blocks to be copied between tiers."),
]
_OF_TIERS: _Table = [
    ("capacity_blocks", GaugeMetricFamily, "capacity", "Blocks that were handed to the cache."),
    ("used_blocks", GaugeMetricFamily, "used", "Those of them that are not free."),
    ("pinned_blocks", GaugeMetricFamily, "pinned", "Those that leases and transfers hold."),
    ("evicted_blocks", CounterMetricFamily, "evicted_blocks", "Blocks that had to make room."),
]


class LeaderGauges(Collector):
    def __init__(self, core: Leader) -> None:
        self._core = core

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"kvferry_{name}", text, labels=["group", *labels])

        ranks = gauge("group_ranks", "Ranks that the group needs.")
        present = gauge("group_ranks_present", "Ranks that have joined.")
        queue = gauge("transfers_in_flight", "Transfers waiting, running or unsettled.", "state")
        capacity = gauge("pool_capacity_blocks", "Blocks that every rank has.", "pool")
        used = gauge("pool_used_blocks", "Blocks that hold something, or are about to.", "pool")
        offers = gauge("offers", "Offers of a handoff that wait for a receiver.")
        handoffs = CounterMetricFamily(
            "kvferry_handoffs", "The group's offers that are over.", labels=["group", "outcome"]
        )
        for group in self._core.describe().groups:
            offers.add_metric([group.name], group.offers)
            for outcome in OUTCOMES:
                handoffs.add_metric([group.name, outcome], group.handoffs[outcome])
            ranks.add_metric([group.name], group.ranks)
            present.add_metric([group.name], len(group.workers))
            for state in ("waiting", "running", "unsettled"):
                queue.add_metric([group.name, state], getattr(group, state))
            for pool in group.pools:
                if not pool.attached:  # engines name those
                    capacity.add_metric([group.name, pool.name], pool.capacity)
                    used.add_metric([group.name, pool.name], pool.used)
        yield from (ranks, present, queue, capacity, used, offers, handoffs)


class CacheMetrics(Collector):
    def __init__(self, core: Leader) -> None:
        self._core = core

    def collect(self) -> Iterator[Metric]:
        caches = {g.name: g.cache for g in self._core.describe().groups if g.HasField("cache")}
        for name, kind, field, text in _OF_CACHES:
            family = kind(f"kvferry_cache_{name}", text, labels=["group"])
            for group, cache in caches.items():
                family.add_metric([group], getattr(cache, field))
            yield family
        for name, kind, field, text in _OF_TIERS:
            family = kind(f"kvferry_cache_{name}", text, labels=["group", "pool"])
            for group, cache in caches.items():
                for tier in cache.tiers:
                    family.add_metric([group, tier.pool], getattr(tier, field))
            yield family
