"""`kvferry replay`: shows the hit rate that a trace of requests would get from the cache."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer
from pydantic import BeforeValidator, Field
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from kvferry.daemon.access import ConnectionSettings
from kvferry.daemon.logs import printable
from kvferry.daemon.settings import Address, AnyCase, GroupName, StartupError
from kvferry.validation import limits
from kvferry.validation.requests import DEFAULT_GROUP
from kvferry_bench.replay import live, offline
from kvferry_bench.replay.plot import HitRatePlot
from kvferry_bench.replay.trace import Trace, read_trace, truncate_to_call_limit
from kvferry_bench.workloads.checker import DEFAULT_BLOCK_TOKENS
from kvferry_cli.connection import connect
from kvferry_cli.output import OutputSettings, console, print_json
from kvferry_cli.sources import ONLY_A_FLAG

_MULTIPLIERS = {"": 1, "k": 1000, "m": 1_000_000}


def _parse_capacities(given: object) -> list[int]:
    """Parse --blocks, which is text such as "1000,10k,2m", or a list in a TOML file."""
    text = ",".join(map(str, given)) if isinstance(given, list) else str(given)
    counts = []
    for part in filter(None, re.split(r"[,\s]+", text)):
        match = re.fullmatch(r"([1-9][0-9_]{0,14})([km]?)", part.lower())
        if not match:
            raise ValueError("expected comma-separated numbers of blocks, such as 1000,10k,2m")
        counts.append(int(match[1].replace("_", "")) * _MULTIPLIERS[match[2]])
    if max(counts, default=0) > 2 * limits.BLOCKS_PER_POOL.maximum:
        raise ValueError(f"a cache has at most {2 * limits.BLOCKS_PER_POOL.maximum:,} blocks")
    return counts


class _Result(NamedTuple):
    """How many of the trace's blocks were hits in a cache of `capacity` blocks."""

    capacity: int
    hit_blocks: int


class ReplaySettings(OutputSettings, ConnectionSettings):
    """The flags of `kvferry replay`."""

    blocks: Annotated[list[int], BeforeValidator(_parse_capacities)] = Field(
        [], description="The cache capacities to simulate, in blocks, such as 1000,10000."
    )
    policy: Annotated[Literal["learned", "lru"], AnyCase] = Field(
        "learned",
        description="The eviction policy: learned or lru. With --leader, the group's cache is"
        " switched to it, even by default, and stays so.",
    )
    plot: Path | None = Field(None, description="Draw the hit rates in this .png, .svg or .pdf.")
    leader: Annotated[Address | None, ONLY_A_FLAG] = Field(
        None,
        description="Instead of --blocks: replay against this running cluster, and verify the"
        " bytes. This gives its host and disk pools to a cache, and overwrites its device pool."
        " KVFERRY_LEADER and --config do not set this.",
    )
    group: GroupName = Field(DEFAULT_GROUP, description="With --leader: the group to use.")


def run(
    settings: ReplaySettings,
    trace: Annotated[str, typer.Argument(help="A JSON Lines file of requests, plain or .gz.")],
) -> None:
    """Show a trace's hit rate at several cache capacities, to help with sizing a cache."""
    if bool(settings.blocks) == bool(settings.leader):
        raise StartupError("give either --blocks, such as 1000,10000, or --leader")
    plot = HitRatePlot(settings.plot) if settings.plot else None
    path = Path(trace)
    requests = read_trace(path)
    total_blocks = sum(map(len, requests))
    requests = truncate_to_call_limit(requests)  # The rest of a longer request counts as a miss.
    replay = _replay_offline if settings.blocks else _replay_live
    results = replay(requests, settings)
    max_hit_blocks = offline.max_hit_blocks(requests)
    if settings.as_json:
        rows = [
            {"blocks": capacity, "hit_blocks": hit_blocks, "total_blocks": total_blocks}
            for capacity, hit_blocks in results
        ]
        print_json(rows)
    else:
        print(f"{len(requests):,} requests with {total_blocks:,} blocks, policy {settings.policy}")
        console.print(_result_table(results, max_hit_blocks, total_blocks))
    if plot:
        rates = {capacity: hit_blocks / total_blocks for capacity, hit_blocks in results}
        plot.draw(printable(path.name), settings.policy, rates, max_hit_blocks / total_blocks)


def _replay_offline(trace: Trace, settings: ReplaySettings) -> list[_Result]:
    return [
        _sum_hits(offline.play(trace, capacity, settings.policy), len(trace), capacity)
        for capacity in settings.blocks
    ]


def _replay_live(trace: Trace, settings: ReplaySettings) -> list[_Result]:
    with connect(settings.endpoint(settings.leader or "")) as client:
        group = client.wait_ready(settings.group, timeout=10)
        block_tokens = group.format.block_tokens or DEFAULT_BLOCK_TOKENS
        cache = client.open_cache(group.name, block_tokens=block_tokens, policy=settings.policy)
        hits = live.play(trace, client, cache.result(), group)
        state = client.wait_ready(group.name).cache
        assert state is not None
        # The disk tier holds copies of the host tier's blocks, so their capacities do not add up.
        capacity = max(tier.capacity for tier in state.tiers.values())
        return [_sum_hits(hits, len(trace), capacity)]


def _sum_hits(hits: Iterable[int], requests: int, capacity: int) -> _Result:
    """Run a replay to its end, with a progress bar if stderr is a terminal."""
    stderr = Console(stderr=True)
    if stderr.is_terminal:
        hits = track(hits, f"{capacity:,} blocks", requests, console=stderr, transient=True)
    return _Result(capacity, sum(hits))


def _result_table(results: list[_Result], max_hit_blocks: int, total_blocks: int) -> Table:
    columns = (Column(name, justify="right") for name in ("capacity", "hit blocks", "hit rate"))
    table = Table(*columns, box=None, header_style="dim")
    rows = [(f"{capacity:,}", hit_blocks) for capacity, hit_blocks in results]
    for capacity, hit_blocks in [*rows, ("unlimited", max_hit_blocks)]:
        table.add_row(capacity, f"{hit_blocks:,}", f"{hit_blocks / total_blocks:.2%}")
    return table
