"""`kvferry replay`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer
from pydantic import BeforeValidator, Field
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from kvferry.daemon.access import DialSettings
from kvferry.daemon.logs import printable
from kvferry.daemon.settings import Address, AnyCase, GroupName, StartupError
from kvferry.validation import limits
from kvferry.validation.requests import DEFAULT_GROUP
from kvferry_bench.replay import live, offline
from kvferry_bench.replay.plot import Plot
from kvferry_bench.replay.trace import Trace, cacheable_parts, read_trace
from kvferry_bench.workloads.ledger import BLOCK_TOKENS
from kvferry_cli.calling import OutputSettings, connect, console, print_json
from kvferry_cli.options import ONLY_A_FLAG

_SUFFIXES = {"": 1, "k": 1000, "m": 1_000_000}


def _capacities(given: object) -> list[int]:
    text = ",".join(map(str, given)) if isinstance(given, list) else str(given)
    counts = []
    for part in filter(None, re.split(r"[,\s]+", text)):
        if not (match := re.fullmatch(r"([1-9][0-9_]{0,14})([km]?)", part.lower())):
            raise ValueError("expected counts of blocks between commas, such as 1000,10k,2m")
        counts.append(int(match[1].replace("_", "")) * _SUFFIXES[match[2]])
    if max(counts, default=0) > 2 * limits.BLOCKS_PER_POOL.maximum:
        raise ValueError(f"a cache has at most {2 * limits.BLOCKS_PER_POOL.maximum:,} blocks")
    return counts


class ReplaySettings(OutputSettings, DialSettings):
    blocks: Annotated[list[int], BeforeValidator(_capacities)] = Field(
        [], description="The capacities to try, in blocks, such as 1000,10000."
    )
    policy: Annotated[Literal["learned", "lru"], AnyCase] = Field(
        "learned", description="learned or lru."
    )
    plot: Path | None = Field(None, description="Draw the hit rates in this .png, .svg or .pdf.")
    leader: Annotated[Address | None, ONLY_A_FLAG] = Field(
        None,
        description="Instead of --blocks: hand this cluster's pools to a cache, overwrite its"
        " device pool with the trace, and check the bytes.",
    )
    group: GroupName = Field(DEFAULT_GROUP, description="With --leader: the group to use.")


def run(
    settings: ReplaySettings,
    trace: Annotated[str, typer.Argument(help="A JSON Lines file of requests, plain or .gz.")],
) -> None:
    """How much cache should I buy? Shows a trace's hit rate at several capacities."""
    if bool(settings.blocks) == bool(settings.leader):
        raise StartupError("give either --blocks, such as 1000,10000, or --leader")
    plot = Plot(settings.plot) if settings.plot else None
    requests = read_trace(path := Path(trace))
    total = sum(map(len, requests))
    requests = cacheable_parts(requests)  # The rest of a longer request counts as a miss.
    hits = _offline(requests, settings) if settings.blocks else _live(requests, settings)
    most = offline.most_hits(requests)
    if settings.as_json:
        print_json([{"blocks": n, "hit_blocks": hit, "total_blocks": total} for n, hit in hits])
    else:
        print(f"{len(requests):,} requests with {total:,} blocks, policy {settings.policy}")
        console.print(_table(hits, most, total))
    if plot:
        rates = {blocks: hit / total for blocks, hit in hits}
        plot.draw(printable(path.name), settings.policy, rates, most / total)


def _offline(trace: Trace, settings: ReplaySettings) -> list[tuple[int, int]]:
    return [
        (blocks, _count(offline.play(trace, blocks, settings.policy), len(trace), blocks))
        for blocks in settings.blocks
    ]


def _live(trace: Trace, settings: ReplaySettings) -> list[tuple[int, int]]:
    with connect(settings.endpoint(settings.leader or "")) as client:
        group = client.wait_ready(settings.group, timeout=10)
        block_tokens = group.format.block_tokens or BLOCK_TOKENS
        cache = client.open_cache(group.name, block_tokens=block_tokens, policy=settings.policy)
        hits = live.play(trace, client, cache.result(), group)
        state = client.wait_ready(group.name).cache
        assert state is not None
        blocks = max(tier.capacity for tier in state.tiers.values())  # disk repeats the host's
        return [(blocks, _count(hits, len(trace), blocks))]


def _count(hits: Iterator[int], requests: int, blocks: int) -> int:
    terminal = Console(stderr=True)
    if terminal.is_terminal:
        return sum(track(hits, f"{blocks:,} blocks", requests, console=terminal, transient=True))
    return sum(hits)


def _table(hits: list[tuple[int, int]], most: int, total: int) -> Table:
    columns = (Column(name, justify="right") for name in ("capacity", "hit blocks", "hit rate"))
    table = Table(*columns, box=None, header_style="dim")
    for name, hit in [*((f"{blocks:,}", hit) for blocks, hit in hits), ("unlimited", most)]:
        table.add_row(name, f"{hit:,}", f"{hit / total:.2%}")
    return table
