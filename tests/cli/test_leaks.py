"""The leak checks of a soak test."""

import contextlib
import os

import pytest

from kvferry_bench.chaos.leaks import check_no_growth, medians_by_quarter
from kvferry_bench.errors import CheckFailed
from kvferry_bench.footprint import Footprint, footprint_of
from kvferry_worker.memory.host import allocate


@pytest.mark.parametrize("leak", ["memory", "descriptors"])
def test_a_process_that_leaks_is_caught(leak):
    samples, kept = [footprint_of(os.getpid())], []
    with contextlib.ExitStack() as stack:
        for _ in range(40):
            if leak == "memory":
                kept.append(allocate(samples[0].resident_bytes // 100))
            else:
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            samples.append(footprint_of(os.getpid()))
    with pytest.raises(CheckFailed, match=f"{leak} of this"):
        check_no_growth("this", medians_by_quarter(samples), 600)


def test_warming_up_and_a_brief_peak_are_not_leaks():
    sizes = [10, 50, 90, *[100] * 8, 500]
    quarters = medians_by_quarter([Footprint(size, size) for size in sizes])
    assert quarters == [(50, 50), *[(100, 100)] * 3]
    check_no_growth("this", quarters, 600)


def test_a_short_run_checks_descriptors_but_not_memory():
    check_no_growth("this", [Footprint(size, 10) for size in (100, 200, 300, 400)], 60)
    with pytest.raises(CheckFailed, match="descriptors of this"):
        check_no_growth("this", [Footprint(size, size) for size in (100, 200, 300, 400)], 60)


def test_only_a_short_run_allows_for_new_connections_to_peers():
    quarters = [Footprint(100, descriptors) for descriptors in (30, 30, 40, 60)]
    check_no_growth("this", quarters, 60, peers=1)
    with pytest.raises(CheckFailed, match="from 30 to 60"):
        check_no_growth("this", quarters, 600, peers=1)
    with pytest.raises(CheckFailed, match="from 30 to 70"):
        check_no_growth("this", [*quarters[:3], Footprint(100, 70)], 60, peers=1)
