"""Counts, times and logs finished transfers, in the same way on the leader and the worker."""

import logging
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kvferry.errors import Cancelled, KvferryError
from kvferry.throttle import Throttle
from kvferry.v1.transfer_pb2 import RouteTotals
from kvferry.validation.ids import transfer_id

# The histogram's buckets run from 50 µs to 5,000 s, which is longer than any deadline.
_BOUNDS_US = [step * 10**power for power in range(1, 10) for step in (5, 10, 25)][:-2]
_WARNINGS_PER_SECOND = 20


class _Route:
    """The totals of one route, such as device_to_host."""

    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter(ok=0)
        self.bytes = 0
        self.seconds = 0.0
        self.buckets = [0] * (len(_BOUNDS_US) + 1)


class TransferMetrics(Collector):
    """Owns the totals of finished transfers by route, and exports them to Prometheus.

    Only the event loop may use it. It keeps plain numbers, because prometheus_client's counters
    take locks that cost more than a small copy.
    """

    def __init__(self, prefix: str, log: logging.Logger) -> None:
        self._prefix = prefix
        self._log = log
        # One lost worker can fail thousands of transfers at once. The counters miss none of them.
        self._warnings = Throttle(interval_s=1, count=_WARNINGS_PER_SECOND)
        self._routes: dict[str, _Route] = defaultdict(_Route, none=_Route())

    def refused(self, error: KvferryError) -> None:
        """Count a request that was refused before it became a transfer."""
        self._routes["none"].outcomes[error.reason.lower()] += 1
        self._log.debug("transfer refused: %s", error, extra={"outcome": error.reason.lower()})

    def record(
        self,
        stamp: int,
        route: str,
        error: KvferryError | None,
        nbytes: int,
        seconds: float,
        count: int = 1,
    ) -> None:
        """Count a finished transfer, and log it. A failure is a warning, unless throttled.

        `count` transfers that ended together, with stamps from `stamp` on, take one call.
        """
        outcome = error.reason.lower() if error else "ok"
        totals = self._routes[route]
        totals.outcomes[outcome] += count
        totals.bytes += 0 if error else nbytes
        totals.seconds += seconds * count
        totals.buckets[bisect_left(_BOUNDS_US, seconds * 1e6)] += count
        is_failure = error is not None and not isinstance(error, Cancelled)
        for each in range(stamp, stamp + count):
            level = logging.WARNING if is_failure and self._warnings.allow() else logging.DEBUG
            if not self._log.isEnabledFor(level):
                break
            fields = {"transfer": transfer_id(each), "route": route, "outcome": outcome}
            self._log.log(
                level, "transfer %s", f"failed: {error}" if error else "done", extra=fields
            )

    def describe_routes(self) -> Iterator[RouteTotals]:
        """Yield each route's totals as a message, for the leader's GetState call."""
        for name, totals in self._routes.items():
            durations = {us: n for us, n in zip(_BOUNDS_US, totals.buckets, strict=False) if n}
            yield RouteTotals(
                name=name, outcomes=totals.outcomes, bytes=totals.bytes, durations_us=durations
            )

    def collect(self) -> Iterator[Metric]:
        count = CounterMetricFamily(
            f"{self._prefix}_transfers",
            "Finished transfers. Refused and empty transfers have the route none.",
            labels=["route", "outcome"],
        )
        moved = CounterMetricFamily(
            f"{self._prefix}_transferred_bytes",
            "Bytes moved by transfers that succeeded.",
            labels=["route"],
        )
        duration = HistogramMetricFamily(
            f"{self._prefix}_transfer_duration_seconds",
            "Time from a transfer's acceptance to its end.",
            labels=["route"],
        )
        bounds = [*(str(bound / 1e6) for bound in _BOUNDS_US), "+Inf"]
        for route, totals in self._routes.items():
            for outcome, number in totals.outcomes.items():
                count.add_metric([route, outcome], number)
            moved.add_metric([route], totals.bytes)
            buckets = list(zip(bounds, accumulate(totals.buckets), strict=True))
            duration.add_metric([route], buckets, totals.seconds)
        yield from (count, moved, duration)
