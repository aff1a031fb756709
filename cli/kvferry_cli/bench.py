"""`kvferry bench`."""

import os
import platform
import re
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kvferry.daemon.settings import format_size
from kvferry_bench import cache, chaos, control, copying, disk, gpu, growth, peers, recovery, vllm
from kvferry_bench.figures import Figure
from kvferry_bench.footprint import LONG_ENOUGH_S
from kvferry_bench.settings import BenchSettings
from kvferry_cli.calling import console, print_json
from kvferry_worker.copy.copier import PATHS

_PARTS = {
    "copying": copying.measure,
    "control": control.measure,
    "disk": disk.measure,
    "peers": peers.measure,
    "recovery": recovery.measure,
    "cache": cache.measure,
    "growth": growth.measure,
}


def run(settings: BenchSettings) -> None:
    """Measure kvferry on this machine, each figure beside its baseline from the same run."""
    if settings.chaos or settings.soak:
        _show_chaos(chaos.run(settings), settings)
        return
    parts = {name: part for name, part in _PARTS.items() if settings.only in (None, name)}
    machine = _machine()
    if settings.gpu is not None:
        parts, machine = {"the GPU": gpu.measure}, f"{gpu.name_of(settings.gpu)}, {machine}"
    if settings.vllm:
        parts = {"vLLM": vllm.measure}
    figures: list[Figure] = []
    busy_before, stolen_before = _processor_ticks()
    with Console(stderr=True).status("") as progress:
        for name, measure in parts.items():
            progress.update(f"measuring {name}")
            figures += measure(settings)
    busy, stolen = _processor_ticks()
    # On a shared host, time that a hypervisor takes away hits many processes harder than two.
    stolen_share = (stolen - stolen_before) / (busy - busy_before + stolen - stolen_before)
    machine += f", {stolen_share:.0%} of the time stolen by a hypervisor"
    if settings.as_json:
        rows = [asdict(f) | {"ratio": f.ratio, "met": f.met} for f in figures]
        print_json({"machine": machine, "quick": settings.quick, "figures": rows})
    else:
        print(machine)
        # Wider than a pipe's default, so that no row wraps.
        Console(width=max(console.width, 120), highlight=False).print(_table(figures))


def _show_chaos(survived: chaos.Survived, settings: BenchSettings) -> None:
    if settings.as_json:
        footprints = survived.footprints.items()
        named = {name: [each._asdict() for each in quarters] for name, quarters in footprints}
        print_json(vars(survived) | {"footprints": named})
        return
    for title, counts in (("faults", survived.faults), ("outcomes", survived.outcomes)):
        print(f"{title}: {', '.join(f'{n:,} {name}' for name, n in counts.most_common())}")
    for name, quarters in survived.footprints.items():
        memory = ", ".join(f"{each.resident_bytes / 1e6:.1f}" for each in quarters)
        descriptors = ", ".join(str(each.descriptors) for each in quarters)
        print(f"{name}, by quarter: {memory} MB; {descriptors} descriptors")
    checked = format_size(survived.checked_bytes)
    print(f"seed {survived.seed}: {checked} checked and right, and every future ended")
    print("no block, descriptor or file leaked")
    judged = settings.soak and settings.soak >= LONG_ENOUGH_S
    print("memory stayed flat" if judged else f"memory is judged only from --soak {LONG_ENOUGH_S}")


def _processor_ticks() -> tuple[int, int]:
    user, nice, system, *_, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    return user + nice + system, stolen


def _machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()
    return f"{processor}, {len(os.sched_getaffinity(0))} cores, copy path {PATHS[0]}"


def _table(figures: list[Figure]) -> Table:
    ours, ratio = Column("kvferry", justify="right"), Column("ratio", justify="right")
    table = Table("", ours, "baseline", ratio, "bar", box=None, header_style="dim")
    for figure in figures:
        baseline = bar = ""
        if figure.baseline is not None:
            baseline = f"{_number(figure.baseline)} {figure.unit}, {figure.baseline_name}"
        if figure.met is not None:
            sign = "≤" if figure.at_least is None else "≥"
            bar = (
                f"{sign} {figure.at_least or figure.at_most:g} {'met' if figure.met else 'MISSED'}"
            )
        table.add_row(
            figure.name,
            f"{_number(figure.value)} {figure.unit}",
            baseline,
            "" if figure.ratio is None else f"{figure.ratio:.{2 if figure.ratio >= 0.1 else 3}f}",
            Text(bar, "green" if figure.met else "red"),
        )
    return table


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
