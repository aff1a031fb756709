"""Chooses the suites that a config asks for, and runs them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvferry_bench.measurement.figure import Figure
from kvferry_bench.measurement.machine import (
    describe_machine,
    read_cpu_ticks,
    stolen_fraction_since,
)
from kvferry_bench.suites import (
    cache,
    control,
    copying,
    disk,
    fleet,
    gpu,
    growth,
    object_store,
    peers,
    recovery,
    resplit,
    sglang,
    vllm,
)
from kvferry_bench.suites.config import BenchConfig

Suite = Callable[[BenchConfig], Iterator[Figure]]

# The names are also listed as the choices of `kvferry bench --only`.
_DEFAULT_SUITES: dict[str, Suite] = {
    "copying": copying.measure,
    "control": control.measure,
    "disk": disk.measure,
    "peers": peers.measure,
    "resplit": resplit.measure,
    "recovery": recovery.measure,
    "cache": cache.measure,
    "growth": growth.measure,
    "fleet": fleet.measure,
}


class BenchResult(NamedTuple):
    """The figures of one run, and a description of the machine that they were measured on."""

    machine: str
    figures: list[Figure]


def run_suites(config: BenchConfig, on_suite_start: Callable[[str], object]) -> BenchResult:
    """Run the selected suites in order, and call `on_suite_start` with the name of each."""
    machine = describe_machine(config.gpu)
    figures: list[Figure] = []
    ticks_before = read_cpu_ticks()
    for name, measure in _select_suites(config).items():
        on_suite_start(name)
        figures += measure(config)
    stolen = stolen_fraction_since(ticks_before)
    return BenchResult(f"{machine}, {stolen:.0%} of the time stolen by a hypervisor", figures)


def _select_suites(config: BenchConfig) -> dict[str, Suite]:
    if config.vllm_model:
        return {"vLLM": vllm.measure}
    if config.sglang_model:
        return {"SGLang": sglang.measure}
    if config.gpu is not None:
        return {"the GPU": gpu.measure}
    if config.object_store:
        return {"the object store": object_store.measure}
    if config.only:
        return {config.only: _DEFAULT_SUITES[config.only]}
    return _DEFAULT_SUITES
