"""A worker runs on the CPUs that are nearest to its GPU, as far as it is allowed to."""

import os
import subprocess
import sys

import pytest

# An earlier thread must move too, and the process is a child so that the test's own CPUs stay.
PROGRAM = """
import os, pathlib, sys, threading
from kvferry_worker.memory.numa import run_near_device
moved = threading.Event()
report = lambda: moved.wait() and print(sorted(os.sched_getaffinity(0)))
threading.Thread(target=report).start()
run_near_device("0000:3B:00.0", pathlib.Path(sys.argv[1]))
moved.set()
"""
ALLOWED = sorted(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (f"{ALLOWED[-1]}-{ALLOWED[-1] + 9},9000\n", ALLOWED[-1:]),
        ("9000-9031\n", ALLOWED),
        ("\n", ALLOWED),
        (None, ALLOWED),
    ],
)
def test_every_thread_moves_to_the_nearest_cpus_that_are_allowed(tmp_path, listed, expected):
    (device := tmp_path / "bus/pci/devices/0000:3b:00.0").mkdir(parents=True)
    if listed is not None:
        (device / "local_cpulist").write_text(listed)
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, tmp_path], text=True)
    assert printed == f"{expected}\n"
