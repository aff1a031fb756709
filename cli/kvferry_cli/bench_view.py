"""Formats the results of `kvferry bench`, as text or as JSON documents."""

from dataclasses import asdict

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kvferry.daemon.settings import format_size
from kvferry_bench.chaos.leaks import MIN_MEMORY_CHECK_S
from kvferry_bench.chaos.runner import ChaosResult
from kvferry_bench.measurement.figure import Figure
from kvferry_bench.suites.runner import BenchResult
from kvferry_cli.output import console

_MIN_TABLE_WIDTH = 120  # Rows would wrap at the width that a pipe gets by default.


def figures_document(result: BenchResult, quick: bool) -> dict[str, object]:
    """Return what `kvferry bench --json` prints."""
    rows = [
        asdict(figure) | {"ratio": figure.ratio, "met": figure.met} for figure in result.figures
    ]
    return {"machine": result.machine, "quick": quick, "figures": rows}


def chaos_document(result: ChaosResult) -> dict[str, object]:
    """Return what `kvferry bench --json` prints after a chaos or soak test."""
    footprints = {
        process: [quarter._asdict() for quarter in quarters]
        for process, quarters in result.footprints.items()
    }
    return vars(result) | {"footprints": footprints}


def print_figures(result: BenchResult) -> None:
    """Print the machine's description, and a table with a row for each figure."""
    value, ratio = Column("kvferry", justify="right"), Column("ratio", justify="right")
    table = Table("", value, "baseline", ratio, "goal", box=None, header_style="dim")
    for figure in result.figures:
        table.add_row(
            figure.name,
            f"{_format_number(figure.value)} {figure.unit}",
            _format_baseline(figure),
            _format_ratio(figure.ratio),
            _format_goal(figure),
        )
    print(result.machine)
    Console(width=max(console.width, _MIN_TABLE_WIDTH), highlight=False).print(table)


def print_chaos(result: ChaosResult, soak_s: float | None) -> None:
    """Print what a chaos or soak test did, and which checks it passed."""
    for title, counts in (("faults", result.faults), ("outcomes", result.outcomes)):
        print(f"{title}: {', '.join(f'{n:,} {name}' for name, n in counts.most_common())}")
    for process, quarters in result.footprints.items():
        memory = ", ".join(f"{quarter.resident_bytes / 1e6:.1f}" for quarter in quarters)
        descriptors = ", ".join(str(quarter.descriptors) for quarter in quarters)
        print(f"{process}, by quarter: {memory} MB; {descriptors} descriptors")
    verified = format_size(result.checked_bytes)
    print(f"seed {result.seed}: {verified} read back and verified, and every future ended")
    print("no block, descriptor or file leaked")
    if soak_s and soak_s >= MIN_MEMORY_CHECK_S:
        print("memory stayed flat")
    else:
        print(f"memory growth was not checked; that needs --soak {MIN_MEMORY_CHECK_S} or more")


def _format_baseline(figure: Figure) -> str:
    if figure.baseline is None:
        return ""
    return f"{_format_number(figure.baseline)} {figure.unit}, {figure.baseline_name}"


def _format_ratio(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.3f}"


def _format_goal(figure: Figure) -> Text:
    if figure.met is None:
        return Text()
    goal = f"≤ {figure.at_most:g}" if figure.at_least is None else f"≥ {figure.at_least:g}"
    return Text(f"{goal} met", "green") if figure.met else Text(f"{goal} MISSED", "red")


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
