import contextlib
import os

import pytest

from kvferry_bench.footprint import Footprint, by_quarter, check_flat, footprint_of
from kvferry_bench.workloads.ledger import BrokenPromise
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
    with pytest.raises(BrokenPromise, match=f"{leak} of this"):
        check_flat("this", by_quarter(samples), 600)


def test_warming_up_and_a_passing_peak_are_no_leak():
    sizes = [10, 50, 90, *[100] * 8, 500]
    quarters = by_quarter([Footprint(size, size) for size in sizes])
    assert quarters == [(50, 50), *[(100, 100)] * 3]
    check_flat("this", quarters, 600)


def test_a_short_run_is_judged_by_its_descriptors_alone():
    check_flat("this", [Footprint(size, 10) for size in (100, 200, 300, 400)], 60)
    with pytest.raises(BrokenPromise, match="descriptors of this"):
        check_flat("this", [Footprint(size, size) for size in (100, 200, 300, 400)], 60)
