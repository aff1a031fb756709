"""Renders the cluster's state as the text and tables of `kvferry status`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kvferry import (
    CacheState,
    ClusterState,
    DrainState,
    GroupState,
    ObjectStoreState,
    RouteTotals,
    WorkerState,
)
from kvferry.daemon.logs import printable
from kvferry.daemon.settings import format_size

_NO_TRAFFIC = RouteTotals({}, 0, {})
# This is longer than any normal gap between heartbeats at the default heartbeat timeout.
_LATE_HEARTBEAT_S = 1.5


def render(
    leader: str, state: ClusterState, previous: ClusterState | None = None, elapsed_s: float = 0
) -> Group:
    """Return the whole view of `state`, for the leader at the address `leader`.

    The view shows totals since the leader started. Given a `previous` state of the same leader,
    from `elapsed_s` seconds earlier, it shows rates and averages over that interval instead.
    """
    ready = sum(group.ready for group in state.groups.values())
    groups = f"{ready} of {len(state.groups)} groups ready"
    term = f", term {state.term}" if state.term else ""
    title = f"leader {leader} is up, epoch {state.epoch:016x}{term}; {groups}"
    parts: list[RenderableType] = [Text(title, "bold"), *_render_routes(state, previous, elapsed_s)]
    for name, group in state.groups.items():
        parts += _render_group(group, previous.groups.get(name) if previous else None)
    return Group(*parts)


def _render_routes(
    state: ClusterState, previous: ClusterState | None, elapsed_s: float
) -> Iterator[RenderableType]:
    """Yield a table of traffic by route, such as device to host, and a line about failures."""
    suffix, divisor = ("/s", elapsed_s) if previous else ("", 1)
    table = new_table("route", f"transfers{suffix}", f"moved{suffix}", "p50 up to", "p99 up to")
    failures: Counter[str] = Counter()
    for route, totals in sorted(state.routes.items()):
        earlier = previous.routes.get(route, _NO_TRAFFIC) if previous else _NO_TRAFFIC
        failures.update(totals.outcomes)
        if route != "none":
            histogram = Counter(totals.durations_us) - Counter(earlier.durations_us)
            table.add_row(
                route.replace("_", " "),
                f"{histogram.total() / divisor:,.0f}",
                format_size((totals.bytes - earlier.bytes) / divisor),
                _format_quantile(histogram, 0.5),
                _format_quantile(histogram, 0.99),
            )
    if table.rows:
        yield table
    del failures["ok"]
    if failures:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in failures.most_common())
        yield Text(f"  failed or refused so far: {counts}", "yellow")


def _render_group(group: GroupState, previous: GroupState | None) -> Iterator[RenderableType]:
    yield Text.assemble(
        (f"\ngroup {group.name}: ", "bold"),
        ("ready", "green") if group.ready else ("not ready", "red"),
        f", {len(group.workers)} of {group.ranks} ranks;"
        f" {group.running} running, {group.waiting} waiting, {group.unsettled} unsettled",
    )
    format_fields = [f"{name} {value}" for name, value in asdict(group.format).items() if value]
    if format_fields:
        yield Text(printable(f"  format: {'; '.join(format_fields)}"))
    if group.sharing_domain:
        yield Text(printable(f"  sharing domain: {group.sharing_domain}"))
    for pool in group.pools.values():
        if pool.identity:
            yield Text(printable(f"  engine {pool.name}: identity {pool.identity}"))
    no_pools = Text("  no usable pool yet (a pool must exist on all ranks)")
    yield _pool_table(group) if group.pools else no_pools
    if group.cache:
        yield Text(f"  cache: {_format_cache(group.cache, previous.cache if previous else None)}")
        if group.cache.hit_blocks:
            yield Text(f"  hits so far: {_format_sources(group.cache)}")
        if missed := +Counter(group.cache.missed_blocks):
            counts = (f"{n:,} {reason.replace('_', ' ')}" for reason, n in missed.most_common())
            yield Text(f"  misses so far: {', '.join(counts)}")
        if group.cache.object_store:
            yield _render_object_store(group.cache.object_store)
    if group.drain:
        yield Text(printable(f"  {format_drain(group.drain)}"), "yellow")
    if group.offers or group.handoffs:
        ended = (f", {count:,} {outcome}" for outcome, count in sorted(group.handoffs.items()))
        yield Text(f"  handoffs: {group.offers:,} on offer{''.join(ended)}")
    yield _worker_table(group, previous)


def _pool_table(group: GroupState) -> Table:
    table = new_table("pool", "kind", "memory", "blocks", "used")
    for pool in group.pools.values():
        used = "attached" if pool.attached else f"{pool.used:,} ({pool.used / pool.capacity:.0%})"
        table.add_row(pool.name, pool.kind, pool.memory, f"{pool.capacity:,}", used)
    return table


def _worker_table(group: GroupState, previous: GroupState | None) -> Table:
    table = new_table("rank", "process", "block", "copy path", "disk", "data port", "mean copy")
    for rank in range(group.ranks):
        worker = group.workers.get(rank)
        if worker is None:
            table.add_row(str(rank), "missing", style="red")
            continue
        cells = (
            f"{worker.pid} on {worker.hostname}",
            _format_block(worker),
            worker.copy_path,
            worker.disk_mode or "-",
            f"{worker.peer_transport} {worker.peer_address}" if worker.peer_address else "-",
            _format_mean_copy_time(worker, previous.workers.get(rank) if previous else None),
        )
        table.add_row(str(rank), *(Text(printable(cell)) for cell in cells))
    return table


def _format_cache(cache: CacheState, previous: CacheState | None) -> str:
    asked, hit = cache.asked_blocks, cache.hit_blocks
    # A counter that has fallen was restarted, so its earlier value must not be subtracted.
    if previous and previous.asked_blocks <= asked:
        asked, hit = asked - previous.asked_blocks, hit - previous.hit_blocks
    hit_rate = f"{hit / asked:.1%} hit" if asked else "no lookups"
    tiers = (f"{name} {tier.used:,} of {tier.capacity:,}" for name, tier in cache.tiers.items())
    evicted = sum(tier.evicted_blocks for tier in cache.tiers.values())
    return (
        f"{hit_rate}; {', '.join(tiers)};"
        f" {evicted:,} evicted, {cache.declined_blocks:,} declined (no room),"
        f" {cache.leases:,} leases"
    )


def _format_sources(cache: CacheState) -> str:
    return ", ".join(
        f"{of.hit_blocks:,} {name.replace('_', ' ')} ({format_size(of.loaded_bytes)} loaded)"
        for name, of in cache.sources.items()
        if of.hit_blocks or of.loaded_bytes
    )


def _render_object_store(store: ObjectStoreState) -> Text:
    if store.problem:
        return Text(printable(f"  object store {store.url}: {store.problem}"), "red")
    return Text(
        printable(
            f"  object store {store.url}: {store.blocks:,} blocks of this model,"
            f" {format_size(store.stored_bytes)} in all at the last listing,"
            f" {store.backlog:,} blocks to upload"
        )
    )


def format_drain(drain: DrainState) -> str:
    """Return a drain's progress, or its outcome, as one line."""
    counts = (
        f"{drain.total_blocks:,} blocks: {drain.moved_blocks:,} moved,"
        f" {drain.skipped_blocks:,} skipped, {drain.left_blocks:,} left"
    )
    if drain.running:
        return f"draining {counts}"
    if drain.problem:
        return f"could not finish draining {counts}, because {drain.problem}"
    return f"drained {counts}"


def _format_block(worker: WorkerState) -> str:
    if not worker.block_bytes:
        return "no format yet"
    stripes = f" in {worker.stripe_width} stripes" if worker.stripe_width > 1 else ""
    return format_size(worker.block_bytes) + stripes


def _format_mean_copy_time(worker: WorkerState, previous: WorkerState | None) -> str:
    """Return a worker's mean time for a copy, or a warning if its heartbeat is late."""
    if worker.silent_seconds > _LATE_HEARTBEAT_S:
        return f"silent for {worker.silent_seconds:.0f} s"
    copies, seconds = worker.copies, worker.copy_seconds
    if previous and previous.copies <= copies:
        copies, seconds = copies - previous.copies, seconds - previous.copy_seconds
    return _format_duration(seconds / copies * 1e6) if copies else "-"


def _format_quantile(histogram: Counter[int], quantile: float) -> str:
    """Return the upper bound of the bucket that holds a quantile. The keys are bounds in µs."""
    cumulative = 0
    for bound_us in sorted(histogram):
        cumulative += histogram[bound_us]
        if cumulative >= quantile * histogram.total():
            return _format_duration(bound_us)
    return "-"


def _format_duration(microseconds: float) -> str:
    if microseconds < 1e6:
        return f"{microseconds / 1e3:.3g} ms"
    return f"{microseconds / 1e6:.4g} s"


def new_table(*columns: str) -> Table:
    """Return an indented table without borders."""
    return Table(*columns, box=None, header_style="dim", padding=(0, 0, 0, 2))
