"""`kvferry bench`: runs the benchmarks, a chaos test or a soak test from kvferry_bench."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import Field
from rich.console import Console

from kvferry_bench.chaos.leaks import MIN_MEMORY_CHECK_S
from kvferry_bench.chaos.runner import run_chaos
from kvferry_bench.suites.config import BenchConfig
from kvferry_bench.suites.runner import run_suites
from kvferry_cli import bench_view
from kvferry_cli.output import OutputSettings, print_json
from kvferry_cli.sources import ONLY_A_FLAG

SuiteName = Literal[
    "copying", "control", "disk", "peers", "resplit", "recovery", "cache", "growth", "fleet"
]


class BenchSettings(OutputSettings):
    """The flags of `kvferry bench`."""

    only: SuiteName | None = Field(
        None, description=f"Run only this suite: {', '.join(get_args(SuiteName))}."
    )
    gpu: int | None = Field(
        None, ge=0, description="Measure copies to and from this GPU, instead of the usual suites."
    )
    vllm: str | None = Field(
        None, description="Measure vLLM serving this model, instead of the usual suites."
    )
    sglang: str | None = Field(
        None, description="Measure SGLang serving this model, instead of the usual suites."
    )
    object_store: Annotated[str | None, ONLY_A_FLAG] = Field(
        None,
        description="Measure loads from this s3://BUCKET/PREFIX, instead of the usual suites. It"
        " writes 3 GiB to a new folder there, and deletes that afterwards. With --chaos or --soak,"
        " the workers use such a folder as their object store.",
    )
    quick: bool = Field(
        False, description="Use tiny sizes, to check that it runs. The figures mean nothing."
    )
    disk_dir: Path | None = Field(
        None, description="A folder on the disk to measure. Default: the temporary folder."
    )
    chaos: bool = Field(
        False,
        description="Run a chaos test instead: kill and freeze daemons under load, and verify"
        " every byte.",
    )
    faults: int = Field(200, ge=1, description="With --chaos: the number of kills and freezes.")
    soak: float | None = Field(
        None,
        gt=0,
        description="Run a chaos test for this many seconds, and watch for leaks. Memory is checked"
        f" only in a run of {MIN_MEMORY_CHECK_S} seconds or more.",
    )
    seed: int | None = Field(
        None, description="With --chaos or --soak: the random seed for the faults and the load."
    )


def run(settings: BenchSettings) -> None:
    """Benchmark kvferry on this machine, against baselines that are measured in the same run."""
    if settings.chaos or settings.soak:
        _run_chaos_test(settings)
    else:
        _run_benchmarks(settings)


def _run_benchmarks(settings: BenchSettings) -> None:
    config = BenchConfig(
        only=settings.only,
        gpu=settings.gpu,
        vllm_model=settings.vllm,
        sglang_model=settings.sglang,
        object_store=settings.object_store,
        quick=settings.quick,
        disk_dir=settings.disk_dir,
    )
    with Console(stderr=True).status("") as spinner:
        result = run_suites(config, lambda suite: spinner.update(f"measuring {suite}"))
    if settings.as_json:
        print_json(bench_view.figures_document(result, settings.quick))
    else:
        bench_view.print_figures(result)


def _run_chaos_test(settings: BenchSettings) -> None:
    result = run_chaos(
        settings.faults, settings.soak, settings.seed, settings.disk_dir, settings.object_store
    )
    if settings.as_json:
        print_json(bench_view.chaos_document(result))
    else:
        bench_view.print_chaos(result, settings.soak)
