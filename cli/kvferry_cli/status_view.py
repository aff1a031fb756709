"""The cluster's state for a person: totals, or rates if there is an earlier state to compare."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import accumulate

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kvferry import CacheState, ClusterState, GroupState, RouteTotals, WorkerState
from kvferry.daemon.logs import printable
from kvferry.daemon.settings import format_size

_NOTHING = RouteTotals({}, 0, {})
# Longer than any pause between heartbeats at the default silence limit.
_NOTABLE_SILENCE_S = 1.5


def render(
    leader: str, state: ClusterState, before: ClusterState | None = None, seconds: float = 0
) -> Group:
    ready = sum(group.ready for group in state.groups.values())
    groups = f"{ready} of {len(state.groups)} groups ready"
    title = f"leader {leader} is up, epoch {state.epoch:016x}; {groups}"
    parts: list[RenderableType] = [Text(title, "bold"), *_traffic(state, before, seconds)]
    for name, group in state.groups.items():
        parts += _group(group, before.groups.get(name) if before else None)
    return Group(*parts)


def _traffic(
    state: ClusterState, before: ClusterState | None, seconds: float
) -> Iterator[RenderableType]:
    per, span = ("/s", seconds) if before else ("", 1)
    routes = _table("route", f"transfers{per}", f"moved{per}", "half within", "99% within")
    failures: Counter[str] = Counter()
    for name, totals in sorted(state.routes.items()):
        earlier = before.routes.get(name, _NOTHING) if before else _NOTHING
        failures.update(totals.outcomes)
        if name != "none":
            durations = Counter(totals.durations_us) - Counter(earlier.durations_us)
            routes.add_row(
                name.replace("_", " "),
                f"{durations.total() / span:,.0f}",
                format_size((totals.bytes - earlier.bytes) / span),
                *(_quantile(durations, share) for share in (0.5, 0.99)),
            )
    if routes.rows:
        yield routes
    del failures["ok"]
    if failures:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in failures.most_common())
        yield Text(f"  failed or refused so far: {counts}", "yellow")


def _group(group: GroupState, before: GroupState | None) -> Iterator[RenderableType]:
    yield Text.assemble(
        (f"\ngroup {group.name}: ", "bold"),
        ("ready", "green") if group.ready else ("not ready", "red"),
        f", {len(group.workers)} of {group.ranks} ranks;"
        f" {group.running} running, {group.waiting} waiting, {group.unsettled} unsettled",
    )
    if stated := [f"{name} {value}" for name, value in asdict(group.format).items() if value]:
        yield Text(printable(f"  format: {'; '.join(stated)}"))
    if group.sharing_domain:
        yield Text(printable(f"  sharing domain: {group.sharing_domain}"))

    pools = _table("pool", "kind", "memory", "blocks", "used")
    for pool in group.pools.values():
        used = "attached" if pool.attached else f"{pool.used:,} ({pool.used / pool.capacity:.0%})"
        pools.add_row(pool.name, pool.kind, pool.memory, f"{pool.capacity:,}", used)
    yield pools if group.pools else Text("  no pool is on every rank")

    if group.cache:
        yield Text(f"  cache: {_cache(group.cache, before.cache if before else None)}")
    if group.offers or group.handoffs:
        over = "".join(
            f", {count:,} {outcome}" for outcome, count in sorted(group.handoffs.items())
        )
        yield Text(f"  handoffs: {group.offers:,} on offer{over}")

    workers = _table("rank", "process", "block", "copy path", "disk", "data port", "mean copy")
    for rank in range(group.ranks):
        if (worker := group.workers.get(rank)) is None:
            workers.add_row(str(rank), "missing", style="red")
            continue
        block = format_size(worker.block_bytes) if worker.block_bytes else "no format yet"
        pace = _pace(worker, before.workers.get(rank) if before else None)
        process = f"{worker.pid} on {worker.hostname}"
        port = f"{worker.peer_transport} {worker.peer_address}" if worker.peer_address else "-"
        cells = process, block, worker.copy_path, worker.disk_mode or "-", port, pace
        workers.add_row(str(rank), *(Text(printable(cell)) for cell in cells))
    yield workers


def _cache(cache: CacheState, before: CacheState | None) -> str:
    asked, hit = cache.asked_blocks, cache.hit_blocks
    if before and before.asked_blocks <= asked:
        asked, hit = asked - before.asked_blocks, hit - before.hit_blocks
    tiers = (f"{name} {tier.used:,} of {tier.capacity:,}" for name, tier in cache.tiers.items())
    evicted = sum(tier.evicted_blocks for tier in cache.tiers.values())
    return (
        f"{f'{hit / asked:.1%} hit' if asked else 'no lookups'}; {', '.join(tiers)};"
        f" {evicted:,} evicted, {cache.declined_blocks:,} declined, {cache.leases:,} leases"
    )


def _pace(worker: WorkerState, before: WorkerState | None) -> str:
    if worker.silent_seconds > _NOTABLE_SILENCE_S:
        return f"silent for {worker.silent_seconds:.0f} s"
    copies, seconds = worker.copies, worker.copy_seconds
    if before and before.copies <= copies:
        copies, seconds = copies - before.copies, seconds - before.copy_seconds
    return _duration(seconds / copies * 1e6) if copies else "-"


def _quantile(durations: Counter[int], share: float) -> str:
    bounds = sorted(durations)
    for bound, count in zip(bounds, accumulate(durations[bound] for bound in bounds), strict=True):
        if count >= share * durations.total():
            return _duration(bound)
    return "-"


def _duration(microseconds: float) -> str:
    if microseconds < 1e6:
        return f"{microseconds / 1e3:.3g} ms"
    return f"{microseconds / 1e6:.4g} s"


def _table(*columns: str) -> Table:
    return Table(*columns, box=None, header_style="dim", padding=(0, 0, 0, 2))
